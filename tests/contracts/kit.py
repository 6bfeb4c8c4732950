"""Every callback, and a model whose training would show any disturbance."""

import random

import numpy as np
import torch
from torch import nn

from lightning_kit import (
    DivergenceGuard,
    EMACallback,
    ExactResume,
    ExecutableMetadataCallback,
    HparamLogger,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    WatchCallback,
)
from tests.versions import has

BUILDERS = {
    "ema": lambda folder: EMACallback(0.8),
    "small": lambda folder: TrainableOnlyCheckpoint(),
    "watch": lambda folder: WatchCallback("all", log_freq=2),
    "hparams": lambda folder: HparamLogger({"lr": 0.01}),
    "executable": lambda folder: ExecutableMetadataCallback(
        export_path=f"{folder}/model.pt2" if has("An executable") else None
    ),
    "posthoc": lambda folder: PostHocEMACallback(snapshot_every_n_steps=2, dirpath=f"{folder}/posthoc"),
    "resume": lambda folder: ExactResume(0),
    "guard": lambda folder: DivergenceGuard(spike_sigmas=6),
}
if not has("ExactResume"):
    del BUILDERS["resume"]
# ExactResume draws other random numbers by intent. The others must leave training as it is.
UNDISTURBING = [name for name in BUILDERS if name != "resume"]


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
