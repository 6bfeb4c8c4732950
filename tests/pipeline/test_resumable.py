"""The files from which a fit does not go on, and the ways to go on all the same."""

from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.loggers import CSVLogger

from lightning_kit import (
    CheckpointError,
    CheckpointSection,
    ConfigError,
    EMACallback,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    export_weights,
    load_weights,
)
from tests.averaging import averaged
from tests.contracts.kit import BUILDERS, kit
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights


def saver():
    return ModelCheckpoint("run", save_last=True, enable_version_counter=False)


def resume(*callbacks, path="run/last.ckpt"):
    fit(model := Model(), *callbacks, saver(), ckpt_path=path, max_epochs=3, logger=CSVLogger("logs"))
    return model


@pytest.mark.parametrize("name", sorted(BUILDERS.keys() - {"ema"}))
def test_a_forgotten_average_is_refused_by_any_callback(name):
    fit(Model(), EMACallback(), saver())
    before = Path("run/last.ckpt").read_bytes()
    with pytest.raises(ConfigError, match=r"holds the average ema.*on purpose.*weights='training'"):
        resume(*kit(".", [name]))
    assert Path("run/last.ckpt").read_bytes() == before


def test_a_second_or_renamed_average_counts_too():
    fit(Model(), EMACallback(), EMACallback(name="slow", evaluate=False), saver())
    with pytest.raises(ConfigError, match="holds the average slow,"):
        resume(EMACallback())
    with pytest.raises(ConfigError, match="holds the average ema, slow,"):
        resume(EMACallback(name="other"))


def test_the_average_is_dropped_on_purpose_as_the_error_says():
    fit(Model(), EMACallback(), saver())
    export_weights("run/last.ckpt", "plain.ckpt", weights="training", format="lightning")
    fit(whole := Model(), max_epochs=3)
    assert_identical(weights(resume(TrainableOnlyCheckpoint(), path="plain.ckpt")), weights(whole))


def test_an_average_that_has_not_begun_and_an_evaluation_need_no_callback():
    fit(Model(), EMACallback(start_step=100), saver())
    resume(TrainableOnlyCheckpoint())
    fit(model := Model(), EMACallback(), saver())
    make_trainer(TrainableOnlyCheckpoint()).test(tested := Model(), loader(1), ckpt_path="run/last.ckpt")
    assert_identical(weights(tested), averaged(model))


@pytest.mark.parametrize("name", [None, "ema", "posthoc-0.1"])
def test_an_exported_average_has_no_optimizer_of_other_weights(name):
    fit(model := Model(), *kit(".", ["ema", "posthoc"]), saver())
    export_weights("run/last.ckpt", "plain.ckpt", weights=name, format="lightning")
    assert not torch.load("plain.ckpt").keys() & {"optimizer_states", "lr_schedulers"}
    assert_identical(weights(Model.load_from_checkpoint("plain.ckpt")), averaged(model, name or "ema"))
    with pytest.raises(KeyError, match="contains only the model"):
        resume(path="plain.ckpt")


class Fails(Model):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.head[3].bias.data[0] = torch.nan


@pytest.mark.parametrize("name", BUILDERS)
def test_no_fit_goes_on_from_a_marked_file(name):
    with pytest.warns(LightningKitWarning, match="no longer finite"):
        fit(Fails(), TrainableOnlyCheckpoint(keep="base"), saver())
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(CheckpointError, match=r"is marked.*Resume from \S*run/last-finite\.ckpt"):
        resume(*kit(".", [name]), path="last")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_a_marked_file_can_still_be_looked_at_and_its_good_file_resumes():
    with pytest.warns(LightningKitWarning, match="no longer finite"):
        fit(Fails(), TrainableOnlyCheckpoint(), saver())
    with pytest.warns(LightningKitWarning, match="is marked"):
        make_trainer(TrainableOnlyCheckpoint()).validate(Model(), loader(1), ckpt_path="run/last.ckpt")
    with pytest.warns(LightningKitWarning, match="is marked"):
        load_weights(Model(), "run/last.ckpt")
    fit(whole := Model(), max_epochs=3)
    assert_identical(weights(resume(TrainableOnlyCheckpoint(), path="run/last-finite.ckpt")), weights(whole))


def test_a_score_that_went_to_nan_stops_no_resume():
    class Scores(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("last_score", torch.zeros(()))

        def on_validation_epoch_end(self):
            self.last_score.fill_(torch.nan)

    with pytest.warns(LightningKitWarning, match="no longer finite"):
        fit(Scores(), TrainableOnlyCheckpoint(), saver())
    with pytest.warns(LightningKitWarning, match="is marked"):
        trainer = fit(Scores(), TrainableOnlyCheckpoint(), ckpt_path="run/last.ckpt", max_epochs=3)
    assert trainer.global_step == 12


class Unhooked(CheckpointSection):
    """A user's subclass need not call the base class's hooks."""

    section = "unhooked"

    def describe(self, trainer, checkpoint):
        return {}

    def on_train_epoch_start(self, *_):
        pass

    def on_train_batch_start(self, *_):
        pass


@pytest.mark.parametrize(
    ("hook", "step"), [("on_fit_start", 4), ("on_train_start", 4), ("on_validation_end", 8)]
)
def test_an_exception_replaces_the_resumed_file_only_after_a_step_whatever_hooks_a_section_has(hook, step):
    fit(Model(), max_epochs=1).save_checkpoint("on_exception.ckpt")
    callbacks = Unhooked(), OnExceptionCheckpoint("."), LambdaCallback(**{hook: lambda *_: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        fit(Model(), *callbacks, ckpt_path="on_exception.ckpt")
    saved = torch.load("on_exception.ckpt")
    assert (saved["global_step"], "lightning_kit" in saved) == (step, step > 4)
