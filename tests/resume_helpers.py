"""A run in which everything is random, and the means to compare two of them."""

import copy
import random
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_kit import ExactResume
from tests.helpers import assert_identical, make_trainer


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Augmented(Dataset):
    def __init__(self, size=10):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.arange(5.0).add(index).sin() + noise()


class Stream(IterableDataset):
    """Has no length, and draws as soon as it is iterated."""

    def __init__(self, size=7):
        self.samples = Augmented(size)

    def __iter__(self):
        return map(self.samples.__getitem__, torch.randperm(len(self.samples)).tolist())


def shuffled(size=10, **options):
    return DataLoader(Augmented(size), batch_size=2, shuffle=True, **options)


class NoisySteps:
    """Each hook leaves a mark on the state, so one that is skipped or repeated shows in the weights."""

    offset = 0.0

    def __init__(self, monitor="val_loss", interval="epoch"):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.3), nn.Tanh(), nn.Linear(7, 1))
        self.register_buffer("marks", torch.zeros(3))
        self.mean = torchmetrics.MeanMetric()
        self.monitor, self.interval = monitor, interval

    def loss(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        x = torch.cat([part for part in parts if part is not None])
        return (self.net(x) - x[:, :1] * noise() - self.offset).square().mean()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch if isinstance(batch, dict) else batch + noise()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=2, sync_dist=True)

    def mark(self, position):
        self.marks[position] += 1 if self.trainer.world_size > 1 else noise()

    def on_train_start(self):
        self.offset = noise()  # Drawn in each process, and not saved.

    def on_train_epoch_start(self):
        self.mark(0)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.mark(1)

    def on_train_epoch_end(self):
        self.mark(2)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.5)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "interval": self.interval, "monitor": self.monitor, "strict": False},
        ]


class Noisy(NoisySteps, pl.LightningModule):
    pass


class Rows(pl.loggers.Logger):
    """A logger that keeps what it is given."""

    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass


def run(*callbacks, model=Noisy, train=shuffled, val=lambda: shuffled(4), path=None, exact=True, **options):
    # A resumed process starts from other random numbers than the first did.
    pl.seed_everything(1 if path is None else 2)
    callbacks = (ExactResume(), *callbacks) if exact else callbacks
    trainer = make_trainer(*callbacks, **{"logger": Rows(), "log_every_n_steps": 1, **options})
    trainer.fit(model(), train(), val(), ckpt_path=path)
    return trainer


def every_step(folder="saved", lightning=pl):
    return lightning.callbacks.ModelCheckpoint(folder, "{step:03d}", every_n_train_steps=1, save_top_k=-1)


def saved_files(folder="saved"):
    files = sorted(Path(folder).glob("*.ckpt"))
    assert files
    return files


def outcome(trainer):
    """All that a run leaves behind, on this rank."""
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    state = {
        "weights": trainer.lightning_module.state_dict(),
        "optimizers": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers],
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "schedulers": [[state["last_epoch"], state.get("best", 0)] for state in schedulers],
        "metrics": dict(trainer.callback_metrics),
        "progress": [trainer.current_epoch, trainer.global_step],
    }
    return copy.deepcopy(state)


def assert_same_run(resumed, whole):
    assert_identical(outcome(resumed), outcome(whole))
    if isinstance(whole.logger, Rows) and (rows := resumed.logger.rows):
        assert rows == whole.logger.rows[-len(rows) :]
