"""Reading a pickle without importing or calling anything that it names, and writing it again as it was."""

import copyreg
import pickle
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Self


class Unbuilt(dict[Any, Any]):
    """In place of a pickled object: it only collects what the object would have been built from.

    Each class or function that a pickle names is a subclass of that name, from `reference`.
    """

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    appended: list[Any]
    state: Any = None
    was_called = False  # or only allocated, as most classes are

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        if name_of(cls) == "builtins.getattr" and is_reference(arguments[0]):  # A class within a class.
            return reference(arguments[0].__module__, f"{arguments[0].__qualname__}.{arguments[1]}")
        self = super().__new__(cls)
        self.arguments = arguments
        self.keywords = keywords
        self.appended = []
        return self

    def __init__(self, /, *_: Any, **__: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> Any:
        return reference("operator", "call")(self, *arguments)

    def extend(self, items: Iterable[Any]) -> None:
        self.appended += items

    def append(self, item: Any) -> None:
        self.appended.append(item)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def reference(module: str, name: str) -> type[Unbuilt]:
    return type(name, (Unbuilt,), {"__module__": module})


def is_reference(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Unbuilt)


def is_unbuilt(value: Any) -> bool:
    return isinstance(value, Unbuilt) or is_reference(value)


def name_of(value: Any) -> str:
    """The dotted name that the pickle gave, of a reference or of what an object would be built by."""
    named = value if isinstance(value, type) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def holds_unbuilt(value: Any) -> bool:
    """Whether it is one, or has one in its plain containers, which may hold themselves."""
    waiting = [value]
    seen = set()
    while waiting:
        part = waiting.pop()
        if is_unbuilt(part):
            return True
        if isinstance(part, dict | list | tuple | set | frozenset) and id(part) not in seen:
            seen.add(id(part))
            waiting += part
            if isinstance(part, dict):
                waiting += dict.values(part)
    return False


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # torch writes protocol 2, which has the names of Python 2.
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else reference(module, name)


class UnbuiltPickler(pickle._Pickler):
    """Writes each unbuilt object as it was read. Only the pickler in Python can be told how to name one."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Unbuilt):
            return NotImplemented
        if value.keywords:
            raise pickle.PicklingError(f"{name_of(value)} has keyword arguments, which protocol 2 lacks.")
        call = (type(value), value.arguments)
        if not value.was_called:
            call = (vars(copyreg)["__newobj__"], (type(value), *value.arguments))
        return *call, value.state, iter(value.appended), iter(value.items())

    def save_global(self, obj: Any, name: str | None = None) -> None:
        pickler: Any = self  # Its own methods are not declared anywhere.
        if not is_reference(obj):
            super().save_global(obj, name)  # type: ignore[misc]
            return
        owner, _, leaf = obj.__qualname__.rpartition(".")
        if owner:
            pickler.save_reduce(getattr, (reference(obj.__module__, owner), leaf), obj=obj)
        elif not f"{obj.__module__}{leaf}".isprintable():  # A line break would end the name.
            raise pickle.PicklingError(f"{name_of(obj)!r} is not a name.")
        else:
            pickler.write(pickle.GLOBAL + f"{obj.__module__}\n{leaf}\n".encode())
            pickler.memoize(obj)
