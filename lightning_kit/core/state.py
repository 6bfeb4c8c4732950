"""State dicts: taking them, renaming their keys, and checking them against a module."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_kit.core.internals import loads_its_own_way
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import clean_key, named_parameters, unwrap_model
from lightning_kit.errors import CheckpointError

State = dict[str, Any]


def get_state_dict(model: nn.Module, drop_untrained_params: bool = True) -> State:
    """Return the model's state dict with no wrapper prefixes and, by default, no frozen parameters.

    A frozen parameter goes under all its tied names. Buffers stay.
    """
    model = unwrap_model(model)
    frozen = {name for name, p in named_parameters(model) if drop_untrained_params and not p.requires_grad}
    return renamed(model.state_dict(), lambda key: None if clean_key(key) in frozen else clean_key(key))


def renamed(state: Mapping[str, Any], rename: Callable[[str], str | None]) -> State:
    """Rename the keys, or drop those renamed to None. Modules' versions, which loading reads, follow."""
    result = OrderedDict((new, value) for key, value in state.items() if (new := rename(key)) is not None)
    if versions := getattr(state, "_metadata", None):
        vars(result)["_metadata"] = OrderedDict(
            (new, version) for prefix, version in versions.items() if (new := rename(prefix)) is not None
        )
    return result


def fitted_to(module: nn.Module, state: Mapping[str, Any]) -> State:
    """Spell the keys as the module does: with `_orig_mod.` wherever it is compiled, and nowhere else."""
    own = module.state_dict()
    spelling = {clean_key(key): key for key in [*getattr(own, "_metadata", ()), *own]}
    return renamed(state, lambda key: spelling.get(clean_key(key), key))


def loadable(module: nn.Module, state: Mapping[str, Any], source: str, *, strict: bool) -> State:
    """As `fitted_to`, but refuse now what `load_state_dict` would refuse after overwriting weights."""
    state = fitted_to(module, state)
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        return state
    # These parts may accept what looks wrong from outside, so they are left to judge for themselves.
    exempt = tuple(
        f"{prefix}." if prefix else ""
        for prefix, part in module.named_modules(remove_duplicate=False)
        if loads_its_own_way(part)
    )
    own, saved = (
        {key: _shape(value) for key, value in entries.items() if not key.startswith(exempt)}
        for entries in (module.state_dict(), state)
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
    return state


def _shape(value: Any) -> list[int] | None:
    has_one = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_nested
    return list(value.shape) if has_one else None
