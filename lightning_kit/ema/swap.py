"""Putting an average into its model, and bringing back the training weights bit for bit.

Only what the module computes with is swapped. An engine's fp32 masters stay as they are.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.attached import ByValue
from lightning_kit.core.content import address, is_dense, is_rounded_from
from lightning_kit.core.names import named_modules, named_tensors, untied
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
        self._is_by_reference = False
        self._pointed: set[str] = set()  # the parameters that point at their averages

    def __reduce__(self) -> tuple[Any, ...]:
        # The rest is known by identity, which ends with this process.
        return type(self), (self.average, ByValue(self.backup)), {"_counts": self._counts}

    @contextmanager
    def by_reference(self) -> Iterator[None]:
        """In the block, a parameter is pointed at its average's memory, and no byte moves.

        An earlier view of it, or a captured CUDA graph, still reads the training weights. So this is for a
        block that computes nothing, and that begins and ends with the training weights.
        """
        was_by_reference = self._is_by_reference
        self._is_by_reference = was_by_reference or self.average is None
        try:
            yield
        finally:
            self._is_by_reference = was_by_reference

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
        pointed = _can_be_pointed(average, traded) if self._is_by_reference else set()
        backup = {}
        with torch.inference_mode(False):
            for name, weight in weights.items():
                if name in pointed:
                    backup[name] = tensors[name].data
                elif name in traded:
                    backup[name] = shadow[name].detach()
                else:
                    backup[name] = weight.to(shadow[name].device, copy=True)
        # Before its first update an average is the training weights, which masters may lag behind.
        is_the_masters = average.backend.hides_weights and not average.progress.num_updates
        with torch.inference_mode():
            for name, weight in weights.items():
                if name in pointed:
                    tensors[name].data = shadow[name]
                elif name in traded:
                    exchange(weight, backup[name])
                    shadow[name].data = weight
                elif not is_the_masters:
                    weight.copy_(shadow[name])
            self.average = average
            self.backup = backup
            self._pointed = pointed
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
                if name in self._pointed:
                    tensor.data = backup
                # If the model was moved or cast meanwhile, the average has simply kept the old memory.
                elif address(weight) == address(average):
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
        self._pointed = set()
        self._modes = None
        self._cached = None


def _can_be_pointed(average: Average, names: set[str]) -> set[str]:
    """Those of the parameters that are plain, and whose memory no other tensor of the model has."""
    if not average.backend.holds_whole_tensors:
        return set()
    tensors, shadow = average.read()
    everything = filter(is_dense, untied(named_tensors(average.model)).values())
    sharers = Counter(each.untyped_storage().data_ptr() for each in everything)
    return {
        name
        for name in names
        if type(tensors[name]) is nn.Parameter
        and sharers[tensors[name].untyped_storage().data_ptr()] == 1
        and not (tensors[name].is_inference() or shadow[name].is_inference())
    }


def _batch_counts(model: nn.Module) -> dict[str, int]:
    counters = ((name, getattr(layer, "num_batches_tracked", None)) for name, layer in named_modules(model))
    return {name: int(counter) for name, counter in counters if counter is not None}


def _keep_statistics(average: Tensor, buffer: Tensor) -> None:
    """What forward passes on the average made of a buffer is the average's, unless a bad batch spoiled it."""
    # Compared in the buffer's dtype, which may be coarser. No branch, so that a GPU is not waited for.
    is_new = buffer.isfinite() & (buffer != average.to(buffer))
    average.copy_(torch.where(is_new.to(average.device), buffer.to(average), average))
