"""Runs that other libraries average, held as real projects hold them, and the same module without them."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from lightning_kit import EMACallback
from tests.helpers import loader, make_trainer, weights


class Plain(pl.LightningModule):
    """`Adam(self.parameters())` also takes in whatever copy of the network a subclass adds."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = self.network()

    def network(self):
        return nn.Sequential(nn.Linear(128, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 2))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def holding(build, update, *, base=Plain, name="ema", key=None, hook="on_train_batch_end"):
    """A module whose average is an attribute, which a save hook may store under `key`."""

    class Holding(base):
        def __init__(self):
            super().__init__()
            setattr(self, name, build(self))

        def on_save_checkpoint(self, checkpoint):
            if key:
                checkpoint[key] = getattr(self, name).state_dict()

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            if hook == "optimizer_step":
                update(getattr(self, name), self)

        def on_train_batch_end(self, *_):
            if hook == "on_train_batch_end":
                update(getattr(self, name), self)

    return Holding()


class Keeping(pl.Callback):
    """A callback whose state has the average."""

    def __init__(self, average, update, key="ema"):
        self.average, self.update, self.key = average, update, key

    def on_train_batch_end(self, trainer, module, *_):
        self.update(self.average, module)

    def state_dict(self):
        return {self.key: self.average.state_dict()}


def train(module, *callbacks, ckpt_path=None, lightning=pl, epochs=4):
    """Four steps an epoch. Leaves `epoch=0.ckpt`, ..., and from inside the 8th batch `step=8.ckpt`."""
    saver = lightning.callbacks.ModelCheckpoint
    savers = [
        saver(".", "{epoch}", save_top_k=-1),
        saver(".", "{step}", save_top_k=-1, every_n_train_steps=8),
    ]
    trainer = make_trainer(*callbacks, *(() if ckpt_path else savers), max_epochs=epochs, lightning=lightning)
    trainer.fit(module, loader(), ckpt_path=ckpt_path)
    return trainer


def printed_callbacks(text, **settings):
    """Paste what an import printed, with the settings that the file does not have."""
    calls = re.findall(r"^    (EMACallback\(.*\))$", text, re.MULTILINE)
    return [eval(call, {"EMACallback": EMACallback, **settings}) for call in calls]


def floats(state):
    return {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}


def after(copy_to, module):
    """The weights that a library's own `copy_to` leaves in the module."""
    before = weights(module)
    copy_to()
    result = weights(module.net)
    module.load_state_dict(before)
    return result


@cache
def source_file(package, path):
    """One file of an installed package, whose `__init__` would import far more than the file needs."""
    if (found := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}")
    spec = importlib.util.spec_from_file_location(path, Path(found.submodule_search_locations[0], path))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
