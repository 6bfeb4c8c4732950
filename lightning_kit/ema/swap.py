"""Putting an average into its model, and bringing back the training weights bit for bit.

Only what the module computes with is swapped. An engine's fp32 masters stay as they are.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.attached import ByValue
from lightning_kit.core.content import address, is_rounded_from
from lightning_kit.core.names import named_modules
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.cached_weights import CachedWeights
from lightning_kit.ema.kernels import exchange, wait_for_readers
from lightning_kit.ema.swap_modes import SwapModes
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.modes import reloading


class Swap:
    """The average that a model holds, if any, and the `backup` of the training weights that it replaced."""

    def __init__(self, average: Average | None = None, backup: dict[str, Tensor] | None = None) -> None:
        self.average = average
        self.backup = backup or {}
        self._counts: dict[str, int] | None = None  # of a copy: the batches that its statistics had seen
        self._cached: CachedWeights | None = None
        self._modes: SwapModes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The rest is known by identity, which ends with this process.
        return type(self), (self.average, ByValue(self.backup)), {"_counts": self._counts}

    def apply(self, average: Average, *, in_place: bool) -> None:
        """Put the average into a model that holds its training weights.

        With `in_place`, parameters trade memory with their averages where they can, so nothing is allocated.
        The others, and buffers (which a forward pass may write), get a copy.
        """
        modes = SwapModes(average.model, is_lasting=not in_place)
        with uninterrupted():
            with modes.swapping_in():
                self._apply(average, in_place=in_place)
            self._modes = modes

    def restore(self) -> None:
        """Bring back the training weights."""
        average = self.average
        if average is None:
            return
        in_train_mode = self._modes.swapping_out() if self._modes else reloading(average.model)
        with uninterrupted(), in_train_mode:
            self._restore(average)

    def _apply(self, average: Average, *, in_place: bool) -> None:
        tensors, shadow = average.read()
        average.backend.reshard(average.model)
        weights = {name: average.backend.local(tensor).detach() for name, tensor in tensors.items()}
        wait_for_readers(weights.values())
        sharers = Counter(weight.untyped_storage().data_ptr() for weight in weights.values())
        traded = {
            name
            for name, weight in weights.items()
            if in_place
            and isinstance(tensors[name], nn.Parameter)
            and (weight.dtype, weight.device) == (shadow[name].dtype, shadow[name].device)
            and sharers[weight.untyped_storage().data_ptr()] == 1
            and weight.numel()
            and not average.backend.hides_weights  # An engine may move or free its buffers.
        }
        with torch.inference_mode(False):
            backup = {
                name: shadow[name].detach() if name in traded else weight.to(shadow[name].device, copy=True)
                for name, weight in weights.items()
            }
        # Before its first update an average is the training weights, which masters may lag behind.
        is_the_masters = average.backend.hides_weights and not average.progress.num_updates
        with torch.inference_mode():
            for name, weight in weights.items():
                if name in traded:
                    exchange(weight, backup[name])
                    shadow[name].data = weight
                elif not is_the_masters:
                    weight.copy_(shadow[name])
            self.average = average
            self.backup = backup
            self._counts = None if in_place else _batch_counts(average.model)
            average.is_active = True
        average.backend.publish(average.model, tensors.values())
        if average.backend.holds_whole_tensors:
            self._cached = CachedWeights(average.model)
        torch.clear_autocast_cache()

    def _restore(self, active: Average) -> None:
        tensors, shadow = active.read()
        active.backend.reshard(active.model)
        local = active.backend.local
        wait_for_readers(map(local, tensors.values()))
        cached = self._cached
        edited = self._edited_statistics(active)
        with torch.inference_mode():
            for name, tensor in tensors.items():
                weight = local(tensor).detach()
                average = shadow[name]
                backup = self.backup[name]
                if not isinstance(tensor, nn.Parameter) and weight.shape == average.shape:
                    if name in edited:
                        backup.copy_(weight)
                    _keep_statistics(average, weight)
                # If the model was moved or cast meanwhile, the average has simply kept the old memory.
                if address(weight) == address(average):
                    exchange(weight, backup)
                    average.data = backup
                elif weight.shape == backup.shape:
                    weight.copy_(backup)
            self.discard()
        active.backend.publish(active.model, tensors.values())
        if cached:
            cached.restore()
        torch.clear_autocast_cache()

    def _edited_statistics(self, active: Average) -> set[str]:
        """Those that the user has loaded or reset between runs, for both sets. A forward pass would count."""
        if self._counts is None or active.selection.own_statistics:
            return set()
        counts = _batch_counts(active.model).items()
        have_run = {layer for layer, count in counts if count not in (0, self._counts.get(layer))}
        tensors, shadow = active.read()
        return {
            name
            for name, tensor in tensors.items()
            if not (isinstance(tensor, nn.Parameter) or name.rpartition(".")[0] in have_run)
            and not is_rounded_from(active.backend.local(tensor), shadow[name])
        }

    def discard(self) -> None:
        """Forget the backup, and leave the model as it is."""
        if self.average is not None:
            self.average.is_active = False
        self.average = None
        self.backup = {}
        self._modes = None
        self._cached = None


def _batch_counts(model: nn.Module) -> dict[str, int]:
    counters = ((name, getattr(layer, "num_batches_tracked", None)) for name, layer in named_modules(model))
    return {name: int(counter) for name, counter in counters if counter is not None}


def _keep_statistics(average: Tensor, buffer: Tensor) -> None:
    """What forward passes on the average made of a buffer is the average's, unless a bad batch spoiled it."""
    # Compared in the buffer's dtype, which may be coarser. No branch, so that a GPU is not waited for.
    is_new = buffer.isfinite() & (buffer != average.to(buffer))
    average.copy_(torch.where(is_new.to(average.device), buffer.to(average), average))
