"""Replacing methods and attributes on single objects that belong to others, and putting them back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

from lightning_kit.trainer.lightning import private

Original: TypeAlias = Callable[..., Any]  # the method that a wrapper replaces


@contextmanager
def overridden(owner: object, **attributes: Any) -> Iterator[None]:
    """Set attributes or methods on one instance for a block, past any `__setattr__` of its class."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class Wrapper:
    """Sends calls of one instance's method to `function`, with that method as the first argument.

    `function` must pass on the arguments that it does not know: a subclass or a later release may add some.
    """

    def __init__(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self._owner = owner
        self._name = name
        self._function = function
        self._was_own = name in vars(owner)
        self.__wrapped__ = getattr(owner, name)
        vars(owner)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the owner gets the plain method. Loader workers and spawned ranks are sent such copies.
        return (partial, (self.__wrapped__,)) if self._was_own else (getattr, (self._owner, self._name))

    def remove(self) -> None:
        own = vars(self._owner)
        if own.get(self._name) is self:  # Or somebody has wrapped this one, and still calls it.
            del own[self._name]
            if self._was_own:
                own[self._name] = self.__wrapped__


class Wrappers:
    """Wrappers that stay, each made once."""

    def __init__(self) -> None:
        self._by_method: dict[tuple[int, str], Wrapper] = {}

    def add(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        if (id(owner), name) not in self._by_method:
            private(owner, name)
            self._by_method[id(owner), name] = Wrapper(owner, name, function)

    def remove(self) -> None:
        while self._by_method:
            self._by_method.popitem()[1].remove()


def innermost(owner: object, name: str) -> tuple[object, str]:
    """Where to wrap a method so as to come inside the wrappers that it has. They may then go in any order."""
    while isinstance(wrapper := vars(owner).get(name), Wrapper):
        owner = wrapper
        name = "__wrapped__"
    return owner, name


def around(function: Callable[["partial[Any]"], Any]) -> Callable[..., Any]:
    """For a wrapper that changes no argument: `function` gets the call, ready to be made."""
    return lambda original, /, *args, **kwargs: function(partial(original, *args, **kwargs))


@contextmanager
def wrapping(owners: Iterable[object], name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Wrap each owner's method for a block."""
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(Wrapper(owner, name, function).remove)
        yield
