"""Recording what some calls do to a model's attributes and tensors, in order to undo it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit.core.content import digest, is_dense
from lightning_kit.core.nested import tensors_in

_ABSENT = object()
_CONTAINERS = {dict, list, set}


@dataclass
class Changes:
    """What some calls did to a model, as the earlier values of what they changed."""

    local: Callable[[Tensor], Tensor]
    tensors: list[tuple[dict[str, Any], str, Tensor]] = field(default_factory=list)  # registry, name, part
    requires_grad: list[tuple[Tensor, bool]] = field(default_factory=list)
    entries: list[tuple[dict[Any, Any], Any, Any]] = field(default_factory=list)  # dict, key, value
    collections: list[tuple[Any, Any]] = field(default_factory=list)  # list or set, members

    def undo(self) -> None:
        self.undo_attributes()
        self.undo_tensors()

    def undo_attributes(self) -> None:
        for mapping, key, value in self.entries:
            if value is _ABSENT:
                mapping.pop(key, None)
            else:
                mapping[key] = value
        for collection, members in self.collections:
            collection.clear()
            (collection.extend if isinstance(collection, list) else collection.update)(members)
        for tensor, flag in self.requires_grad:
            tensor.requires_grad_(flag)

    def undo_tensors(self) -> None:
        for registry, name, earlier in self.tensors:
            part = self.local(registry[name])
            if part.shape != earlier.shape:
                part.data = earlier.to(part.device)
            with torch.inference_mode():
                part.data.copy_(earlier)

    def places(self) -> set[tuple[int, Any]]:
        return {(id(mapping), key) for mapping, key, _ in (*self.tensors, *self.entries)}

    def present_values(self) -> list[Any]:
        """What stands at the changed places now. Two results are equal if nobody has touched them between."""
        parts = [self.local(registry[name]) for registry, name, _ in self.tensors if name in registry]
        entries = [id(mapping.get(key, _ABSENT)) for mapping, key, _ in self.entries if key != "training"]
        return [*entries, *((part.device, digest(part)) for part in parts)]

    def at(self, places: set[tuple[int, Any]]) -> "Changes":
        tensors, entries = (
            [c for c in each if (id(c[0]), c[1]) in places] for each in (self.tensors, self.entries)
        )
        return Changes(self.local, tensors, entries=entries)


@contextmanager
def recording(
    attributes: Iterable[dict[str, Any]], tensors: Iterable[dict[str, Any]], local: Callable[[Tensor], Tensor]
) -> Iterator[Changes]:
    """Note what the block does to the entries of the first dicts, and to the tensors in the second."""
    changes = Changes(local)
    with _noting_attributes(changes, list(attributes)), _noting_tensors(changes, tensors):
        yield changes


@contextmanager
def _noting_attributes(changes: Changes, containers: list[Any]) -> Iterator[None]:
    containers += [each for own in containers for each in own.values() if type(each) in _CONTAINERS]
    before = [each.copy() for each in containers]
    yield
    for now, earlier in zip(containers, before, strict=True):
        members = (now.values(), earlier.values()) if type(now) is dict else (now, earlier)
        if len(now) == len(earlier) and all(map(operator.is_, *members)):
            continue
        if type(now) is not dict:
            changes.collections.append((now, earlier))
            continue
        keys = [key for key in {*now, *earlier} if now.get(key, _ABSENT) is not earlier.get(key, _ABSENT)]
        changes.entries += [(now, key, earlier.get(key, _ABSENT)) for key in keys]


@contextmanager
def _noting_tensors(changes: Changes, registries: Iterable[dict[str, Any]]) -> Iterator[None]:
    local = changes.local
    places = [
        (registry, name, tensor, tensor.requires_grad, local(tensor).detach())
        for registry in registries
        for name, tensor in registry.items()
        if isinstance(tensor, Tensor) and is_dense(local(tensor))
    ]
    with _CopiesBeforeWrites([part for *_, part in places], local) as writes:
        yield
    for registry, name, tensor, flag, part in places:
        now = local(tensor)
        earlier = writes.copies.get(id(part), part)
        if now.data_ptr() != earlier.data_ptr() and digest(now) != digest(earlier):
            changes.tensors.append((registry, name, earlier))
        if tensor.requires_grad != flag:
            changes.requires_grad.append((tensor, flag))


class _CopiesBeforeWrites(TorchDispatchMode):
    """Only what is written gets copied, so a frozen base that is left alone costs nothing."""

    supports_higher_order_operators = True  # Such as flex attention. They have no schema, and write nothing.

    def __init__(self, parts: list[Tensor], local: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parts = parts
        self._local = local
        self.copies: dict[int, Tensor] = {}

    @cached_property
    def _by_storage(self) -> dict[int, list[Tensor]]:
        sharers = defaultdict(list)
        for part in self._parts:
            sharers[part.untyped_storage().data_ptr()].append(part)
        return sharers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = func._schema.arguments if hasattr(func, "_schema") else []
        given = {**dict(zip((each.name for each in declared), args, strict=False)), **(kwargs or {})}
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for part in filter(is_dense, map(self._local, tensors_in(written).values())):
            sharers = self._by_storage.pop(part.untyped_storage().data_ptr(), ())
            self.copies |= {id(each): each.to("cpu", copy=True) for each in sharers}
        return func(*args, **(kwargs or {}))
