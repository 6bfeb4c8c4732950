"""The values of the standard library, NumPy and OmegaConf, built from their pickles without running them.

A file chooses only among the builders listed here. A class that it names must be imported already, and is
never called.
"""

import array
import enum
import functools
import inspect
import ipaddress
import operator
import re
import sys
from argparse import Namespace
from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NoReturn, Self
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from omegaconf import DictConfig, ListConfig

from lightning_kit.checkpoint.hyperparameters.configs import ConfigBuilder, NeedsTrust, is_config
from lightning_kit.errors import CheckpointError
from lightning_kit.io.around_objects import Builder
from lightning_kit.io.conventions import IF_TRUSTED
from lightning_kit.io.unbuilt import holds_unbuilt, is_reference, name_of

NEEDS_TRUST = "which needs trusted=True"

# Classes that are values themselves, as in `dtype=np.float32` and `defaultdict(list)`.
CLASSES: list[type] = [
    *(bool, int, float, complex, str, bytes, list, tuple, set, dict),
    *(np.dtype(code).type for code in "?bhiqlBHIQLefdFDSU"),
]
ADDRESSES: list[type] = [
    getattr(ipaddress, f"IPv{version}{what}")
    for version in "46"
    for what in ("Address", "Network", "Interface")
]


def _scalar(dtype: Any, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()  # An empty text has no bytes.


_CONSTANTS: dict[str, Any] = {
    **{name_of(kind): kind for kind in (*CLASSES, np.ndarray, DictConfig, ListConfig)},
    "builtins.Ellipsis": ...,
}
_PATHS = {
    "PosixPath": Path,
    "WindowsPath": Path,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
}
_SIMPLE = (Decimal, Fraction, date, time, datetime, timedelta, timezone, range, slice, frozenset, array.array)
# Those that their arguments describe in full.
_CALLS: dict[str, Callable[..., Any]] = {
    **{name_of(kind): kind for kind in (*_SIMPLE, set, Counter, *ADDRESSES)},
    **{f"{module}.{name}": kind for module in ("pathlib", "pathlib._local") for name, kind in _PATHS.items()},
    "builtins.bytes": lambda: b"",
    "re._compile": re.compile,
    "zoneinfo.ZoneInfo._unpickle": lambda key, _: ZoneInfo(key),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}


def _dtype(arguments: Any, state: Any) -> Any:
    """NumPy's own `__setstate__` believes the flags, by which a file could turn bytes into pointers."""
    code = arguments[0]
    order, subarray, names, fields, size = state[1:6]
    if names:
        formats, offsets = zip(*(fields[name][:2] for name in names), strict=True)
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count = state[8][1][:2]
        code += f"[{count}{unit.decode()}]"
    return np.dtype(subarray or order + code)


def _array(arguments: Any, state: Any) -> Any:
    _, shape, dtype, is_fortran, data = state
    if arguments[0] is not np.ndarray:
        raise TypeError("It is of a subclass.")
    if isinstance(data, list):
        return np.fromiter(data, dtype).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy("K")


# Those that have a state too.
_WITH_STATE: dict[str, Callable[[Any, Any], Any]] = {
    "argparse.Namespace": lambda _, state: Namespace(**state or {}),
    "types.SimpleNamespace": lambda _, state: SimpleNamespace(**state or {}),
    "collections.ChainMap": lambda _, state: ChainMap(*state["maps"]),
    "uuid.UUID": lambda _, state: UUID(int=state["int"]),
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _array,
    "numpy._core.multiarray._reconstruct": _array,
}


class Unopened:
    """What a hook finds in place of a pickled object. Any use of it is an error that says so."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CheckpointError(
            f"The checkpoint's {self._name} is a pickled object, which can run code as it loads, and was not "
            f"opened. {IF_TRUSTED}"
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __call__ = __float__ = __str__ = _refuse
    __reduce_ex__ = _refuse


class PlainBuilder(Builder):
    """Builds the plain values too. Any other object becomes `Unopened`, and its name goes into `lacking`."""

    def __init__(self, *, for_display: bool = False) -> None:
        super().__init__()
        self.lacking: list[str] = []
        self._torchs = Builder()
        self._configs = ConfigBuilder(_or_raise, for_display=for_display)

    def make(self, source: Any) -> Any:
        try:
            return self._make(source)
        except Exception as error:  # The parts may be anything.
            self.lacking.append(str(error) if isinstance(error, NeedsTrust) else name_of(source))
            return Unopened(name_of(source))

    def _make(self, source: Any) -> Any:
        name = name_of(source)
        if is_reference(source) and name in _CONSTANTS:
            return _CONSTANTS[name]
        if is_config(source):
            return self._configs.build(source)
        # Not with this builder's values: torch's functions call the classes that they are given.
        value = self._torchs.build(source)
        if value is not source:
            return value
        if is_reference(source):  # Some Pythons pickle an enum's member by its name.
            owner, _, member = source.__qualname__.rpartition(".")
            return _members(imported(source.__module__, owner))[member]
        if name in _CALLS:
            return _CALLS[name](*self.build(source.arguments))
        if name in _WITH_STATE:
            return _WITH_STATE[name](self.build(source.arguments), self.build(source.state))
        if name == "collections.deque":
            return deque(self.build(source.appended), *source.arguments[1:])
        if name == "collections.defaultdict":
            (factory,) = self.build(source.arguments) or [None]
            return defaultdict(factory, self.build(dict(source)))
        return self._of_the_users_class(source)

    def _of_the_users_class(self, source: Any) -> Any:
        cls = imported(type(source).__module__, type(source).__qualname__)
        if isinstance(cls, enum.EnumType):
            (value,) = self.build(source.arguments)
            if issubclass(cls, enum.Flag):
                return enum.Flag.__new__(cls, operator.index(value))
            return next(member for member in _members(cls).values() if member.value == value)
        base = container_base(cls)
        if base is None or source.state:
            raise TypeError("It is no plain value.")
        return filled(cls, self.build(source.arguments if base is tuple else dict(source)))


def opened(value: Any) -> tuple[Any, list[str]]:
    """The value with its plain parts built, and the names of the others."""
    if not holds_unbuilt(value):
        return value, []
    builder = PlainBuilder()
    return builder.build(value), builder.lacking


def _or_raise(source: Any) -> Any:
    value, lacking = opened(source)
    if lacking:
        raise TypeError(lacking[0])
    return value


def _members(cls: Any) -> Any:
    if not isinstance(cls, enum.EnumType):
        raise TypeError("It is no enum.")
    return cls.__members__


def imported(module: str, name: str) -> Any:
    """None if it is not imported yet. It looks statically, as a module's `__getattr__` may import."""
    look = functools.partial(inspect.getattr_static, default=None)
    return functools.reduce(look, name.split("."), sys.modules.get(module))


def container_base(cls: Any) -> Any:
    """`tuple` for a named tuple, and `dict` for a dict that only adds methods, as `AttributeDict` does."""
    if not isinstance(cls, type):
        return None
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return tuple
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    has_state = has_slots or inspect.getattr_static(cls, "__reduce__") is not object.__reduce__
    return dict if issubclass(cls, dict) and not has_state else None


def filled(cls: Any, content: Any) -> Any:
    """An instance of a class that has a `container_base`. None of the class's own code runs."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, content)
    value = dict.__new__(cls)
    dict.update(value, content)
    return value
