"""What `select_weights` gains on a dozen small real jobs, on test data that the search did not see.

Each job has three seeds, ten checkpoints and twenty snapshots. The search has its default 24 trials and a
fifth of the data, and the losses are from another fifth.
"""

import contextlib
import ctypes
import io
import logging
import statistics
import tempfile
import warnings
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from common import options, peak_own_memory, table
from sklearn import datasets
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import lightning_kit as kit

SEEDS = (0, 1, 2)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "devices": 1}


def mlp(*sizes):
    layers = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def digits():
    pixels, labels = datasets.load_digits(return_X_y=True)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


def classifier():
    return mlp(64, 128, 10), digits(), lambda net, x, y: cross_entropy(net(x), y)


def noisy_labels():
    """A quarter of the labels are drawn anew, and a wide network learns them by heart."""
    pixels, labels = digits()
    labels = torch.where(torch.rand(len(labels)) < 0.25, torch.randint_like(labels, 10), labels)
    return mlp(64, 256, 256, 10), (pixels, labels), lambda net, x, y: cross_entropy(net(x), y)


def convolutional():
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 8), (8, 16))]
    net = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *blocks[0], *blocks[1], nn.Flatten(), nn.Linear(1024, 10))
    return net, digits(), lambda net, x, y: cross_entropy(net(x), y, label_smoothing=0.05)


def regression():
    columns = [torch.tensor(each).float() for each in datasets.load_diabetes(return_X_y=True)]
    x, y = ((each - each.mean(0)) / each.std(0) for each in columns)
    return mlp(10, 32, 1), (x, y[:, None]), lambda net, x, y: mse_loss(net(x), y)


def autoencoder():
    return mlp(64, 64, 8, 64, 64), digits(), lambda net, x, _: mse_loss(net(x), x)


def diffusion():
    def loss(net, x, _):
        clean = (x * 2 - 1).repeat(1 if net.training else 8, 1)
        noise = torch.randn_like(clean)
        angle = torch.rand(len(clean), 1, device=x.device) * torch.pi / 2
        noisy = angle.cos() * clean + angle.sin() * noise
        return mse_loss(net(torch.cat([noisy, angle], 1)), angle.cos() * noise - angle.sin() * clean)

    return mlp(65, 128, 128, 64), digits(), loss


def language():
    """The next character of Python's help topics, from the eight before."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    windows = text.unfold(0, 9, 9)[:20_000]
    net = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), *mlp(128, 128, 128))
    return net, (windows[:, :8], windows[:, 8]), lambda net, x, y: cross_entropy(net(x), y)


class Job(NamedTuple):
    task: object
    steps: int
    rate: float
    schedule: str


JOBS = [
    Job(classifier, 200, 3e-3, "constant"),
    Job(classifier, 1000, 1e-2, "cosine"),
    Job(noisy_labels, 1500, 3e-3, "constant"),
    Job(convolutional, 200, 3e-3, "cosine"),
    Job(convolutional, 600, 3e-3, "constant"),
    Job(regression, 200, 3e-3, "constant"),
    Job(autoencoder, 300, 1e-2, "cosine"),
    Job(autoencoder, 1500, 1e-2, "constant"),
    Job(diffusion, 300, 3e-3, "constant"),
    Job(diffusion, 1500, 3e-3, "cosine"),
    Job(language, 300, 1e-2, "cosine"),
    Job(language, 1000, 1e-2, "constant"),
]


class Module(pl.LightningModule):
    def __init__(self, net, loss, job):
        super().__init__()
        self.net = net
        self.loss = loss
        self.job = job

    def training_step(self, batch):
        return self.loss(self.net, *batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(self.net, *batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.job.rate, fused=True)
        if self.job.schedule == "constant":
            return optimizer
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.job.steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def run(job, seed, device, folder):
    """The test loss of the default average and of the winner, against that of the last weights."""
    torch.manual_seed(seed)
    net, columns, loss = job.task()
    train, val, test = torch.utils.data.random_split(TensorDataset(*columns), [0.6, 0.2, 0.2])
    val, test = (DataLoader(each, 1000) for each in (val, test))
    module = Module(net, loss, job)
    callbacks = [
        kit.EMACallback(),
        kit.PostHocEMACallback(snapshot_every_n_steps=job.steps // 20),
        pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=job.steps // 10, save_top_k=-1),
    ]
    trainer = pl.Trainer(accelerator=device.type, max_steps=job.steps, callbacks=callbacks, **QUIET)
    trainer.fit(module, DataLoader(train, 32, shuffle=True, drop_last=True))

    def test_loss():
        torch.manual_seed(0)
        return trainer.validate(module, test, verbose=False)[0]["loss"]

    average = test_loss()
    with kit.use_weights(module, "training"):
        last = test_loss()
    torch.manual_seed(1)
    with contextlib.redirect_stdout(io.StringIO()):
        kit.select_weights(trainer, module, folder, monitor="loss", dataloaders=val)
    return average / last, test_loss() / last


def memory(device, folder):
    """What the process takes beyond the module, in copies of 100 MB of weights."""
    net = mlp(*[1024] * 25)
    size = sum(each.nbytes for each in net.parameters())
    module = Module(net, lambda net, x: net(x).square().mean(), Job(None, 6, 1e-3, "constant"))
    data = DataLoader(TensorDataset(torch.randn(6, 1024)))
    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1, save_weights_only=True)
    callbacks = [kit.PostHocEMACallback(snapshot_every_n_steps=1), saver]
    pl.Trainer(accelerator=device.type, max_steps=6, callbacks=callbacks, **QUIET).fit(module, data)

    def select(max_trials):
        trainer = pl.Trainer(accelerator=device.type, enable_checkpointing=False, **QUIET)
        with contextlib.redirect_stdout(io.StringIO()):
            kit.select_weights(
                trainer, module, folder, monitor="loss", dataloaders=data, max_trials=max_trials
            )

    jobs = {
        "`select_weights`, 6 trials": lambda: select(6),
        "`select_weights`, 18 trials": lambda: select(18),
    }
    rows = []
    for name, job in jobs.items():
        ctypes.CDLL(None).malloc_trim(0)  # Or it would reuse what the one before has freed.
        rows.append((name, f"{peak_own_memory(job) / size:.1f}x"))
    table(["Extra host memory", "Of the weights"], rows)


def cell(ratios):
    return f"{statistics.mean(ratios):.3f}x / {max(ratios):.3f}x"


def main():
    device = options(__doc__).device
    torch.set_num_threads(1)  # Nothing is timed, and the networks are tiny.
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = []
    everything = []
    for job in JOBS:
        results = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                results.append(run(job, seed, device, folder))
        everything += results
        name = f"{job.task.__name__.replace('_', ' ')}, {job.steps:,} steps, {job.schedule}"
        rows.append((name, *map(cell, zip(*results, strict=True))))
    rows.append(("All", *map(cell, zip(*everything, strict=True))))
    table(["Test loss against the last weights', mean / worst", "Default average", "`select_weights`"], rows)
    with tempfile.TemporaryDirectory() as folder:
        memory(device, folder)


if __name__ == "__main__":
    main()
