"""A copy of what a step adds up outside buffers: torchmetrics, and the module's own lists and totals."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_kit.core.content import is_dense
from lightning_kit.core.internals import all_modules, count_of_writes
from lightning_kit.core.names import is_metric
from lightning_kit.guard.buffers import SMALL_BYTES, write_back

_GROUPS = "_groups"  # A MetricCollection merges for good the metrics that its first batch leaves equal.


class _Copy(NamedTuple):
    tensor: Tensor  # It keeps its id from being used again.
    writes: tuple[int, int]
    values: Tensor


class TallyBackup:
    """A tensor is copied again only after a write, so a metric that training leaves alone costs one copy."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._metrics: list[tuple[dict[str, Any], dict[str, Any]]] = []  # attributes, now and before
        self._members: list[tuple[list[Any], list[Any]]] = []  # list states, now and before
        self._totals: dict[str, Tensor | float] = {}
        self._lengths: list[tuple[list[Any], int]] = []
        self._copies: dict[int, _Copy] = {}

    def take(self, callbacks: Iterable[object]) -> None:
        earlier, self._copies = self._copies, {}
        self._metrics, self._members = [], []
        for attributes in map(vars, _metrics_of(self._module, callbacks)):
            before = attributes.copy()
            if _GROUPS in before:
                before[_GROUPS] = copy.deepcopy(before[_GROUPS])
            self._metrics.append((attributes, before))
            for value in before.values():
                if isinstance(value, list):
                    self._members.append((value, value.copy()))
                elif isinstance(value, Tensor) and is_dense(value):
                    self._copy(value, before.get("_update_count", 0), earlier)
        own = vars(self._module)
        self._totals = {name: value for name, value in own.items() if _is_total(value)}
        for value in self._totals.values():
            if isinstance(value, Tensor):
                self._copy(value, 0, earlier)
        self._lengths = [(each, len(each)) for each in _lists_in(own)]

    def restore(self) -> None:
        for attributes, before in self._metrics:
            attributes.update(before)
            if _GROUPS in before:
                attributes[_GROUPS] = copy.deepcopy(before[_GROUPS])
            for value in before.values():
                self._write_back(value)
        for members, earlier in self._members:
            members[:] = earlier
        # Other attributes may count or describe anything, so only those that were spoiled go back.
        own = vars(self._module)
        for name, total in self._totals.items():
            if _is_total(own.get(name)) and not _is_finite(own[name]):
                own[name] = total
                self._write_back(total)

    def cut_lists(self) -> None:
        """Call this after the batch's last hook, which may look for what `training_step` has appended."""
        for members, length in self._lengths:
            del members[length:]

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


def _metrics_of(module: nn.Module, callbacks: Iterable[object]) -> Iterator[nn.Module]:
    held = [each for one in callbacks for each in vars(one).values() if _is_metric_or_collection(each)]
    for root in (module, *held):
        modules = all_modules(root)
        samples = dict(zip(map(type, modules), modules, strict=True))  # A large model has few classes.
        kinds = {kind for kind, each in samples.items() if _is_metric_or_collection(each)}
        yield from (each for each in modules if type(each) in kinds)


def _is_metric_or_collection(value: Any) -> bool:
    return is_metric(value) or hasattr(type(value), "add_metrics")


def _lists_in(attributes: dict[str, Any]) -> Iterator[list[Any]]:
    for value in attributes.values():
        candidates = value.values() if isinstance(value, dict) else [value]
        yield from (each for each in candidates if isinstance(each, list))


def _is_total(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_dense(value) and value.is_floating_point() and value.nbytes <= SMALL_BYTES
    return isinstance(value, float)


def _is_finite(total: Tensor | float) -> bool:
    return bool(total.float().isfinite().all()) if isinstance(total, Tensor) else math.isfinite(total)
