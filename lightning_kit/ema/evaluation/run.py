"""One validation, test or prediction on an average, and whose each write to the module is meanwhile.

What forward passes write belongs to the average. What a hook writes is meant for the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import torch
from torch import nn

from lightning_kit.core.attached import attached
from lightning_kit.core.content import address, checksums
from lightning_kit.core.messages import first_names
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.evaluation.traces import Attributes, DerivedBuffers, LeftAttributes, layers_of
from lightning_kit.ema.evaluation.weight_writes import ForwardWrites, Sign, signs_of
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.failures import current_failure
from lightning_kit.trainer.modes import rewritten_in_eval


class Evaluation:
    """Swaps the average in. Call `start_steps` and `end_steps` around the batches, and then `end`."""

    def __init__(self, averages: Averages, name: str, *, is_in_fit: bool) -> None:
        self._averages = averages
        self._name = name
        self._is_in_fit = is_in_fit
        self._forward_writes = attached(averages.model, ForwardWrites).names
        self._are_steps_running = False
        self._attributes: list[Attributes] = []
        averages.drop_stale()
        averages.push(name)
        self._buffers = DerivedBuffers(self._average) if self._average else None
        self._signs = self._read_signs()  # empty while nothing is watched
        averages.around_swaps = self._unwatched

    @property
    def _average(self) -> Average | None:
        """None while the module holds its training weights, as before the first update."""
        return self._averages.swap.average

    def start_steps(self) -> None:
        if self._are_steps_running:
            return
        self._settle_writes()
        self._are_steps_running = True
        if self._buffers:
            self._buffers.start_steps()
        if self._average and self._is_in_fit:
            self._attributes = [Attributes(layer) for layer in layers_of(self._average).values()]

    def end_steps(self) -> None:
        if not self._are_steps_running:
            return
        self._settle_writes()
        self._are_steps_running = False
        if self._buffers:
            self._buffers.end_steps()
        traces = [layer for layer in self._attributes if layer.finish()]
        attached(self._averages.model, LeftAttributes).add(traces)

    def end(self) -> None:
        """Swap the average out. It keeps what its forward passes left."""
        self.end_steps()
        self._settle_writes()
        average = self._average
        self.abandon()
        derived = self._buffers.take_out() if average and self._buffers else {}
        # Ranks may differ in which buffers changed, and a sharded save needs the same names from all.
        if average and derived and not average.backend.hides_weights:
            average.keep_until_step(derived)

    def abandon(self) -> None:
        self._averages.around_swaps = nullcontext
        if self._buffers:
            self._buffers.close()
        self._averages.unwind(0)

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Inside `use_weights`, a load or a save, it is clear which weights a write is for."""
        # A step may swap for each batch, and cannot afford to read all weights.
        if self._are_steps_running or not self._signs:
            self._signs = {}
            yield
            return
        self._settle_writes()
        self._signs = {}
        try:
            yield
        finally:
            self._signs = self._read_signs()

    def _read_signs(self) -> dict[str, Sign]:
        average = self._average
        if average is None:
            return {}
        average.backend.reshard(average.model)
        tensors = average.model_tensors().items()
        parameters = {name: each for name, each in tensors if isinstance(each, nn.Parameter)}
        return signs_of(parameters, average.model, average.backend)

    def _is_a_hooks_write(self, name: str, before: Sign, now: Sign) -> bool:
        if name in (self._forward_writes or ()):
            return False
        if now.identity != before.identity:
            return True
        if now.checksum == before.checksum:
            return False
        if not self._are_steps_running:
            return True
        # Batches have hooks too. A load counts as a write, and a layer that writes through `.data` does not.
        return self._is_in_fit and self._forward_writes is not None and now.writes != before.writes

    def _settle_writes(self) -> None:
        """Keep the weights that hooks have written, or refuse the run."""
        average = self._average
        if average is None or current_failure():
            return
        before = self._signs
        now = self._read_signs()
        self._signs = {}
        written = [name for name in before if self._is_a_hooks_write(name, before[name], now[name])]
        if written:
            merged = rewritten_in_eval(average.model)  # A mere change of mode rounds these.
            written = [name for name in written if name not in merged]
        lost = [name for name in written if not self._keep_for_both(average, name, before[name])]
        if len(lost) < len(written):
            self._averages.renew_fingerprints()
        if not average.backend.on_any_rank(bool(lost)):
            self._signs = now
        elif self._is_in_fit:
            self._refuse(average, lost)
        else:
            self._averages.adopt_module()
            self._averages.drop(self._name)

    def _keep_for_both(self, average: Average, name: str, before: Sign) -> bool:
        """Where both sets were equal, as for a temperature that only validation fits, nothing is in doubt."""
        tensors, shadow = average.read()
        backup = self._averages.swap.backup[name]
        part = average.backend.local(tensors[name]).detach()
        has_master = address(average.backend.master(tensors[name]).detach()) != address(part)
        if has_master and part.numel():
            return False
        if checksums([backup.to(part.device)]) != [before.checksum]:
            return False
        if part.shape == backup.shape:
            with torch.inference_mode():
                backup.copy_(part)
                shadow[name].copy_(part)
        return True

    def _refuse(self, average: Average, lost: list[str]) -> NoReturn:
        self.abandon()
        tensors, shadow = average.read()
        with torch.inference_mode():  # The hook wrote into the average's own memory.
            for name in shadow.keys() & lost:
                shadow[name].copy_(average.backend.local(tensors[name]))
        raise ConfigError(
            f"A validation hook changed {first_names(lost) or 'weights on another rank'} while the module "
            f"held the average {self._name!r}, so training would never see it. Make the change inside "
            "`with lightning_kit.use_weights(module, 'training')`, or in on_train_epoch_end. If it is meant "
            f"for the average alone, make it inside `use_weights(module, {self._name!r})`."
        )
