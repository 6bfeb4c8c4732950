"""Summing a run's snapshots into another average, in one pass and in one copy of the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from lightning_kit.core.norms import block_size
from lightning_kit.ema.posthoc import Exponential, Fit, Profile, fit_between

Stored = dict[Profile, Tensor]  # one tensor's averages in one snapshot
Fitter = Callable[[tuple[Profile, ...], tuple[Profile, ...]], Fit]

_HEADROOM = 1e3


class Combination:
    """`add` the snapshots, newest first. A layer that was unfrozen later is in fewer of them."""

    def __init__(self, wanted: Profile | Exponential) -> None:
        self._wanted = wanted
        self._fit = lru_cache(partial(fit_between, wanted=wanted))  # Most tensors have the same shares.
        self._scratch: dict[torch.dtype, Tensor] = {}  # A new block each time would fragment the heap.
        self._sums: dict[str, _Sum] = {}

    def add(self, step: int, averages: Mapping[float, Mapping[str, Tensor]]) -> None:
        by_key: dict[str, Stored] = defaultdict(dict)
        for exponent, tensors in averages.items():
            profile = Profile(step, exponent)
            for key, tensor in tensors.items():
                by_key[key][profile] = tensor
        for key, stored in by_key.items():
            if key in self._sums:
                self._sums[key].go_back_to(stored)
            else:
                self._sums[key] = _Sum(stored, self._fit, self._scratch_for(next(iter(stored.values()))))

    def _scratch_for(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._scratch:
            self._scratch[tensor.dtype] = tensor.new_empty(block_size(tensor))
        return self._scratch[tensor.dtype]

    def result(self) -> tuple[dict[str, Tensor], float]:
        """The average, and the relative error of its worst profile."""
        average = {key: each.finish() for key, each in self._sums.items()}
        return average, max((each.error(self._wanted) for each in self._sums.values()), default=0)


class _Sum:
    """Of one tensor. A snapshot's shares follow from both its neighbours, so it waits for the earlier one.

    The shares are scaled to add up to one, so the sum can run over the distances from the newest value.
    Those are small, and need no wider dtype.
    """

    def __init__(self, newest: Stored, fit: Fitter, scratch: Tensor) -> None:
        self._fit = fit
        self._scratch = scratch
        self._origin = next(iter(newest.values()))
        self._distance = self._origin.new_zeros(self._origin.shape)
        self._waiting = newest
        self._owed = [0.0] * len(newest)  # its shares in the interval after it
        self._all_shares = 0.0
        # `_distance` counts shares in this unit. Long before a first snapshot, all are too small for fp32.
        self._unit = 0.0
        self._norm = 0.0

    def go_back_to(self, earlier: Stored) -> None:
        fit = self._fit(tuple(earlier), tuple(self._waiting))
        for tensor, owed, share in zip(self._waiting.values(), self._owed, fit.later, strict=True):
            self._add(tensor, owed + share)
        self._norm += fit.norm
        self._waiting = earlier
        self._owed = fit.earlier

    def finish(self) -> Tensor:
        oldest = next(iter(self._waiting.values()))
        self.go_back_to({})
        if not self._all_shares:  # They are too small even for fp64.
            self._add(oldest, 1.0)
        return self._distance.mul_(self._unit / self._all_shares).add_(self._origin)

    def error(self, wanted: Profile | Exponential) -> float:
        overlap = self._norm / self._all_shares
        residual = wanted.norm - 2 * overlap + overlap / self._all_shares
        return math.sqrt(max(residual, 0) / wanted.norm)

    def _add(self, tensor: Tensor, share: float) -> None:
        if not share:
            return
        if abs(share) > _HEADROOM * self._unit:
            self._distance.mul_(self._unit / abs(share))
            self._unit = abs(share)
        self._all_shares += share
        size = len(self._scratch)
        blocks = (each.reshape(-1).split(size) for each in (self._distance, tensor, self._origin))
        for running, block, start in zip(*blocks, strict=True):
            distance = torch.sub(block, start, out=self._scratch[: len(block)])
            distance.nan_to_num_(0, 0, 0)  # A mask's -inf is no distance from itself.
            running.add_(distance, alpha=share / self._unit)
