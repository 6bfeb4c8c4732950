"""Putting omitted tensors back: from the module if the digest matches, else from the base file."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import digest, dtype_name, is_dense_or_dtensor
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key, named_parameters
from lightning_kit.core.parallel_keys import parallel_parts, with_parallel
from lightning_kit.core.quantized import weight_key
from lightning_kit.core.state import State, renamed
from lightning_kit.errors import BaseMismatchError
from lightning_kit.frozen.base import BaseSection, Omitted, large_entries
from lightning_kit.frozen.base_file import BaseFiles, places
from lightning_kit.io.storage import PathLike, exists
from lightning_kit.trainer.backends import Backend, backend_of

_PRECISIONS = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}


def restore_frozen(
    state: State,
    section: BaseSection,
    path: PathLike,
    module: nn.Module | None = None,
    *,
    on_mismatch: str = "error",
    extra_folder: str | None = None,
    files: BaseFiles | None = None,
) -> None:
    """Add the omitted entries to `state`, or refuse. The module is only read."""
    if not section.tensors:
        return
    backend = Backend() if module is None else backend_of(module)
    own = {} if module is None else renamed(backend.state_dict(module), clean_key)
    find_in_module = _finder(own, backend, {record.dtype for record in section.tensors.values()})
    missing = {}
    for key, record in section.tensors.items():
        value = find_in_module(key, record)
        if value is None:
            missing[key] = record
        else:
            state[key] = value

    layers = defaultdict(list)
    for key, value in own.items():
        layers[_layer(key)].append(value)
    usable = {}
    for key, record in missing.items():
        # Another shape under the same name is for a load hook to mend, or the architecture check to refuse.
        is_named = key in own and on_mismatch == "error"
        takers = [own[key]] if key in own else layers.get(_layer(key), [])
        if not takers or any(_can_take(value, record, any_shape=is_named) for value in takers):
            usable[key] = record.digest
    for place in places(section, path, extra_folder):
        if wanted := {found for key, found in usable.items() if key in missing}:
            stored = dict((files or BaseFiles()).read(place, sorted(wanted)))
            for key in [key for key in missing if usable.get(key) in stored]:
                state[key] = stored[missing.pop(key).digest]

    if not missing:
        return
    cause = _cause(section, list(missing), own, path)
    is_unwanted = not getattr(module, "strict_loading", True) and not missing.keys() & own.keys()
    if module is None or not (on_mismatch == "warn" or is_unwanted):
        raise BaseMismatchError(f"{cause} {_remedy(section, path, extra_folder, module)}")
    warn(f"{cause} Going on with the module's own frozen weights.")
    _take_own_layers(state, {_layer(key) for key in missing} & layers.keys(), own, module)


def _finder(own: State, backend: Backend, dtypes: set[str | None]) -> Callable[[str, Omitted], Any]:
    # Under bf16-true a file is saved after the cast and loaded before it, so tensors are compared as saved.
    @functools.cache
    def digest_of(key: str, dtype: str | None) -> str:
        return digest(backend.full_tensor(_cast(own[key], dtype)))

    @functools.cache
    def keys_by_digest(dtype: str | None) -> dict[str, str]:
        return {digest_of(key, dtype): key for key in large_entries(own)}

    # Gathers come first, as ranks whose buffers differ would search in different ways.
    for key, dtype in itertools.product(large_entries(own), sorted(dtypes, key=str)):
        if backend.layout(own[key]):
            digest_of(key, dtype)

    def find(key: str, record: Omitted) -> Any:
        if key in own and digest_of(key, record.dtype) == record.digest:
            return _cast(own[key], record.dtype)
        # A hook may have renamed it. It is copied, since the load may overwrite the original first.
        other = keys_by_digest(record.dtype).get(record.digest)
        return None if other is None else deepcopy(_cast(own[other], record.dtype))

    return find


def _cast(value: Any, dtype: str | None) -> Any:
    castable = is_dense_or_dtensor(value) and value.dtype in _PRECISIONS.values()
    return value.to(_PRECISIONS[dtype]) if castable and dtype in _PRECISIONS else value


def _can_take(value: Any, record: Omitted, *, any_shape: bool) -> bool:
    """False for a quantised copy of the tensor, which `load_state_dict` would fill with truncated numbers."""
    if record.dtype is None or nn.parameter.is_lazy(value):
        return True
    if not isinstance(value, Tensor) or not (any_shape or list(value.shape) == record.shape):
        return False
    dtypes = {dtype_name(value), record.dtype}
    return len(dtypes) == 1 or dtypes <= _PRECISIONS.keys()


def _layer(key: str) -> str:
    key = weight_key(key)
    return key[: key.rfind(".") + 1]


def _take_own_layers(state: State, layers: set[str], own: State, module: nn.Module) -> None:
    """Use the module's frozen entries for these layers. A quantised layer has other keys than the file."""
    parts = parallel_parts(module)
    trainable = {with_parallel(name, parts) for name, p in named_parameters(module) if p.requires_grad}
    # Codes mean nothing beside the scales of other codes.
    quantized = {_layer(key) for key, value in own.items() if weight_key(key) != key or _is_codes(value)}
    for key in [key for key in state if _layer(key) in layers and key not in trainable]:
        if key not in own or _layer(key) in quantized:
            del state[key]
    prefixes = tuple(layers)
    versions = getattr(own, "_metadata", {})
    getattr(state, "_metadata", {}).update(
        {name: v for name, v in versions.items() if f"{name}.".startswith(prefixes)}
    )
    for key, value in own.items():
        if key not in state and (
            _layer(key) in layers or (key.startswith(prefixes) and key not in trainable)
        ):
            state[key] = value


def _is_codes(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and value.dtype not in _PRECISIONS.values()


def _cause(section: BaseSection, missing: list[str], own: State, path: PathLike) -> str:
    name, count = os.path.basename(path), f"{len(missing)} of {len(section.tensors)}"
    if not own:
        return f"{name} leaves out frozen weights, and {count} cannot be had ({first_names(missing)})."
    absent = [key for key in missing if key not in own]
    extra = f" The module has no {first_names(absent)}." if absent else ""
    differing = f"{count} tensors differ ({first_names(missing)})"
    return f"{name} was trained on different frozen weights: {differing}.{extra}"


def _remedy(section: BaseSection, path: PathLike, extra_folder: str | None, module: nn.Module | None) -> str:
    if found := next(filter(exists, places(section, path, extra_folder)), None):
        from_file = f"restore {found}, which is damaged or does not fit this module"
    elif section.file:
        from_file = f"put {section.file} back beside the checkpoint"
    else:
        from_file = "save with save_base=True next time: this run wrote no base file"
    if module is None:
        return f"Load it into the model with load_weights, or {from_file}."
    return (
        f"Build the model from the same pretrained weights, or {from_file}. "
        "For a cast or quantised copy of the base, pass on_base_mismatch='warn'."
    )
