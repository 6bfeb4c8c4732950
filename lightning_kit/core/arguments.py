"""Constructor arguments as people type them in YAML and on command lines."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from lightning_kit.errors import ConfigError

P = ParamSpec("P")
T = TypeVar("T")


def suggest(name: object, valid: Iterable[str]) -> str:
    """One sentence that names the valid names nearest to a wrong one, or all of them."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    near = difflib.get_close_matches(str(name).lower(), by_lower_case, n=3)
    if near:
        return f"Did you mean {' or '.join(repr(by_lower_case[match]) for match in near)}?"
    return f"Valid names: {', '.join(by_lower_case.values()) or 'none'}."


def invalid(name: str, value: Any, valid: str) -> ConfigError:
    return ConfigError(f"{name}={value!r} is not valid: it must be {valid}.")


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Name the nearest argument for a misspelt one, and read YAML's string "None" as None."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in kwargs.items():
            if name not in names:
                owner = function.__qualname__.removesuffix(".__init__")
                raise ConfigError(f"{owner} has no argument {name!r}. {suggest(name, names)}")
            if isinstance(value, str) and value in ("None", "null"):
                kwargs[name] = None
        return function(*args, **kwargs)

    return wrapper


def from_text(value: Any) -> Any:
    """Read quoted text such as "1e-3", "10" or "False" as the number or boolean that it spells."""
    for read in (_adapter(bool | int | float).validate_json, _adapter(int | float).validate_python):
        with suppress(ValidationError):
            return read(value.strip().lower()) if isinstance(value, str) else value
    return value


def coerced(value: Any, kind: Any) -> Any:
    """The value as one of a type or a union of types, or None if it is none. A boolean is no number."""
    if kind is int and (isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer())):
        return int(value)  # pydantic rounds NumPy's past 2^53, and refuses the 1e30 that means "never".
    with suppress(ValidationError):
        return None if isinstance(value, bool) and kind is not bool else _adapter(kind).validate_python(value)
    return None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def number(name: str, value: Any, valid: str, accept: Callable[[float], bool]) -> float:
    """Read a number, quoted or not, that `accept` passes. `valid` describes the range in the error."""
    read = coerced(from_text(value), float)
    if read is None or not accept(read):
        raise invalid(name, value, valid)
    return float(read)


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Read an integer, also when typed as `1e3` or "100"."""
    read = coerced(from_text(value), int)
    if read is None or read < minimum:
        raise invalid(name, value, f"a whole number, {minimum} or more")
    return int(read)


def flag(name: str, value: Any) -> bool:
    """Read a boolean. A quoted "false" is false, where `bool` would call it true."""
    read = coerced(value, bool)
    if read is None:
        raise invalid(name, value, "true or false")
    return bool(read)


def choice(name: str, value: T, valid: Collection[Any]) -> T:
    """Return `value` if it is one of `valid`."""
    if value not in tuple(valid):
        raise invalid(name, value, f"one of {', '.join(map(repr, valid))}")
    return value


def one_or_several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def patterns(name: str, value: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """Read one glob pattern or several."""
    if value is None:
        return None
    several = one_or_several(value)
    # YAML reads the name of a Sequential's layer as an integer.
    if not all(type(pattern) in (str, int) for pattern in several):
        raise invalid(name, value, "a name pattern or a list of them")
    return tuple(map(str, several))
