"""Norms, extremes and histograms of many tensors at once, on their device and over all their shards.

Small tensors of one shape are stacked and reduced together. The results fill one table, with a row for each
tensor, which is reduced over the ranks and fetched as a whole.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.linalg import vector_norm

from lightning_kit.core.norms import block_size, squared_norm, stacks
from lightning_kit.core.quantized import dequantized
from lightning_kit.trainer.backends import Backend, Layout

BINS = 64
SAMPLE_SIZE = 2**16
_FRACTIONS = np.linspace(0, 1, BINS + 1)
# Float32 sums of squares drift as they grow, so they run over this many elements and go on in float64.
_RUN = 1024
# Below this, squares start to vanish in float32.
_TINY = 1e-15
# The table's columns. The minimum is negated, so that one reduction finds both extremes.
_EXTREMES = slice(0, 2)
_SQUARES = 2
_NONFINITE = 3
_COUNTS = slice(4, None)


class Summary(NamedTuple):
    """One whole tensor. The norm covers all elements; extremes and counts cover the finite ones."""

    norm: float
    low: float
    high: float
    nonfinite: int
    # Over equal bins from `low` to `high`. Empty if not asked for, or if nothing is finite.
    counts: list[int]

    def edges(self) -> list[float]:
        if self.low == self.high:  # A bin without width would not show.
            margin = max(0.5, math.ulp(self.low))
            return [self.low - margin, self.high + margin]
        inner = self.low + (self.high - self.low) * _FRACTIONS[:-1]
        return [*inner.tolist(), self.high]

    def divided(self, scale: float) -> "Summary":
        factor = 1 / scale if scale else math.nan
        return self._replace(norm=self.norm * factor, low=self.low * factor, high=self.high * factor)


class QuantizedWeight(nn.Parameter):
    """Stands for a layer's frozen weight, whose numbers exist only while `summarize` reads them."""

    layer: Any

    @classmethod
    def of(cls, layer: nn.Module) -> nn.Parameter:
        weight = cls(requires_grad=False)
        weight.layer = layer
        return weight


def summarize(tensors: Sequence[Tensor], backend: Backend, *, histograms: bool) -> list[Summary]:
    """Describe each tensor. If any is sharded, every rank must call this, and gets the same answer.

    It takes one transfer, and two collectives for shards. Tensors whose squares are not finite, or too
    small for float32, take one more such round between them.
    """
    if not tensors:
        return []
    if any(isinstance(tensor, QuantizedWeight) for tensor in tensors):
        describe = partial(summarize, backend=backend, histograms=histograms)
        others = iter(describe([tensor for tensor in tensors if not isinstance(tensor, QuantizedWeight)]))
        return [  # One at a time: the whole base may not fit in memory unpacked.
            describe([dequantized(each.layer)])[0] if isinstance(each, QuantizedWeight) else next(others)
            for each in tensors
        ]
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        tensors = list(map(backend.whole_view, tensors))
        values = [_values(backend.summed(tensor)) for tensor in tensors]
        zeros = [_implicit_zeros(tensor, stored) for tensor, stored in zip(tensors, values, strict=True)]
        table = _tabulate(values, zeros, backend, histograms, careful=False)
        peaks = table[:, _EXTREMES].max(axis=1)
        doubtful = np.flatnonzero(~np.isfinite(table[:, _SQUARES]) | (peaks > 0) & (peaks < _TINY))
        if doubtful.size:
            again = [values[row] for row in doubtful], [zeros[row] for row in doubtful]
            table[doubtful] = _tabulate(*again, backend, histograms, careful=True)

    # Rounding the running sum keeps the total exact where the bins come from a sample.
    finite = np.array([stored.numel() for stored in values]) - table[:, _NONFINITE]
    running = table[:, _COUNTS].cumsum(axis=1)
    running = np.rint(running * (finite[:, None] / running[:, -1:].clip(min=1)))
    counts = np.diff(running, axis=1, prepend=0).astype(np.int64).tolist()
    rows = zip(table[:, : _COUNTS.start].tolist(), counts, zeros, strict=True)
    return [_summary(numbers, bins, implicit) for numbers, bins, implicit in rows]


def may_be_nonfinite(tensors: Sequence[Tensor], backend: Backend) -> Tensor:
    """A quick test of this rank's parts, left on the device. A norm that merely overflows is true as well."""
    parts = [backend.local(tensor) for tensor in tensors] if backend.reduction_device(tensors) else tensors
    return ~squared_norm(parts, parts[0].device if parts else torch.device("cpu")).isfinite()


def measure(tensor: Tensor) -> list[Tensor]:
    """The norm, the largest magnitude and the count of nonzeros of each block, left on the device."""
    tensor = tensor.contiguous().values() if tensor.is_nested else tensor
    flat = _values(tensor.abs() if tensor.is_complex() else tensor).reshape(-1)
    blocks = (block.double() for block in flat.split(block_size(flat))) if len(flat) else [flat.new_zeros(1)]
    return [
        torch.stack([vector_norm(block), torch.stack(block.aminmax()).abs().amax(), block.count_nonzero()])
        for block in blocks
    ]


def _summary(numbers: list[float], counts: list[int], zeros: int) -> Summary:
    negated_low, high, squares, nonfinite = numbers
    low = -negated_low
    if not counts or low > high:
        counts = []
    elif low == high:
        counts = [sum(counts) + zeros]
    elif zeros:
        counts[min(int(-low / (high - low) * BINS), BINS - 1)] += zeros
    return Summary(math.sqrt(squares), low, high, int(nonfinite), counts)


def _values(tensor: Any) -> Tensor:
    """The real numbers that a tensor stores."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    if tensor.is_mps:  # It has no float64, and shares its memory with the host.
        tensor = tensor.cpu()
    values: Tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return values


def _implicit_zeros(tensor: Tensor, stored: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1) - stored.numel()


def _tabulate(
    tensors: list[Tensor], zeros: list[int], backend: Backend, histograms: bool, careful: bool
) -> Any:
    shared = backend.reduction_device(tensors)
    device = shared or tensors[0].device
    own = [(row, tensor) for row, tensor in enumerate(tensors) if not shared or backend.owns(tensor)]
    parts = [(row, backend.local(tensor)) for row, tensor in own]
    parts += [(row, tensors[row].new_zeros(1)) for row, count in enumerate(zeros) if count]
    samples = [(row, _sample(tensor, backend)) for row, tensor in own] if histograms else []

    extremes = torch.full((len(tensors), 2), -math.inf, dtype=torch.float64, device=device)
    sums = torch.zeros((len(tensors), 2 + BINS * histograms), dtype=torch.float64, device=device)
    if pieces := list(_reduce_carefully(parts) if careful else _reduce(parts)):
        rows = torch.tensor([row for owners, _ in pieces for row in owners], device=device)
        low, high, norm, nonfinite = torch.cat([result.to(device) for _, result in pieces], dim=1)
        extremes.scatter_reduce_(0, rows[:, None].expand(-1, 2), torch.stack([-low, high], 1), "amax")
        sums[:, :2].index_add_(0, rows, torch.stack([norm.square(), nonfinite], 1))
    if shared:
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
    for owners, matrix in stacks(samples):
        rows = torch.tensor(owners, device=device)
        sums[rows, 2:] = _count(matrix, extremes[rows].to(matrix.device)).to(device)
    if shared:
        distributed.all_reduce(sums)
    return torch.cat([extremes, sums], dim=1).cpu().numpy()


def _sample(tensor: Tensor, backend: Backend) -> Tensor:
    """This rank's share of the elements that stand for a tensor in a histogram, however it is sharded."""
    part = backend.local(tensor)
    if tensor.numel() <= SAMPLE_SIZE:
        return part
    return part.reshape(-1).index_select(0, _positions(tensor.shape, part.device, backend.layout(tensor)))


@lru_cache(maxsize=32)
def _positions(shape: torch.Size, device: torch.device, layout: Layout | None) -> Tensor:
    # One random element from each of many equal runs. A fixed stride could hit one column of a matrix only.
    bounds = np.arange(SAMPLE_SIZE + 1, dtype=np.int64) * shape.numel() // SAMPLE_SIZE
    positions = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    return torch.from_numpy(layout.local_positions(shape, positions) if layout else positions).to(device)


def _reduce(parts: Iterable[tuple[int, Tensor]]) -> Iterator[tuple[list[int], Tensor]]:
    """Yield table rows, each with a column of minimum, maximum, norm and zero for a piece of its tensor."""
    small = []
    for row, part in parts:
        if part.numel() <= SAMPLE_SIZE:
            small.append((row, part))
            continue
        flat = part.reshape(-1)
        end = len(flat) - len(flat) % _RUN
        if end < len(flat):
            small.append((row, flat[end:].clone()))
        blocks = map(_widen, flat[:end].view(-1, _RUN).split(block_size(flat) // _RUN))
        lows, highs, norms = zip(*((*b.aminmax(), vector_norm(b, dim=1)) for b in blocks), strict=True)
        low, high = torch.stack(lows + highs).double().aminmax()
        norm = vector_norm(torch.cat(norms), dtype=torch.float64)
        yield [row], torch.stack([low, high, norm, torch.zeros_like(norm)])[:, None]
    for rows, matrix in stacks(small):
        matrix = _widen(matrix)
        norm = matrix.square().sum(1).double().sqrt()
        yield rows, torch.stack([matrix.amin(1), matrix.amax(1), norm, torch.zeros_like(norm)])


def _reduce_carefully(parts: Iterable[tuple[int, Tensor]]) -> Iterator[tuple[list[int], Tensor]]:
    """As `_reduce`, but in float64, with the extremes of the finite elements and a count of the others."""
    for row, part in parts:
        for block in part.reshape(-1).split(block_size(part)) if part.numel() else ():
            wide = block.double()
            low = wide.nan_to_num(math.inf, math.inf, math.inf).amin()
            high = wide.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
            nonfinite = (~wide.isfinite()).sum(dtype=torch.float64)
            yield [row], torch.stack([low, high, vector_norm(wide), nonfinite])[:, None]


def _count(matrix: Tensor, extremes: Tensor) -> Tensor:
    """A histogram for each row. Unlike `histc`, this needs no range on the host, and is deterministic."""
    low = -extremes[:, :1]
    width = extremes.sum(1, keepdim=True)
    scaled = matrix.double().sub_(low).mul_(BINS).div_(width.where(width > 0, 1))
    # What is not finite lands in a first bin, which is dropped.
    bins = scaled.nan_to_num_(-1, -1, -1).clamp_(-1, BINS - 1).long().add_(1)
    counts = scaled.new_zeros(len(matrix), BINS + 1)
    return counts.scatter_add_(1, bins, scaled.new_ones(()).expand_as(bins))[:, 1:]


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
