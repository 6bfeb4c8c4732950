"""What a module holds besides its weights, noted so that it can be put back after a validation."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kit.core.content import is_dense
from lightning_kit.core.names import is_metric, named_modules
from lightning_kit.trainer.interrupts import uninterrupted

LARGEST_BUFFER = 2**20  # In bytes. A larger one may be a frozen base, which no evaluation should copy.

_LARGEST_IN_A_LIST = 2**10  # Lists mostly gather outputs, which nothing writes again.
_LONGEST_SEARCHED = 10_000  # A longer container is a dataset or a vocabulary.
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}
_ATOMS = (type(None), Number, str, bytes, torch.dtype, torch.device)
_CONTAINERS = (dict, list, set, deque)
_DATA = (*_ATOMS, *_CONTAINERS, tuple, Tensor, np.ndarray)


class ModuleState:
    """Attributes, buffers, metrics and random generators, also inside containers and objects of plain data.

    `others` are searched in the same way. Of parameters and large tensors, only `tensors` are copied.
    """

    def __init__(self, module: nn.Module, others: Iterable[Any] = (), tensors: Iterable[Tensor] = ()) -> None:
        self._steps: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        for tensor in tensors:
            self._copy(tensor)
        for each in (module, *others):
            self._note(each, LARGEST_BUFFER)

    def restore(self) -> None:
        with uninterrupted():
            for step in self._steps:
                step()

    def _note(self, value: Any, largest: float) -> None:
        if isinstance(value, _ATOMS) or id(value) in self._seen:
            return
        if isinstance(value, nn.Module):
            for _, layer in named_modules(value):
                self._note_layer(layer)
            return
        self._seen.add(id(value))
        if isinstance(value, (*_CONTAINERS, tuple)):
            self._note_container(value, largest)
        elif _is_writable(value):
            if value.nbytes <= largest:
                self._copy(value)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._steps.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._steps.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self._steps.append(partial(value.setstate, value.getstate()))
        elif _is_plain_data(value):
            self._note(vars(value), LARGEST_BUFFER)

    def _note_layer(self, layer: nn.Module) -> None:
        if id(layer) in self._seen:
            return
        self._seen.add(id(layer))
        own = vars(layer)
        self._steps.append(partial(_refill, own, dict(own)))
        self._steps.append(partial(_refill, own["_modules"], dict(own["_modules"])))
        for name in own.keys() - _TORCHS_OWN:
            self._note(own[name], float("inf") if is_metric(layer) else LARGEST_BUFFER)

    def _note_container(self, container: Any, largest: float) -> None:
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            self._steps.append(partial(_refill, container, dict(container) if is_dict else list(container)))
        if len(container) <= _LONGEST_SEARCHED:
            for part in container.values() if is_dict else container:
                self._note(part, largest if is_dict else _LARGEST_IN_A_LIST)

    def _copy(self, array: Any) -> None:
        self._seen.add(id(array))
        if isinstance(array, Tensor):
            self._steps.append(partial(_rewrite_tensor, array, array.detach().clone()))
        else:
            self._steps.append(partial(np.copyto, array, array.copy()))


def _is_writable(value: Any) -> bool:
    """Whether it is an array that is no weight. FSDP leaves views of its weights, with their memory freed."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    if not is_dense(value) or isinstance(value, nn.Parameter) or value.requires_grad:
        return False
    return bool(value.untyped_storage().nbytes() or not value.numel())


def _is_plain_data(value: Any) -> bool:
    """As a hand-written meter is, and a Trainer, a logger or a queue is not."""
    own = getattr(value, "__dict__", None)
    if type(own) is not dict or isinstance(value, Optimizer | Tensor):
        return False
    return all(isinstance(each, _DATA) for each in own.values())


def _refill(container: Any, earlier: Any) -> None:
    members = (container.values(), earlier.values()) if isinstance(earlier, dict) else (container, earlier)
    if len(container) == len(earlier) and all(map(operator.is_, *members)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in earlier.items():  # A Counter's `update` would add.
            container[key] = value
    elif isinstance(container, set):
        container.update(earlier)
    else:
        container.extend(earlier)


@torch.inference_mode()
def _rewrite_tensor(tensor: Tensor, earlier: Tensor) -> None:
    if tensor.shape != earlier.shape:  # An observer resizes its buffers.
        tensor.resize_(earlier.shape)
    if not tensor.equal(earlier.to(tensor)):  # One that was not written may be read-only.
        tensor.copy_(earlier)
