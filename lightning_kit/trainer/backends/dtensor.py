"""Tensors that are split over ranks as DTensors: FSDP2 and tensor parallelism. Plain ones pass through."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, distributed, nn

from lightning_kit.core.content import is_dtensor
from lightning_kit.core.names import own_class
from lightning_kit.core.versions import cut_locally
from lightning_kit.errors import CheckpointError
from lightning_kit.trainer.backends.replicated import Backend, Layout, check_shape
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.wrapping import Original


def is_fully_sharded(module: object) -> bool:
    return hasattr(type(module), "reshard") and own_class(module) is not type(module)


def to_local(tensor: Any) -> Tensor:
    """The memory that a module's tensor itself shows."""
    if not is_dtensor(tensor):
        return cast(Tensor, tensor)
    with torch.no_grad():
        return cast(Tensor, tensor.to_local())


def _place(tensor: Any) -> list[tuple[Any, int]]:
    """Which part a DTensor holds. One from a file remembers the rank that saved it."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return [(placement, index) for placement, index in places if not placement.is_replicate()]


class _DTensorLayout(NamedTuple):
    mesh: Any
    placements: Any

    def local_positions(self, shape: torch.Size, positions: Any) -> Any:
        own = [self._own_indices(shape, dim) for dim in range(len(shape))]
        indices = np.unravel_index(positions, shape)
        is_here = np.all([np.isin(*pair) for pair in zip(indices, own, strict=True)], axis=0)
        within = [np.searchsorted(each, index[is_here]) for index, each in zip(indices, own, strict=True)]
        return np.ravel_multi_index(within, [max(len(each), 1) for each in own])

    def _own_indices(self, shape: torch.Size, dim: int) -> Any:
        """Which indices along `dim` this rank holds. Torch cuts a ruler as it cut the tensor."""
        from torch.distributed.tensor import Replicate

        ruler = torch.arange(shape[dim]).view([-1 if other == dim else 1 for other in range(len(shape))])
        cuts = [cut if getattr(cut, "dim", None) == dim else Replicate() for cut in self.placements]
        return cut_locally(ruler, self.mesh, cuts).to_local().cpu().numpy().ravel()


class DTensorBackend(Backend):
    def reshard(self, module: nn.Module) -> None:
        # After a forward without a backward, FSDP2 keeps the gathered copies.
        part: Any
        for part in filter(is_fully_sharded, module.modules()):
            part.reshard()

    def layout(self, model_tensor: Any) -> Layout | None:
        if not is_dtensor(model_tensor):
            return None
        return _DTensorLayout(model_tensor.device_mesh, model_tensor.placements)

    def local(self, model_tensor: Any) -> Tensor:
        return to_local(model_tensor)

    def owns(self, model_tensor: Any) -> bool:
        if not is_dtensor(model_tensor):
            return distributed.get_rank() == 0
        mesh = model_tensor.device_mesh
        places = zip(model_tensor.placements, mesh.get_coordinate(), strict=True)
        return 0 in mesh.mesh and not any(placement.is_replicate() and index for placement, index in places)

    def reduction_device(self, model_tensors: Iterable[Any]) -> torch.device | None:
        return next((torch.device(t.device_mesh.device_type) for t in model_tensors if is_dtensor(t)), None)

    def summed(self, gradient: Any) -> Tensor:
        is_partial = is_dtensor(gradient) and any(each.is_partial() for each in gradient.placements)
        total: Tensor = self.full_tensor(gradient) if is_partial else gradient
        return total

    def full_tensor(self, value: Any) -> Any:
        if not is_dtensor(value):
            return value
        # After a fit and under CPU offload, the shards rest on the host, where NCCL cannot gather them.
        return value.detach().to(self.reduction_device([value])).full_tensor()

    def own_part(self, tensor: Any, model_tensor: Any) -> Tensor:
        if is_dtensor(model_tensor):
            check_shape(tensor, model_tensor.shape)
            mesh = model_tensor.device_mesh
            placements = model_tensor.placements
            if not is_dtensor(tensor):
                tensor = cut_locally(tensor, mesh, placements)
            elif _place(tensor) != _place(model_tensor):
                raise CheckpointError(
                    "The file holds another rank's part of a tensor, and not the whole. Load each rank's own "
                    "file, or save again with save_model_checkpoint on every rank."
                )
        return self.local(tensor)

    def as_dtensor(self, part: Tensor, model_tensor: Any) -> Tensor:
        if not is_dtensor(model_tensor):
            return part
        # `from_local` moves all but a meta tensor to the mesh's device, where an average may not fit.
        outline = type(model_tensor).from_local(
            part.to("meta"),
            model_tensor.device_mesh,
            model_tensor.placements,
            shape=model_tensor.shape,
            stride=model_tensor.stride(),
        )
        sharded: Tensor = type(model_tensor)(part.detach(), private(outline, "_spec"), requires_grad=False)
        return sharded

    def sharded_state(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        for key, own in module.state_dict().items():
            if is_dtensor(own) and isinstance(state.get(key), Tensor):
                state[key] = self.as_dtensor(self.own_part(state[key], own), own)
        return state


class ModelParallelBackend(DTensorBackend):
    """DTensors under ModelParallelStrategy, which saves and loads through torch.distributed.checkpoint."""

    def __init__(self, strategy: object) -> None:
        super().__init__(strategy)
        is_sharded = private(strategy, "_save_distributed_checkpoint")
        self.saves_as = "sharded folder" if is_sharded else "gathered file"

    def load(self, trainer: Any, original: Original, checkpoint: dict[str, Any], *, strict: bool) -> None:
        """The strategy's own method is empty: it leaves the weights and the optimizers to its read."""
        module = trainer.lightning_module
        module.load_state_dict(self.sharded_state(module, checkpoint["state_dict"]), strict=strict)
        if trainer.state.fn != "fit":
            return
        for optimizer, saved in zip(trainer.optimizers, checkpoint.get("optimizer_states", ()), strict=False):
            _sort_as(optimizer, saved["param_groups"], module)
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for key, parameter in zip(keys, parameters, strict=False):
                for name, value in saved["state"].get(key, {}).items():
                    if isinstance(value, Tensor) and value.shape == parameter.shape and value.dim():
                        part = self.own_part(value, parameter).clone()
                        saved["state"][key][name] = self.as_dtensor(part, parameter)
            optimizer.load_state_dict(saved)


def _sort_as(optimizer: Any, saved_groups: list[dict[str, Any]], module: nn.Module) -> None:
    """The strategy's file numbers parameters in the module's order, but a load pairs them by position."""
    numbers = {id(parameter): number for number, parameter in enumerate(module.parameters())}
    groups = [[numbers.get(id(each), -1) for each in group["params"]] for group in optimizer.param_groups]
    if list(map(sorted, groups)) == [group["params"] for group in saved_groups]:
        for saved, group in zip(saved_groups, groups, strict=True):
            saved["params"] = group
