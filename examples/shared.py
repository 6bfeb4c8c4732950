"""What train.py and the experiments share."""

from typing import TypeVar

import pytorch_lightning as pl
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_kit import EMACallback

Sample = TypeVar("Sample")


def ema_callbacks(trainer: pl.Trainer) -> list[EMACallback]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]  # Public, but Lightning does not declare it.
    return [each for each in callbacks if isinstance(each, EMACallback)]


def plain(value: object) -> object:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def unsharded_loader(dataset: Dataset[Sample], batch_size: int) -> DataLoader[Sample]:
    """Give each rank every sample. Lightning's sampler repeats some to fill shards, which biases a score."""
    sampler = DistributedSampler[int](dataset, num_replicas=1, rank=0, shuffle=False)
    return DataLoader(dataset, batch_size, sampler=sampler)
