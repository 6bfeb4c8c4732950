"""The elements of a large tensor that stand for it in a histogram: the same ones, however it is sharded."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kit.core.shards import is_sharded, local

SAMPLE_SIZE = 2**16


def sample(tensor: Any) -> Tensor:
    """This rank's share of `SAMPLE_SIZE` elements of the whole tensor, or of all if it has no more."""
    part = local(tensor)
    if tensor.numel() <= SAMPLE_SIZE:
        return part
    layout = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else ()
    return part.reshape(-1).index_select(0, _positions(tensor.shape, part.device, *layout))


@lru_cache(maxsize=32)
def _positions(shape: torch.Size, device: torch.device, mesh: Any = None, placements: Any = ()) -> Tensor:
    # One random element from each of many equal runs. A fixed stride could hit one column of a matrix only.
    bounds = np.arange(SAMPLE_SIZE + 1) * shape.numel() // SAMPLE_SIZE
    positions = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    if mesh is not None:
        held = [_held_indices(shape, dim, mesh, placements) for dim in range(len(shape))]
        indices = np.unravel_index(positions, shape)
        is_here = np.all([np.isin(*pair) for pair in zip(indices, held, strict=True)], axis=0)
        within = [np.searchsorted(own, index[is_here]) for index, own in zip(indices, held, strict=True)]
        positions = np.ravel_multi_index(within, [max(len(own), 1) for own in held])
    return torch.from_numpy(positions).to(device)


def _held_indices(shape: torch.Size, dim: int, mesh: Any, placements: Any) -> Any:
    """Which indices along `dim` this rank holds. Torch cuts a ruler as it cut the tensor."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    ruler = torch.arange(shape[dim]).view([-1 if other == dim else 1 for other in range(len(shape))])
    cuts = [cut if getattr(cut, "dim", None) == dim else Replicate() for cut in placements]
    return local(distribute_tensor(ruler, mesh, cuts, src_data_rank=None)).reshape(-1).cpu().numpy()
