"""The loaders and the commands read safetensors."""

import json
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
from click.testing import CliRunner
from torch import nn

from lightning_kit import (
    CheckpointError,
    ConfigError,
    EMACallback,
    export_weights,
    load_from_checkpoint,
    load_weights,
)
from lightning_kit.cli import main
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, weights


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("exported"), Model()
    fit(model, EMACallback(0.8)).save_checkpoint(folder / "last.ckpt")
    export_weights(folder / "last.ckpt", folder / "any name")
    return folder / "any name", averaged(model)


def test_an_export_loads_again(exported):
    path, expected = exported
    assert_identical(weights(load_from_checkpoint(Model, path, init_args={"seed": 1})), expected)
    fsspec.filesystem("memory").put_file(path, "/exported.safetensors")
    load_weights(head := Model(seed=1).head, "memory://exported.safetensors", submodule="head")
    assert_identical(head[3].weight, expected["head.3.weight"])


def test_the_commands(exported):
    path, expected = exported
    facts = json.loads(CliRunner().invoke(main, ["inspect", str(path), "--json"]).output)
    assert (facts["evaluated"], facts["sizes"]) == (None, {"model": sum(t.nbytes for t in expected.values())})
    for command in (["inspect", str(path)], ["verify", str(path)], ["export", str(path), "again"]):
        assert CliRunner().invoke(main, command).exit_code == 0
    assert_identical(safetensors.torch.load_file("again"), expected)


def test_a_tied_tensor_that_was_stored_once_loads():
    saved, loaded = (nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4)) for _ in range(2))
    for model in (saved, loaded):
        model[1].weight = model[0].weight
    safetensors.torch.save_model(saved, "tied.safetensors")
    load_weights(loaded, "tied.safetensors")
    assert_identical(weights(loaded), weights(saved))


def test_what_the_file_cannot_give_is_refused(exported):
    path, _ = exported
    with pytest.raises(ConfigError, match="does not say which"):
        load_weights(Model(), path, weights="training")
    with pytest.raises(CheckpointError, match="Weights alone load with load_weights"):
        fit(Model(), EMACallback(), ckpt_path=path)
    for size in (20, -1):
        Path("cut").write_bytes(path.read_bytes()[:size])
        with pytest.raises(CheckpointError, match="cut is damaged"):
            load_weights(Model(), "cut")
