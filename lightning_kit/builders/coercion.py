"""Config values as people type them, read by the signature of what they are passed to."""

import inspect
import math
import re
from types import NoneType
from typing import Any

from lightning_kit.core.arguments import coerced, from_text, invalid

_SCALARS = {"int": "a whole number", "float": "a number", "bool": "true or false"}
_NUMBERS = {(True, False): int, (False, True): float, (True, True): int | float}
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
    if takes_none and type(value) in (str, NoneType) and value in (None, "None", "null"):
        return None
    if type(value) in (int, float) and "str" in kinds and kinds <= {"str", *_STRUCTURE}:
        return str(value)  # YAML reads `name: 7` as a number.
    read = from_text(value)
    if type(read) is bool and "bool" in kinds:
        return read
    # Where a name is as good as an integer, "007" is a name.
    is_name = isinstance(value, str) and "str" in kinds and "float" not in kinds
    number = _NUMBERS.get(("int" in kinds, "float" in kinds))
    if number and type(read) in (int, float) and not is_name:
        exact = coerced(read, number)
        if exact is not None:
            return exact  # Adam refuses `betas: [0, 0.99]`.
        if not math.isfinite(read):
            return read
    expected = [text for kind, text in _SCALARS.items() if kind in kinds]
    if expected and kinds <= {*_SCALARS, *_STRUCTURE} and type(value) in (str, float, NoneType):
        in_a_list = " (write a list as [a, b])" if kinds & _LISTS else ""
        raise invalid(key, value, " or ".join(expected) + in_a_list)
    return value
