"""Any value as plain data: what JSON, YAML and `torch.load(weights_only=True)` all accept."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import math
import numbers
import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import Container, DictConfig

from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import dotted_name
from lightning_kit.errors import without_passwords

MAX_VALUES = 10_000
MAX_DEPTH = 20
MAX_TEXT = 10_000
MAX_ITEMS = 1_000
MAX_ARRAY = 100
CUT = "<cut>"

_PRIVATE = re.compile(r"__.*|_.*[^_]")  # Not Hydra's `_target_`.
_PRINTABLE = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, complex, range, slice),
)


def to_plain(value: Any) -> Any:
    """Copy `value` as dicts with string keys, lists, strings, numbers, booleans and None.

    A cycle, and whatever lies past this module's limits, is cut with a warning. A large tensor becomes its
    shape, and an unknown object its class's name: a `repr` could be slow, hold a secret, or differ by run.
    A URL loses its credentials.
    """
    converter = Converter()
    plain = converter.convert(value)
    converter.warn_of_cuts()
    return plain


class Converter:
    """One walk, with one budget. A subclass may replace interpolations, texts and converted entries."""

    max_values = MAX_VALUES
    max_items = MAX_ITEMS

    def __init__(self) -> None:
        self._room = self.max_values
        self._ancestors: list[object] = []
        self._cuts: list[str] = []

    def interpolation(self, written: str, resolved: Any) -> Any:
        return resolved

    def text(self, text: str) -> str:
        return without_passwords(text)

    def entry(self, path: str, key: str, plain: Any) -> Any:
        return plain

    def convert(self, value: Any, path: str = "") -> Any:
        self._room -= 1
        source = value
        value = _simplify(value)
        if isinstance(value, str):
            return self._convert_text(value, path)
        if not isinstance(value, Mapping | Sequence):
            return value
        if any(source is ancestor for ancestor in self._ancestors):
            return self._cut(path, "it contains itself")
        if len(self._ancestors) >= MAX_DEPTH:
            return self._cut(path, f"over {MAX_DEPTH} levels deep")
        self._ancestors.append(source)
        entries = self._convert_entries(value, path)
        self._ancestors.pop()
        return entries if isinstance(value, Mapping) else list(entries.values())

    def warn_of_cuts(self) -> None:
        if self._cuts:
            warn(
                f"Some settings are recorded only in part, up to {CUT}: {first_names(self._cuts)}. "
                "They are cyclic or too large. Keep such data out of the config."
            )

    def _convert_text(self, text: str, path: str) -> str:
        # Clean more than is kept, so that the cut cannot leave half of a secret unrecognised.
        clean = self.text(text[: 2 * MAX_TEXT]).encode(errors="backslashreplace").decode()
        if len(text) > MAX_TEXT:
            return clean[:MAX_TEXT] + self._cut(path, f"over {MAX_TEXT} characters")
        return clean

    def _convert_entries(self, container: Any, path: str) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, child in _items(container, self.interpolation):
            # One long table must not use up the room of the settings that follow it.
            if len(entries) >= self.max_items or self._room <= 0:
                limit = f"{self.max_items} entries" if self._room > 0 else f"{self.max_values} values in all"
                entries[CUT] = self._cut(path, f"over {limit}")
                break
            typed = key if type(key) is str else str(self.convert(key, path))
            name = self._convert_text(typed, path)
            child_path = f"{path}.{typed}" if path else typed
            while name in entries:
                name += f" ({type(key).__name__})"
            entries[name] = self.entry(child_path, typed, self.convert(child, child_path))
        return entries

    def _cut(self, path: str, reason: str) -> str:
        self._cuts.append(f"{self.text(path) or 'the top level'} ({reason})")
        return CUT


def config_items(config: Any, choose: Callable[[str, Any], Any]) -> Iterator[tuple[Any, Any]]:
    """One level of an OmegaConf tree. An interpolation becomes `choose(as written, resolved)`.

    `???` and an interpolation that fails stay as they are written.
    """
    for key in config if isinstance(config, DictConfig) else range(len(config)):
        node = config._get_node(key)
        child = node._value() if node._is_interpolation() or node._is_missing() else config[key]
        if node._is_interpolation():
            with suppress(Exception):  # A resolver may raise anything.
                child = choose(child, config[key])
        yield key, child


def _items(container: Any, choose: Callable[[str, Any], Any]) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Container):
        return config_items(container, choose)
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def flatten(plain: Any, separator: str = ".", path: str = "") -> dict[str, Any]:
    """Map the joined keys of each leaf to its value. A list is a leaf unless it holds a dict."""
    if isinstance(plain, list) and any(isinstance(item, dict) for item in plain):
        plain = dict(enumerate(plain))
    if not isinstance(plain, dict) or (path and not plain):
        return {path: plain}
    leaves: dict[str, Any] = {}
    for key, child in plain.items():
        leaves.update(flatten(child, separator, f"{path}{separator}{key}" if path else str(key)))
    return leaves


def is_opaque(value: Any) -> bool:
    """Whether `to_plain` would give only the name of its class."""
    simple = _simplify(value)
    return isinstance(simple, str) and simple == f"<{dotted_name(type(value))}>"


def _simplify(value: Any) -> Any:
    """Turn one level of a value into a primitive, a mapping or a sequence."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral):
        return int(value) if int(value).bit_length() <= 64 else hex(int(value))
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes>"
    if isinstance(value, _PRINTABLE):
        return str(value)
    with suppress(Exception):  # Other people's objects run code when they are looked at.
        return _contents(value)
    return f"<{dotted_name(type(value))}>"


def _contents(value: Any) -> Any:
    if isinstance(value, functools.partial):  # First, as Python 3.14 counts it among the routines.
        return {"_target_": value.func, **({"_args_": value.args} if value.args else {}), **value.keywords}
    if isinstance(value, type) or inspect.isroutine(value):
        return dotted_name(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, Mapping | list | tuple | deque | Container):
        return value
    if isinstance(value, Set):
        return sorted(islice(value, MAX_ITEMS + 1), key=str)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) > MAX_ARRAY or getattr(value, "is_meta", False):
            return f"<{type(value).__name__} of shape {list(value.shape)}, {value.dtype}>"
        return _simplify(value.tolist())
    names = _field_names(type(value))
    if names is not None:
        declared = {name: getattr(value, name, "???") for name in names}
        with suppress(Exception):  # A Hugging Face config's fields lack its type and the added settings.
            declared.update(type(value).to_dict(value))
        return declared
    if hasattr(type(value), "model_fields") or hasattr(type(value), "__fields_set__"):  # pydantic 2 and 1
        return dict(value)
    is_table = hasattr(type(value), "shape")
    fields = None if is_table else _fields(value)
    return f"<{dotted_name(type(value))}>" if fields is None else fields


def _field_names(cls: Any) -> Iterable[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    return getattr(cls, "__struct_fields__", None)  # msgspec


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of what is like a mapping. Ask the class: a config may answer to any name."""
    cls = type(value)
    if hasattr(cls, "to_dict"):  # Hugging Face, ml_collections
        return dict(value.to_dict())
    if hasattr(cls, "as_dict"):  # jsonargparse and W&B, which keep records of their own in it
        return {key: item for key, item in value.as_dict().items() if not _PRIVATE.fullmatch(str(key))}
    if hasattr(cls, "keys") and hasattr(cls, "__getitem__"):
        return {key: value[key] for key in islice(value.keys(), MAX_ITEMS + 1)}
    return vars(value) if isinstance(value, argparse.Namespace | SimpleNamespace) else None
