"""An independent float64 oracle for weight averages."""

import pytorch_lightning as pl
import torch

from lightning_kit import use_weights
from tests.helpers import weights


class Trajectory(pl.Callback):
    """Records the weights before training, and after each batch that changed a parameter."""

    def __init__(self):
        self.states = []

    def on_train_start(self, trainer, module):
        self.states = self.states or [weights(module)]

    def on_train_batch_end(self, trainer, module, *_):
        last = self.states[-1]
        if any(name not in last or not torch.equal(p, last[name]) for name, p in module.named_parameters()):
            self.states.append(weights(module))


def debiased(states, name, decay):
    """The closed form: a weighted mean of the steps, in which the initial weights have no share."""
    values = torch.stack([state[name].double() for state in states[1:]])
    shares = decay ** torch.arange(len(values) - 1, -1, -1, dtype=torch.float64)
    return torch.tensordot(shares / shares.sum(), values, dims=1)


def recursive(states, name, decay_of):
    average = states[0][name].double()
    for n, state in enumerate(states[1:], start=1):
        average = decay_of(n) * average + (1 - decay_of(n)) * state[name].double()
    return average


def averaged(module, name="ema"):
    with use_weights(module, name):
        return weights(module)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=1e-5, atol=1e-6)


def assert_debiased(module, states, decay, name="ema"):
    average, last = averaged(module, name), training(module)
    for key, parameter in module.named_parameters():
        assert_close(average[key], debiased(states, key, decay))
        assert not parameter.requires_grad or not torch.equal(average[key], last[key])


def training(module):
    return averaged(module, "training")


def ratio(n):
    """The default schedule."""
    return min(0.999, (1 + n) / (10 + n))
