"""Temporary attributes on objects that belong to others."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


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


@contextmanager
def wrapping(owners: Iterable[object], name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of each owner's method to `wrapper` for a block, with that method as the first argument."""
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(overridden(owner, **{name: _Wrapped(owner, name, wrapper)}))
        yield


class _Wrapped:
    """Pickles as the method alone. A spawned worker gets the Trainer if `collate_fn` is a data module's."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self.owner, self.name, self.wrapper, self.method = owner, name, wrapper, getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)
