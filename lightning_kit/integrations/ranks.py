"""Errors on several ranks: all ranks end with them, and none waits for a rank that has gone."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

import pytorch_lightning as pl
import torch.distributed as dist

from lightning_kit.errors import CheckpointError, LightningKitError
from lightning_kit.integrations.collectives import from_each_rank
from lightning_kit.integrations.lightning import is_a, private, wrap

T = TypeVar("T")

_COLLECTIVES = ("barrier", "broadcast", "reduce_boolean_decision")
_SECONDS_FOR_ALL_TO_FAIL = 5


@contextmanager
def failing_together(trainer: pl.Trainer) -> Iterator[None]:
    """If the block fails on any rank, it fails on all of them with that error."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    kind = type(error) if isinstance(error, LightningKitError) else CheckpointError
    reports = from_each_rank(trainer, (kind, f"On rank {trainer.global_rank}: {error}") if error else None)
    if error:
        raise error
    for kind, message in filter(None, reports):
        raise kind(message)


def on_rank_zero(trainer: pl.Trainer, job: Callable[[], T], then_on_all: Callable[[], object] = tuple) -> T:
    """Run a job on rank zero. Every rank gets its result, or its error."""
    with failing_together(trainer):
        try:
            result = job() if trainer.is_global_zero else None
        finally:
            then_on_all()
    return cast(T, trainer.strategy.broadcast(result))


class ExceptionGuard:
    """Keeps a save on an exception from waiting for ranks that are still training, or gone.

    While callbacks handle an exception, the strategy's collectives answer with this rank's own value.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        collectives = {name: partial(self._collective, name) for name in _COLLECTIVES}
        self._stock = wrap(trainer.strategy, {**collectives, "on_exception": self._after_callbacks})
        self.start_run()

    def start_run(self) -> None:
        self._alone: bool | None = None  # not known before an exception needs it
        self._is_over = False

    @property
    def is_handling(self) -> bool:
        """Whether the Trainer is passing an exception to its callbacks."""
        return self._trainer.interrupted and not self._is_over

    def _after_callbacks(self, exception: BaseException) -> None:
        self._is_over = True
        self._stock["on_exception"](exception)

    def _collective(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_alone():
            return next(iter((*args, *kwargs.values())), None)
        return self._stock[name](*args, **kwargs)

    def _is_alone(self) -> bool:
        trainer = self._trainer
        if not (self.is_handling and trainer.world_size > 1 and dist.is_initialized()):
            return False
        if self._alone is None:
            # Without shards, rank zero holds everything and needs nobody.
            self._alone = not (is_a(trainer.strategy, "ModelParallelStrategy") and _all_ranks_failed(trainer))
        return self._alone

    def need_all_ranks(self) -> None:
        """Give up a save that needs the other ranks' shards, by raising the exception that led to it."""
        exception = sys.exception()
        if exception and is_a(self._trainer.strategy, "ModelParallelStrategy") and self._is_alone():
            exception.add_note(
                "No checkpoint was saved on this exception: other ranks hold shards, and went on."
            )
            raise exception


def _all_ranks_failed(trainer: pl.Trainer) -> bool:
    """Whether every rank has the exception, as after SIGTERM. The store is asked, since it can time out."""
    with suppress(dist.DistError):
        store = private(dist, "distributed_c10d._get_default_store")()
        turn = store.add(f"lightning_kit/failures/{trainer.global_rank}", 1)
        count, verdict = f"lightning_kit/failed/{turn}", f"lightning_kit/verdict/{turn}"
        store.add(count, 1)
        deadline = time.monotonic() + _SECONDS_FOR_ALL_TO_FAIL
        while not (is_all := store.add(count, 0) == trainer.world_size) and time.monotonic() < deadline:
            time.sleep(0.05)
        # The first verdict holds, or a latecomer would wait for ranks that have given up.
        return bool(store.compare_set(verdict, "", str(is_all)) == b"True")
    return False
