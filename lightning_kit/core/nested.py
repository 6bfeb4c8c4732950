"""Batches and outputs: values nested in mappings, sequences, named tuples and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_kit.core.names import join

T = TypeVar("T")


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, index or field. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield everything that is no container, under its dotted name."""
    parts = children(value)
    if parts is None:
        yield name, value
        return
    for key, part in parts.items():
        yield from leaves(part, join(name, str(key)))


def tensors_in(value: Any) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(value) if isinstance(leaf, Tensor)}


def map_leaves(value: Any, kind: type[T], change: Callable[[str, T], Any], name: str = "") -> Any:
    """Replace each leaf of a kind by `change(dotted name, leaf)`, in new containers of the same classes."""
    parts = children(value)
    if parts is None:
        return change(name, value) if isinstance(value, kind) else value
    changed = {key: map_leaves(part, kind, change, join(name, str(key))) for key, part in parts.items()}
    return _rebuilt(value, parts, changed)


def with_parts(value: Any, new: Mapping[str, Any], name: str = "") -> Any:
    """Replace leaves or whole containers by their dotted names, in new containers of the same classes."""
    if name in new:
        return new[name]
    parts = children(value)
    if parts is None:
        return value
    changed = {key: with_parts(part, new, join(name, str(key))) for key, part in parts.items()}
    return _rebuilt(value, parts, changed)


def _rebuilt(value: Any, parts: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(changed.values())
    if isinstance(value, dict | UserDict) or not isinstance(value, Mapping):
        rebuilt: Any = copy.copy(value)
    elif isinstance(value, MutableMapping):  # A shallow copy would write to the original's inner dict.
        rebuilt = copy.deepcopy(value, {id(part): part for part in parts.values()})
    else:
        return changed
    for key, part in changed.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)  # The dataclass may be frozen.
    return rebuilt


def copy_tensors(value: Any, device: torch.device | str) -> Any:
    return map_leaves(value, Tensor, lambda _, tensor: tensor.detach().to(device, copy=True))


def builtin_type(container: Any) -> type:
    """The built-in container that stands for one whose class the reader may not have."""
    return next((kind for kind in (list, tuple) if isinstance(container, kind)), dict)


def to_builtin(value: Any) -> Any:
    """The same leaves in dicts, lists and tuples alone."""
    parts = children(value)
    if parts is None:
        return value
    parts = {key: to_builtin(part) for key, part in parts.items()}
    kind = builtin_type(value)
    return parts if kind is dict else kind(parts.values())
