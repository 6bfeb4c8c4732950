"""`export_best` reads the best file into a copy of the module, wherever the file is now."""

import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_kit import (
    CheckpointError,
    EMACallback,
    ExecutableMetadataCallback,
    TrainableOnlyCheckpoint,
    load_executable,
    read_metadata,
)
from tests.frozen.test_base_file import Scrambling
from tests.helpers import Model, assert_identical, fit, weights
from tests.nonfinite.test_last_finite import Spoiled, run

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(2))


class FirstIsBest(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.current_epoch))


def exporting(**arguments):
    return ExecutableMetadataCallback(export_path="model.pt2", export_best=True, **arguments)


class Shadow:
    """As torch-ema's object: no module, with a state, and weak references to the parameters."""

    def __init__(self, parameter):
        self.parameter, self.value = weakref.ref(parameter), torch.zeros_like(parameter)

    def load_state_dict(self, state):
        self.value.copy_(state)
        self.parameter().data.copy_(state)


class Hooked(FirstIsBest):
    def __init__(self):
        super().__init__()
        self.head.scale, self.loads, self.shadow = 1, [], Shadow(self.head[3].bias)
        self.head.register_forward_hook(lambda head, _, output: output * head.scale)
        self.head.register_load_state_dict_pre_hook(lambda head, *_: setattr(head, "was_loaded", True))

    def on_train_epoch_start(self):
        self.head.scale += 1
        self.shadow.value += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint.update(scale=self.head.scale, shadow=self.shadow.value)
        checkpoint["state_dict"] = {f"old.{key}": value for key, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        self.loads.append(checkpoint["epoch"])
        self.head.scale = checkpoint["scale"]
        self.shadow.load_state_dict(checkpoint["shadow"])
        checkpoint["state_dict"] = {key[4:]: value for key, value in checkpoint["state_dict"].items()}


@pytest.mark.parametrize("part", [None, "head"])
def test_load_hooks_shape_the_export_and_leave_the_module_alone(part):
    model, twin, tracker = Hooked(), Hooked(), ModelCheckpoint("run", monitor="val_loss")
    fit(model, exporting(export_module=part), tracker)
    fit(twin)
    assert (model.loads, model.head.scale, hasattr(model.head, "was_loaded")) == ([], 3, False)
    assert_identical((weights(model), model.shadow.value), (weights(twin), twin.shadow.value))
    best = Hooked.load_from_checkpoint(tracker.best_model_path).eval()
    x = best.base(X) if part else X
    torch.testing.assert_close(load_executable("model.pt2")(x), best(X))


def fit_in(folder, filename="best", model=None, **options):
    tracker = ModelCheckpoint(folder, filename, monitor="val_loss")
    callbacks = exporting(), EMACallback(0.9), TrainableOnlyCheckpoint(), tracker
    fit(model or FirstIsBest(), *callbacks, **options).save_checkpoint(f"{folder}/end.ckpt")


@pytest.mark.parametrize("filename", ["best", "scores/best"])
@pytest.mark.parametrize("new_folder", ["moved", "another"])
def test_the_best_file_is_found_after_its_folder_has_moved(filename, new_folder):
    fit_in("run", filename)
    expected = load_executable("model.pt2")(X)
    Path("model.pt2").unlink()
    shutil.move("run", "moved")
    fit_in(new_folder, filename, ckpt_path="moved/end.ckpt")
    assert_identical(load_executable("model.pt2")(X), expected)
    assert read_metadata("model.pt2")["step"] == 4


def test_another_runs_file_of_the_same_name_is_not_taken():
    fit_in("run")
    fit_in("other", model=FirstIsBest(lr=0.1))
    Path("run/best.ckpt").unlink()
    with pytest.raises(CheckpointError, match=r"best\.ckpt, is gone"):
        fit_in("other", ckpt_path="run/end.ckpt")


def test_a_best_file_with_nan_is_refused_unless_the_part_is_finite():
    with pytest.raises(CheckpointError, match=r"The best checkpoint.*has NaN or inf"):
        run(Spoiled(1), exporting(), ModelCheckpoint("run", monitor="val_loss"))
    assert not Path("model.pt2").exists()
    run(Spoiled(1), exporting(export_module="base"), ModelCheckpoint("part", monitor="val_loss"))
    torch.testing.assert_close(load_executable("model.pt2")(X), Model().base(X))


def test_a_load_hook_writes_to_copies_of_the_hyperparameters_and_of_a_namespace():
    class Noting(FirstIsBest):
        def on_load_checkpoint(self, checkpoint):
            self.hparams.epoch = self.notes.epoch = checkpoint["epoch"]

    model = Noting()
    model.save_hyperparameters({"epoch": None})
    model.notes = SimpleNamespace(epoch=None)
    fit(model, exporting(), ModelCheckpoint("run", monitor="val_loss"))
    assert (model.hparams.epoch, model.notes.epoch) == (None, None)


def test_the_best_file_is_read_through_the_users_plugin():
    outputs = []
    for folder, plugins in (("plain", []), ("scrambled", [Scrambling()])):
        saver = ModelCheckpoint(folder, monitor="val_loss")
        fit(FirstIsBest(), exporting(), TrainableOnlyCheckpoint(), saver, plugins=plugins)
        outputs.append(load_executable("model.pt2")(X))
        Path("model.pt2").unlink()
    assert_identical(*outputs)
