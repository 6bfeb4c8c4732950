"""Layers that act on `train()` and `eval()`: they cache tensors derived from weights, or merge adapters.

Weights are swapped, saved and loaded with such layers in train mode. What our own calls did to them is undone
afterwards, bit for bit: merging and unmerging would otherwise leave rounding errors in the frozen weights.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit.core.content import address, digest, is_dense
from lightning_kit.core.names import named_tensors
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.rng import isolated_rng
from lightning_kit.trainer.backends import backend_of

_ABSENT = object()


class Changes:
    """What some calls did to a model: the earlier values of its tensors, attributes and containers."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.requires_grad: list[tuple[Tensor, bool]] = []
        self.entries: list[tuple[dict[Any, Any], Any, Any]] = []
        self.collections: list[tuple[Any, Any]] = []
        self.alters_state = False

    def undo(self, model: nn.Module) -> None:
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
        if self.tensors:
            tensors, backend = named_tensors(model), backend_of(model)
            with torch.inference_mode():
                for name in self.tensors.keys() & tensors.keys():
                    part, earlier = backend.local(tensors[name]), self.tensors[name]
                    if part.shape == earlier.shape:
                        part.data.copy_(earlier)
                    else:
                        part.data = earlier


class Modes:
    """The modes that a model's layers are in now, and the way to train mode and back."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.layers = [each for each in model.modules() if _acts_on_modes(type(each))]
        self.flags = {part: part.training for part in model.modules()} if self.layers else {}

    def to_train(self) -> Changes:
        def call() -> None:
            done: set[nn.Module] = set()
            for layer in self.layers:
                if layer not in done:
                    layer.train()
                    done.update(layer.modules())

        return self._recorded(call, flags_of=self.flags.keys() - set(self.layers))

    def back(self) -> Changes:
        def call() -> None:
            for layer in self.layers:  # Parents come first, and set their children's modes too.
                if layer.training != self.flags[layer]:
                    layer.train() if self.flags[layer] else layer.eval()

        return self._recorded(call, flags_of=set(self.flags))

    def _recorded(self, call: Callable[[], None], flags_of: set[nn.Module]) -> Changes:
        """Make the call, and then give some modules their own `training` flags back."""
        changes = Changes()
        if not self.layers:
            return changes
        failed = False
        with _noting_attributes(self.flags, changes), _noting_tensors(self.model, changes), isolated_rng():
            try:
                call()
            except Exception:  # A layer that cannot change its mode has nothing that depends on one.
                failed = True
            for module in flags_of:
                if module.training != self.flags[module]:
                    module.training = self.flags[module]
        if failed:
            changes.undo(self.model)
        return Changes() if failed else changes


@contextmanager
def _noting_attributes(modules: Iterable[nn.Module], changes: Changes) -> Iterator[None]:
    containers: list[Any] = [vars(module) for module in modules]
    containers += [each for own in containers for each in own.values() if type(each) in (dict, list, set)]
    before = [each.copy() for each in containers]
    yield
    for now, earlier in zip(containers, before, strict=True):
        if isinstance(now, dict):
            keys = (key for key in {*now, *earlier} if now.get(key, _ABSENT) is not earlier.get(key, _ABSENT))
            changes.entries += [(now, key, earlier.get(key, _ABSENT)) for key in keys]
        elif set(map(id, now)) != set(map(id, earlier)) or len(now) != len(earlier):
            changes.collections.append((now, earlier))


@contextmanager
def _noting_tensors(model: nn.Module, changes: Changes) -> Iterator[None]:
    tensors, local = named_tensors(model), backend_of(model).local
    flags = [(tensor, tensor.requires_grad) for tensor in tensors.values()]
    parts = {name: local(tensor).detach() for name, tensor in tensors.items() if is_dense(local(tensor))}
    with _CopiesBeforeWrites(parts) as writes:
        yield
    for name, part in parts.items():
        now, earlier = local(tensors[name]), writes.copies.get(name, part)
        if address(now) != address(earlier) and digest(now) != digest(earlier):
            changes.tensors[name] = earlier
    changes.requires_grad = [(tensor, flag) for tensor, flag in flags if tensor.requires_grad != flag]
    members = [
        {name: id(tensor) for name, tensor in each.items()} for each in (tensors, named_tensors(model))
    ]
    changes.alters_state = bool(changes.tensors) or members[0] != members[1]


def _acts_on_modes(kind: type[nn.Module]) -> bool:
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


class _CopiesBeforeWrites(TorchDispatchMode):
    """Only what is written gets copied, so a frozen base that is left alone costs nothing."""

    def __init__(self, parts: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: dict[str, Tensor] = {}
        self._by_storage: dict[int, dict[str, Tensor]] = {}
        for name, part in parts.items():
            self._by_storage.setdefault(part.untyped_storage().data_ptr(), {})[name] = part

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = func._schema.arguments
        given = {**dict(zip((each.name for each in declared), args, strict=False)), **(kwargs or {})}
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for tensor in tensors_in(written).values():
            if is_dense(part := getattr(tensor, "_local_tensor", tensor)):
                sharers = self._by_storage.pop(part.untyped_storage().data_ptr(), {})
                self.copies |= {name: each.to("cpu", copy=True) for name, each in sharers.items()}
        return func(*args, **(kwargs or {}))


@contextmanager
def unmerged(model: nn.Module) -> Iterator[bool]:
    """Inside the block the model's tensors are as a new model has them, with no adapter merged.

    Yields whether that changed any. Afterwards the model is exactly as it was.
    """
    modes = Modes(model)
    changes = modes.to_train()
    # A layer that changes at each call, as by drawing noise, has no state that belongs to a mode.
    again = modes.to_train() if changes.alters_state else Changes()
    again.undo(model)
    is_needed = changes.alters_state and not again.alters_state
    try:
        if is_needed:
            yield True
    finally:
        modes.back().undo(model)
        changes.undo(model)
    if not is_needed:
        yield False


@contextmanager
def reloading(model: nn.Module) -> Iterator[None]:
    """The block loads tensors that were saved `unmerged`. Then the layers derive from them what they need."""
    modes = Modes(model)
    modes.to_train()
    try:
        yield
    finally:
        modes.back()
