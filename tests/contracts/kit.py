"""The five callbacks, and a model whose training would show any disturbance."""

import random

import numpy as np
import torch
from torch import nn

from lightning_kit import (
    EMACallback,
    ExecutableMetadataCallback,
    HparamLogger,
    TrainableOnlyCheckpoint,
    WatchCallback,
)

BUILDERS = {
    "ema": lambda folder: EMACallback(0.8),
    "small": lambda folder: TrainableOnlyCheckpoint(),
    "watch": lambda folder: WatchCallback("all", log_freq=2),
    "hparams": lambda folder: HparamLogger({"lr": 0.01}),
    "executable": lambda folder: ExecutableMetadataCallback(export_path=f"{folder}/model.pt2"),
}


def kit(folder, names=BUILDERS):
    return [BUILDERS[name](folder) for name in names]


class Sensitive:
    """Training draws from all three global generators, so one stray draw changes the weights."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss((nn.functional.dropout(x, 0.2) + random.random() + np.random.rand(), y))


def seed(value=0):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
