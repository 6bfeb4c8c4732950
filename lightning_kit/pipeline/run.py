"""What a Trainer's saves and loads remember, and what its callbacks ask of them."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytorch_lightning as pl
from torch import nn

from lightning_kit.checkpoint.load_plan import LoadPlan
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.frozen.omit import FrozenFilter
from lightning_kit.nonfinite.last_finite import LastFinite
from lightning_kit.pipeline.base_uploads import BaseUploads
from lightning_kit.pipeline.exception_saves import ExceptionSaves
from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.callback import Callback
from lightning_kit.trainer.lightning import callbacks_of
from lightning_kit.trainer.modes import Modes
from lightning_kit.trainer.wrapping import Original, Wrappers, around

_ATTRIBUTE = "_lightning_kit"


@dataclass
class Request:
    """What all callbacks together ask of one save or load. Their order changes nothing."""

    sections: list[Any] = field(default_factory=list)  # the CheckpointSections
    averages: list[str] = field(default_factory=list)
    evaluated: str = TRAINING  # the weights that evaluation scores
    frozen_filter: FrozenFilter | None = None
    pickle_hyperparameters: bool = False
    is_exported: bool = False
    diverged_at: int | None = None  # the step at which a divergence began that the weights have been through

    @property
    def keeps_weights(self) -> bool:
        """With sections alone, the weights are stored as Lightning stores them."""
        return bool(self.averages or self.frozen_filter)

    @property
    def unmerges(self) -> bool:
        """Whether adapters are saved unmerged. A file does not say otherwise whether they were merged."""
        return self.keeps_weights or self.is_exported

    def using_evaluated(self, module: pl.LightningModule) -> AbstractContextManager[None]:
        averages = attached(module, Averages)
        return averages.using(self.evaluated if self.evaluated in averages.updated() else TRAINING)


class Requester(Callback):
    def _add_to_request(self, request: Request) -> None:
        """Say what this callback needs of a save or a load."""


def request_of(trainer: pl.Trainer) -> Request:
    """Asked anew for each save and load, as a Trainer's callbacks may change at any time."""
    request = Request()
    for callback in callbacks_of(trainer, Requester):
        callback._add_to_request(request)
    request.sections.sort(key=lambda each: str(getattr(each, "section", "")))
    request.averages.sort()
    if not request.averages:  # Nothing is swapped, so what is there is scored.
        request.evaluated = attached(trainer.lightning_module, Averages).default
    return request


class PendingLoad(NamedTuple):
    """A checkpoint on its way from the read to the load, past the module's `on_load_checkpoint`."""

    plan: LoadPlan
    is_resume: bool  # or a read of the user's, through the strategy


class Run:
    """A Trainer's one such object. It hangs on the strategy, whose methods it has wrapped."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.wrappers = Wrappers()
        self.last_finite = LastFinite(trainer, self.wrappers)
        self.base_uploads = BaseUploads(trainer, self.wrappers)
        self.exception_saves = ExceptionSaves(trainer, self.wrappers)
        modes = Modes(trainer.lightning_module).flags
        self.built_in_eval: list[nn.Module] = [layer for layer, training in modes.items() if not training]
        self.start()

    def start(self) -> None:
        """Forget what held only for the previous `fit`, `validate`, `test` or `predict`."""
        self.resumed: str | None = None  # the latest file that the Trainer has read for itself
        self.pending_load: PendingLoad | None = None
        self._has_begun_training = False
        self.exception_saves.start_run()

    def start_resume(self, path: str) -> None:
        """Training begins anew from a file, even where the Tuner loads it in the middle of a fit."""
        self.resumed = path
        self._has_begun_training = False
        self.exception_saves.start_load()
        # A resume in mid-epoch starts no epoch, and a user's subclass may override a callback's batch hook.
        self.wrappers.add(self.trainer.strategy, "on_train_batch_start", around(self._start_batch))

    def _start_batch(self, original: Original) -> Any:
        self.begin_training()
        return original()

    def begin_training(self) -> None:
        """It acts before a run's first batch, and before the first after a load."""
        if not self._has_begun_training:
            self._has_begun_training = True
            self.exception_saves.begin_training()
            self.last_finite.begin_training()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the Trainer has no wrappers, and gets its own in `setup`.


def find_run(trainer: pl.Trainer) -> Run | None:
    """None before one of our callbacks has been set up."""
    run: Run | None = vars(trainer.strategy).get(_ATTRIBUTE)
    return run if run and run.trainer is trainer else None


def run_of(trainer: pl.Trainer) -> Run:
    if run := find_run(trainer):
        return run
    # A loop over folds may give one strategy object to several Trainers.
    if other := vars(trainer.strategy).get(_ATTRIBUTE):
        other.wrappers.remove()
    run = vars(trainer.strategy)[_ATTRIBUTE] = Run(trainer)
    return run


def last_finite(trainer: pl.Trainer, max_step: float = math.inf) -> str | None:
    """The newest existing good checkpoint that this Trainer wrote or resumed from."""
    run = find_run(trainer)
    if run is None:
        return None
    storage_of(trainer).wait_for_writes()
    return run.last_finite.good_files.newest(max_step=max_step)
