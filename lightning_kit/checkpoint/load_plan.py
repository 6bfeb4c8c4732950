"""The way from a file's weights into a module. A Trainer and the loaders take the same steps.

1. `prepare` makes the state dict whole, and spells its keys as the module does.
2. The caller runs the module's `on_load_checkpoint`, and loads the result inside `loading`.
3. Still inside it, `restore_averages` puts the training weights into the module, and the averages beside it.

At each step the module must hold its training weights: see `Averages.suspended`.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.arrivals import Arrivals
from lightning_kit.checkpoint.descriptions.trained import Trained
from lightning_kit.checkpoint.foreign.layouts import find_averages
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint, is_unmerged
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.quantized import quantize_as_saved
from lightning_kit.core.state import State, spelled_as
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.ema.schedule import Progress, Schedule
from lightning_kit.ema.selection import Selection
from lightning_kit.errors import CheckpointError
from lightning_kit.frozen.base import Base
from lightning_kit.frozen.restore import BaseOptions, restore_frozen
from lightning_kit.trainer.backends import backend_of
from lightning_kit.trainer.modes import reloading, unmerged


class LoadPlan:
    """One load of a checkpoint into a module, or of the part of it that `submodule` names."""

    def __init__(self, module: nn.Module, path: str, submodule: str | None = None) -> None:
        self._module = module
        self.path = path
        self._submodule = submodule
        self._section: AveragesSection | None = None  # if the file has several sets of weights
        self._arrivals: Arrivals | None = None

    def prepare(
        self, stored: StoredWeights, options: BaseOptions, device: torch.device | None = None
    ) -> State:
        """The state dict for the module's hook. Layers that the file has quantised move to `device`."""
        module = self._module
        if self._submodule:
            stored = stored.plain(self._submodule)
        stored = stored.spelled_for(module)
        with unmerged(module) if stored.is_unmerged else nullcontext():
            quantize_as_saved(module, [*stored.state, *stored.base.tensors], device)
            self._restore_base(stored, options)
            if stored.averages and stored.averages.weights:
                self._section = stored.averages
                self._arrivals = Arrivals(stored.averages, stored.state, module)
            if backend_of(module).hides_weights:  # An engine's wrappers are in no key that a hook expects.
                return stored.state
            return spelled_as(module, stored.state)

    def _restore_base(self, stored: StoredWeights, options: BaseOptions) -> None:
        """The file's base becomes the module's too, so that its next checkpoints leave out the same."""
        base = attached(self._module, Base)
        adopts = not self._submodule and (options.will_omit or stored.has_base)
        known = base.record() if adopts else {}
        restore_frozen(stored.state, stored.base, self.path, self._module, options, known)
        if adopts:
            base.adopt(stored.base.digests(), stored.base.file)

    def expect_parts(self, section: AveragesSection) -> None:
        """In place of `prepare`, after an engine's own load. The section holds this rank's parts."""
        self._section = section

    @contextmanager
    def loading(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Inside the block, the module's layers are in the mode in which their tensors were saved."""
        with reloading(self._module) if is_unmerged(checkpoint) else nullcontext():
            yield
        if not self._submodule:
            attached(self._module, Trained).adopt(checkpoint)

    def restore_averages(self, checkpoint: Checkpoint, wanted: Collection[str], *, is_fitting: bool) -> None:
        """Call once the module holds the file's evaluated weights. Only the `wanted` averages are kept."""
        averages = attached(self._module, Averages)
        averages.clear()
        section = self._section
        restored: list[str] = []
        # To evaluate a file whose scored average is not wanted, the module is right as it is.
        if section and (is_fitting or section.evaluated in (TRAINING, *wanted)):
            restored = self._take_apart(section, wanted, is_fitting=is_fitting)
        if not (section and averages.default == section.evaluated):
            averages.default = TRAINING
        for name in wanted:
            if is_fitting and name not in restored:
                self._start_afresh(name, checkpoint)

    def bring_averages(self, checkpoint: Checkpoint) -> None:
        """Restore all that the file has. A callback of the same name gives each its settings later."""
        averages = attached(self._module, Averages)
        names = list(self._section.progress) if self._section else []
        for name in names:
            averages.by_name.setdefault(name, Average(self._module, Schedule(0.0, "none"), Selection()))
        averages.default = TRAINING
        self.restore_averages(checkpoint, names, is_fitting=True)

    def _take_apart(
        self, section: AveragesSection, wanted: Collection[str], *, is_fitting: bool
    ) -> list[str]:
        """Returns the names of the averages that were restored."""
        altered = self._arrivals.find() if self._arrivals else []
        if altered:
            self._report_altered(altered, is_fitting=is_fitting)
            return []
        averages = attached(self._module, Averages)
        restored = [name for name in wanted if name in section.progress]
        for name in restored:
            # Copied first: an entry that was omitted with the base shares the module's memory.
            shadow = {key: part.detach().clone() for key, part in self._parts(section, name).items()}
            averages.by_name[name].reset(shadow, section.progress[name])
        averages.set_training_weights(self._parts(section, TRAINING))
        for name in restored:
            averages.record_fingerprint(name)
        return restored

    def _parts(self, section: AveragesSection, which: str) -> dict[str, Tensor]:
        """This rank's parts of one set of weights, under the module's names."""
        if self._arrivals:
            return self._arrivals.parts(which)
        # No hook saw an engine's load, so each tensor is where its name says.
        return {name: part for name, part in section.weights[which].items() if isinstance(part, Tensor)}

    def _report_altered(self, altered: list[str], *, is_fitting: bool) -> None:
        cause = (
            f"The module's load hooks changed {first_names(altered)} from {self.path}. The file holds "
            "training and averaged copies of these, and the hooks saw only the evaluated one."
        )
        if is_fitting:
            raise CheckpointError(
                f"{cause} Resume from a file with one copy instead, which "
                "export_weights(path, out, weights='training', format='lightning') writes."
            )
        warn(f"{cause} The module keeps that one, and has no average.")

    def _start_afresh(self, name: str, checkpoint: Checkpoint) -> None:
        message = (
            f"{self.path} holds no average called {name!r}, so a new one starts here. "
            "If the run had one, check the callback's name=."
        )
        foreign = [] if self._section else list(find_averages(checkpoint, "state_dict").values())
        if foreign:
            message += f" To keep its {foreign[0].layout} average, use `lightning-kit import`."
        warn(message)
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
        progress = Progress(loop.get("_batches_that_stepped", 0))
        attached(self._module, Averages).by_name[name].reset(progress=progress)
