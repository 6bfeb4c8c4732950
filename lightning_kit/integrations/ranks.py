"""Errors on several ranks: all ranks end with them, and none waits for a rank that has gone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pytorch_lightning as pl
import torch.distributed as dist

from lightning_kit.errors import CheckpointError, LightningKitError
from lightning_kit.integrations.lightning import private

_COLLECTIVES = ("barrier", "broadcast", "reduce_boolean_decision")
_SECONDS_FOR_ALL_TO_FAIL = 5


def _is_distributed(trainer: pl.Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


@contextmanager
def failing_together(trainer: pl.Trainer) -> Iterator[None]:
    """If the block fails on any rank, it fails on all of them with that error."""
    if not _is_distributed(trainer) or trainer.interrupted:
        yield
        return
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    kind = type(error) if isinstance(error, LightningKitError) else CheckpointError
    reports: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(reports, error and (kind, f"On rank {trainer.global_rank}: {error}"))
    if error:
        raise error
    for kind, message in filter(None, reports):
        raise kind(message)


def leave_collectives(trainer: pl.Trainer) -> None:
    """After an exception the other ranks may be anywhere, so a save must not wait for them."""
    if _is_distributed(trainer):
        for name in _COLLECTIVES:
            setattr(trainer.strategy, name, _own_value)


def rejoin_collectives(trainer: pl.Trainer) -> None:
    for name in _COLLECTIVES:
        if vars(trainer.strategy).get(name) is _own_value:
            delattr(trainer.strategy, name)


def _own_value(value: Any = None, *_: Any, **__: Any) -> Any:
    return value


def all_ranks_failed(trainer: pl.Trainer) -> bool:
    """Whether every rank is saving on an exception, as after SIGTERM. It asks the store, which can time out."""
    key = f"lightning_kit/failed/{trainer.global_step}"
    with suppress(dist.DistError):
        store = private(dist, "distributed_c10d._get_default_store")()
        store.add(key, 1)
        deadline = time.monotonic() + _SECONDS_FOR_ALL_TO_FAIL
        while store.add(key, 0) % trainer.world_size and time.monotonic() < deadline:
            time.sleep(0.05)
        return bool(store.add(key, 0) % trainer.world_size == 0)
    return False
