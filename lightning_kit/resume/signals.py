"""SIGTERM, Ctrl-C and SLURM's request to requeue, held back until the run is at a step that can be saved.

Lightning acts on SIGTERM in the middle of accumulation too, and runs a collective inside its handler, where
it can cross another. Ctrl-C lands anywhere, even inside the optimizer.
"""

import signal
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module

import pytorch_lightning as pl

from lightning_kit.core.log import get_pylogger
from lightning_kit.trainer.interrupts import handling_ctrl_c
from lightning_kit.trainer.lightning import among, namespace, private
from lightning_kit.trainer.ranks import over_ranks

log = get_pylogger(__name__)


class StopRequest:
    """Remembers a signal until `stop_if_requested` is called, which all ranks must do together."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.signal = 0

    def record(self, number: int, _: object) -> None:
        """The signal handler."""
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        hint = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
        with suppress(RuntimeError):  # The signal may have interrupted another write to the console.
            log.info(f"Received {signal.Signals(number).name}: finishing this step first.{hint}")

    def catching_ctrl_c(self) -> AbstractContextManager[None]:
        """Catch Ctrl-C for a block, unless the user handles or ignores it already."""
        is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return handling_ctrl_c(self.record) if is_free else nullcontext()

    def stop_if_requested(self) -> None:
        """If any rank has had a signal, write each `last.ckpt` and do what Lightning would have."""
        trainer = self.trainer
        number = over_ranks(trainer, self.signal, "max")
        if not number:
            return
        for path in save_last(trainer, monitored_too=True):
            log.info(f"Saved step {trainer.global_step} to {path}")
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        connector = private(trainer, "_signal_connector")
        if number == signal.SIGTERM:
            connector.received_sigterm = True
            raise import_module(f"{namespace(trainer).__name__}.utilities.exceptions").SIGTERMException
        if self.signal == number:  # A SIGTERM may have come in the meantime.
            self.signal = 0
        private(type(connector), "_slurm_sigusr_handler_fn")(connector, number, None)


def save_last(trainer: pl.Trainer, *, monitored_too: bool) -> list[str]:
    """Have each `ModelCheckpoint(save_last=True)` write its `last.ckpt` now, and return the paths."""
    if private(trainer, "fast_dev_run"):
        return []
    savers = among(trainer.checkpoint_callbacks, "ModelCheckpoint")
    savers = [saver for saver in savers if saver.save_last is True and (monitored_too or not saver.monitor)]
    for saver in savers:
        private(saver, "_save_last_checkpoint")(trainer, private(saver, "_monitor_candidates")(trainer))
    return [saver.last_model_path for saver in savers]
