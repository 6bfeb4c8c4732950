"""Telling weights that went to NaN or inf, or are on their way, from those that were built so."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.sections import AveragesSection, NonfiniteSection
from lightning_kit.core.attached import attached
from lightning_kit.core.content import content_size
from lightning_kit.core.extremes import extremes_of, nonfinite_among
from lightning_kit.core.names import clean_key
from lightning_kit.core.quantized import weight_key
from lightning_kit.core.state import State
from lightning_kit.ema.averages import TRAINING
from lightning_kit.frozen.base import SMALLEST_OMITTED
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.ranks import from_each_rank

if TYPE_CHECKING:
    import pytorch_lightning as pl

Entries = dict[tuple[str, str], Any]  # by the name of a set of weights, and the key
Found = dict[tuple[str, str], set[str]]
Sizes = dict[str, float]  # the largest magnitude in each parameter

_FACTOR = 10
_STEPS = 100
_LASTING_FACTOR = 1e6  # Weights that stay so large have not recovered, however long they stay.


class _Reading(NamedTuple):
    found: Found
    shapes: dict[str, torch.Size | None]  # of the tensors in `found`
    sizes: Sizes


class FiniteCheck:
    """What each of a module's tensors held when training began. Every rank must make the same calls."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.broken: set[str] = set()  # Another fit must not take these for constants.
        self.sizes: Sizes = {}  # at the latest `record` or `check`
        self._shapes: dict[str, torch.Size | None] = {}
        self._allowed: dict[str, set[str]] = {}

    def record(self, trainer: "pl.Trainer") -> list[str]:
        """Note how training begins, without reading a frozen base. Return the trainable weights with NaN."""
        parameters = self._parameters()
        view = trainer_backend(trainer).whole_view
        views = {key: view(each) for key, each in parameters.items()}
        tensors = {
            key: each for key, each in views.items() if parameters[key].requires_grad or _is_small(each)
        } | self._buffers()
        found, _, sizes = _gather(trainer, {("", key): each for key, each in tensors.items()})
        self.sizes = {key: size for key, size in sizes.items() if key in parameters}
        trained = {key for key, parameter in parameters.items() if parameter.requires_grad}
        dead = [key for (_, key), values in found.items() if "nan" in values and key in trained]
        self.broken.update(dead)
        self._allow(found)
        self._shapes = {key: _shape(each) for key, each in tensors.items()}
        return dead

    def before_load(self, trainer: "pl.Trainer", mark: NonfiniteSection | None) -> None:
        """A buffer that is built as inf, such as an observer's, may go back to it after a resume too."""
        found = _gather(trainer, {("", key): each for key, each in self._buffers().items()}).found
        self._allow({entry: values - {"nan"} for entry, values in found.items()})  # It may be uninitialised.
        self.broken = {key for keys in mark.tensors.values() for key in keys} if mark else set()

    def _allow(self, found: Found) -> None:
        for (_, key), values in found.items():
            if key not in self.broken:
                self._allowed.setdefault(key, set()).update(values)

    def check(self, trainer: "pl.Trainer", entries: Entries) -> NonfiniteSection | None:
        """The mark for these entries, and for those that the other ranks give."""
        if not self._shapes:  # A save before any training.
            self.record(trainer)
        found, shapes, sizes = _gather(trainer, entries)
        parameters = self._parameters()
        self.sizes = {key: size for key, size in sizes.items() if key in parameters}

        def allowed(key: str) -> set[str]:
            if key in self._shapes and self._shapes[key] == shapes[key]:
                return self._allowed.get(key, set())
            # It was not seen finite: it may be a mask that a forward pass has built or enlarged.
            is_trained = key in parameters and parameters[key].requires_grad
            return set() if is_trained else {"inf", "-inf", *self._allowed.get(key, ())}

        broken = [entry for entry, values in found.items() if not values <= allowed(entry[1])]
        self.broken.update(key for _, key in broken)
        return NonfiniteSection(step=trainer.global_step, tensors=by_weights(broken)) if broken else None

    def constant_nan(self) -> list[str]:
        return sorted(key for key, values in self._allowed.items() if "nan" in values)

    def _parameters(self) -> dict[str, Tensor]:
        return {clean_key(key): p for key, p in self.module.named_parameters(remove_duplicate=False)}

    def _buffers(self) -> dict[str, Tensor]:
        return {clean_key(key): each for key, each in self.module.named_buffers(remove_duplicate=False)}


class Growth:
    """Weights explode for some steps before they are NaN, and a forward pass overflows on them.

    Training takes far more steps to multiply a parameter's size than a divergence does.
    """

    def __init__(self, exploded: Sizes | None = None) -> None:
        self._history: list[tuple[int, Sizes]] = []
        self.exploded = exploded or {}  # what these parameters' sizes were before

    def note(self, step: int, sizes: Sizes) -> bool:
        """Return whether the weights have exploded since the newest note that is old enough, or the first."""
        history = [each for each in self._history if each[0] <= step]
        while len(history) > 1 and history[1][0] <= step - _STEPS:
            del history[0]
        self._history = [*history, (step, sizes)]
        _, earlier = self._history[0]
        # A parameter that starts at zero has no size to compare with.
        self.exploded = {
            key: self.exploded.get(key, earlier[key])
            for key in sorted(sizes.keys() & earlier.keys())
            if sizes[key] > _FACTOR * max(earlier[key], 1)
            or sizes[key] > _LASTING_FACTOR * max(self.exploded.get(key, math.inf), 1)
        }
        return bool(self.exploded)

    def resume(self, step: int, sizes: Sizes) -> None:
        self._history = [(step, sizes | self.exploded)]


def entries_of(state: State, averages: AveragesSection | None = None) -> Entries:
    """Each set of weights that a checkpoint holds, whole. They share most of their tensors."""
    # A quantised layer may pack its codes into floats, which then look like NaN.
    codes = {weight_key(key) for key in state if weight_key(key) != key}
    state = {clean_key(key): value for key, value in state.items() if key not in codes}
    sets = {averages.evaluated if averages else TRAINING: state}
    if averages:
        for which, own in averages.weights.items():
            tensors = {**averages.weights[TRAINING], **own}
            tensors |= {key: tensors[name] for key, name in averages.names.items()}
            sets[which] = state | {key: each for key, each in tensors.items() if not isinstance(each, str)}
    return {(which, key): value for which, each in sets.items() for key, value in each.items()}


def by_weights(found: Collection[tuple[str, str]]) -> dict[str, list[str]]:
    return {which: [key for other, key in found if other == which] for which in dict(found)}


def check_finite(trainer: "pl.Trainer", entries: Entries) -> NonfiniteSection | None:
    return attached(trainer.lightning_module, FiniteCheck).check(trainer, entries)


def _is_small(parameter: Tensor) -> bool:
    return content_size(parameter) < SMALLEST_OMITTED


def _shape(tensor: Tensor) -> torch.Size | None:
    return None if nn.parameter.is_lazy(tensor) or tensor.is_nested else tensor.shape


def _gather(trainer: "pl.Trainer", entries: Entries) -> _Reading:
    """What all ranks find in their parts."""
    local = trainer_backend(trainer).local
    extremes = extremes_of(
        {entry: local(each) for entry, each in entries.items() if isinstance(each, Tensor)}
    )
    own_found = [
        (entry, values, _shape(entries[entry])) for entry, values in nonfinite_among(extremes).items()
    ]
    own_sizes = [(key, max(map(abs, numbers))) for (_, key), numbers in extremes.items()]
    own = own_found, own_sizes
    if trainer.interrupted:  # Only the strategy's collectives know whether the other ranks are there.
        reports = [trainer.strategy.broadcast(own, rank) for rank in range(trainer.world_size)]
    else:
        reports = from_each_rank(trainer, own)
    reading = _Reading({}, {}, {})
    for found, sizes in reports:
        for entry, values, shape in found:
            reading.found.setdefault(entry, set()).update(values)
            reading.shapes[entry[1]] = shape
        for key, size in sizes:
            if math.isfinite(size):
                reading.sizes[key] = max(size, reading.sizes.get(key, 0))
    return reading
