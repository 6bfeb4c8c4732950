"""Layers that act on `train()` and `eval()`: they cache tensors derived from weights, or merge adapters.

Weights are swapped, saved and loaded with such layers in train mode. What our own calls did to them is undone
afterwards, bit for bit: merging and unmerging would otherwise leave rounding errors in the frozen weights.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit.core.content import digest, is_dense
from lightning_kit.core.internals import all_modules, registries
from lightning_kit.core.names import named_tensors
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.rng import Place, isolated_rng
from lightning_kit.trainer.backends import Backend, backend_of

_ABSENT = object()
# Where the two methods are known to set flags alone. Recording them would slow down most saves.
_TOUCH_NO_TENSOR = {"torch.nn.modules.module", "transformers.modeling_utils"}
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
            if (part := self.local(registry[name])).shape != earlier.shape:
                part.data = earlier.to(part.device)
            with torch.inference_mode():
                part.data.copy_(earlier)

    def places(self) -> set[tuple[int, Any]]:
        return {(id(mapping), key) for mapping, key, _ in (*self.tensors, *self.entries)}

    def at(self, places: set[tuple[int, Any]]) -> "Changes":
        tensors, entries = (
            [c for c in each if (id(c[0]), c[1]) in places] for each in (self.tensors, self.entries)
        )
        return Changes(self.local, tensors, entries=entries)


class Modes:
    """The modes that a model's layers are in now, and the way to train mode and back."""

    def __init__(self, model: nn.Module) -> None:
        modules = all_modules(model)
        kinds = {kind for kind in set(map(type, modules)) if _is_own(getattr(kind, "train", None))}
        # A parent's eval() calls train(False) on its children, so only the root's own eval() counts.
        self.layers = [m for m in modules if type(m) in kinds or (m is model and _is_own(type(m).eval))]
        self.flags = {module: module.training for module in modules} if self.layers else {}
        self.random_places: set[tuple[int, Any]] = set()
        self._model, self._local = model, (backend_of(model) if self.layers else Backend()).local

    def to_train(self, draws: Place | None = None) -> Changes:
        """`draws` seeds the random numbers of the calls. The run's own stay as they are."""

        def call() -> None:
            done: set[nn.Module] = set()
            for layer in self.layers:
                if layer not in done and self._switch(layer, True):
                    done.update(layer.modules())

        if not self.layers:
            return Changes(self._local)
        return self._recorded(call, self.flags.keys() - self.layers, draws)

    def unmerge(self) -> Changes:
        """As `to_train`, but what changes at each call, such as drawn noise, keeps its value in both ways."""
        changes = self.to_train()
        if self.owners(changes.places()):
            again = self.to_train(draws=("again",))
            self.random_places = {
                (id(mapping), key)
                for mapping, key, earlier in (*again.tensors, *again.entries)
                if is_dense(earlier) and digest(earlier) != digest(self._local(mapping.get(key, earlier)))
            }
            again.undo()
            changes.at(self.random_places).undo()
        return changes

    def back(self) -> Changes:
        def call() -> None:
            for layer in self.layers:  # Parents come first, and set their children's modes too.
                if layer.training != self.flags[layer]:
                    self._switch(layer, self.flags[layer])

        is_there = all(layer.training == self.flags[layer] for layer in self.layers)
        changes = Changes(self._local) if is_there else self._recorded(call, self.flags, None)
        changes.at(self.random_places).undo()
        return changes

    def owners(self, places: set[tuple[int, Any]]) -> set[nn.Module]:
        """The modules that have a tensor or a child at one of these places."""
        mappings = {mapping for mapping, _ in places}
        return {module for module in self.flags if not mappings.isdisjoint(map(id, registries(module)))}

    def _switch(self, layer: nn.Module, training: bool) -> bool:
        with suppress(Exception):  # A layer that cannot change its mode has nothing that depends on one.
            layer.eval() if layer is self._model and not training else layer.train(training)
            return True
        return False

    def _recorded(
        self, call: Callable[[], None], keeping_flags: Iterable[nn.Module], draws: Place | None
    ) -> Changes:
        changes = Changes(self._local)
        with self._noting_attributes(changes), isolated_rng(place=draws), self._noting_tensors(changes):
            call()
            for module in keeping_flags:
                if module.training != self.flags[module]:
                    module.training = self.flags[module]
        return changes

    @contextmanager
    def _noting_attributes(self, changes: Changes) -> Iterator[None]:
        containers: list[Any] = list(map(vars, self.flags))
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
    def _noting_tensors(self, changes: Changes) -> Iterator[None]:
        places = [
            (registry, name, tensor, tensor.requires_grad, self._local(tensor).detach())
            for module in self.flags
            for registry in registries(module)[1:]
            for name, tensor in registry.items()
            if tensor is not None and is_dense(self._local(tensor))
        ]
        with _CopiesBeforeWrites([part for *_, part in places], self._local) as writes:
            yield
        for registry, name, tensor, flag, part in places:
            now, earlier = self._local(tensor), writes.copies.get(id(part), part)
            if now.data_ptr() != earlier.data_ptr() and digest(now) != digest(earlier):
                changes.tensors.append((registry, name, earlier))
            if tensor.requires_grad != flag:
                changes.requires_grad.append((tensor, flag))


def _is_own(method: object) -> bool:
    return getattr(method, "__module__", None) not in _TOUCH_NO_TENSOR


class _CopiesBeforeWrites(TorchDispatchMode):
    """Only what is written gets copied, so a frozen base that is left alone costs nothing."""

    def __init__(self, parts: list[Tensor], local: Callable[[Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parts, self._local = parts, local
        self.copies: dict[int, Tensor] = {}

    @cached_property
    def _by_storage(self) -> dict[int, list[Tensor]]:
        sharers = defaultdict(list)
        for part in self._parts:
            sharers[part.untyped_storage().data_ptr()].append(part)
        return sharers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = func._schema.arguments
        given = {**dict(zip((each.name for each in declared), args, strict=False)), **(kwargs or {})}
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for part in filter(is_dense, map(self._local, tensors_in(written).values())):
            sharers = self._by_storage.pop(part.untyped_storage().data_ptr(), ())
            self.copies |= {id(each): each.to("cpu", copy=True) for each in sharers}
        return func(*args, **(kwargs or {}))


@contextmanager
def unmerged(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Inside the block the model's tensors are those of train mode, with no adapter merged.

    Yields the modules whose tensors that changed. Afterwards the model is exactly as it was.
    """
    modes = Modes(model)
    changes = modes.unmerge()
    altered = modes.owners(changes.places() - modes.random_places)
    try:
        if altered:
            yield altered
    finally:
        modes.back().undo()
        changes.undo()
    if not altered:
        yield altered


def rewritten_in_eval(model: nn.Module) -> set[str]:
    """The names of the tensors that eval() changes, and so may leave with rounding errors."""
    with unmerged(model):
        modes = Modes(model)
        modes.flags = dict.fromkeys(modes.flags, False)
        changes = modes.back()
        modes.to_train().undo()
        changes.undo()
        written = {id(mapping.get(key)) for mapping, key, _ in (*changes.tensors, *changes.entries)}
        return {name for name, tensor in named_tensors(model).items() if id(tensor) in written}


@contextmanager
def reloading(model: nn.Module) -> Iterator[None]:
    """The block loads tensors that were saved `unmerged`. Then the layers derive from them what they need."""
    modes = Modes(model)
    modes.to_train()
    try:
        yield
    finally:
        modes.back()
