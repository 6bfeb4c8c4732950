"""Arithmetic on lists of tensors, at the memory's speed and with no temporary larger than one block."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Elements in a block: few enough to stay in cache, and on a GPU enough to hide the kernel launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**22


def _block_size(first: Tensor, second: Tensor) -> int:
    return _CPU_BLOCK if first.is_cpu and second.is_cpu else _DEVICE_BLOCK


def _blocks(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut two tensors of one shape into matching views."""
    size = _block_size(first, second)
    if first.numel() <= size:
        return iter([(first, second)])
    if first.is_contiguous() and second.is_contiguous():
        first, second = first.view(-1), second.view(-1)
    rows = max(1, size // first[0].numel())
    return zip(first.split(rows), second.split(rows), strict=True)


def exchange(first: Tensor, second: Tensor) -> None:
    """Swap the contents of two tensors."""
    for one, other in _blocks(first, second):
        spare = one.clone()
        one.copy_(other)
        other.copy_(spare)


class _Batch(NamedTuple):
    averages: list[Tensor]
    weights: list[Tensor]
    staged: list[Tensor] | None  # where the weights go first, if their dtype or device differs


class Pairs:
    """(average, weight) pairs, sorted once into batches for multi-tensor kernels."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        groups = defaultdict(list)
        for average, weight in pairs:
            kind = (average.device, average.dtype), (weight.device, weight.dtype)
            groups[kind].append((average.detach(), weight.detach()))
        self._batches: list[_Batch] = []
        for (average_kind, weight_kind), group in groups.items():
            if average_kind == weight_kind:
                self._batches.append(_Batch([a for a, _ in group], [w for _, w in group], None))
            else:
                self._batches.extend(_staged_batches(group))

    def lerp(self, share: float | Tensor) -> None:
        """Move each average this share of the way to its weight."""
        for averages, weights in self._ready():
            if isinstance(share, Tensor):
                torch._foreach_lerp_(averages, weights, [share.to(averages[0].device)] * len(averages))
            else:
                torch._foreach_lerp_(averages, weights, share)

    def squared_norms(self) -> Tensor:
        """The sums of (average - weight)^2 and of weight^2, as two float64 numbers on the CPU."""
        sums = defaultdict(list)
        for batch in self._ready():
            blocks = [block for pair in zip(*batch, strict=True) for block in _blocks(*pair)]
            for run in _runs(blocks):
                averages, weights = [a for a, _ in run], [w for _, w in run]
                norms = torch._foreach_norm([*torch._foreach_sub(averages, weights), *weights])
                sums[norms[0].device].append(torch.stack(norms).view(2, -1))
        on_host = [torch.cat(parts, dim=1).cpu().double() for parts in sums.values()]
        return torch.cat([torch.zeros(2, 0, dtype=torch.float64), *on_host], dim=1).square().sum(dim=1)

    def _ready(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        for averages, weights, staged in self._batches:
            if staged is not None:
                # Only CUDA gains from one wait for the whole batch, and MPS has no stream to wait for.
                torch._foreach_copy_(staged, weights, non_blocking=weights[0].is_cuda)
                if staged[0].is_cpu and weights[0].is_cuda:
                    torch.cuda.current_stream(weights[0].device).synchronize()
            yield averages, staged or weights


def _runs(blocks: list[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Gather small blocks into runs that fill one block."""
    run: list[tuple[Tensor, Tensor]] = []
    filled = 0
    for block in blocks:
        if run and filled + block[0].numel() > _block_size(*block):
            yield run
            run, filled = [], 0
        run.append(block)
        filled += block[0].numel()
    yield run


def _staged_batches(group: list[tuple[Tensor, Tensor]]) -> Iterator[_Batch]:
    runs = list(_runs([block for pair in group for block in _blocks(*pair)]))
    sizes = [[average.numel() for average, _ in run] for run in runs]
    average, weight = group[0]
    scratch = average.new_empty(max(map(sum, sizes)), pin_memory=average.is_cpu and weight.is_cuda)
    for run, counts in zip(runs, sizes, strict=True):
        parts = scratch[: sum(counts)].split(counts)
        staged = [part.view(average.shape) for part, (average, _) in zip(parts, run, strict=True)]
        yield _Batch([a for a, _ in run], [w for _, w in run], staged)
