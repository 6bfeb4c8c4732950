"""Config values as people type them, read by the signature of what they are passed to."""

import inspect
import math
import re
from contextlib import suppress
from typing import Any

from lightning_kit.core.arguments import invalid

_SCALARS = {"int": "a whole number", "float": "a number", "bool": "true or false"}
_LISTS = {"tuple", "list", "Tuple", "List", "collections", "abc", "Iterable", "Sequence"}
# Words of an annotation that let no text through.
_STRUCTURE = {"class", "typing", "Union", "Optional", "None", "NoneType", "torch", "Tensor", *_LISTS}


def as_declared(key: str, value: Any, parameter: inspect.Parameter) -> Any:
    """Read "1e-3", "10", "false" and "None" as what the parameter takes. `key` is for the error."""
    # The annotation is read as text: it may be a string that cannot be evaluated here.
    annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    kinds = set(re.findall(r"\w+", annotation)) or _hinted_by(parameter.default)
    if parameter.default is None:
        kinds.add("None")
    return _read(key, value, kinds)


def _hinted_by(default: Any) -> set[str]:
    """What a parameter without an annotation seems to take. "Any" keeps it from refusing anything."""
    if isinstance(default, int | float | tuple | list):
        return {"Any", "None", *_SCALARS}
    return {"str"} if isinstance(default, str) else {"Any", "None"}


def _read(key: str, value: Any, kinds: set[str]) -> Any:
    if isinstance(value, list):
        items = [_read(f"{key}.{index}", item, kinds) for index, item in enumerate(value)]
        return tuple(items) if "tuple" in kinds and "list" not in kinds else items
    takes_none = bool(kinds & {"None", "Optional"})
    read = _from_text(value, kinds, takes_none) if isinstance(value, str) else value
    if type(read) in (int, float) and "str" in kinds and kinds <= {"str", *_STRUCTURE}:
        return str(read)  # YAML reads `name: 7` as a number.
    if type(read) is float and read.is_integer() and "int" in kinds and "float" not in kinds:
        return int(read)
    if type(read) is int and "float" in kinds and "int" not in kinds:
        return float(read)  # Adam refuses `betas: [0, 0.99]`.
    expected = [text for kind, text in _SCALARS.items() if kind in kinds]
    is_fraction = type(read) is float and "float" not in kinds and math.isfinite(read)
    is_wrong = isinstance(read, str) or is_fraction or (read is None and not takes_none)
    if expected and kinds <= {*_SCALARS, *_STRUCTURE} and is_wrong:
        in_a_list = " (write a list as [a, b])" if kinds & _LISTS else ""
        raise invalid(key, value, " or ".join(expected) + in_a_list)
    return read


def _from_text(text: str, kinds: set[str], takes_none: bool) -> Any:
    word = text.strip().lower()
    if text in ("None", "null") and takes_none:
        return None
    if word in ("true", "false") and "bool" in kinds:
        return word == "true"
    # Where a name is as good as an integer, "007" is a name.
    if "float" in kinds or ("int" in kinds and "str" not in kinds):
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    return text
