"""Tensors that are split over ranks (FSDP2, tensor parallel). Plain tensors pass through unchanged."""

from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    # Duck-typed, because importing DTensor costs every single-process user half a second.
    return hasattr(type(tensor), "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    with torch.no_grad():
        part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Any:
    """The whole of a tensor. For a sharded one this is a collective: every rank must call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """A sharded tensor whole, on rank zero's CPU; the other ranks take part and get an empty one."""
    if not is_sharded(tensor):
        return tensor
    full: Tensor = whole(tensor)
    return full.cpu() if torch.distributed.get_rank() == 0 else torch.empty(0)


def like(part: Tensor, model_tensor: Any) -> Tensor:
    """Treat `part` as this rank's part of a tensor that is laid out as `model_tensor` is."""
    if not is_sharded(model_tensor):
        return part
    sharded: Tensor = type(model_tensor).from_local(
        part.to(model_tensor.device),
        model_tensor.device_mesh,
        model_tensor.placements,
        shape=model_tensor.shape,
        stride=model_tensor.stride(),
    )
    return sharded


def own_part(tensor: Tensor, model_tensor: Any) -> Tensor:
    """Cut this rank's part out of a whole tensor, without communication."""
    if is_sharded(model_tensor) and not is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = model_tensor.device_mesh, model_tensor.placements
        tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    return local(tensor)


def own_class(instance: object) -> type:
    """`fully_shard` swaps a module's class for a subclass. Return the class that it had before."""
    return next(k for k in type(instance).__mro__ if all(base.__name__ != "FSDPModule" for base in k.__mro__))


def reshard(model: nn.Module) -> None:
    """Make FSDP2 show its shards. After a forward without a backward it holds gathered copies instead."""
    for module in model.modules():
        if method := getattr(type(module), "reshard", None):
            method(module)
