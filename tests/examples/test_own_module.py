"""examples/train.py with a module and data of a user's own."""

from pathlib import Path

import lightning
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from lightning_kit import read_metadata
from tests.examples.script import run_here
from tests.helpers import loader

EXPERIMENT = """# @package _global_
data: {_target_: tests.examples.test_own_module.%s}
model:
  _target_: tests.examples.test_own_module.%s
  net:
    _target_: torch.nn.Sequential
    _args_: [{_target_: torch.nn.Linear, in_features: 128, out_features: 2}, {_target_: torch.nn.Tanh}]
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.25}
trainer: {max_epochs: 1, _target_: %s.Trainer}
"""


class Steps:
    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.make_optimizer = net, optimizer

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Loaders:
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(1)


class WithoutTestStep(Steps, pl.LightningModule):
    pass


class WithTestData(Loaders, pl.LightningDataModule):
    test_dataloader = Loaders.val_dataloader


class WithTestStep(Steps, lightning.LightningModule):
    test_step = Steps.validation_step


class WithoutTestData(Loaders, lightning.LightningDataModule):
    pass


@pytest.mark.parametrize(
    "names",
    [
        ("WithTestData", "WithoutTestStep", "pytorch_lightning"),
        ("WithoutTestData", "WithTestStep", "lightning"),
    ],
)
def test_a_module_of_nested_targets_and_no_test_trains_and_is_scored_again(names, capsys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/mine.yaml").write_text(EXPERIMENT % names)
    common = ["--config-dir", "mine", "experiment=mine", "logger=csv", "~callbacks.executable"]
    trained = run_here(*common, "run_name=mine")
    last = "outputs/mine/checkpoints/last.ckpt"
    assert read_metadata(last)["averages"] == {"ema": 4}
    assert torch.load(last)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.25
    assert run_here(*common, f"evaluate={last}") == trained
    printed = capsys.readouterr().out
    assert "Validation" in printed
    assert "Test," not in printed
