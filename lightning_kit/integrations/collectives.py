"""Small values from every rank. Every rank must make the same calls."""

from typing import TypeVar

import pytorch_lightning as pl
import torch
import torch.distributed as dist

T = TypeVar("T")


def from_each_rank(trainer: pl.Trainer, own: T) -> list[T]:
    """The ranks' values in order. After an exception the others may be anywhere, so only this rank's."""
    if trainer.world_size == 1 or trainer.interrupted or not dist.is_initialized():
        return [own]
    values = [own] * trainer.world_size
    dist.all_gather_object(values, own)
    return values


def over_ranks(trainer: pl.Trainer, value: int, operation: str) -> int:
    """The "min" or "max" of a number over all ranks."""
    if trainer.world_size == 1:
        return value
    strategy = trainer.strategy
    return int(strategy.reduce(torch.tensor(value, device=strategy.root_device), reduce_op=operation))
