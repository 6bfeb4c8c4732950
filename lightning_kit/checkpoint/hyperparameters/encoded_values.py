"""The plain values that 0.2 stored as tuples of a kind and its parts, behind their stand-ins.

As in `plain_values.py`, a file chooses only among the builders listed here.
"""

import array
import enum
import io
import operator
import pkgutil
import re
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

from lightning_kit.checkpoint.hyperparameters.plain_values import (
    ADDRESSES,
    CLASSES,
    container_base,
    filled,
    imported,
)

NUMPY_SCALARS = {f"numpy.{np.dtype(kind).name}": kind for kind in CLASSES if issubclass(kind, np.generic)}

_CLASSES = {**{kind.__name__: kind for kind in CLASSES if kind.__module__ == "builtins"}, **NUMPY_SCALARS}
_BUILT_BY_THEIR_CLASS = (
    *(tuple, set, frozenset, dict, OrderedDict, range, slice, EllipsisType, MappingProxyType),
    *(Decimal, UUID, PurePosixPath, PureWindowsPath, Fraction, timedelta, date, timezone, ZoneInfo),
    *(array.array, deque, Counter, ChainMap, defaultdict, *ADDRESSES),
)
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _BUILT_BY_THEIR_CLASS},
    "list": lambda *items: list(items),
    "int": lambda text: int(text, 16),
    "bytes": lambda: b"",
    "PosixPath": Path,
    "WindowsPath": Path,
    "time": lambda *parts: time(*parts[:-1]).replace(fold=parts[-1]),
    "datetime": datetime.combine,
    "Pattern": re.compile,
    "Namespace": lambda fields: Namespace(**fields),
    "SimpleNamespace": lambda fields: SimpleNamespace(**fields),
    "ndarray": lambda data: np.load(io.BytesIO(data.cpu().numpy().data), allow_pickle=False),
    "class": _CLASSES.__getitem__,
    "scalar": lambda values: values[()],
    "dtype": lambda values: values.dtype,
    "objects": lambda shape, items: np.fromiter(items, object).reshape(shape),
}


def decode(stored: Any, *, trusted: bool) -> Any:
    if type(stored) is not tuple:
        return stored
    kind = stored[0]
    parts = [decode(part, trusted=trusted) for part in stored[1:]]
    if kind != "named":
        return _BUILDERS[kind](*parts)
    name, content = parts
    cls = pkgutil.resolve_name(name) if trusted else imported(*name.split(":"))
    if isinstance(cls, enum.EnumType):
        members: Any = cls.__members__
        if not issubclass(cls, enum.Flag):
            return members[content]
        return enum.Flag.__new__(cls, operator.index(content))
    if container_base(cls):
        return filled(cls, content)
    raise LookupError(f"import {name.replace(':', '.')} first")
