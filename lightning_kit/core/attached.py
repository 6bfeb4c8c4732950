"""State that belongs to a module object: its averages and its base."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_kit.core.names import unwrap_model

T = TypeVar("T")

_ATTRIBUTE = "_lightning_kit"


class _Attachments:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.by_kind: dict[Any, Any] = {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A copy or pickle of the module gets None: it stays small and needs no kit. Spawned ranks get it all.
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (type(None), ())


class ByValue:
    """Tensors that reach a spawned rank as bytes. As shared memory, each would take a file descriptor."""

    def __init__(self, tensors: Any) -> None:
        self._tensors = tensors

    def __reduce__(self) -> tuple[Any, ...]:
        torch.save(self._tensors, buffer := io.BytesIO())
        return _from_bytes, (buffer.getvalue(),)


def _from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def attached(module: nn.Module, kind: Callable[[nn.Module], T]) -> T:
    """The module's one instance of `kind`, made on first use. It lives exactly as long as the module."""
    module = unwrap_model(module)
    attachments = vars(module).get(_ATTRIBUTE)
    if attachments is None or attachments.module is not module:  # A shallow copy inherits the attribute.
        attachments = vars(module)[_ATTRIBUTE] = _Attachments(module)
    if kind not in attachments.by_kind:
        attachments.by_kind[kind] = kind(module)
    instance: T = attachments.by_kind[kind]
    return instance


@contextmanager
def set_aside(module: nn.Module, kind: Callable[[nn.Module], Any]) -> Iterator[None]:
    """Inside the block the module has a new instance of `kind`. Afterwards it has the earlier one again."""
    earlier = attached(module, kind)
    by_kind = vars(unwrap_model(module))[_ATTRIBUTE].by_kind
    del by_kind[kind]
    try:
        yield
    finally:
        by_kind[kind] = earlier
