"""A pause for Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes many objects and no cycles. The collector would take up to a third of its time."""
    if not gc.isenabled():  # The pause may be another thread's, which is about to end it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
