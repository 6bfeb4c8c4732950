"""One validation, test or prediction on an average, and whose each write to the module is meanwhile.

What the steps write belongs to the average. What a hook writes before or after them is meant for the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from lightning_kit.core.attached import attached
from lightning_kit.core.content import address, checksums
from lightning_kit.core.messages import first_names
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.selection import is_normalisation
from lightning_kit.ema.traces import Attributes, LeftAttributes, SavedBuffers, layers_of
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.failures import current_failure
from lightning_kit.trainer.modes import rewritten_in_eval

_Sign = tuple[int | None, int]  # of a parameter: its id while the model has it, and its checksum


class Evaluation:
    """Swaps the average in. Call `start_steps` and `end_steps` around the batches, and then `end`."""

    def __init__(self, averages: Averages, name: str, *, is_in_fit: bool) -> None:
        self._averages, self._name, self._is_in_fit = averages, name, is_in_fit
        self._signs: dict[str, _Sign] = {}  # empty while no write is a hook's
        self._are_steps_running = False
        self._layers: list[SavedBuffers] = []
        self._attributes: list[Attributes] = []
        averages.drop_stale()
        averages.push(name)
        # Recomputing these takes forward passes, which hooks make too.
        self._statistics = self._saved_buffers(of_normalisation=True)
        self._signs = self._read_signs()
        averages.around_swaps = self._unwatched

    @property
    def _average(self) -> Average | None:
        """None while the module holds its training weights, as before the first update."""
        return self._averages.swap.average

    def start_steps(self) -> None:
        if self._are_steps_running:
            return
        self._settle_hooks()
        self._are_steps_running, self._signs = True, {}
        self._layers = self._saved_buffers(of_normalisation=False)
        if self._average and self._is_in_fit:
            self._attributes = [Attributes(layer) for layer in layers_of(self._average).values()]

    def end_steps(self) -> None:
        if not self._are_steps_running:
            return
        self._are_steps_running, self._signs = False, self._read_signs()
        for layer in self._layers:
            layer.finish()
        traces = [layer for layer in self._attributes if layer.finish()]
        attached(self._averages.model, LeftAttributes).add(traces)

    def end(self) -> None:
        """Swap the average out. It keeps what its forward passes left."""
        self.end_steps()
        self._settle_hooks()
        average = self._average
        for layer in self._statistics:
            layer.finish()
        self.abandon()
        if average is None:
            return
        derived: dict[str, Tensor] = {}
        for layer in (*self._statistics, *self._layers):
            derived |= layer.take_out()
        # Ranks may differ in which buffers changed, and a sharded save needs the same names from all.
        if derived and not average.backend.uses_distributed_checkpoint:
            with self._averages.suspended():
                average.keep_until_step(derived)

    def abandon(self) -> None:
        self._averages.around_swaps = nullcontext
        self._averages.unwind(0)

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Inside `use_weights`, a load or a save, it is clear which weights a write is for."""
        if not self._signs:
            yield
            return
        self._settle_hooks()
        self._signs = {}
        try:
            yield
        finally:
            self._signs = self._read_signs()

    def _saved_buffers(self, *, of_normalisation: bool) -> list[SavedBuffers]:
        if self._average is None:
            return []
        averaged = set(map(id, self._average.model_tensors().values()))
        layers = layers_of(self._average).items()
        return [
            SavedBuffers(name, layer, averaged)
            for name, layer in layers
            if is_normalisation(layer) == of_normalisation
        ]

    def _parts(self, average: Average) -> dict[str, Tensor]:
        average.backend.reshard(average.model)
        return {
            name: average.backend.local(tensor).detach()
            for name, tensor in average.model_tensors().items()
            if isinstance(tensor, nn.Parameter)
        }

    def _read_signs(self) -> dict[str, _Sign]:
        if self._average is None:
            return {}
        sums, tensors = _checksums(self._parts(self._average)), self._average.model_tensors()
        present = set(map(id, self._average.model.parameters()))
        return {
            name: (id(tensors[name]) if id(tensors[name]) in present else None, sums[name]) for name in sums
        }

    def _settle_hooks(self) -> None:
        """Keep the weights that hooks have written, or refuse the run."""
        average, before = self._average, self._signs
        if average is None or not before or current_failure():
            return
        self._signs = {}
        now = self._read_signs()
        written = [name for name in before if now.get(name) != before[name]]
        if written:
            merged = rewritten_in_eval(average.model)  # A mere change of mode rounds these.
            written = [name for name in written if name not in merged]
        lost = [name for name in written if not self._keep_for_both(average, name, before[name])]
        if not average.backend.on_any_rank(bool(lost)):
            return
        if not self._is_in_fit:
            self._averages.adopt_module()
            self._averages.drop(self._name)
            return
        self.abandon()
        weights, shadow = self._parts(average), average.shadow
        with torch.inference_mode():  # The hook wrote into the average's own memory.
            for name in shadow.keys() & lost:
                shadow[name].copy_(weights[name])
        raise ConfigError(
            f"A validation hook changed {first_names(lost) or 'weights on another rank'} while the module "
            f"held the average {self._name!r}, so training would never see it. Make the change inside "
            "`with lightning_kit.use_weights(module, 'training')`, or in on_train_epoch_end. If it is meant "
            f"for the average alone, make it inside `use_weights(module, {self._name!r})`."
        )

    def _keep_for_both(self, average: Average, name: str, before: _Sign) -> bool:
        """Where both sets were equal, as for a temperature that only validation fits, nothing is in doubt."""
        (tensors, shadow), backup = average.read(), self._averages.swap.backup[name]
        part = average.backend.local(tensors[name]).detach()
        has_master = address(average.backend.master(tensors[name]).detach()) != address(part)
        if (has_master and part.numel()) or _checksums({name: backup})[name] != before[1]:
            return False
        if part.shape == backup.shape:
            with torch.inference_mode():
                backup.copy_(part)
                shadow[name].copy_(part)
        self._averages.renew_fingerprints()
        return True


def _checksums(parts: dict[str, Tensor]) -> dict[str, int]:
    return dict(zip(parts, checksums([torch.atleast_1d(part) for part in parts.values()]), strict=True))
