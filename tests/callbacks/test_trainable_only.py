import copy
import logging
from pathlib import Path

import pytest
import safetensors.torch
import torch
from pytorch_lightning.callbacks import BaseFinetuning, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, CheckpointIO
from pytorch_lightning.tuner import Tuner
from torch import nn

from lightning_kit import (
    BaseMismatchError,
    ConfigError,
    EMACallback,
    TrainableOnlyCheckpoint,
    load_weights,
    read_metadata,
)
from tests.averaging import averaged, training
from tests.frozen.helpers import BASE_SIZE, base_files, loaded, omitted, saved, widened
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights


@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_kind_of_save_omits_the_base_which_is_written_once(asynchronous, caplog):
    class Failing(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 3:
                raise RuntimeError("failed")

    savers = [
        ModelCheckpoint("run", "top-{epoch}", monitor="val_loss", save_top_k=2, save_last=True),
        ModelCheckpoint("run", "weights", save_weights_only=True),
        ModelCheckpoint("run", "failed", save_on_exception=True, every_n_epochs=100),
    ]
    model, plugins = Failing(), [AsyncCheckpointIO()] if asynchronous else []
    with pytest.raises(RuntimeError, match="failed"), caplog.at_level(logging.INFO):
        fit(model, TrainableOnlyCheckpoint(), EMACallback(0.8), *savers, max_epochs=4, plugins=plugins)
    assert caplog.text.count("Wrote the frozen base (131.1 kB)") == caplog.text.count("save_base=False") == 1

    (base_file,) = base_files()
    assert_identical(safetensors.torch.load_file(base_file), {"base.weight": model.base.weight.detach()})
    assert {"last.ckpt", "weights.ckpt", "failed.ckpt"} < {path.name for path in Path("run").iterdir()}
    for path in Path("run").glob("*.ckpt"):
        assert path.stat().st_size < BASE_SIZE / 2
        assert base_file.stat().st_mtime_ns <= path.stat().st_mtime_ns
    assert_identical(weights(loaded(Model(seed=1), "run/weights.ckpt")), averaged(model))


def test_loading_is_as_strict_as_the_module_asks():
    model, other = saved(Model()), Model(seed=1)
    other.strict_loading, other.extra = False, nn.Linear(2, 2)
    assert_identical(weights(loaded(other).base), weights(model.base))


def test_module_versions_survive():
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *args):
            assert metadata["version"] == 2
            super()._load_from_state_dict(state, prefix, metadata, *args)

    def build():
        model = Model()
        model.head[3] = torch.compile(Versioned(8, 2), backend="eager")
        return model

    model = saved(build())
    assert_identical(weights(loaded(build())), weights(model))


@pytest.mark.parametrize(("save_compiled", "load_compiled"), [(True, False), (False, True), (True, True)])
def test_files_move_between_compiled_and_plain_models(save_compiled, load_compiled):
    def build(compiled):
        model = Model()
        if compiled:
            model.base, model.head = (
                torch.compile(part, backend="eager") for part in (model.base, model.head)
            )
        return model

    saved(build(save_compiled), EMACallback(0.8))
    assert b"_orig_mod" not in Path("run/one.ckpt").read_bytes()
    fit(
        resumed := build(load_compiled), TrainableOnlyCheckpoint(), EMACallback(0.8), ckpt_path="run/one.ckpt"
    )
    fit(whole := Model(), EMACallback(0.8))
    assert_identical(list(averaged(resumed).values()), list(averaged(whole).values()))


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.base)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.base[0], optimizer)


def test_gradual_unfreezing():
    def callbacks():
        return Unfreeze(), EMACallback(0.8), TrainableOnlyCheckpoint()

    whole = widened()
    trainer = fit(whole, *callbacks(), ModelCheckpoint("run", "{epoch}", save_top_k=-1), max_epochs=3)
    assert (len(omitted("run/epoch=0.ckpt")), len(omitted("run/epoch=1.ckpt")), len(base_files())) == (
        2,
        1,
        1,
    )
    fit(resumed := widened(), *callbacks(), ckpt_path="run/epoch=0.ckpt", max_epochs=3)
    assert_identical(averaged(resumed), averaged(whole))
    # BaseFinetuning freezes the layer again as it resumes, so stock Lightning is the oracle here.
    fit(widened(), Unfreeze(), ModelCheckpoint("stock", "one"))
    fit(stock := widened(), Unfreeze(), ckpt_path="stock/one.ckpt", max_epochs=3)
    fit(resumed := widened(), *callbacks(), ckpt_path="run/epoch=1.ckpt", max_epochs=3)
    assert_identical(training(resumed), weights(stock))

    trained_on = copy.deepcopy(whole)
    trainer.test(whole, loader(1), ckpt_path="run/epoch=0.ckpt")
    assert_identical(weights(whole.base), weights(widened().base))
    base_files()[0].unlink()
    with pytest.raises(BaseMismatchError, match=r"base\.0\.weight"):
        loaded(trained_on, "run/epoch=0.ckpt")


def test_tuner_leaves_no_file_and_no_trace():
    model, ema = Model(), EMACallback(0.8)
    trainer = make_trainer(TrainableOnlyCheckpoint(), ema)
    Tuner(trainer).lr_find(model, loader(), num_training=12, update_attr=False)
    assert list(Path().iterdir()) == []
    assert ema.num_updates == 0
    assert_identical(weights(model), weights(Model()))


def test_urls():
    model = saved(Model(), path="memory://bucket/run/one.ckpt")
    assert_identical(weights(loaded(Model(seed=1), "memory://bucket/run/one.ckpt")), weights(model))
    assert list(Path().iterdir()) == []


def test_users_own_checkpoint_io_is_respected():
    class InMemory(CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.checkpoint = checkpoint

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return self.checkpoint

        def remove_checkpoint(self, path):
            del self.checkpoint

    plugin, other = InMemory(), Model()
    model = saved(Model(), EMACallback(0.8), save_base=False, trainer_options={"plugins": [plugin]})
    assert "base.weight" not in plugin.checkpoint["state_dict"]
    make_trainer(TrainableOnlyCheckpoint(), plugins=[plugin]).test(other, loader(1), ckpt_path="run/one.ckpt")
    assert_identical(weights(other), averaged(model))


def test_refused_resume_does_not_overwrite_the_checkpoint():
    def fail(*_):
        raise RuntimeError("preempted")

    def callbacks():
        return TrainableOnlyCheckpoint(save_base=False), OnExceptionCheckpoint(".")

    with pytest.raises(RuntimeError, match="preempted"):
        fit(Model(), *callbacks(), LambdaCallback(on_validation_end=fail))
    with pytest.raises(BaseMismatchError):
        fit(Model(seed=1), *callbacks(), ckpt_path="on_exception.ckpt")
    assert read_metadata("on_exception.ckpt")["step"] == 4


@pytest.mark.parametrize(("hook", "expected_step"), [("on_fit_start", 4), ("on_validation_end", 8)])
def test_used_trainer_that_goes_back_to_a_file_saves_on_an_exception_once_it_has_trained(hook, expected_step):
    def fail(*_):
        raise RuntimeError("preempted")

    trainer = fit(model := Model(), TrainableOnlyCheckpoint(), OnExceptionCheckpoint("."), max_epochs=3)
    saved(Model(), path="on_exception.ckpt")
    trainer.callbacks.insert(0, LambdaCallback(**{hook: fail}))
    with pytest.raises(RuntimeError, match="preempted"):
        trainer.fit(model, loader(), loader(1), ckpt_path="on_exception.ckpt")
    assert read_metadata("on_exception.ckpt")["step"] == expected_step


def test_base_is_written_once_when_a_metric_has_a_slash():
    class Slashed(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val/loss", self.loss(batch))

    fit(
        Slashed(), TrainableOnlyCheckpoint(), ModelCheckpoint("saved", "{epoch}-{val/loss:.2f}"), max_epochs=4
    )
    assert len(list(Path("saved").rglob("base-*"))) == 1


def test_url_with_brackets():
    fit(model := Model(), TrainableOnlyCheckpoint()).save_checkpoint("memory://dims=[1,2]/one.ckpt")
    load_weights(loaded := Model(seed=1), "memory://dims=[1,2]/one.ckpt")
    assert_identical(weights(loaded), weights(model))


def test_a_second_one_is_refused():
    with pytest.raises(ConfigError, match="takes one TrainableOnlyCheckpoint"):
        fit(Model(), TrainableOnlyCheckpoint(), TrainableOnlyCheckpoint(save_base=False))
