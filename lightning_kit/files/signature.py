"""A call of a module: its description without the data, and the check of a later call against that."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from lightning_kit.core.names import unwrap_model
from lightning_kit.core.nested import builtin_type, children, map_tensors, tensors_in
from lightning_kit.errors import ConfigError
from lightning_kit.files.record import Bounds, Input, Value

Shapes = Mapping[str, list[int | str]]


@dataclass(frozen=True)
class Call:
    """The arguments of one call by name. The first `num_positional` were given without their names."""

    arguments: dict[str, Any]
    num_positional: int
    positions: dict[str, int]

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Self:
        parameters = inspect.signature(unwrap_model(module).forward).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += [f"arg{index}" for index in range(len(names), len(args))]
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        return cls(arguments, len(args), {name: index for index, name in enumerate(names)})

    @classmethod
    def from_example(cls, module: nn.Module, example: Any) -> Self:
        """Read an example as Lightning does: a tuple or list is `*args`, and a mapping `**kwargs`."""
        if isinstance(example, Mapping):
            return cls.of(module, (), example)
        return cls.of(module, tuple(example) if isinstance(example, list | tuple) else (example,), {})

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `args` and `kwargs`."""
        items = list(self.arguments.items())
        return tuple(value for _, value in items[: self.num_positional]), dict(items[self.num_positional :])

    def map(self, change: Callable[[str, Tensor], Tensor]) -> Self:
        return replace(self, arguments=map_tensors(self.arguments, change))

    def describe(self, shapes: Shapes | None = None) -> dict[str, Input]:
        """Types, dtypes and shapes. With a program's `shapes`, also the constants that it has built in."""
        return {
            name: Input(
                **dict(_describe(value, name, shapes)),
                position=self.positions.get(name),
                keyword=index >= self.num_positional,
            )
            for index, (name, value) in enumerate(self.arguments.items())
        }


def _describe(value: Any, name: str, shapes: Shapes | None) -> Value:
    if isinstance(value, Tensor):
        own: list[int | str] | None = None if value.is_nested else list(value.shape)
        return Value(type="tensor", dtype=_dtype(value), shape=shapes[name] if shapes else own)
    parts = children(value)
    if parts is None:
        return Value(type=type(value).__name__, value=value if shapes else None)
    kind = builtin_type(value).__name__
    if not shapes and not tensors_in(value):  # Such as a batch of raw texts, which may be very long.
        return Value(type=kind)
    return Value(
        type=kind, items={str(k): _describe(part, f"{name}.{k}", shapes) for k, part in parts.items()}
    )


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def show(value: Value) -> str:
    """Write an input for people: "float32[batch, 128]"."""
    if value.shape is not None:
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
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
        if wanted.items is None:
            return value
        given = {str(key): (key, part) for key, part in (children(value) or {}).items()}
        parts = {
            given[key][0]: self._conform(f"{name}.{key}", given[key][1], part)
            for key, part in wanted.items.items()
        }
        if wanted.type == "dict":
            return parts
        return list(parts.values()) if wanted.type == "list" else tuple(parts.values())

    def _fault(self, name: str, value: Any, wanted: Value) -> str | None:
        wrong_type = f"it is of type {type(value).__name__}"
        if wanted.shape is not None:
            return self._tensor_fault(name, value, wanted) if isinstance(value, Tensor) else wrong_type
        if wanted.items is not None:
            parts = children(value)
            if parts is None or (builtin_type(value) is dict) != (wanted.type == "dict"):
                return wrong_type
            if set(map(str, parts)) == set(wanted.items):
                return None
            return (
                f"it has the keys {list(parts)}" if wanted.type == "dict" else f"its length is {len(parts)}"
            )
        if type(value) is not type(wanted.value):
            return wrong_type
        return None if repr(value) == repr(wanted.value) else f"it is {value!r}: an export fixes plain values"

    def _tensor_fault(self, name: str, tensor: Tensor, wanted: Value) -> str | None:
        shape = wanted.shape or []
        if _dtype(tensor) != wanted.dtype:
            return f"its dtype is {_dtype(tensor)}"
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
