"""Small real jobs on scikit-learn's digits and Python's help texts: some that die, and healthy ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

CAUSE = 500  # the step at which a dying job meets its cause
HELD_OUT = 397


@cache
def digits() -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(pixels, dtype=torch.float32)[order] / 16, torch.tensor(labels)[order]


@cache
def text() -> Tensor:
    return torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


def mlp(inputs=64, outputs=10):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def character_model():
    return nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), mlp(64, 128))


def classification(net, x, y, step):
    return F.cross_entropy(net(x), y)


def denoising(net, x, y, step):
    share, noise = torch.rand(len(x), 1), torch.randn_like(x)
    noisy = (1 - share).sqrt() * (2 * x - 1) + share.sqrt() * noise
    return F.mse_loss(net(torch.cat([noisy, share], 1)), noise)


def likelihood(net, x, y, step):
    """Of the lower half of an image, given the upper. It falls well below zero."""
    mean, spread = net(x[:, :32]).chunk(2, 1)
    return F.gaussian_nll_loss(mean, x[:, 32:], F.softplus(spread) + 1e-3)


def next_character(net, x, y, step, in_order=False):
    first = step * 64 % (len(text()) - 999)
    starts = first + torch.arange(len(x)) * 2 if in_order else torch.randint(len(text()) - 9, (len(x),))
    pieces = text()[starts[:, None] + torch.arange(9)]
    return F.cross_entropy(net(pieces[:, :-1]), pieces[:, -1])


def two_tasks(net, x, y, step):
    """A third of the batches, drawn at random, have a loss of another size."""
    return classification(net, x, y, step) + 3 * (torch.rand(()) < 1 / 3)


def growing_penalty(net, x, y, step):
    """An autoencoder whose penalty is raised over 1,000 steps, as a VAE's is."""
    code = net[:-1](x)
    return F.mse_loss(net[-1](code), x) + 0.01 * min(step / 1000, 1) * code.square().mean()


def adam(parameters):
    return torch.optim.Adam(parameters, lr=3e-3)


def constant(step):
    return 1.0


@dataclass(frozen=True)
class Job:
    net: Callable[[], nn.Module] = mlp
    loss: Callable[..., Tensor] = classification
    optimizer: Callable[..., torch.optim.Optimizer] = adam
    rate: Callable[[int], float] = constant  # the scheduler's factor
    accident: Callable[..., object] | None = None  # gets the module and the step, before each
    batch_size: int = 32
    samples: int = 1400
    steps: int = 1500
    has_sudden_cause: bool = True


class Module(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.net = job.net()
        self.accuracies: dict[int, float] = {}

    def train_dataloader(self):
        pixels, labels = digits()
        is_whole = self.job.batch_size == self.job.samples
        for _ in range(self.job.steps):
            chosen = torch.randint(self.job.samples, (self.job.batch_size,))
            chosen = HELD_OUT + (torch.arange(self.job.samples) if is_whole else chosen)
            yield pixels[chosen], labels[chosen]

    def on_train_batch_start(self, batch, batch_idx):
        if self.job.accident:
            self.job.accident(self, batch_idx)
        if not self.job.has_sudden_cause and batch_idx % 4 == 0:
            self.accuracies[batch_idx] = self.accuracy()

    def training_step(self, batch, batch_idx):
        return self.job.loss(self.net, *batch, batch_idx)

    def configure_optimizers(self):
        optimizer = self.job.optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.job.rate)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    @torch.no_grad()
    def accuracy(self) -> float:
        pixels, labels = digits()
        return 100 * (self.net(pixels[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()


def during(length: int, step: int) -> bool:
    return CAUSE <= step < CAUSE + length


def bad_data(length, scale, net, x, y, step):
    if during(length, step):
        return classification(net, x * scale, torch.randint_like(y, 10), step)
    return classification(net, x, y, step)


@torch.no_grad()
def damaged_layer(module, step):
    if step == CAUSE:
        module.net[2].bias.sub_(100)


def lost_second_moments(module, step):
    for state in module.trainer.optimizers[0].state.values() if step == CAUSE else ():
        state["exp_avg_sq"].zero_()
        state["exp_avg"].normal_()


def rescaled(scale, offset, loss, *arguments):
    return loss(*arguments) * scale + offset


def cosine(step: int, period: int) -> float:
    return (1 + math.cos(math.pi * (step % period) / period)) / 2


SGD = Job(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9), rate=partial(cosine, period=1500))
ADAM = Job(rate=partial(cosine, period=1500))


def with_rate_jump(job: Job) -> Job:
    return replace(job, rate=lambda step: job.rate(step) * (300 if during(20, step) else 1))


# Each with the clean job to compare with.
DYING = {
    "12 batches with wrong labels and inputs 40 times too large": (
        replace(SGD, loss=partial(bad_data, 12, 40)),
        SGD,
    ),
    "Wrong labels for 150 steps": (replace(ADAM, loss=partial(bad_data, 150, 1)), ADAM),
    "A rate 300 times too high for 20 steps": (with_rate_jump(ADAM), ADAM),
    "The same, with a negative loss": (
        with_rate_jump(replace(ADAM, loss=partial(rescaled, 1e3, -1e4, classification))),
        ADAM,
    ),
    "A layer's biases are damaged": (replace(ADAM, accident=damaged_layer), ADAM),
    "Adam's moments are damaged": (replace(ADAM, accident=lost_second_moments), ADAM),
    "The rate creeps up, doubling in 150 steps": (
        replace(ADAM, rate=lambda step: 2 ** (step / 150), has_sudden_cause=False),
        ADAM,
    ),
    "The same under SGD, doubling in 300 steps": (
        replace(SGD, rate=lambda step: 2 ** (step / 300) / 2, has_sudden_cause=False),
        SGD,
    ),
}

HEALTHY = {
    "A classifier under SGD": SGD,
    "Batches of 1": Job(batch_size=1, steps=3000),
    "Batches of 4": Job(batch_size=4, steps=3000),
    "A warm-up of 1,000 steps": Job(rate=lambda step: min(step / 1000, 1) ** 3),
    "Warm restarts every 400 steps": Job(rate=lambda step: 5 * cosine(step, 400)),
    "A diffusion loss, batches of 8": Job(net=partial(mlp, 65, 64), loss=denoising, batch_size=8),
    "A loss near zero: 32 samples, learnt by heart": Job(samples=32, rate=lambda step: 5, steps=3000),
    "A negative loss: a Gaussian likelihood": Job(net=partial(mlp, 32, 64), loss=likelihood),
    "A loss times 1e-6": Job(loss=partial(rescaled, 1e-6, 0, classification)),
    "A character model": Job(net=character_model, loss=next_character),
    "The same on unshuffled text": Job(net=character_model, loss=partial(next_character, in_order=True)),
    "Two tasks with losses of different sizes": Job(loss=two_tasks),
    "A penalty that grows": Job(net=partial(mlp, 64, 64), loss=growing_penalty),
    "A rate of zero": Job(rate=lambda step: 0),
}
