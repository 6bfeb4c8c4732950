"""A model with uneven shards, and whole views of its weights."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from lightning_kit import use_weights
from tests.contracts.kit import Sensitive
from tests.helpers import Model


class Uneven(Model):
    def __init__(self, shard=False, seed=0):
        super().__init__()
        self.shard = shard
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.base = nn.Sequential(nn.Linear(128, 257), nn.Linear(257, 131)).requires_grad_(False)
            # The layer with one output leaves rank one an empty shard.
            self.head = nn.Sequential(nn.Linear(131, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 2))

    def train(self, mode=True):
        super().train(mode).base.eval()
        return self

    def configure_model(self):
        if self.shard and not isinstance(self, FSDPModule):
            for module in (self.base, self):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


class NoisyUneven(Sensitive, Uneven):
    pass


class Centring(nn.Module):
    """Training reads its buffer, and each rank moves it by its own data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(), 0.5)
        return x - self.centre


class Centred(Uneven):
    def __init__(self, shard):
        super().__init__(shard)
        self.head.insert(1, Centring())


def local(tensor):
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def reshard(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(model, which="training"):
    with use_weights(model, which):
        state = model.state_dict()
        return {k: (v.full_tensor() if isinstance(v, DTensor) else v).cpu().clone() for k, v in state.items()}


class Record(pl.Callback):
    """Writes the whole weights after every batch to a file, which a parent process can read too."""

    def __init__(self, path):
        self.path, self.states = path, []

    def on_train_start(self, trainer, module):
        self.states = [whole(module)]

    def on_train_batch_end(self, trainer, module, *_):
        self.states.append(whole(module))

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(self.states, self.path)
        trainer.strategy.barrier()
