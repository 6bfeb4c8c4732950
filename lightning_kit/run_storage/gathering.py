"""Keeping the base where it lies while Lightning collects a sharded model's checkpoint.

The strategies would gather all of it for a file, or copy it to the host for a folder, only for it to be left
out. So the large frozen entries stay split until it is known which of them the checkpoint keeps.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_kit.checkpoint.model_state import derived_entries
from lightning_kit.core.names import named_tensors
from lightning_kit.core.state import State
from lightning_kit.frozen.base import large_entries
from lightning_kit.run_storage.files import Storage
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.backends.flat import FlatShard
from lightning_kit.trainer.lightning import callbacks_of
from lightning_kit.trainer.ranks import all_gather, over_ranks
from lightning_kit.trainer.wrapping import Original, around, wrapping

_LIBRARIES = ("pytorch_lightning.", "lightning.pytorch.", "lightning_kit.")


def state_dict_in_place(storage: Storage) -> AbstractContextManager[None]:
    """Inside the block, the strategy's state dict has the large frozen entries as they lie in the module."""
    trainer = storage.trainer
    # A callback may be on one rank alone.
    if not over_ranks(trainer, int(_is_plain(trainer, storage.backend)), "min"):
        return nullcontext()
    return wrapping([trainer.strategy], "lightning_module_state_dict", around(partial(_state_dict, storage)))


def optimizer_state_without_base(storage: Storage) -> AbstractContextManager[None]:
    """FSDP gathers each kind of state in a buffer of its whole unit's size, frozen parameters included."""
    strategy = storage.trainer.strategy
    if _is_users(strategy, "optimizer_state"):
        return nullcontext()
    return wrapping([strategy], "optimizer_state", partial(_optimizer_state, strategy.model, storage.backend))


def _is_users(owner: object, name: str) -> bool:
    method = getattr(owner, name, None)
    return method is not None and not (getattr(method, "__module__", None) or "").startswith(_LIBRARIES)


def _is_plain(trainer: pl.Trainer, backend: Backend) -> bool:
    """Whether no code of the user's takes part in the state dict. It would expect what Lightning gives."""
    module = trainer.lightning_module
    hooked = [module, trainer.precision_plugin, *callbacks_of(trainer, object)]
    return not (
        any(_is_users(each, name) for each in hooked for name in ("on_save_checkpoint", "describe"))
        or _is_users(trainer.strategy, "lightning_module_state_dict")
        or derived_entries(module, backend)
    )


def _state_dict(storage: Storage, original: Original) -> Any:
    module = storage.trainer.lightning_module
    backend = storage.backend
    state = backend.state_dict(module)
    tensors = named_tensors(module)
    frozen = large_entries({k: v for k, v in state.items() if k in tensors and not tensors[k].requires_grad})
    in_place = {key for key, value in frozen.items() if backend.layout(value)}
    if not in_place:
        return original()
    dtypes = backend.saved_dtypes()
    for key, value in state.items():
        if isinstance(value, Tensor) and key not in in_place:
            state[key] = storage.stored(value)
            if state[key] is value:  # Nothing was gathered, so it is still the module's memory.
                state[key] = value.to("cpu", dtypes.get(id(tensors.get(key))), copy=True)
    return state


def _optimizer_state(
    model: Any, backend: Backend, original: Original, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {id(parameter): number for number, parameter in enumerate(model.parameters())}
    if args or kwargs or all(each.requires_grad for each in model.parameters()):
        return original(optimizer, *args, **kwargs)
    saved = optimizer.state_dict()
    own = {i: _outline(each, backend.local(parameters[i])) for i, each in saved.get("state", {}).items()}
    outlines: list[Any] = all_gather(own)
    # A rank with no part of a parameter has no state for it.
    merged = {index: each for outline in outlines for index, each in outline.items() if each != {}}
    is_known = set(saved) == {"state", "param_groups"} and all(id(each) in numbers for each in parameters)
    if not (is_known and all(map(backend.layout, parameters))) or any(None in o.values() for o in outlines):
        return original(optimizer)

    def whole(index: int, name: str, dtype: torch.dtype) -> Tensor:
        part = saved["state"].get(index, {}).get(name)
        part = torch.zeros_like(backend.local(parameters[index]), dtype=dtype) if part is None else part
        layout: Any = backend.layout(parameters[index])
        # FSDP saves and loads the state of a channels_last weight as if that were row-major.
        return backend.gathered(FlatShard(part, layout._replace(order=None)))

    state = {
        numbers[id(parameters[index])]: {
            name: whole(index, name, value) if isinstance(value, torch.dtype) else value
            for name, value in merged[index].items()
        }
        for index in sorted(merged)
    }
    groups = [
        {**group, "params": sorted(numbers[id(parameters[index])] for index in group["params"])}
        for group in saved["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def _outline(state: State, part: Tensor) -> State | None:
    """A parameter's state, with dtypes for the tensors that are laid out as it is. None if it has others."""
    outline: State = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == part.shape:
            outline[name] = value.dtype
        elif isinstance(value, Tensor) and not value.dim():
            outline[name] = value.cpu()
        elif isinstance(value, int | float | None):
            outline[name] = value
        else:
            return None
    return outline if part.numel() else {}
