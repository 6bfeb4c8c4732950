import functools
import os
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import DictConfig, OmegaConf
from torch import nn

from lightning_kit import (
    BaseMismatchError,
    CheckpointError,
    ConfigError,
    EMACallback,
    TrainableOnlyCheckpoint,
    average_checkpoints,
    get_state_dict,
    load_from_checkpoint,
    load_weights,
    read_metadata,
    save_model_checkpoint,
    unwrap_model,
)
from tests.averaging import averaged, training
from tests.helpers import Model, assert_identical, fit, run_python, weights


def test_get_state_dict_drops_frozen_parameters_under_all_names_and_keeps_buffers():
    model = Model()
    model.tied = torch.compile(model.base, backend="eager")
    model.head[1].requires_grad_(False)
    trained = {f"head.{layer}.{leaf}" for layer in (0, 3) for leaf in ("weight", "bias")}
    assert set(get_state_dict(model)) == trained | {name for name, _ in model.named_buffers()}
    assert set(get_state_dict(model, False)) == {*Model().state_dict(), "tied.weight", "tied.bias"}


def test_wrappers_are_removed_but_a_layer_called_module_is_not():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    wrapped = torch.compile(nn.DataParallel(torch.compile(model, backend="eager")), backend="eager")
    assert unwrap_model(wrapped) is model
    save_model_checkpoint(wrapped, "bare.pt", epoch=3)
    assert_identical(torch.load("bare.pt"), {"model": model.state_dict(), "epoch": 3})
    assert list(model.state_dict()) == ["module.weight", "module.bias"]


def test_missing_folder_and_missing_file():
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        save_model_checkpoint(Model(), "missing/model.pt")
    with pytest.raises(FileNotFoundError, match=r"missing\.pt"):
        load_weights(Model(), "missing.pt")


def test_dropped_parameters_are_checked_on_load():
    fit(model := Model())
    save_model_checkpoint(model, "small.pt", drop_untrained_params=True)
    load_weights(same_base := Model(), "small.pt")
    assert_identical(weights(same_base), weights(model))
    with pytest.raises(BaseMismatchError, match="2 of 2 tensors differ"):
        load_weights(Model(seed=1), "small.pt")


@given(
    st.lists(
        st.tuples(
            st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.complex64]),
            st.lists(st.integers(0, 4), max_size=3),
            st.booleans(),
        ),
        max_size=5,
    )
)
def test_round_trip(layers):
    def build(seed):
        def parameter(dtype, shape, trains):
            generator = torch.Generator().manual_seed(seed if trains else 0)
            return nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype), requires_grad=trains)

        return nn.ParameterList(parameter(*layer) for layer in layers)

    save_model_checkpoint(build(1), "memory://round-trip.pt", drop_untrained_params=True)
    load_weights(other := build(2), "memory://round-trip.pt")
    assert_identical(weights(other), weights(build(1)))


def test_each_set_of_weights_and_each_submodule():
    model = Model()
    callbacks = EMACallback(0.8), EMACallback(0.5, name="fast", evaluate=False), TrainableOnlyCheckpoint()
    fit(model, *callbacks).save_checkpoint("one.ckpt")
    for name in (None, "training", "ema", "fast"):
        assert_identical(
            weights(load_from_checkpoint(Model, "one.ckpt", weights=name)), averaged(model, name or "ema")
        )
    other = Model(seed=1)
    load_weights(other.head, "one.ckpt", weights="training", submodule="head")
    load_weights(other.base, "one.ckpt", submodule="base")
    assert_identical(weights(other), training(model))
    with pytest.raises(ConfigError, match=r"no weights called 'slow'.*training, ema, fast"):
        load_weights(other, "one.ckpt", weights="slow")
    with pytest.raises(ConfigError, match=r"no submodule 'haed'.*'head'"):
        load_weights(other, "one.ckpt", submodule="haed")


def test_plain_lightning_checkpoint():
    fit(model := Model()).save_checkpoint("plain.ckpt")
    assert_identical(
        weights(load_from_checkpoint(Model, "plain.ckpt", init_args={"seed": 1})), weights(model)
    )
    assert read_metadata("plain.ckpt")["step"] == 8


class Captures(Model):
    """As lightning-hydra-template's modules are written."""

    def __init__(self, net=None, optimizer=torch.optim.SGD, config=None, paths=(), args=None, scale=1):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.base = net

    def configure_optimizers(self):
        return self.hparams.optimizer(self.head.parameters())


def test_captured_objects_are_rebuilt_or_asked_for():
    os.environ["TOKEN"] = "hunter2"
    root = OmegaConf.create(
        {"width": 3, "model": {"width": "${width}", "token": "${oc.env:TOKEN}", "todo": "???"}}
    )
    optimizer = functools.partial(torch.optim.Adam, betas=OmegaConf.create([0.9, 0.99]))
    model = Captures(
        Model().base, optimizer, root.model, (Path("a b"),), Namespace(out=Path("c")), np.float32(2)
    )
    fit(model, TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")

    stored = torch.load("one.ckpt", weights_only=False)["hyper_parameters"]
    assert stored["net"] == "<not stored by lightning_kit: torch.nn.modules.linear.Linear>"
    assert Path("one.ckpt").stat().st_size < model.base.weight.nbytes / 2
    assert b"hunter2" not in Path("one.ckpt").read_bytes()
    with pytest.raises(ConfigError, match=r"init_args=\{'net': \.\.\., 'optimizer': \.\.\.\}"):
        load_from_checkpoint(Captures, "one.ckpt")
    with pytest.raises(ConfigError, match="no argument 'nett'"):
        load_from_checkpoint(Captures, "one.ckpt", init_args={"nett": None})

    other = load_from_checkpoint(
        Captures, "one.ckpt", init_args={"net": Model(1).base, "optimizer": optimizer}
    )
    assert_identical(weights(other), weights(model))
    assert isinstance(other.hparams.config, DictConfig)
    assert (other.hparams.config.width, other.hparams.config.token) == (3, "hunter2")
    assert (other.hparams.paths, other.hparams.args) == ((Path("a b"),), Namespace(out=Path("c")))
    fit(other, TrainableOnlyCheckpoint(), ckpt_path="one.ckpt", max_epochs=3)


def test_one_config_as_the_whole_of_the_hyperparameters():
    class Configured(Model):
        def __init__(self, cfg):
            super().__init__(seed=cfg.init.seed)
            self.save_hyperparameters(cfg)

    model = Configured(OmegaConf.create({"init": {"seed": 3}}))
    fit(model, TrainableOnlyCheckpoint(save_base=False)).save_checkpoint("one.ckpt")
    assert_identical(weights(load_from_checkpoint(Configured, "one.ckpt")), weights(model))


def test_pickled_file_runs_nothing_unless_trusted():
    class Runs:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save_model_checkpoint(Model(), "pickled.pt", extra=Runs())
    load_weights(loaded := Model(seed=1), "pickled.pt")
    assert_identical(weights(loaded), weights(Model()))
    assert read_metadata("pickled.pt")["evaluated"] == "training"
    assert not Path("ran").exists()
    load_weights(Model(), "pickled.pt", trusted=True)
    Path("ran").rmdir()
    assert read_metadata("pickled.pt", trusted=True)["evaluated"] == "training"
    assert Path("ran").exists()


def test_numpy_learning_rate_resumes_without_trust():
    class Swept(Model):
        def __init__(self, lr):
            super().__init__(lr=lr)
            self.save_hyperparameters()

    fit(Swept(np.float64(0.01)), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    trainer = fit(Swept(1.0), TrainableOnlyCheckpoint(), ckpt_path="one.ckpt")
    assert repr(trainer.optimizers[0].param_groups[0]["lr"]) == repr(np.float64(0.01))


def test_captured_tensor_does_not_smuggle_the_base_back_in():
    class Embedded(Model):
        def __init__(self, vectors):
            super().__init__()
            self.save_hyperparameters()
            self.embedding = nn.Embedding.from_pretrained(vectors)

    fit(Embedded(torch.randn(1000, 256)), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    assert Path("one.ckpt").stat().st_size < 100_000


def test_load_hook_that_resizes_a_placeholder_gets_the_tensor_from_the_base_file():
    class Bank(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.empty(0))

        def setup(self, stage):
            self.bank = torch.randn(256, 256)

        def on_load_checkpoint(self, checkpoint):
            self.bank = torch.empty_like(checkpoint["state_dict"]["bank"])

    fit(model := Bank(), TrainableOnlyCheckpoint()).save_checkpoint("one.ckpt")
    assert_identical(load_from_checkpoint(Bank, "one.ckpt").bank, model.bank)


class KeepsExtraState(nn.Linear):
    def get_extra_state(self):
        return torch.arange(5.0)

    def set_extra_state(self, state):
        self.kept = state


class KeepsByHook(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_load_state_dict_pre_hook(lambda _, state, *__: setattr(self, "kept", state["weight"]))


class KeepsByMethod(nn.Linear):
    def load_state_dict(self, state, strict=True):
        self.kept = state["weight"]


@pytest.mark.parametrize("kind", [nn.Linear, KeepsExtraState, KeepsByHook, KeepsByMethod])
def test_what_a_module_keeps_of_a_file_outlasts_the_file(kind, tmp_path):
    save_model_checkpoint(kind(4, 4), path := tmp_path / "model.pt")
    load_weights(module := kind(4, 4), path)
    kept = getattr(module, "kept", module.weight)
    before = kept.clone()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert kept.equal(before)


@pytest.mark.parametrize("size", [8, 2**19])
def test_one_flipped_bit_is_found_in_a_small_record_and_in_a_large_one(size, tmp_path):
    def model():
        return nn.ParameterList(torch.full([size], n + 0.123) for n in range(3))

    save_model_checkpoint(model(), path := tmp_path / "model.pt")
    data = bytearray(path.read_bytes())
    data[data.rindex(model()[1][:2].detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="data/1 fails its checksum"):
        load_weights(model(), path)


def test_a_file_that_was_zipped_again_with_compression_loads_the_same():
    save_model_checkpoint(saved := nn.Linear(30, 30), "stored.pt")
    with zipfile.ZipFile("stored.pt") as source, zipfile.ZipFile("a.pt", "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    average_checkpoints(["a.pt"], "mean.pt")
    for path in ("a.pt", "mean.pt"):
        load_weights(module := nn.Linear(30, 30), path)
        assert_identical(weights(module), weights(saved))


def test_a_large_file_loads_as_the_program_ends():
    save_model_checkpoint(nn.Linear(600, 600), "a.pt")
    code = """
import atexit, torch
from lightning_kit import load_weights
atexit.register(lambda: print(load_weights(torch.nn.Linear(600, 600), "a.pt")))
"""
    assert run_python("-c", code).stdout == "None\n"
