"""Saving and loading a checkpoint without its base."""

from pathlib import Path

import torch
from torch import nn

from lightning_kit import (
    TrainableOnlyCheckpoint,
    read_metadata,
)
from tests.helpers import Model, fit, loader, make_trainer

BASE_SIZE = 256 * 128 * 4


def saved(model, *callbacks, path="run/one.ckpt", trainer_options=None, **options):
    trainer = fit(
        model, TrainableOnlyCheckpoint(**options), *callbacks, max_epochs=1, **(trainer_options or {})
    )
    trainer.save_checkpoint(path)
    return model


def loaded(model, path="run/one.ckpt", **options):
    make_trainer(TrainableOnlyCheckpoint(**options)).test(model, loader(1), ckpt_path=path)
    return model


def omitted(path="run/one.ckpt"):
    return set(read_metadata(path)["omitted"])


def base_files(folder="."):
    return sorted(Path(folder).rglob("base-*.safetensors"))


def widened(seed=0):
    model = Model(seed)
    torch.manual_seed(seed)
    model.base = nn.Sequential(nn.Linear(128, 1024), nn.Linear(1024, 256)).requires_grad_(False)
    return model
