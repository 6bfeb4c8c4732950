"""The batches of a step, as the diagnosis needs them: kept, searched for NaN and inf, and saved."""

import copy
import math
import re
from collections import UserDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_kit.core.content import content_size, is_dense
from lightning_kit.core.extremes import nonfinite_values
from lightning_kit.core.messages import first_names
from lightning_kit.core.nested import children, leaves, tensors_in
from lightning_kit.core.rng import get_rng_state

if TYPE_CHECKING:
    import pytorch_lightning as pl

_KEPT_BYTES = 2**30  # of a step's batches; the latest one is kept in any case
_DEEPEST = 8  # Objects may refer to each other.
_IDENTIFIES_A_SAMPLE = re.compile(r"(^|[._])(id|idx|index|indice|key|name|path|file|filename|url)s?_*$", re.I)


@dataclass
class Call:
    """One call of `training_step`."""

    arguments: tuple[Any, ...]
    rng: dict[str, Any]
    batch_idx: int
    global_step: int
    losses: list[Tensor] = field(default_factory=list)

    def fresh_arguments(self) -> tuple[Any, ...]:
        """With containers of their own, as a `training_step` may pop its labels."""
        return tuple(map(_in_new_containers, self.arguments))

    def badness(self) -> float:
        loss = sum(float(each.sum()) for each in self.losses)
        return loss if math.isfinite(loss) else math.inf


class KeptCalls:
    """The calls of the present step, and the last one of the latest healthy step."""

    def __init__(self, trainer: "pl.Trainer", *, is_wanted: bool) -> None:
        self._trainer = trainer
        self._is_wanted = is_wanted
        self.of_step: list[Call] = []
        self.healthy: Call | None = None
        self._of_batch: Call | None = None
        self._batch_idx = 0
        self._bytes = 0

    def start_step(self) -> None:
        self.of_step = []
        self._bytes = 0

    def start_batch(self, batch_idx: int) -> None:
        self._of_batch = None
        self._batch_idx = batch_idx

    def keep(self, arguments: tuple[Any, ...]) -> None:
        """A line search calls `training_step` several times in a batch. The first call counts."""
        if self._of_batch or not self._is_wanted:
            return
        if self.of_step:
            self._bytes += sum(map(content_size, tensors_in(self.of_step[-1].arguments).values()))
            if self._bytes > _KEPT_BYTES:
                del self.of_step[0]
        rng = get_rng_state(self._trainer.strategy.root_device)
        arguments = tuple(map(_in_new_containers, arguments))
        self._of_batch = Call(arguments, rng, self._batch_idx, self._trainer.global_step)
        self.of_step.append(self._of_batch)

    def note_loss(self, loss: Tensor) -> None:
        if self._of_batch:
            self._of_batch.losses.append(loss)

    def note_healthy(self) -> None:
        self.healthy = self._of_batch


def _in_new_containers(value: Any, depth: int = 0) -> Any:
    """Two levels: a CombinedLoader's batch holds those of its loaders."""
    if depth > 1 or not isinstance(value, dict | list | UserDict):
        return value
    if type(value) is dict:
        return {key: _in_new_containers(member, depth + 1) for key, member in value.items()}
    if type(value) is list:
        return [_in_new_containers(member, depth + 1) for member in value]
    return copy.copy(value)


def plain(value: Any, depth: int = 0) -> Any:
    """A batch as containers, tensors on the CPU and primitives, which load with `weights_only=True`."""
    if isinstance(value, np.ndarray | np.generic):
        value = torch.from_numpy(np.array(value)) if value.dtype.kind in "biufc" else value.tolist()
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor).to("cpu", copy=True)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    members = value._asdict() if hasattr(value, "_asdict") else children(value)
    if members is None:
        members = getattr(value, "__dict__", None)  # A graph, a list of images.
    if depth > _DEEPEST or members is None:
        return str(value)
    members = {key if type(key) is int else str(key): plain(each, depth + 1) for key, each in members.items()}
    return list(members.values()) if type(value) in (list, tuple) else members


def nonfinite_kind(tensor: Any) -> str | None:
    """The first that it has of "NaN", "inf" and "-inf"."""
    found = nonfinite_values({"": tensor}).get("", ()) if is_dense(tensor) else ()
    return next((kind for kind in ("NaN", "inf", "-inf") if kind.lower() in found), None)


def nonfinite_fields(batch: Any) -> dict[tuple[str, str], str]:
    """For each field of a `plain` batch that has NaN or inf: its name and that kind -> a description."""
    found = {}
    for name, value in leaves(batch, "batch"):
        tensor = torch.tensor(value) if isinstance(value, float) else value
        if kind := nonfinite_kind(tensor):
            found[name, kind] = f"{name} has {kind}{_samples(tensor, batch) if tensor.dim() else ''}"
    return found


def _samples(tensor: Tensor, batch: Any) -> str:
    is_finite = (tensor.float() if tensor.element_size() == 1 else tensor).isfinite()
    rows = (~is_finite.reshape(len(tensor), -1).all(1)).nonzero().flatten().tolist()
    columns = _identifiers(batch, len(tensor))
    names = [
        f"{row} ({', '.join(f'{key} {column[row]!r}' for key, column in columns.items())})"
        if columns
        else str(row)
        for row in rows
    ]
    return f" in sample{'s' * (len(rows) > 1)} {first_names(names, limit=8)} of {len(tensor)}"


def _identifiers(batch: Any, size: int) -> dict[str, list[Any]]:
    """The fields that say which sample is which, since a place in a shuffled batch does not."""
    found: dict[str, list[Any]] = {}
    for key, member in (children(batch) or {}).items():
        column = member.tolist() if isinstance(member, Tensor) and member.dim() == 1 else member
        is_column = isinstance(column, list) and len(column) == size and {*map(type, column)} <= {int, str}
        if not is_column:
            found |= _identifiers(member, size)
        elif _IDENTIFIES_A_SAMPLE.search(str(key)):
            found[key] = column
    return found
