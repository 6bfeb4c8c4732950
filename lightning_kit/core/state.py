"""State dicts: renaming their keys, and checking them against a module."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_kit.core.content import address, is_dense
from lightning_kit.core.internals import loaded_entries, loads_its_own_way, removed_children
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import clean_key, join
from lightning_kit.core.quantized import load_scales, pop_scales
from lightning_kit.errors import CheckpointError

State = dict[str, Any]


def renamed(state: Mapping[str, Any], rename: Callable[[str], str | None]) -> State:
    """Rename the keys, or drop those renamed to None. Modules' versions, which loading reads, follow."""
    result = OrderedDict((new, value) for key, value in state.items() if (new := rename(key)) is not None)
    if versions := getattr(state, "_metadata", None):
        vars(result)["_metadata"] = OrderedDict(
            (new, version) for prefix, version in versions.items() if (new := rename(prefix)) is not None
        )
    return result


def canonical(state: Mapping[str, Any]) -> State:
    """With the keys that the kit works with: those that no compiler and no engine has added to."""
    return renamed(state, clean_key)


def entries_of(model: nn.Module | None) -> State:
    """A model's own parameters and buffers, under canonical keys."""
    return {} if model is None else canonical(model.state_dict(keep_vars=True))


def add_tied(state: State, tied: State) -> None:
    """Give each key that `state` lacks the value of a key with which it shares its memory in `tied`."""
    stored = {address(value): state[key] for key, value in tied.items() if key in state and is_dense(value)}
    state.update({k: stored[address(v)] for k, v in tied.items() if k not in state and address(v) in stored})


def spelled_as(module: nn.Module, state: Mapping[str, Any]) -> State:
    """Spell the keys as the module does: with `_orig_mod.` wherever it is compiled, and nowhere else."""
    own = module.state_dict()
    spelling = {clean_key(key): key for key in [*getattr(own, "_metadata", ()), *own]}
    return renamed(state, lambda key: spelling.get(clean_key(key), key))


def loadable(module: nn.Module, state: Mapping[str, Any], source: str, *, strict: bool) -> State:
    """As `spelled_as`, but refuse now what `load_state_dict` would refuse after overwriting weights.

    The load must follow: 4-bit layers, which cannot load their scales, get them here.
    """
    state = spelled_as(module, state)
    scales = pop_scales(module, state)
    if getattr(module.load_state_dict, "__func__", None) is nn.Module.load_state_dict:
        _check(module, state, source, strict=strict)
    load_scales(module, scales)
    return state


def _check(module: nn.Module, state: State, source: str, *, strict: bool) -> None:
    parts = dict(module.named_modules(remove_duplicate=False))
    # These parts may accept what looks wrong from outside, so they are left to judge for themselves.
    exempt = (
        *(join(prefix, "") for prefix, part in parts.items() if loads_its_own_way(part)),
        *(join(prefix, f"{name}.") for prefix, part in parts.items() for name in removed_children(part)),
    )
    read = {join(prefix, n): t for prefix, part in parts.items() for n, t in loaded_entries(part).items()}
    own, saved = (
        {key: _shape(value) for key, value in entries.items() if not key.startswith(exempt)}
        for entries in (read, state)
    )
    faults = {
        "not in the file": [
            k for k in own if strict and k not in saved and not k.endswith("batches_tracked")
        ],
        "not in the module": [key for key in saved if strict and key not in own],
        "of another shape": [
            f"{key} is {saved[key]}, not {shape}"
            for key, shape in own.items()
            if shape and saved.get(key) not in (None, shape)
        ],
    }
    if found := [f"{len(keys)} {fault} ({first_names(keys)})" for fault, keys in faults.items() if keys]:
        raise CheckpointError(
            f"{source} does not fit this {type(module).__name__}. Tensors: {'; '.join(found)}. "
            "Build the model as it was when the file was saved, or set `strict_loading = False` on it to "
            "skip unmatched names."
        )


def _shape(value: Any) -> list[int] | None:
    has_one = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_nested
    return list(value.shape) if has_one else None
