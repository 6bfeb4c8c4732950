"""All that a skipped step must leave as it was: when it is copied, and when it is put back."""

from collections.abc import Callable

import pytorch_lightning as pl

from lightning_kit.guard.buffers import BufferBackup
from lightning_kit.guard.logged import LoggedValues
from lightning_kit.guard.tallies import TallyBackup
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.ranks import over_ranks


class StepBackup:
    """Buffers go back to the step's start. So do tallies and logged values, unless they were scored since."""

    def __init__(self, trainer: pl.Trainer, backend: Backend) -> None:
        self._trainer = trainer
        self._backend = backend
        self.buffers = BufferBackup(trainer.lightning_module, backend.held)
        self._tallies = TallyBackup(trainer.lightning_module)
        self._logged: LoggedValues | None = None  # taken with the tallies; None once these were scored
        self._is_in_step = False
        self._is_unchecked = False  # A batch has run since `restore_if_spoiled` looked.

    def before_forward(self) -> None:
        if not self._is_in_step:
            self._is_in_step = True
            self._logged = None
            self.buffers.take()
        if self._logged is None:
            self._logged = LoggedValues(self._trainer)
            self._tallies.take(private(self._trainer, "callbacks"))
        self._is_unchecked = True

    def end_step(self, *, undo: bool) -> None:
        """Only the first call in a step does anything."""
        if self._is_in_step:
            self._is_in_step = False
            self.buffers.after_step()
            if undo:
                self.undo()

    def abandon(self) -> None:
        """The step was taken without a verdict."""
        self._is_in_step = False

    def undo(self) -> None:
        """Put back all but what the batch's hooks may look for, which waits for `restore_tallies`."""
        self.buffers.restore()
        if self._logged:
            self._logged.restore(for_hooks=True)
            self._tallies.restore()
        optimized = self._backend.parameters_of(*self._trainer.optimizers)
        for parameter in (*self._trainer.lightning_module.parameters(), *optimized):
            parameter.grad = None

    def restore_tallies(self) -> None:
        if self._logged:
            self._logged.restore(for_hooks=False)
            self._tallies.restore()
            self._tallies.restore_containers()

    def restore_if_spoiled(self, has_bad_loss: Callable[[], bool]) -> None:
        """Within an accumulated step, a bad batch's statistics must not be scored or saved."""
        if not (self._is_in_step and self._is_unchecked):
            return
        self._is_unchecked = False
        if self.buffers.has_spoiled_statistics(self._trainer.strategy.root_device) or has_bad_loss():
            self.buffers.after_step()
            self.buffers.restore()
            self._tallies.restore()

    def before_scoring(self, has_bad_loss: Callable[[], bool]) -> None:
        """A validation or an epoch's end reads the tallies, and a later skip must not undo its work."""
        if self._is_in_step and self._logged:
            self.restore_if_spoiled(has_bad_loss)
            if over_ranks(self._trainer, int(has_bad_loss()), "max"):
                self.restore_tallies()
            self._logged = None
