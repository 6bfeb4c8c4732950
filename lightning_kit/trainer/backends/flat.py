"""What FSDP's first version and DeepSpeed share: a rank's part is one stretch of a tensor's elements."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, distributed, nn

from lightning_kit.core.state import State, own_entries
from lightning_kit.trainer.backends.replicated import Backend, check_shape

_KEEP_THE_LAYOUT = {"alias", "clone", "detach", "to", "_to_copy"}


class FlatLayout(NamedTuple):
    """This rank has the elements from `start` to `stop`, which may be none. The `group` has them all."""

    shape: torch.Size
    start: int
    stop: int
    group: Any
    order: tuple[int, ...] | None = None  # of the dimensions in memory, as channels_last has it, or row-major

    def local_positions(self, shape: torch.Size, positions: Any) -> Any:
        if self.order:
            indices = np.unravel_index(positions, shape)
            positions = np.ravel_multi_index([indices[d] for d in self.order], [shape[d] for d in self.order])
        return positions[(positions >= self.start) & (positions < self.stop)] - self.start

    def cut(self, tensor: Tensor) -> Tensor:
        check_shape(tensor, self.shape)
        tensor = tensor.detach().permute(self.order) if self.order else tensor.detach()
        return tensor.reshape(-1)[self.start : self.stop]

    def gather(self, part: Tensor) -> Tensor:
        full = torch.zeros(self.shape.numel(), dtype=part.dtype, device=_device_of(self.group))
        full[self.start : self.stop] = part
        # A sum needs no table of the others' stretches. One of bytes is exact, even for -0.0 and NaN.
        distributed.all_reduce(full.view(torch.uint8), group=self.group)
        return shaped(full, self.shape, self.order)


def shaped(flat: Tensor, shape: Sequence[int], order: Sequence[int] | None) -> Tensor:
    """The row-major tensor whose elements lie in `flat` with the dimensions in this order."""
    if not order:
        return flat.view(tuple(shape))
    return flat.view([shape[d] for d in order]).permute(np.argsort(order).tolist()).contiguous()


class FlatShard(Tensor):
    """What a DTensor is to a mesh: it has the whole tensor's shape, and holds this rank's part."""

    part: Tensor
    flat_layout: FlatLayout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, part: Tensor, layout: FlatLayout) -> Self:
        shard = Tensor._make_wrapper_subclass(cls, layout.shape, dtype=part.dtype, device=part.device)
        shard.part = part
        shard.flat_layout = layout
        return shard

    def to_local(self) -> Tensor:
        return self.part

    def __tensor_flatten__(self) -> tuple[list[str], FlatLayout]:
        return ["part"], self.flat_layout

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard({self.part}, {self.flat_layout})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket.__name__ not in _KEEP_THE_LAYOUT:
            raise NotImplementedError(f"{func} needs the whole tensor, and this rank holds a part of it.")
        return cls(func(args[0].part, *args[1:], **(kwargs or {})), args[0].flat_layout)


class FlatBackend(Backend):
    """A subclass says where a parameter's part lies. Buffers are whole on every rank."""

    hides_weights = True

    def _layout_of(self, parameter: Any) -> FlatLayout | None:
        raise NotImplementedError

    def _part_of(self, parameter: Any, layout: FlatLayout) -> Tensor:
        raise NotImplementedError

    def layout(self, model_tensor: Any) -> FlatLayout | None:
        if isinstance(model_tensor, FlatShard):
            return model_tensor.flat_layout
        return self._layout_of(model_tensor) if isinstance(model_tensor, nn.Parameter) else None

    def shape(self, model_tensor: Tensor) -> torch.Size:
        return (self.layout(model_tensor) or model_tensor).shape

    def local(self, model_tensor: Tensor) -> Tensor:
        if isinstance(model_tensor, FlatShard):
            return model_tensor.part
        return self._part_of(model_tensor, layout) if (layout := self.layout(model_tensor)) else model_tensor

    def owns(self, model_tensor: Tensor) -> bool:
        layout = self.layout(model_tensor)
        return 0 in (
            distributed.get_process_group_ranks(layout.group) if layout else [distributed.get_rank()]
        )

    def reduction_device(self, model_tensors: Iterable[Tensor]) -> torch.device | None:
        return _device_of(None) if any(map(self.layout, model_tensors)) else None

    def on_any_rank(self, verdict: bool) -> bool:
        votes = torch.tensor(int(verdict), device=_device_of(None))
        distributed.all_reduce(votes)
        return bool(votes)

    def full_tensor(self, value: Any) -> Any:
        return layout.gather(self.local(value)) if (layout := self.layout(value)) else value

    def own_part(self, tensor: Tensor, model_tensor: Any) -> Tensor:
        if isinstance(tensor, FlatShard):
            return tensor.part
        return layout.cut(tensor) if (layout := self.layout(model_tensor)) else tensor

    def as_dtensor(self, part: Tensor, model_tensor: Any) -> Tensor:
        return FlatShard(part, layout) if (layout := self.layout(model_tensor)) else part

    def whole_view(self, model_tensor: Tensor) -> Tensor:
        return self.as_dtensor(self.master(model_tensor).detach(), model_tensor)

    def state_dict(self, module: nn.Module) -> State:
        with self.parts_as_state(module):
            state = own_entries(module)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = self.as_dtensor(self.local(value).detach(), value)
        return state

    def sharded_state(self, module: nn.Module, state: State) -> State:
        """An engine's own load takes whole tensors, also for the entries that came from the module."""
        state.update(
            {key: self.full_tensor(each) for key, each in state.items() if isinstance(each, FlatShard)}
        )
        return state


def _device_of(group: Any) -> torch.device:
    """Where a group communicates. A part may rest on the host, which NCCL cannot reach."""
    accelerator = (
        None if distributed.get_backend(group) == "gloo" else torch.accelerator.current_accelerator()
    )
    return accelerator or torch.device("cpu")
