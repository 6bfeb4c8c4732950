"""Small values and errors, shared among the ranks. Every rank must make the same calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar, cast

import torch
import torch.distributed as dist

from lightning_kit.errors import CheckpointError, ConfigError, LightningKitError
from lightning_kit.trainer.lightning import private

if TYPE_CHECKING:
    import pytorch_lightning as pl

T = TypeVar("T")

SECONDS_TO_WAIT = 480  # Less than NCCL gives the others, whose error would name no cause.


def from_each_rank(trainer: "pl.Trainer", own: T) -> list[T]:
    """The ranks' values in order. After an exception the others may be anywhere, so only this rank's."""
    if trainer.world_size == 1 or trainer.interrupted or not dist.is_initialized():
        return [own]
    return all_gather(own)


def gather_from_ranks(call: str, own: T | None = None) -> list[T | None]:
    """The ranks' values in order, without a Trainer. The store is asked first, since it can time out."""
    store = private(dist, "distributed_c10d._get_default_store")()
    calls = f"lightning_kit/{call}/{dist.get_rank()}"
    arrived = f"lightning_kit/{call}/arrived/{store.add(calls, 1)}"
    if store.add(arrived, 1) == dist.get_world_size():
        store.set(f"{arrived}/all", "")
    try:
        store.wait([f"{arrived}/all"], timedelta(seconds=SECONDS_TO_WAIT))
    except dist.DistError as error:
        for counter in (calls, arrived):
            store.add(counter, -1)
        raise ConfigError(
            f"{call} waited {SECONDS_TO_WAIT} seconds for the other ranks, which hold parts of the model. "
            "Call it on every rank."
        ) from error
    return all_gather(own)


def all_gather(own: T) -> list[T]:
    """The ranks' values in order, where all of them are known to come."""
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values


def over_ranks(trainer: "pl.Trainer", value: int, operation: str) -> int:
    """The "min" or "max" of a number over all ranks."""
    if trainer.world_size == 1:
        return value
    strategy = trainer.strategy
    return int(strategy.reduce(torch.tensor(value, device=strategy.root_device), reduce_op=operation))


@contextmanager
def failing_together(trainer: "pl.Trainer") -> Iterator[None]:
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


def on_rank_zero(trainer: "pl.Trainer", job: Callable[[], T], then_on_all: Callable[[], object] = tuple) -> T:
    """Run a job on rank zero. Every rank gets its result, or its error."""
    with failing_together(trainer):
        try:
            result = job() if trainer.is_global_zero else None
        finally:
            then_on_all()
    return cast(T, trainer.strategy.broadcast(result))
