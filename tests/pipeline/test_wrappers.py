"""What the callbacks do to Lightning's objects. docs/architecture.md lists the same methods."""

import re
from functools import partial

import pytest
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from lightning_kit import read_metadata
from lightning_kit.trainer.wrapping import Wrapper
from tests.contracts.kit import kit
from tests.helpers import ROOT, Model, fit, loader, make_trainer

PIPELINE = {
    *("Trainer.save_checkpoint", "save_checkpoint", "on_exception"),
    *("load_checkpoint", "load_model_state_dict", "setup"),
}
# These do Lightning's work in its place, so there is no call to which an argument could go.
REPLACED = {"_TrainingEpochLoop.on_run_start", "TorchCheckpointIO.save_checkpoint"}


def label(owner, name):
    kind = type(owner).__name__
    return name if kind.endswith("Strategy") else f"{kind}.{name}"


@pytest.fixture
def wrapped(monkeypatch):
    names, original = set(), Wrapper.__init__

    def recording(self, owner, name, function):
        names.add(label(owner, name))
        original(self, owner, name, function)

    monkeypatch.setattr(Wrapper, "__init__", recording)
    return names


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("watch", set()),
        ("hparams", {*PIPELINE, "CSVLogger.log_hyperparams"}),
        ("executable", {*PIPELINE, "Model.forward"}),
        ("ema", PIPELINE),
        ("posthoc", PIPELINE),
        ("small", {*PIPELINE, "TorchCheckpointIO.save_checkpoint"}),
    ],
)
def test_a_callback_wraps_only_what_it_needs(name, expected, wrapped):
    fit(Model(), *kit(".", [name]), logger=CSVLogger("logs"), max_epochs=1)
    assert wrapped == expected


def test_a_load_needs_one_more(wrapped):
    fit(Model(), max_epochs=1).save_checkpoint("one.ckpt")
    fit(Model(), *kit(".", ["hparams"]), ckpt_path="one.ckpt")
    assert wrapped == {*PIPELINE, "on_train_batch_start"}


def test_the_architecture_page_names_every_wrapped_method(wrapped):
    saver = ModelCheckpoint("run", save_last=True)
    fit(Model(), *kit("."), saver, logger=TensorBoardLogger("logs"), max_epochs=1)
    fit(Model(), *kit("."), saver, logger=TensorBoardLogger("logs"), ckpt_path="run/last.ckpt")
    section = (ROOT / "docs/architecture.md").read_text().partition("## What is wrapped")[2]
    assert not {name.rpartition(".")[2] for name in wrapped} - set(re.findall(r"(\w+)`", section))


def test_every_wrapper_forwards_an_argument_that_it_does_not_know(monkeypatch):
    called, reached, call = set(), set(), Wrapper.__call__

    def lightnings(name, method, *args, from_a_later_release=False, **kwargs):
        if from_a_later_release:
            reached.add(name)
        return method(*args, **kwargs)

    def with_a_new_argument(self, *args, **kwargs):
        name = label(self._owner, self._name)
        if name in REPLACED or name == "Model.forward":  # The export would have to pass it too.
            return call(self, *args, **kwargs)
        called.add(name)
        original = partial(lightnings, name, self.__wrapped__)
        return self._function(original, *args, **{**kwargs, "from_a_later_release": True})

    class Board(TensorBoardLogger):
        def log_hyperparams(self, *args, **kwargs):  # It is called later, once the wrapper has gone.
            lightnings("Board.log_hyperparams", super().log_hyperparams, *args, **kwargs)

    monkeypatch.setattr(Wrapper, "__call__", with_a_new_argument)
    saver = ModelCheckpoint("run", save_last=True)
    fit(Model(), *kit("."), saver, logger=Board("logs"), max_epochs=1)
    fit(Model(), *kit("."), saver, logger=Board("logs"), ckpt_path="run/last.ckpt")
    assert called > PIPELINE - {"on_exception"}
    assert reached == called


def test_storage_options_reach_lightnings_plugin():
    trainer = fit(Model(), *kit(".", ["small"]), max_epochs=1)
    with pytest.raises(TypeError, match="not supported for `TorchCheckpointIO`"):
        trainer.save_checkpoint("one.ckpt", storage_options={"a": 1})


def test_a_save_after_a_failed_fit_and_a_read_is_written():
    fit(Model(), max_epochs=1).save_checkpoint("one.ckpt")
    trainer = make_trainer(*kit(".", ["ema"]), LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Model(), loader())
    trainer.strategy.load_checkpoint("one.ckpt")
    trainer.save_checkpoint("two.ckpt")
    assert read_metadata("two.ckpt")["averages"] == {"ema": 4}
