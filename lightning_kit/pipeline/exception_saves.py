"""Saves on an exception: none waits for a rank that has gone, and none replaces the file being resumed."""

import math
from typing import Any

import pytorch_lightning as pl
import torch.distributed as dist

from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.failures import all_ranks_failed, current_failure
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.wrapping import Original, Wrappers, around

log = KitLogger(__name__)

_COLLECTIVES = ("barrier", "broadcast", "reduce_boolean_decision")


class ExceptionSaves:
    """While callbacks handle an exception, the strategy's collectives answer with this rank's own value."""

    def __init__(self, trainer: pl.Trainer, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self.start_run()
        # No callback can tell when the others have handled an exception: those that save come last.
        wrappers.add(trainer.strategy, "on_exception", around(self._after_callbacks))
        if trainer.world_size > 1:
            for name in _COLLECTIVES:
                wrappers.add(trainer.strategy, name, self._collective)

    def start_run(self) -> None:
        self._others_went_on: bool | None = None  # not known before an exception needs it
        self._was_handled = False
        self._resumed_step = -math.inf  # An exception up to this step saves nothing.

    def start_load(self) -> None:
        """Until training begins, `global_step` may be that of an earlier run of this Trainer."""
        self._resumed_step = math.inf

    def begin_training(self) -> None:
        self._resumed_step = min(self._resumed_step, self._trainer.global_step)

    def allows_save(self, path: object) -> bool:
        """A save that needs the shards of ranks that went on raises the exception that led to it."""
        if not self._is_handling:
            return True
        if self._trainer.global_step <= self._resumed_step:
            # The module may be half loaded, and the path is often that of the very file being resumed.
            log.info(f"{path} is not saved: the run failed before it took a step beyond its checkpoint.")
            return False
        exception = current_failure()
        if exception and self._skips_collectives() and storage_of(self._trainer).needs_all_ranks:
            exception.add_note(
                "No checkpoint was saved on this exception: other ranks hold shards, and went on. "
                "Resume from the last regular checkpoint."
            )
            raise exception
        return True

    @property
    def _is_handling(self) -> bool:
        """Whether the Trainer is passing an exception to its callbacks."""
        return self._trainer.interrupted and not self._was_handled

    def _after_callbacks(self, original: Original) -> None:
        self._was_handled = True
        original()

    def _collective(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._skips_collectives():
            return next(iter((*args, *kwargs.values())), None)
        return original(*args, **kwargs)

    def _skips_collectives(self) -> bool:
        trainer = self._trainer
        if not (self._is_handling and trainer.world_size > 1 and dist.is_initialized()):
            return False
        if self._others_went_on is None:
            # Without shards, rank zero holds everything and needs nobody.
            needs_all = storage_of(trainer).needs_all_ranks
            self._others_went_on = not (needs_all and all_ranks_failed())
        return self._others_went_on
