"""A call of a module: catching one, and describing it without the data."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_kit.core.content import dtype_name
from lightning_kit.core.names import join, unwrap_model
from lightning_kit.core.nested import builtin_type, children, leaves, map_leaves, tensors_in
from lightning_kit.executable.record import Input, Value
from lightning_kit.trainer.wrapping import Original, Wrapper

Shapes = Mapping[str, list[int | str]]


@dataclass(frozen=True)
class Call:
    """The arguments of one call by name. The first `num_positional` were given without their names.

    `private` names the plain values that the user did not choose, and that no program may have built in.
    """

    arguments: dict[str, Any]
    num_positional: int
    positions: dict[str, int]
    private: frozenset[str] = frozenset()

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
        return replace(self, arguments=map_leaves(self.arguments, Tensor, change))

    def plain_values(self) -> dict[str, Any]:
        """The strings and numbers by dotted name. A container without a tensor counts as one value."""
        return dict(self._plain_values(self.arguments, ""))

    def _plain_values(self, container: Any, name: str) -> Iterator[tuple[str, Any]]:
        for key, member in (children(container) or {}).items():
            path = join(name, str(key))
            if tensors_in(member):
                yield from self._plain_values(member, path)
            elif path in self.private or holds_values(member):
                yield path, member

    def from_batch(self, *, batch_has_values: bool) -> Self:
        """For a watched call. Beside a batch of tensors alone, a bare value or a tuple is a setting."""
        values = self.plain_values()
        bare = self.arguments.keys() & values
        settings = {name for name in bare if type(values[name]) is tuple or children(values[name]) is None}
        return replace(self, private=frozenset(values if batch_has_values else values.keys() - settings))

    def describe(self, shapes: Shapes | None = None, unread: Collection[str] = ()) -> dict[str, Input]:
        """Types, dtypes and shapes. With a program's `shapes`, also the constants that it has built in."""
        return {
            name: Input(
                **dict(_describe(value, name, shapes, unread)),
                position=self.positions.get(name),
                keyword=index >= self.num_positional,
            )
            for index, (name, value) in enumerate(self.arguments.items())
        }


def holds_values(value: Any) -> bool:
    """Whether there is more in it than tensors, flags and None."""
    return not all(isinstance(leaf, Tensor | bool | None) for _, leaf in leaves(value))


def _describe(value: Any, name: str, shapes: Shapes | None, unread: Collection[str]) -> Value:
    if isinstance(value, Tensor):
        own: list[int | str] | None = None if value.is_nested else list(value.shape)
        return Value(type="tensor", dtype=dtype_name(value), shape=shapes[name] if shapes else own)
    members = children(value)
    kind = type_name(value)
    if name in unread:
        return Value(type=kind, unread=True)
    if members is None:
        return Value(type=kind, value=value if shapes or isinstance(value, bool) else None)
    if not shapes and not tensors_in(value):  # Such as a batch of raw texts, which may be very long.
        return Value(type=kind)
    items = {str(key): _describe(member, f"{name}.{key}", shapes, unread) for key, member in members.items()}
    return Value(type=kind, items=items)


def type_name(value: Any) -> str:
    return (type(value) if children(value) is None else builtin_type(value)).__name__


class FirstCall:
    """Sees how a module is really called, until `close`. A hook would miss `self.forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._seen: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.close = Wrapper(module, "forward", self._note).remove

    def _note(self, forward: Original, /, *args: Any, **kwargs: Any) -> Any:
        # Only what torch.compile can trace without a graph break. The model may pop from a dict it is given.
        if not self._seen:
            self._seen.append((tuple(dict(arg) if type(arg) is dict else arg for arg in args), kwargs))
        return forward(*args, **kwargs)

    def call(self) -> Call | None:
        """The first call, if any, without the casts of mixed precision: it suits the weights as stored."""
        if not self._seen:
            return None
        stored = {parameter.dtype for parameter in self._module.parameters()}

        def widen(_: str, tensor: Tensor) -> Tensor:
            was_cast = tensor.dtype in (torch.float16, torch.bfloat16) and tensor.dtype not in stored
            return tensor.detach().float() if was_cast else tensor

        return Call.of(self._module, *self._seen[0]).map(widen)
