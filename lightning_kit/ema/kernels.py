"""Arithmetic on lists of tensors, at the memory's speed and with no temporary larger than one block."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_kit.core.content import is_dense, raw_bytes
from lightning_kit.core.norms import SMALL

# Elements in a block: few enough to stay in cache, and on a GPU enough to hide the kernel launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**22
# A cast goes through the cache, and no reported size tells which block suits a CPU. So updates try each.
_CPU_TRIALS = (2**21, 2**20, 2**19, 2**18, 2**17) * 2

_Pair = tuple[Tensor, Tensor]


def _block_size(first: Tensor, second: Tensor) -> int:
    return _CPU_BLOCK if first.is_cpu and second.is_cpu else _DEVICE_BLOCK


def _blocks(first: Tensor, second: Tensor, size: int) -> Iterator[_Pair]:
    """Cut two tensors of one shape into matching views."""
    if first.numel() <= size:
        return iter([(first, second)])
    if first.is_contiguous() and second.is_contiguous():
        first, second = first.view(-1), second.view(-1)
    rows = max(1, size // first[0].numel())
    return zip(first.split(rows), second.split(rows), strict=True)


def _runs(pairs: list[_Pair], size: int) -> Iterator[list[_Pair]]:
    """Cut large pairs and gather small ones, into runs that fill one block."""
    run: list[_Pair] = []
    filled = 0
    for block in (block for pair in pairs for block in _blocks(*pair, size)):
        if run and filled + block[0].numel() > size:
            yield run
            run, filled = [], 0
        run.append(block)
        filled += block[0].numel()
    yield run


def exchange(first: Tensor, second: Tensor) -> None:
    """Swap the contents of two tensors."""
    for one, other in _blocks(first, second, _block_size(first, second)):
        spare = one.clone()
        one.copy_(other)
        other.copy_(spare)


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
        room = sum(average.numel() for average, _ in pairs) // 32 if all(t.is_cpu for t in pairs[0]) else 0
        self._trials = [size for size in _CPU_TRIALS if size <= room]
        self._timed: list[tuple[float, int]] = []
        self._cut(self._trials[0] if self._trials else _block_size(*pairs[0]))

    def _cut(self, size: int) -> None:
        runs, (average, weight) = list(_runs(self._pairs, size)), self._pairs[0]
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

    def lerp(self, share: float | Tensor) -> None:
        start = time.perf_counter()
        super().lerp(share)
        if self._trials:
            self._timed.append((time.perf_counter() - start, self._trials.pop(0)))
            with torch.inference_mode(False):
                self._cut(self._trials[0] if self._trials else min(self._timed)[1])


class Pack:
    """Small averages, moved into one buffer. A CPU has no multi-tensor kernel, and takes this at once."""

    def __init__(self, averages: list[Tensor]) -> None:
        self.flat = averages[0].new_empty(sum(average.numel() for average in averages))
        memory, start = self.flat.untyped_storage(), 0
        for average in averages:
            # A storage of its own: a view would be saved, copied and pickled with the whole buffer.
            part = self.flat.new_empty(0).set_(memory[start : (start := start + average.nbytes)])
            average.data = part.view(average.shape).copy_(average)
        self.addresses = list(map(Tensor.data_ptr, averages))


def pack(pairs: Iterable[_Pair]) -> list[Pack]:
    """The averages get other memory, so nobody else may have them yet."""
    kinds = defaultdict(list)
    for average, weight in pairs:
        if _is_packable(average) and _is_packable(weight):
            kinds[average.dtype, weight.dtype].append((average, weight))
    return [Pack([a for a, _ in run]) for group in kinds.values() for run in _runs(group, _CPU_BLOCK)]


def _is_packable(tensor: Tensor) -> bool:
    is_plain = is_dense(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_cpu and 0 < tensor.numel() <= SMALL


class _Packed(_Group):
    def __init__(self, pairs: list[_Pair], pack: Pack) -> None:
        super().__init__(pairs)
        self._pack, self._dtype = pack, pairs[0][1].dtype
        self._weight_bytes = [
            raw_bytes(weight) for _, weight in pairs
        ]  # They join 20 times faster than `cat`.

    def batches(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        yield self._batch[0], [weight.to(self._pack.flat.dtype) for weight in self._batch[1]]

    def lerp(self, share: float | Tensor) -> None:
        if self._pack.addresses != list(map(Tensor.data_ptr, self._batch[0])):
            super().lerp(share)  # A tensor's memory moves when it is shared with another process.
            return
        weights = torch.frombuffer(bytearray().join(self._weight_bytes), dtype=self._dtype)
        self._pack.flat.lerp_(
            weights.to(self._pack.flat.dtype), share.cpu() if isinstance(share, Tensor) else share
        )


class Pairs:
    """(average, weight) pairs, sorted once into batches for multi-tensor kernels."""

    def __init__(self, pairs: Iterable[_Pair], packs: Sequence[Pack] = ()) -> None:
        """The weights of a pack are read by address, so see before each `lerp` that none has moved."""
        self._groups: list[_Group] = []
        self.packs = []  # those that are still whole
        rest = dict(enumerate(pairs))
        places = {
            a.data_ptr(): place for place, (a, w) in rest.items() if packs and _is_packable(w) and a.is_cpu
        }
        for each in packs:
            found = [places[address] for address in each.addresses if address in places]
            if len(found) == len(each.addresses) and len({rest[place][1].dtype for place in found}) == 1:
                self._groups.append(_Packed([rest.pop(place) for place in found], each))
                self.packs.append(each)
        kinds = defaultdict(list)
        for average, weight in rest.values():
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
                averages, weights = [a for a, _ in run], [w for _, w in run]
                norms = torch._foreach_norm([*torch._foreach_sub(averages, weights), *weights])
                sums[norms[0].device].append(torch.stack(norms).view(2, -1))
        on_host = [torch.cat(parts, dim=1).cpu().double() for parts in sums.values()]
        return torch.cat([torch.zeros(2, 0, dtype=torch.float64), *on_host], dim=1).square().sum(dim=1)
