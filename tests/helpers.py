"""A tiny real model, its data and a quiet Trainer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_kit.core.versions import knows_instantiator

ROOT = Path(__file__).parent.parent
# How Lightning's loader refuses an `_instantiator`: by a list, or in older releases on importing it.
REFUSAL = (ValueError, ModuleNotFoundError)
# Before it knew that key, it fails on another, and shows no text of ours.
KNOWS_INSTANTIATOR = knows_instantiator(pl.__version__)


def lightnings_refusal(match):
    return (
        pytest.raises(REFUSAL, match=match)
        if KNOWS_INSTANTIATOR
        else pytest.raises(TypeError, match="not callable")
    )


class Steps:
    """A frozen layer large enough to be omitted (128 KiB), under a trainable head with BatchNorm."""

    def __init__(self, seed=0, lr=0.01):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.base = nn.Linear(128, 256).requires_grad_(False)
            self.head = nn.Sequential(nn.Linear(256, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
        self.lr = lr

    def forward(self, x):
        return self.head(self.base(x))

    def loss(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.lr)


class Model(Steps, pl.LightningModule):
    pass


def loader(batches=4, batch_size=8):
    """The same batches in the same order each time, so that a stock resume at an epoch's end is exact."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(batches * batch_size, 128, generator=generator)
    return DataLoader(TensorDataset(x, x[:, :2].sin()), batch_size=batch_size)


def make_trainer(*callbacks, lightning=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, lightning.callbacks.Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(model, *callbacks, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
    return trainer


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def run_python(*arguments, timeout=240, check=True, **options):
    """Run a real process that can import these tests, and return it finished."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
