"""Reading many tensors with few calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")

# Up to this many elements, a call costs more than a copy. So tensors of one shape are stacked.
SMALL = 4096


@contextmanager
def reading() -> Iterator[None]:
    """A CPU's autocast would refuse to join tensors of the other 16-bit dtype."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def stacks(parts: Iterable[tuple[K, Tensor]]) -> Iterator[tuple[list[K], Tensor]]:
    """Copy like tensors into the rows of matrices of about a block, and yield each with its rows' keys."""
    groups: dict[object, list[tuple[K, Tensor]]] = defaultdict(list)
    for key, part in parts:
        groups[part.shape, part.dtype, part.device].append((key, part))
    for group in groups.values():
        if size := group[0][1].numel():
            height = max(1, block_size(group[0][1]) // size)
            for start in range(0, len(group), height):
                keys, tensors = zip(*group[start : start + height], strict=True)
                matrix = torch.cat(tensors) if tensors[0].dim() else torch.stack(tensors)
                yield list(keys), matrix.reshape(len(keys), -1)


def block_size(tensor: Tensor) -> int:
    """A block fits a CPU's cache. On an accelerator it keeps launches few, and scratch memory bounded."""
    return 2**19 if tensor.is_cpu else 2**23


@reading()
def squared_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The sum of all squares, as a float32 scalar on `device`, without waiting for it.

    It is NaN if and only if an element is. It is inf if an element is, but also if the sum overflows.
    """
    alike: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        values = tensor if tensor.layout is torch.strided else tensor.to_sparse().coalesce().values()
        alike[values.shape, values.device, values.dtype].append(values)
    groups: dict[Any, list[Tensor]] = defaultdict(list)
    for (shape, *kind), group in alike.items():
        is_stacked = len(group) > 1 and shape.numel() <= SMALL
        groups[tuple(kind)] += [torch.cat(group) if shape else torch.stack(group)] if is_stacked else group
    total = torch.zeros((), dtype=torch.float32, device=device)
    for (place, dtype), group in groups.items():
        if place.type == "cpu" and dtype is torch.float32:  # A norm would use one thread.
            squares = torch.stack([torch.dot(flat := each.reshape(-1), flat) for each in group])
        else:
            norms = torch._foreach_norm(group, 2, torch.float32 if dtype is torch.float16 else None)
            squares = torch.stack(norms).float().square()
        total += squares.sum().to(device)
    return total
