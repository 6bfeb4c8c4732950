"""LightningCLI saves arguments as its YAML has them: an Enum by name, an object by its import path."""

import enum
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from lightning_kit.checkpoint.hyperparameters.plain_values import NEEDS_TRUST

_AS_IN_YAML = (
    *(types.NoneType, bool, int, float, str, list, dict, Iterable, Mapping, Sequence, os.PathLike),
    *(Any, typing.Union, types.UnionType, ...),
)
_PLAIN = (tuple, set, frozenset, bytes, complex, range, Path, datetime, timedelta, Decimal, UUID)


def is_recipe(value: Any) -> bool:
    """Whether the value has LightningCLI's recipe for an object anywhere in it."""
    if isinstance(value, dict):
        return "class_path" in value or any(map(is_recipe, value.values()))
    return isinstance(value, list | tuple) and any(map(is_recipe, value))


def parsed(cls: type, name: str, value: Any, *, trusted: bool) -> Any:
    """Turn a saved argument into what the CLI gave the class. Raises LookupError with the reason."""
    annotation = _annotation(cls, name)
    allowed = _kinds(annotation)
    kinds = [kind for kind in allowed if kind not in _AS_IN_YAML]
    if not is_recipe(value) and not (kinds and isinstance(value, str | list | dict)):
        return value
    is_plain = all(kind in _PLAIN or isinstance(kind, enum.EnumType) for kind in kinds)
    if not is_plain and str in allowed and isinstance(value, str):  # As "relu" for `str | Callable`.
        is_import_path = "." in value and (Callable in kinds or type in kinds)
        if not is_import_path:
            return value
    # The parser reads a text as YAML, in which a mapping may be a recipe.
    may_import = any(not is_plain or re.search(r"[{?]|:\s", text) for text in _texts(value))
    if not trusted and (may_import or is_recipe(value)):
        raise LookupError(f"LightningCLI's recipe for an object, {NEEDS_TRUST}")
    try:
        from jsonargparse import ArgumentParser

        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--value", type=annotation)
        return parser.instantiate_classes(parser.parse_object({"value": value})).value
    except Exception as error:  # It runs the constructors that the recipe names.
        raise LookupError(repr(error)) from error


def _annotation(cls: type, name: str) -> Any:
    for base in cls.__mro__:  # The CLI follows **kwargs to the base classes.
        with suppress(KeyError, NameError):
            return typing.get_type_hints(vars(base)["__init__"])[name]
    return Any


def _kinds(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Literal:
        return [type(choice) for choice in typing.get_args(annotation)]
    return [origin or annotation, *(kind for each in typing.get_args(annotation) for kind in _kinds(each))]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple | set):
        return [
            text for part in (value.items() if isinstance(value, dict) else value) for text in _texts(part)
        ]
    return [value] if isinstance(value, str) else []
