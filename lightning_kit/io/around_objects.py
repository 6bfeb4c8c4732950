"""Loading a file of torch's around the pickled objects in it, which stay `Unbuilt`.

torch's safe loader can step over an object only through an allow-list that all threads share, and not over a
subclass of list or dict. So the pickle is read inert, and then what that loader would build is built.
"""

import pickle
from collections import Counter, OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from lightning_kit.core.internals import globals_that_torch_loads
from lightning_kit.io.unbuilt import (
    InertUnpickler,
    Unbuilt,
    UnbuiltPickler,
    holds_unbuilt,
    is_reference,
    is_unbuilt,
    name_of,
)


class _Storage(Unbuilt):
    """Keeps a tensor's memory out of the pickle's reach."""

    storage: Any


class _Unpickler(InertUnpickler):
    def load(self) -> Any:
        load_storage = self.persistent_load  # torch has set it.

        def wrapped(saved: Any) -> _Storage:
            kind, storage_class, *rest = saved
            if is_reference(storage_class):  # torch knows the typed ones by name.
                storage_class = torch.UntypedStorage
            holder = _Storage()
            holder.storage = load_storage((kind, storage_class, *rest))
            return holder

        self.persistent_load = wrapped  # type: ignore[method-assign]
        return Builder().build(super().load())


class _Pickler(UnbuiltPickler):
    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        super().save(obj.storage if type(obj) is _Storage else obj, save_persistent_id)  # type: ignore[misc]


# What torch.load and torch.save take as `pickle_module`.
PICKLE_MODULE = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, Pickler=_Pickler)


class Builder:
    """Copies plain containers, and builds in them what torch's safe loader would. The rest stays unbuilt."""

    def __init__(self) -> None:
        self._allowed = globals_that_torch_loads()
        self._built: dict[int, tuple[Any, Any]] = {}  # The source is kept, or its id would be used again.

    def build(self, source: Any) -> Any:
        kind = type(source)
        if id(source) in self._built:
            return self._built[id(source)][1]
        if kind is _Storage:
            return source.storage
        if is_unbuilt(source):
            self._note(source, source)  # It may hold itself.
            return self._note(source, self.make(source))
        if kind in (tuple, set, frozenset):
            return self._note(source, kind(map(self.build, source)))
        if kind is list:
            items = self._note(source, [])
            items += map(self.build, source)
            return items
        if kind in (dict, OrderedDict, Counter):
            entries = self._note(source, kind())
            for key, value in kind.items(source):
                entries[self.build(key)] = self.build(value)
            if kind is OrderedDict:
                vars(entries).update(self.build(vars(source)))
            return entries
        return source

    def make(self, source: Any) -> Any:
        """The object for an unbuilt one or a reference."""
        target = self._allowed.get(name_of(source))
        if target is None or is_reference(source):
            return source if target is None else target
        arguments = self.build(source.arguments)
        state = self.build(source.state)
        if source or source.appended or source.keywords or holds_unbuilt((arguments, state)):
            return source
        value = target(*arguments) if source.was_called else target.__new__(target, *arguments)
        if state is not None:
            if type(value) not in self._allowed.values():
                raise pickle.UnpicklingError(f"A {type(value).__name__} takes no state.")
            _set_state(value, state)
        return value

    def _note(self, source: Any, built: Any) -> Any:
        self._built[id(source)] = source, built
        return built


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    for name, part in {**(attributes or {}), **(slots or {})}.items():
        object.__setattr__(value, name, part)


def has_objects(source: Path | IO[bytes]) -> bool:
    """Whether this is a zip of torch.save's that torch's safe loader would refuse."""
    try:
        return bool(torch.serialization.get_unsafe_globals_in_checkpoint(source))
    except pickle.UnpicklingError:  # An instruction that it lacks, as for a very long integer.
        return True
    except ValueError:  # TorchScript or the format before 1.6, which only torch's safe loader may see.
        return False
    finally:
        if not isinstance(source, Path):
            source.seek(0)


def load_around_objects(source: Path | IO[bytes], *, mmap: bool) -> Any:
    """Load a zip that `has_objects` onto the CPU. Nothing that it names runs but torch's own."""
    try:
        return torch.load(source, "cpu", PICKLE_MODULE, weights_only=False, mmap=mmap)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise pickle.UnpicklingError(repr(error)) from error
