"""Hooks on the `step` of every optimizer, which come and go without harm to a step in another thread.

Each `step` walks torch's dicts of global hooks, and raises if they change. So ours stay out of them.
"""

import threading
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

Hook = Callable[..., None]

_TORCH = import_module("torch.optim.optimizer")  # `torch.optim` deletes the attribute.


class _Hooks(UserDict[int, Hook]):
    """Takes the place of one of torch's dicts while we have hooks. Everybody else's still go into that."""

    def __init__(self, name: str) -> None:
        self.data = getattr(_TORCH, name)
        self._name = name
        self._ours: tuple[Hook, ...] = ()
        self._lock = threading.Lock()

    def values(self) -> Any:
        return (*self.data.values(), *self._ours)

    @contextmanager
    def including(self, hook: Hook) -> Iterator[None]:
        with self._lock:
            self._ours = (*self._ours, hook)
            setattr(_TORCH, self._name, self)
        try:
            yield
        finally:
            with self._lock:
                self._ours = tuple(each for each in self._ours if each is not hook)
                if not self._ours:
                    setattr(_TORCH, self._name, self.data)


before_each_step = _Hooks("_global_optimizer_pre_hooks").including
after_each_step = _Hooks("_global_optimizer_post_hooks").including
