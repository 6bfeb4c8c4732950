"""`EMACallback` tells when a module would be saved or run past it, and says nothing to anybody else."""

import copy

import pytest
import pytorch_lightning as pl
import torch

from lightning_kit import EMACallback, LightningKitWarning
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights


class Predicts(Model):
    @torch.no_grad()
    def forecast(self):
        return pl.Trainer(accelerator="cpu", logger=False).predict(self, loader(1))


class Inherits(Predicts):
    def forecast(self):
        return super().forecast()


class Saves(Model):
    def save(self, path):
        torch.save(self.state_dict(), path)


class Hub:
    def save_pretrained(self, path):
        torch.save(self.state_dict(), path)


class Uploads(Model, Hub):
    pass


class Ordinary(Model):
    save = True

    def on_train_start(self):
        assert isinstance(self.trainer, pl.Trainer)

    def save_samples(self, trainer: pl.Trainer):
        trainer.save_checkpoint("samples.ckpt")


@pytest.mark.parametrize(
    ("cls", "method"),
    [(Predicts, "forecast"), (Inherits, "forecast"), (Saves, "save"), (Uploads, "save_pretrained")],
)
def test_the_warning_comes_once_and_before_the_first_step(cls, method):
    model, ema = cls(), EMACallback()
    with pytest.raises(
        LightningKitWarning, match=rf"{cls.__name__} .*\(in {method}\).*apply_on_fit_end=True"
    ):
        fit(model, ema)
    assert_identical(weights(model), weights(Model()))
    fit(model, ema)


def test_the_remedy_is_silent_and_saves_the_average():
    fit(model := Saves(), EMACallback(0.8, apply_on_fit_end=True))
    model.save("own.pt")
    fit(twin := Model(), EMACallback(0.8))
    assert_identical(torch.load("own.pt"), averaged(twin))


def test_nobody_else_is_warned():
    trainer = fit(model := Ordinary(), EMACallback())
    model.save_samples(trainer)
    make_trainer().test(copy.deepcopy(model), loader(1))
    fit(Saves(), EMACallback(evaluate=False))
    make_trainer(EMACallback()).test(Saves(), loader(1))
