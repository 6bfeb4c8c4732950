"""The phases of a Trainer's load, on either side of the module's `on_load_checkpoint`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import pytorch_lightning as pl

from lightning_kit.checkpoint.foreign.section import lightnings_own_average
from lightning_kit.checkpoint.hyperparameters.entries import opened_entries
from lightning_kit.checkpoint.hyperparameters.restored_values import RestoredValues
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS, OPTIMIZATION
from lightning_kit.checkpoint.load_plan import LoadPlan
from lightning_kit.checkpoint.sections import (
    AveragesSection,
    Checkpoint,
    Sections,
    sections_of,
)
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import CheckpointError
from lightning_kit.frozen.restore import BaseOptions
from lightning_kit.io.formats import KEY
from lightning_kit.pipeline.slots import Slots
from lightning_kit.pipeline.trainer_io import base_files_of
from lightning_kit.trainer.backends import Backend, trainer_backend
from lightning_kit.trainer.lightning import namespace, private
from lightning_kit.trainer.ranks import failing_together


class Loading:
    def __init__(self, trainer: pl.Trainer, slots: Slots, path: str, *, is_resume: bool) -> None:
        self._trainer = trainer
        self._slots = slots
        self._path = path
        self.is_resume = is_resume  # or a read of the user's, through the strategy
        self._plan = LoadPlan(trainer.lightning_module, path)

    def prepare(self, checkpoint: Checkpoint, *, trusted: bool) -> None:
        """Review the sections, and make the checkpoint whole again."""
        trainer = self._trainer
        module = self._trainer.lightning_module
        path = self._path
        together = partial(failing_together, trainer) if self.is_resume else nullcontext
        with together():
            sections = sections_of(checkpoint, path)
            values = RestoredValues(checkpoint, sections, path, trusted=trusted)
            checkpoint.update(values.hyperparameters())
            if trainer.state.fn == "fit":
                checkpoint.update(values.optimization())
            checkpoint.update(opened_entries(checkpoint, path, needed=self._needed(checkpoint)))
            if self.is_resume:
                for each in self._slots.sections:
                    each.review(trainer, checkpoint.get(KEY, {}).get(each.section), checkpoint, path)
        backend = trainer_backend(trainer)
        if self._is_the_engines(checkpoint, backend):
            if "state_dict" in checkpoint:
                self._refuse_what_the_engine_would_lose(sections)
            elif sections.averages and sections.averages.weights:
                self._plan.expect_parts(sections.averages)
            return

        files = base_files_of(trainer)
        frozen_filter = self._slots.frozen_filter
        options = frozen_filter.load_options(files) if frozen_filter else BaseOptions(files=files)
        with together(), attached(module, Averages).suspended():
            averages = sections.averages or self._take_over_lightnings_average(checkpoint)
            stored = StoredWeights.of(checkpoint, "state_dict", sections, averages, path)
            state = self._plan.prepare(stored, options, trainer.strategy.root_device)
        if "state_dict" in checkpoint:
            checkpoint["state_dict"] = state

    def load(self, checkpoint: Checkpoint, original: Callable[[Checkpoint], None], *, strict: bool) -> None:
        """Check the architecture, load the evaluated weights, and then put each set in its place."""
        trainer, module = self._trainer, self._trainer.lightning_module
        backend = trainer_backend(trainer)
        with (
            failing_together(trainer),
            attached(module, Averages).suspended(),
            self._plan.loading(checkpoint),
        ):
            if self._is_the_engines(checkpoint, backend):
                original(checkpoint)
            else:
                with failing_together(trainer):
                    state = backend.loadable(module, checkpoint["state_dict"], self._path, strict=strict)
                fitted = {**checkpoint, "state_dict": state}
                backend.load(trainer, partial(original, fitted), fitted, strict=strict)
            self._plan.restore_averages(
                checkpoint, self._slots.averages, is_fitting=trainer.state.fn == "fit"
            )

    def _needed(self, checkpoint: Checkpoint) -> set[str]:
        """The entries in which no object may stay unopened. A fit can do without none that it restores."""
        trainer = self._trainer
        if trainer.state.fn != "fit":
            return {"state_dict"}
        stock = namespace(trainer).LightningModule.on_load_checkpoint
        if type(trainer.lightning_module).on_load_checkpoint is not stock:
            return checkpoint.keys() - HYPERPARAMETERS.keys()
        owners = private(trainer, "datamodule"), trainer.precision_plugin
        return {
            "state_dict",
            "loops",
            "callbacks",
            KEY,
            *OPTIMIZATION,
            *(type(o).__qualname__ for o in owners),
        }

    @staticmethod
    def _is_the_engines(checkpoint: Checkpoint, backend: Backend) -> bool:
        """Whether the strategy loads these weights in its own way. From a folder, it has done so already."""
        return backend.hides_weights and not (backend.loads_files and "state_dict" in checkpoint)

    def _refuse_what_the_engine_would_lose(self, sections: Sections) -> None:
        has_training_weights = sections.averages and sections.averages.weights
        if sections.base.tensors or (has_training_weights and self._trainer.state.fn == "fit"):
            raise CheckpointError(
                f"{type(self._trainer.strategy).__name__} loads only the state_dict of {self._path}, which "
                "lacks the base or the training weights. Load it with load_weights before the Trainer runs."
            )

    def _take_over_lightnings_average(self, checkpoint: Checkpoint) -> AveragesSection | None:
        name = self._slots.evaluated
        section = lightnings_own_average(checkpoint, name) if name in self._slots.averages else None
        if section is not None:  # Lightning would otherwise ask for the callback that wrote it.
            states = checkpoint.get("callbacks", {})
            checkpoint["callbacks"] = {
                key: s for key, s in states.items() if set(s) != {"latest_update_step"}
            }
        return section
