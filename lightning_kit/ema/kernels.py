"""Arithmetic on lists of tensors, at the memory's speed and with no temporary larger than one block."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Elements in a block: few enough to stay in cache, and on a GPU enough to hide the kernel launches.
_CPU_BLOCK = 2**19
_DEVICE_BLOCK = 2**22

_Pair = tuple[Tensor, Tensor]


def _block_size(first: Tensor, second: Tensor) -> int:
    return _CPU_BLOCK if first.is_cpu and second.is_cpu else _DEVICE_BLOCK


def _blocks(first: Tensor, second: Tensor, size: int) -> Iterator[_Pair]:
    """Cut two tensors of one shape into matching views."""
    if first.numel() <= size:
        return iter([(first, second)])
    if first.is_contiguous() and second.is_contiguous():
        first = first.view(-1)
        second = second.view(-1)
    rows = max(1, size // first[0].numel())
    return zip(first.split(rows), second.split(rows), strict=True)


def _runs(pairs: list[_Pair], size: int) -> Iterator[list[_Pair]]:
    """Cut large pairs and gather small ones, into runs that fill one block."""
    run: list[_Pair] = []
    filled = 0
    for block in (block for pair in pairs for block in _blocks(*pair, size)):
        if run and filled + block[0].numel() > size:
            yield run
            run = []
            filled = 0
        run.append(block)
        filled += block[0].numel()
    yield run


def wait_for_readers(tensors: Iterable[Tensor]) -> None:
    """Call before a write. A GPU reads pinned memory, as of offloaded weights, only when it gets there."""
    if torch.cuda.is_initialized() and any(each.is_cpu and each.is_pinned() for each in tensors):
        torch.cuda.synchronize()


def exchange(first: Tensor, second: Tensor) -> None:
    """Swap the contents of two tensors."""
    for one, other in _blocks(first, second, _block_size(first, second)):
        spare = one.clone()
        one.copy_(other)
        other.copy_(spare)


def _norms(blocks: list[Tensor]) -> Tensor:
    if not blocks[0].is_cpu:
        return torch.stack(torch._foreach_norm(blocks))
    # A CPU's norm takes one thread and several times as long.
    flats = [block.reshape(-1) for block in blocks]
    return torch.stack([torch.vdot(flat, flat) for flat in flats]).real.sqrt()


class _Group:
    """Pairs whose averages and weights are of one dtype and on one device."""

    def __init__(self, pairs: list[_Pair]) -> None:
        self._pairs = [(average.detach(), weight.detach()) for average, weight in pairs]
        self._batch = [a for a, _ in self._pairs], [w for _, w in self._pairs]

    def batches(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Averages, and their weights in the same form. These are valid until the next batch."""
        yield self._batch

    def lerp(self, share: float | Tensor) -> None:
        for averages, weights in self.batches():
            if isinstance(share, Tensor):
                torch._foreach_lerp_(averages, weights, [share.to(averages[0].device)] * len(averages))
            else:
                torch._foreach_lerp_(averages, weights, share)


class _Run(NamedTuple):
    averages: list[Tensor]
    weights: list[Tensor]
    staged: list[Tensor]  # where the weights go first


class _Staged(_Group):
    """Weights of another dtype or device than their averages go through one block of scratch memory."""

    def __init__(self, pairs: list[_Pair]) -> None:
        super().__init__(pairs)
        average, weight = pairs[0]
        runs = list(_runs(self._pairs, _block_size(average, weight)))
        sizes = [[average.numel() for average, _ in run] for run in runs]
        scratch = average.new_empty(max(map(sum, sizes)), pin_memory=average.is_cpu and weight.is_cuda)
        self._runs = []
        for run, counts in zip(runs, sizes, strict=True):
            parts = scratch[: sum(counts)].split(counts)
            staged = [part.view(average.shape) for part, (average, _) in zip(parts, run, strict=True)]
            self._runs.append(_Run([a for a, _ in run], [w for _, w in run], staged))

    def batches(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        for averages, weights, staged in self._runs:
            # Only CUDA gains from one wait for the whole batch, and MPS has no stream to wait for.
            torch._foreach_copy_(staged, weights, non_blocking=weights[0].is_cuda)
            if staged[0].is_cpu and weights[0].is_cuda:
                torch.cuda.current_stream(weights[0].device).synchronize()
            yield averages, staged


class Pairs:
    """(average, weight) pairs, sorted once into batches for multi-tensor kernels."""

    def __init__(self, pairs: Iterable[_Pair]) -> None:
        self._groups: list[_Group] = []
        kinds = defaultdict(list)
        for average, weight in pairs:
            kinds[(average.device, average.dtype), (weight.device, weight.dtype)].append((average, weight))
        for (average_kind, weight_kind), group in kinds.items():
            self._groups.append((_Group if average_kind == weight_kind else _Staged)(group))

    def lerp(self, share: float | Tensor) -> None:
        """Move each average this share of the way to its weight."""
        for group in self._groups:
            group.lerp(share)

    def squared_norms(self) -> Tensor:
        """The sums of (average - weight)^2 and of weight^2, as two float64 numbers on the CPU."""
        sums = defaultdict(list)
        for batch in (batch for group in self._groups for batch in group.batches()):
            pairs = list(zip(*batch, strict=True))
            for run in _runs(pairs, _block_size(*pairs[0])):
                averages = [a for a, _ in run]
                weights = [w for _, w in run]
                norms = _norms([*torch._foreach_sub(averages, weights), *weights])
                sums[norms.device].append(norms.view(2, -1))
        on_host = [torch.cat(parts, dim=1).cpu().double() for parts in sums.values()]
        return torch.cat([torch.zeros(2, 0, dtype=torch.float64), *on_host], dim=1).square().sum(dim=1)
