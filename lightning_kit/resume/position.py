"""Where a fit stands. Lightning's counters cannot say: they look the same before and after a validation."""

from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl

from lightning_kit.trainer.lightning import private

# In the order of an epoch, in which the middle three repeat.
Next = Literal["epoch_start", "batch", "validation", "after_validation", "after_epoch"]


@dataclass
class Position:
    """`batch` batches of epoch `epoch` are trained, and `next` is the first thing still to do."""

    epoch: int = 0
    batch: int = 0
    next: Next = "epoch_start"
    is_last_batch: bool = False

    @property
    def within_epoch(self) -> bool:
        return self.next not in ("epoch_start", "after_epoch")

    @classmethod
    def guess(cls, trainer: pl.Trainer) -> "Position":
        """The position of a fresh fit, and the best guess for a file that was saved without one."""
        epochs, batches = (progress.current for progress in _progress(trainer))
        if not trainer.fit_loop.is_resuming or epochs.started == epochs.processed:
            return cls(epochs.processed)
        in_hooks = batches.processed > batches.completed
        is_last_batch = batches.ready == batches.processed and _progress(trainer)[1].is_last_batch
        return cls(epochs.processed, batches.processed, "validation" if in_hooks else "batch", is_last_batch)

    def set_progress(self, trainer: pl.Trainer) -> None:
        """Set Lightning's counters to those of a run that came here by itself, and is not restarting."""
        fit_loop = trainer.fit_loop
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        epochs, batches = _progress(trainer)
        begun = self.epoch + (self.next != "epoch_start")
        for counter in (epochs.total, epochs.current):
            counter.ready = counter.started = begun
            counter.processed = counter.completed = self.epoch
        if self.next != "epoch_start":
            batches.is_last_batch = self.is_last_batch
            for name in ("ready", "started", "processed", "completed"):
                vars(batches.total)[name] += self.batch - vars(batches.current)[name]
                vars(batches.current)[name] = self.batch


def _progress(trainer: pl.Trainer) -> tuple[Any, Any]:
    return private(trainer, "fit_loop.epoch_progress"), private(trainer, "fit_loop.epoch_loop.batch_progress")
