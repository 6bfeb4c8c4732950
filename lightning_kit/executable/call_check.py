"""Checking a call of an executable against the inputs that it was exported for."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_kit.core.content import dtype_name
from lightning_kit.core.nested import builtin_type, children
from lightning_kit.errors import ConfigError
from lightning_kit.executable.call import Call, type_name
from lightning_kit.executable.record import Bounds, Input, Value


def show(value: Value) -> str:
    """Write an input for people: "float32[batch, 128]"."""
    if value.shape is not None:
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if value.unread:
        return f"any {value.type}"
    if value.items is None:
        return repr(value.value)
    if value.type == "dict":
        return "{" + show_all(value.items) + "}"
    return f"[{', '.join(map(show, value.items.values()))}]"


def show_all(inputs: Mapping[str, Value]) -> str:
    return ", ".join(f"{name}: {show(value)}" for name, value in inputs.items())


class CallCheck:
    """Checks one call against an executable's inputs, and puts it in the form that the program takes."""

    def __init__(self, inputs: dict[str, Input], sizes: dict[str, Bounds]) -> None:
        self._inputs = inputs
        self._bounds = sizes
        self._first_seen: dict[str, tuple[str, int]] = {}

    def conform(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        by_position = {wanted.position: name for name, wanted in self._inputs.items()}
        given = {by_position.get(index, f"argument {index + 1}"): value for index, value in enumerate(args)}
        faults = [f"{name} is given twice" for name in kwargs if name in given]
        given |= kwargs
        faults += [f"{name} is missing" for name in self._inputs if name not in given]
        faults += [f"{name} is unexpected" for name in given if name not in self._inputs]
        if faults:
            raise ConfigError(f"The executable takes ({show_all(self._inputs)}), but {' and '.join(faults)}.")
        arguments = {name: self._conform(name, given[name], wanted) for name, wanted in self._inputs.items()}
        return Call(arguments, sum(not wanted.keyword for wanted in self._inputs.values()), {})

    def _conform(self, name: str, value: Any, wanted: Value) -> Any:
        if fault := self._fault(name, value, wanted):
            raise ConfigError(f"Input {name} must be {show(wanted)}, but {fault}.")
        if wanted.unread:
            return None
        if wanted.items is None:
            return value
        given = {str(key): (key, member) for key, member in (children(value) or {}).items()}
        members = {
            given[key][0]: self._conform(f"{name}.{key}", given[key][1], member)
            for key, member in wanted.items.items()
        }
        if wanted.type == "dict":
            return members
        return list(members.values()) if wanted.type == "list" else tuple(members.values())

    def _fault(self, name: str, value: Any, wanted: Value) -> str | None:
        wrong_type = f"it is of type {type(value).__name__}"
        if wanted.unread:
            kinds = {type_name(value), wanted.type}
            return None if len(kinds) == 1 or kinds == {"list", "tuple"} else wrong_type
        if wanted.shape is not None:
            return self._tensor_fault(name, value, wanted) if isinstance(value, Tensor) else wrong_type
        if wanted.items is not None:
            members = children(value)
            if members is None or (builtin_type(value) is dict) != (wanted.type == "dict"):
                return wrong_type
            if set(map(str, members)) == set(wanted.items):
                return None
            if wanted.type == "dict":
                return f"it has the keys {list(members)}"
            return f"its length is {len(members)}"
        if type(value) is not type(wanted.value):
            return wrong_type
        return None if repr(value) == repr(wanted.value) else f"it is {value!r}: an export fixes plain values"

    def _tensor_fault(self, name: str, tensor: Tensor, wanted: Value) -> str | None:
        shape = wanted.shape or []
        if dtype_name(tensor) != wanted.dtype:
            return f"its dtype is {dtype_name(tensor)}"
        actual = f"its shape is {list(tensor.shape)}"
        if tensor.ndim != len(shape):
            return f"{actual}, of rank {tensor.ndim} instead of {len(shape)}"
        for dim, (size, expected) in enumerate(zip(tensor.shape, shape, strict=True)):
            if isinstance(expected, int):
                if size != expected:
                    return f"{actual}: dimension {dim} is fixed at {expected}"
                continue
            bounds = self._bounds.get(expected, Bounds(min=0))
            if size < bounds.min:
                return f"{actual}: {expected} must be at least {bounds.min}"
            if bounds.max is not None and size > bounds.max:
                return f"{actual}: {expected} must be at most {bounds.max}"
            other, other_size = self._first_seen.setdefault(expected, (name, size))
            if size != other_size:
                return f"{actual}, while {expected} is {other_size} in {other}"
        return None
