"""One read of many tensors, which shows whether all of them are finite."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# Up to this many elements, a call costs more than a copy. So tensors of one shape are stacked.
_SMALL = 4096


@torch.no_grad()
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
        is_stacked = len(group) > 1 and shape.numel() <= _SMALL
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
