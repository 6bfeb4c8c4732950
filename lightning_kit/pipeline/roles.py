"""The kinds of callback that take part in a save and a load, and what each asks of them."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, Self

import pytorch_lightning as pl

from lightning_kit.checkpoint.descriptions.trained import Trained
from lightning_kit.checkpoint.sections import RESERVED, Checkpoint, sections_of
from lightning_kit.core.arguments import invalid
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.schedule import Schedule
from lightning_kit.ema.selection import Selection
from lightning_kit.errors import ConfigError
from lightning_kit.frozen.omit import FrozenFilter
from lightning_kit.pipeline import find_last, pipeline
from lightning_kit.pipeline.load import refuse_to_go_on
from lightning_kit.pipeline.run import Request, Requester, find_run, request_of
from lightning_kit.trainer.lightning import callbacks_of


class PipelineCallback(Requester):
    """A callback that puts its Trainer's saves and loads through the pipeline."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:  # Python leaves this check to a __new__.
            raise TypeError(f"{cls.__name__}() takes no arguments")
        find_last.install(PipelineCallback)  # Lightning resolves ckpt_path="last" before it calls any hook.
        return super().__new__(cls)

    @property
    def _exports(self) -> bool:
        """Whether it may make an executable of a checkpoint's weights."""
        return False

    def _add_to_request(self, request: Request) -> None:
        request.is_exported |= self._exports

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        pipeline.start_run(trainer, _set_up_parent)
        if stage == "fit":
            attached(pl_module, Averages).hold_training_weights()

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if run := find_run(trainer):
            run.begin_training()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        attached(pl_module, Trained).note(trainer.optimizers)  # It may be frozen before the next save.


class Averager(PipelineCallback):
    """Keeps named averages, of which the `evaluated` one goes into `state_dict`."""

    evaluated: str | None = None

    @property
    def stays_in_module(self) -> bool:
        """Whether a run leaves the `evaluated` average in the module."""
        return False

    @cached_property
    def settings(self) -> dict[str, tuple[Schedule, Selection]]:
        raise NotImplementedError

    def after_rollback(self, trainer: pl.Trainer) -> None:
        """Called on every rank, once the averages have been put back to an earlier step."""

    def _add_to_request(self, request: Request) -> None:
        super()._add_to_request(request)
        request.averages.extend(self.settings)
        request.evaluated = self.evaluated or request.evaluated


class FrozenFilterCallback(PipelineCallback):
    """Decides how the file is written: without the base."""

    pickle_hyperparameters = False

    @cached_property
    def frozen_filter(self) -> FrozenFilter:
        raise NotImplementedError

    def _add_to_request(self, request: Request) -> None:
        super()._add_to_request(request)
        request.frozen_filter = self.frozen_filter
        request.pickle_hyperparameters = self.pickle_hyperparameters


class CheckpointSection(PipelineCallback):
    """A callback that keeps a section of its own in every checkpoint, weights-only ones included.

    Set `section` to the section's name, and write `describe` and, if needed, `review`. A subclass that has
    its own `setup` must call `super().setup(...)`.
    """

    __module__ = "lightning_kit"  # Pickles find it there, wherever this file is.

    section: ClassVar[str]

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        name = getattr(self, "section", None)
        if not isinstance(name, str) or name in RESERVED:
            raise invalid(f"{type(self).__name__}.section", name, f"a name other than {', '.join(RESERVED)}")
        for other in callbacks_of(trainer, CheckpointSection):
            is_related = isinstance(other, type(self)) or isinstance(self, type(other))
            if getattr(other, "section", None) == name and not is_related:
                raise ConfigError(
                    f"{type(self).__name__} and {type(other).__name__} both write the section {name!r}, so "
                    "one would be lost. Give each its own name, or remove one."
                )
        super().setup(trainer, pl_module, stage)

    def describe(self, trainer: pl.Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the section, as tensors and primitives. All ranks are asked; rank zero's answer is kept.

        Args:
            trainer: The Trainer that saves.
            checkpoint: The checkpoint that is being saved.
        """
        raise NotImplementedError

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: Checkpoint, path: str) -> None:
        """Look at the section of a file that is being loaded, before any weight is touched.

        Args:
            trainer: The Trainer that loads.
            saved: What `describe` returned, or None if the file has no such section.
            checkpoint: The whole checkpoint.
            path: Where it was read from.
        """

    def _add_to_request(self, request: Request) -> None:
        super()._add_to_request(request)
        request.sections.append(self)


def evaluated_weights(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Inside the block, the module holds the weights that this Trainer's evaluation scores."""
    module = trainer.lightning_module
    attached(module, Averages).drop_stale()
    return request_of(trainer).using_evaluated(module)


def check_resume_without_pipeline(trainer: pl.Trainer, checkpoint: Checkpoint) -> None:
    """For a callback that wraps nothing, and may be the only one of ours."""
    if trainer.state.fn == "fit" and not callbacks_of(trainer, PipelineCallback):
        path = str(trainer.ckpt_path)
        refuse_to_go_on(trainer, sections_of(checkpoint, path), (), path)


def _set_up_parent(trainer: pl.Trainer) -> None:
    """The parent of a spawned run runs no `setup`, and must yet save the right weights."""
    for callback in (*callbacks_of(trainer, Averager), *callbacks_of(trainer, FrozenFilterCallback)):
        callback.setup(trainer, trainer.lightning_module, "fit")
