"""Putting omitted tensors back: from the module if the digest matches, else from the base file."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import digest, dtype_name, is_dense_or_dtensor
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import named_parameters
from lightning_kit.core.parallel_keys import parallel_parts, with_parallel
from lightning_kit.core.quantized import weight_key
from lightning_kit.core.state import State
from lightning_kit.errors import BaseMismatchError
from lightning_kit.frozen.base import BaseSection, Omitted, large_entries
from lightning_kit.frozen.base_file import BaseFiles, base_paths
from lightning_kit.io.storage import PathLike, exists
from lightning_kit.trainer.backends import Backend, backend_of

_PRECISIONS = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}


@dataclass(frozen=True)
class BaseOptions:
    """How a load treats the base."""

    on_mismatch: str = "error"
    extra_folder: str | None = None  # to look in, besides those that the checkpoint names
    files: BaseFiles = field(default_factory=BaseFiles)
    will_omit: bool = False  # The run's checkpoints will leave the base out, even if this one has it.


def restore_frozen(
    state: State,
    section: BaseSection,
    path: PathLike,
    module: nn.Module | None = None,
    options: BaseOptions | None = None,
    known: Mapping[str, str] | None = None,
) -> None:
    """Add the omitted entries to `state`, or refuse. The module is only read.

    `known` has the digests of those of the module's entries that have just been read.
    """
    missing = {key: record for key, record in section.tensors.items() if key not in state}
    if not missing:
        return
    options = options or BaseOptions()
    own = _OwnEntries(module, known or {}, {record.dtype for record in missing.values()})
    for key, record in list(missing.items()):
        value = own.find(key, record)
        if value is not None:
            state[key] = value
            del missing[key]

    # Another shape under the same name is for a load hook to mend, or the architecture check to refuse.
    any_shape = options.on_mismatch == "error"
    usable = [key for key, record in missing.items() if own.can_take(key, record, any_shape=any_shape)]
    candidates = base_paths(section, path, options.extra_folder)
    for base_path in candidates:
        wanted = {key: missing[key].digest for key in usable if key in missing}
        stored = dict(options.files.read(base_path, sorted(set(wanted.values())))) if wanted else {}
        for key in wanted:
            if wanted[key] in stored:
                state[key] = stored[missing.pop(key).digest]
    if not missing:
        return

    cause = _cause(section, list(missing), own.entries, path)
    is_unwanted = not getattr(module, "strict_loading", True) and not missing.keys() & own.entries.keys()
    if module is None or not (options.on_mismatch == "warn" or is_unwanted):
        raise BaseMismatchError(f"{cause} {_remedy(section, candidates, module)}")
    warn(f"{cause} Going on with the module's own frozen weights.")
    _take_own_layers(state, {_layer(key) for key in missing} & own.layers.keys(), own.entries, module)


class _OwnEntries:
    """A module's state dict, in which omitted tensors are looked for. Each entry is read once at most."""

    def __init__(self, module: nn.Module | None, known: Mapping[str, str], dtypes: set[str | None]) -> None:
        self._backend = Backend() if module is None else backend_of(module)
        self.entries = {} if module is None else self._backend.state_dict(module)
        self.layers = defaultdict(list)
        for key, value in self.entries.items():
            self.layers[_layer(key)].append(value)
        self._large = large_entries(self.entries)
        self._digests: dict[tuple[str, torch.dtype | None], str] = {(k, None): d for k, d in known.items()}
        self._keys_by_digest: dict[str | None, dict[str, str]] = {}
        # Gathers come first, as ranks whose buffers differ would search in different ways.
        for key, dtype in itertools.product(self._large, sorted(dtypes, key=str)):
            if self._backend.layout(self.entries[key]):
                self._digest(key, dtype)

    def find(self, key: str, record: Omitted) -> Any:
        """The entry with this content, under its key or else under any. None if there is none."""
        dtype = record.dtype
        if key in self.entries and self._digest(key, dtype) == record.digest:
            return self._as_saved(key, dtype)
        if dtype not in self._keys_by_digest:
            self._keys_by_digest[dtype] = {self._digest(other, dtype): other for other in self._large}
        other = self._keys_by_digest[dtype].get(record.digest)
        # A hook may have renamed it. It is copied, since the load may overwrite the original first.
        return None if other is None else deepcopy(self._as_saved(other, dtype))

    def can_take(self, key: str, record: Omitted, *, any_shape: bool) -> bool:
        """False for a layer with a quantised copy of the tensor, which a load would fill with wrong codes."""
        if key in self.entries:
            return _can_take(self.entries[key], record, any_shape=any_shape)
        layer = self.layers.get(_layer(key))
        return not layer or any(_can_take(value, record, any_shape=False) for value in layer)

    def _digest(self, key: str, dtype: str | None) -> str:
        cast = _cast_to(self.entries[key], dtype)
        if (key, cast) not in self._digests:
            self._digests[key, cast] = digest(self._backend.full_tensor(self._as_saved(key, dtype)))
        return self._digests[key, cast]

    def _as_saved(self, key: str, dtype: str | None) -> Any:
        """Under bf16-true a file is saved after the cast, and loaded before it."""
        cast = _cast_to(self.entries[key], dtype)
        return self.entries[key] if cast is None else self.entries[key].to(cast)


def _cast_to(value: Any, dtype: str | None) -> torch.dtype | None:
    """None if the value has that dtype already, or if the two are not both precisions of plain numbers."""
    is_castable = is_dense_or_dtensor(value) and value.dtype in _PRECISIONS.values()
    return _PRECISIONS.get(dtype or "") if is_castable and dtype != dtype_name(value) else None


def _can_take(value: Any, record: Omitted, *, any_shape: bool) -> bool:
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
    name = os.path.basename(path)
    count = f"{len(missing)} of {len(section.tensors)}"
    if not own:
        return f"{name} leaves out frozen weights, and {count} cannot be had ({first_names(missing)})."
    absent = [key for key in missing if key not in own]
    extra = f" The module has no {first_names(absent)}." if absent else ""
    differing = f"{count} tensors differ ({first_names(missing)})"
    return f"{name} was trained on different frozen weights: {differing}.{extra}"


def _remedy(section: BaseSection, candidates: list[str], module: nn.Module | None) -> str:
    if found := next(filter(exists, candidates), None):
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
