"""Saves on an exception: none waits for a rank that has gone, and none replaces the file being resumed."""

import math
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch.distributed as dist

from lightning_kit.nonfinite.last_finite import before_training
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.failures import all_ranks_failed, current_failure
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.wrapping import Original, around

log = KitLogger(__name__)

_COLLECTIVES = ("barrier", "broadcast", "reduce_boolean_decision")


class ExceptionSaves:
    """While callbacks handle an exception, the strategy's collectives answer with this rank's own value."""

    def __init__(self, trainer: pl.Trainer, wrap: Callable[[object, str, Callable[..., Any]], None]) -> None:
        self._trainer, self._wrap = trainer, wrap
        self.start_run()

    def start_run(self) -> None:
        self._others_went_on: bool | None = None  # not known before an exception needs it
        self._was_handled = False
        self._resumed_step = -math.inf
        if self._trainer.world_size > 1:
            self._wrap(self._trainer.strategy, "on_exception", around(self._after_callbacks))
            for name in _COLLECTIVES:
                self._wrap(self._trainer.strategy, name, self._collective)

    def start_load(self) -> None:
        # Until a batch begins, `global_step` may be that of an earlier run of this Trainer.
        self._resumed_step = math.inf
        # On one rank, `on_exception` was not wrapped when an earlier run failed.
        self._was_handled |= self._trainer.interrupted and self._trainer.world_size == 1
        self._wrap(self._trainer.strategy, "on_exception", around(self._after_callbacks))
        self._wrap(self._trainer.strategy, "on_train_batch_start", around(self._start_batch))

    def allows_save(self, path: object) -> bool:
        """A save that needs the shards of ranks that went on raises the exception that led to it."""
        if self._is_handling and self._trainer.global_step <= self._resumed_step:
            # The module may be half loaded, and the path is often that of the very file being resumed.
            log.info(f"{path} is not saved: the run failed before it took a step beyond its checkpoint.")
            return False
        exception = current_failure()
        if (
            exception
            and self._skips_collectives()
            and trainer_backend(self._trainer).uses_distributed_checkpoint
        ):
            exception.add_note(
                "No checkpoint was saved on this exception: other ranks hold shards, and went on."
            )
            raise exception
        return True

    @property
    def _is_handling(self) -> bool:
        """Whether the Trainer is passing an exception to its callbacks."""
        return self._trainer.interrupted and not self._was_handled

    def _start_batch(self, original: Original) -> Any:
        self._resumed_step = min(self._resumed_step, self._trainer.global_step)
        before_training(self._trainer)  # A resume in mid-epoch starts no epoch.
        return original()

    def _after_callbacks(self, original: Original) -> None:
        self._was_handled = True
        original()

    def _collective(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return (
            next(iter((*args, *kwargs.values())), None)
            if self._skips_collectives()
            else original(*args, **kwargs)
        )

    def _skips_collectives(self) -> bool:
        trainer = self._trainer
        if not (self._is_handling and trainer.world_size > 1 and dist.is_initialized()):
            return False
        if self._others_went_on is None:
            # Without shards, rank zero holds everything and needs nobody.
            needs_all = trainer_backend(trainer).uses_distributed_checkpoint
            self._others_went_on = not (needs_all and all_ranks_failed())
        return self._others_went_on
