"""SIGTERM, Ctrl-C and SLURM's request to requeue, held back until the run is at a step that can be saved.

Lightning acts on SIGTERM in the middle of accumulation too, and runs a collective inside its handler, where
it can cross another. Ctrl-C lands anywhere, even inside the optimizer.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_kit.trainer.interrupts import handling_ctrl_c
from lightning_kit.trainer.lightning import among, namespace, private
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.ranks import over_ranks

if TYPE_CHECKING:  # Loader workers import this file.
    import pytorch_lightning as pl

log = KitLogger(__name__)


class StopRequest:
    """Remembers a signal until `stop_if_requested` is called, which all ranks must do together."""

    def __init__(self, trainer: "pl.Trainer") -> None:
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


def save_last(trainer: "pl.Trainer", *, monitored_too: bool) -> list[str]:
    """Have each `ModelCheckpoint(save_last=True)` write its `last.ckpt` now, and return the paths."""
    if private(trainer, "fast_dev_run"):
        return []
    savers = among(trainer.checkpoint_callbacks, "ModelCheckpoint")
    savers = [saver for saver in savers if saver.save_last is True and (monitored_too or not saver.monitor)]
    for saver in savers:
        private(saver, "_save_last_checkpoint")(trainer, private(saver, "_monitor_candidates")(trainer))
    return [saver.last_model_path for saver in savers]


def start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Leave Ctrl-C and SIGTERM to the training process, then run the user's own `worker_init_fn`.

    If a signal to the whole job ended the loader's workers, the step and the save would fail.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    owner = multiprocessing.parent_process()
    if owner and sys.platform == "linux":  # Elsewhere Python cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from, args=[owner.pid], daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _exit_on_sigterm_from(pid: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != pid:
        pass
    os._exit(0)
