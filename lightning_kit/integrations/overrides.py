"""Temporary attributes on objects that belong to others."""

from collections.abc import Iterator
from contextlib import contextmanager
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
