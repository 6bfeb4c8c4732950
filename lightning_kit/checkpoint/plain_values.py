"""The value types of the standard library and NumPy, as tuples that `weights_only=True` loads.

A file chooses only among the builders listed here. A class that it names must be imported already, and is
never called.
"""

import array
import enum
import functools
import inspect
import io
import ipaddress
import operator
import pkgutil
import re
import sys
from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import EllipsisType, MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

_PRIMITIVES = (type(None), bool, float, complex, str, bytearray, torch.dtype, torch.device, torch.Size)


def is_primitive(value: Any) -> bool:
    """Whether torch's restricted loader reads it. It takes neither `b""` nor an integer past 255 bytes."""
    if type(value) is tuple:
        return all(map(is_primitive, value))
    if type(value) is int:
        return value.bit_length() < 2040
    return type(value) in _PRIMITIVES or (type(value) is bytes and value != b"")


def as_tensor(data: io.BytesIO) -> torch.Tensor:
    """Bytes in a checkpoint's own pickle would grow by half, and be read by whoever opens the file."""
    return torch.frombuffer(bytearray(data.getbuffer()), dtype=torch.uint8)


def as_stream(data: torch.Tensor) -> io.BytesIO:
    return io.BytesIO(data.cpu().numpy().data)


def _npy(value: Any) -> list[torch.Tensor]:
    np.save(data := io.BytesIO(), value, allow_pickle=False)
    return [as_tensor(data)]


def _from_npy(data: torch.Tensor) -> Any:
    return np.load(as_stream(data), allow_pickle=False)


def _fields(*names: str) -> Callable[[Any], Any]:
    return lambda value: [getattr(value, name) for name in names]


def _text(value: Any) -> list[str]:
    return [str(value)]


def _pairs(value: Any) -> list[Any]:
    return [[list(pair) for pair in value.items()]]


def _items(value: Any) -> list[Any]:
    return [list(value)]


_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_ADDRESSES = (f"IPv{version}{what}" for version in "46" for what in ("Address", "Network", "Interface"))

# A type's parts, and what builds it from them if the type itself does not.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[..., Any] | None]] = {
    **{getattr(ipaddress, name): (_text, None) for name in _ADDRESSES},
    **dict.fromkeys((Decimal, UUID, PurePosixPath, PureWindowsPath), (_text, None)),
    **dict.fromkeys((tuple, set, frozenset), (_items, None)),
    **dict.fromkeys((dict, OrderedDict), (_pairs, None)),
    **dict.fromkeys((range, slice), (_fields("start", "stop", "step"), None)),
    list: (list, lambda *items: list(items)),
    int: (lambda value: [hex(value)], lambda text: int(text, 16)),
    bytes: (lambda _: [], lambda: b""),
    EllipsisType: (lambda _: [], None),
    type(Path()): (_text, Path),
    Fraction: (_fields("numerator", "denominator"), None),
    timedelta: (_fields("days", "seconds", "microseconds"), None),
    date: (_fields("year", "month", "day"), None),
    time: (_fields(*_CLOCK), lambda *parts: time(*parts[:-1]).replace(fold=parts[-1])),
    datetime: (lambda value: [value.date(), value.timetz()], datetime.combine),
    timezone: (lambda value: value.__getinitargs__(), None),
    ZoneInfo: (lambda value: [value.key + ""], None),  # One that was read from a file has no key.
    re.Pattern: (_fields("pattern", "flags"), re.compile),
    array.array: (lambda value: [value.typecode, value.tolist()], None),
    deque: (lambda value: [list(value), value.maxlen], None),
    Counter: (lambda value: [dict(value)], None),
    MappingProxyType: (lambda value: [dict(value)], None),
    ChainMap: (lambda value: value.maps, None),
    defaultdict: (lambda value: [value.default_factory, dict(value)], None),
    Namespace: (lambda value: [vars(value)], lambda fields: Namespace(**fields)),
    SimpleNamespace: (lambda value: [vars(value)], lambda fields: SimpleNamespace(**fields)),
    np.ndarray: (_npy, _from_npy),
}
# Classes that are values themselves, as in `dtype=np.float32` and `defaultdict(list)`.
_CLASSES: dict[str, type] = {
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict)},
    **{f"numpy.{np.dtype(code).name}": np.dtype(code).type for code in "?bhiqlBHIQLefdFDSU"},
}
NUMPY_SCALARS = {kind: name for name, kind in _CLASSES.items() if name.startswith("numpy.")}

_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: build or kind for kind, (_, build) in _TYPES.items()},
    "PosixPath": Path,
    "WindowsPath": Path,
    "class": _CLASSES.__getitem__,
    "scalar": lambda values: values[()],
    "dtype": lambda values: values.dtype,
    "objects": lambda shape, items: np.fromiter(items, object).reshape(shape),
}


def encode(value: Any) -> Any:
    """A primitive or a tensor as it is, else `(kind, *parts)`. Raises for what is no plain value."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) or (
        type(value) is not tuple and is_primitive(value)
    ):
        return value
    kind, parts = _taken_apart(value)
    return kind, *map(encode, parts)


def _taken_apart(value: Any) -> tuple[str, Any]:
    cls = type(value)
    if cls is np.ndarray and value.dtype == object:
        return "objects", [value.shape, list(value.flat)]
    if cls in _TYPES:
        return cls.__name__, _TYPES[cls][0](value)
    if isinstance(value, np.generic):
        return "scalar", [np.asarray(value)]
    if isinstance(value, np.dtype):
        return "dtype", [np.empty(0, value)]
    if isinstance(value, type):
        return "class", [{kind: name for name, kind in _CLASSES.items()}[value]]
    name = f"{cls.__module__}:{cls.__qualname__}"
    if _imported(name) is cls:
        if isinstance(value, enum.Enum):
            return "named", [name, value.value if isinstance(value, enum.Flag) else value.name]
        if (base := _container_base(cls)) and not getattr(value, "__dict__", None):
            return "named", [name, base(value)]
    raise TypeError(f"{name} is no plain value")


def decode(stored: Any, *, trusted: bool) -> Any:
    if type(stored) is not tuple:
        return stored
    kind, parts = stored[0], [decode(part, trusted=trusted) for part in stored[1:]]
    if kind != "named":
        return _BUILDERS[kind](*parts)
    name, content = parts
    cls = pkgutil.resolve_name(name) if trusted else _imported(name)
    if isinstance(cls, enum.EnumType):
        members: Any = cls.__members__
        if not issubclass(cls, enum.Flag):
            return members[content]
        return enum.Flag.__new__(cls, operator.index(content))
    base = _container_base(cls) if isinstance(cls, type) else None
    if base is tuple:
        return tuple.__new__(cls, content)
    if base is dict:
        dict.update(value := dict.__new__(cls), content)
        return value
    raise LookupError(f"import {name.replace(':', '.')} first")


def _imported(name: str) -> Any:
    """Look statically, as a module's `__getattr__` may import."""
    module, _, inner = name.partition(":")
    look = functools.partial(inspect.getattr_static, default=None)
    return functools.reduce(look, inner.split("."), sys.modules.get(module))


def _container_base(cls: Any) -> Any:
    """`tuple` for a named tuple, and `dict` for a dict that only adds methods, as `AttributeDict` does."""
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return tuple
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    has_state = has_slots or cls.__reduce__ is not object.__reduce__
    return dict if issubclass(cls, dict) and not has_state else None
