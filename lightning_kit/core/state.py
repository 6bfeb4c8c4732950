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
    result = _with_keys(state, rename)
    if versions := getattr(state, "_metadata", None):
        vars(result)["_metadata"] = _with_keys(versions, rename)
    return result


def _with_keys(entries: Mapping[str, Any], rename: Callable[[str], str | None]) -> State:
    pairs = ((rename(key), value) for key, value in entries.items())
    return OrderedDict((key, value) for key, value in pairs if key is not None)


def canonical(state: Mapping[str, Any]) -> State:
    """With the keys that the kit works with: those that no compiler and no engine has added to."""
    return renamed(state, clean_key)


def own_entries(model: nn.Module | None) -> State:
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
    own: State = {}
    # These layers may accept what looks wrong from outside, so they are left to judge for themselves.
    prefixes = []
    for prefix, layer in module.named_modules(remove_duplicate=False):
        own.update({join(prefix, name): tensor for name, tensor in loaded_entries(layer).items()})
        prefixes += [join(prefix, f"{name}.") for name in removed_children(layer)]
        if loads_its_own_way(layer):
            prefixes.append(join(prefix, ""))
    exempt = tuple(prefixes)
    own = {key: tensor for key, tensor in own.items() if not key.startswith(exempt)}
    saved = {key: value for key, value in state.items() if not key.startswith(exempt)}
    # BatchNorm fills in its counter by itself.
    own = {key: tensor for key, tensor in own.items() if key in saved or not key.endswith("batches_tracked")}
    if found := misfits(own, saved, "the module", strict=strict):
        raise CheckpointError(
            f"{source} does not fit this {type(module).__name__}. Tensors: {found}. "
            "Build the model as it was when the file was saved, or set `strict_loading = False` on it to "
            "skip unmatched names."
        )


def misfits(own: State, saved: State, owner: str, *, strict: bool = True) -> str:
    """How a file's entries differ from those of their `owner`, in words. Empty if they fit."""
    shapes = {key: (_shape(saved[key]), _shape(own[key])) for key in own if key in saved}
    faults = {
        "not in the file": [key for key in own if strict and key not in saved],
        f"not in {owner}": [key for key in saved if strict and key not in own],
        "of another shape": [
            f"{key} is {found}, not {wanted}"
            for key, (found, wanted) in shapes.items()
            if wanted and found not in (None, wanted)
        ],
    }
    return "; ".join(f"{len(keys)} {fault} ({first_names(keys)})" for fault, keys in faults.items() if keys)


def _shape(value: Any) -> list[int] | None:
    has_one = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_nested
    return list(value.shape) if has_one else None
