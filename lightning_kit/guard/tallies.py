"""A copy of what a step adds up outside buffers: torchmetrics, and the module's own containers and totals."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_kit.core.content import is_dense
from lightning_kit.core.internals import all_modules, count_of_writes
from lightning_kit.core.names import is_metric
from lightning_kit.guard.buffers import SMALL_BYTES, write_back

_GROUPS = "_groups"  # A MetricCollection merges for good the metrics that its first batch leaves equal.
_MOST_MEMBERS = 1024  # of a container that is copied at each step
_TORCHS_OWN = frozenset(vars(nn.Module()))
_CONTAINERS = (list, deque, dict)


class _Contents:
    """What a list, a deque or a dict held. Of a long one only the end is noted, which costs nothing."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._length = len(container)
        self._last = next(reversed(container), None)
        self.members: Any = None
        if self._length <= _MOST_MEMBERS:
            self.members = dict(container.items()) if isinstance(container, dict) else list(container)

    def restore(self) -> None:
        """It writes only what has changed, as some subclasses take no write."""
        now = self._container
        before = self.members
        if before is None:
            remove_last = now.popitem if isinstance(now, dict) else now.pop
            for _ in range(self._count_added()):
                remove_last()
        elif isinstance(now, dict):
            for key in now.keys() - before.keys():
                del now[key]
            for key, value in before.items():
                if key not in now or now[key] is not value:
                    now[key] = value
        elif list(map(id, now)) != list(map(id, before)):
            now.clear()
            now.extend(before)

    def _count_added(self) -> int:
        if len(self._container) > self._length:
            return len(self._container) - self._length
        # A full window is no longer than it was.
        return next((count for count, each in enumerate(reversed(self._container)) if each is self._last), 0)


class _Copy(NamedTuple):
    tensor: Tensor  # It keeps its id from being used again.
    writes: tuple[int, int]
    values: Tensor


class TallyBackup:
    """A tensor is copied again only after a write, so a metric that training leaves alone costs one copy."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._metrics: list[tuple[dict[str, Any], dict[str, Any]]] = []  # attributes, now and before
        self._members: dict[int, tuple[list[Any], list[Any]]] = {}  # their list states, now and before
        self._attributes: dict[str, Any] = {}
        self._contents: dict[int, _Contents] = {}
        self._tensors: list[Tensor] = []
        self._copies: dict[int, _Copy] = {}

    def take(self, callbacks: Iterable[object]) -> None:
        earlier = self._copies
        self._copies = {}
        members = self._members
        self._members = {}
        own = vars(self._module)
        self._attributes = {name: value for name, value in own.items() if name not in _TORCHS_OWN}
        self._metrics = []
        self._contents = {}
        held = list(self._look_into(self._attributes.values()))
        self._tensors = [each for each in held if _is_small(each)]
        for tensor in self._tensors:
            self._copy(tensor, 0, earlier)
        held += [each for callback in callbacks for each in vars(callback).values()]
        for attributes in map(vars, _metrics_of(self._module, held)):
            before = attributes.copy()
            if _GROUPS in before:
                before[_GROUPS] = copy.deepcopy(before[_GROUPS])
            self._metrics.append((attributes, before))
            for value in before.values():
                if isinstance(value, list):
                    self._members[id(value)] = value, _caught_up(*members.get(id(value), (value, [])))
                elif isinstance(value, Tensor) and is_dense(value):
                    self._copy(value, before.get("_update_count", 0), earlier)

    def restore(self) -> None:
        for attributes, before in self._metrics:
            attributes.update(before)
            if _GROUPS in before:
                attributes[_GROUPS] = copy.deepcopy(before[_GROUPS])
            for value in before.values():
                self._write_back(value)
        for members, earlier in self._members.values():
            members[:] = earlier
        # Other attributes may count or describe anything, so only those that were spoiled go back.
        own = vars(self._module)
        for name, before in self._attributes.items():
            if before is not None and _is_spoiled(own.get(name)):
                own[name] = before
        for tensor in filter(_is_spoiled, self._tensors):
            self._write_back(tensor)

    def restore_containers(self) -> None:
        """Call this after the batch's last hook, which may look for what `training_step` has left."""
        own = vars(self._module)
        for name, before in self._attributes.items():
            if isinstance(before, _CONTAINERS) or _is_spoiled(own.get(name)):
                own[name] = before
        for contents in self._contents.values():
            contents.restore()

    def _look_into(self, values: Iterable[Any]) -> Iterator[Any]:
        """Note the containers among the values and in their dicts. Yield the other values."""
        for value in values:
            if not isinstance(value, _CONTAINERS):
                yield value
            elif id(value) not in self._contents:
                contents = self._contents[id(value)] = _Contents(value)
                if isinstance(contents.members, dict):
                    yield from self._look_into(contents.members.values())

    def _copy(self, tensor: Tensor, updates: int, earlier: dict[int, _Copy]) -> None:
        writes = count_of_writes(tensor), updates
        known = self._copies.get(id(tensor)) or earlier.get(id(tensor))
        if known is None or known.writes != writes:
            known = _Copy(tensor, writes, tensor.detach().clone())
        self._copies[id(tensor)] = known

    def _write_back(self, value: Any) -> None:
        """In place, as the metrics of a collection share their states."""
        if known := self._copies.get(id(value)):
            write_back(value, known.values)


def _caught_up(state: list[Any], copied: list[Any]) -> list[Any]:
    """A metric appends to its list or empties it, so only the new members need copying."""
    if not 0 < len(copied) <= len(state) or state[len(copied) - 1] is not copied[-1]:
        return state.copy()
    copied.extend(state[len(copied) :])
    return copied


def _metrics_of(module: nn.Module, held: Iterable[Any]) -> Iterator[nn.Module]:
    for root in (module, *filter(_is_metric_or_collection, held)):
        modules = all_modules(root)
        samples = dict(zip(map(type, modules), modules, strict=True))  # A large model has few classes.
        kinds = {kind for kind, each in samples.items() if _is_metric_or_collection(each)}
        yield from (each for each in modules if type(each) in kinds)


def _is_metric_or_collection(value: Any) -> bool:
    return is_metric(value) or hasattr(type(value), "add_metrics")


def _is_small(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and is_dense(value)
    return is_tensor and value.is_floating_point() and value.nbytes <= SMALL_BYTES


def _is_spoiled(value: Any) -> bool:
    if _is_small(value):
        return not value.float().isfinite().all()
    return isinstance(value, Real) and not isinstance(value, int) and not math.isfinite(value)
