"""The engines' folders open in one process, where DeepSpeed need not be installed."""

import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file

from lightning_kit import CheckpointError, load_weights, read_metadata
from tests.averaging import assert_close
from tests.fixtures.engine_folders import NAMES, Tiny
from tests.helpers import ROOT

FOLDER = ROOT / "tests/fixtures/engines1"


@pytest.mark.parametrize(("weights", "expected"), [(None, "ema"), ("ema", "ema"), ("training", "training")])
@pytest.mark.parametrize("name", NAMES)
def test_each_set_of_weights_comes_out_whole(name, weights, expected):
    load_weights(model := Tiny(), FOLDER / f"{name}.ckpt", weights=weights)
    for key, tensor in load_file(FOLDER / f"{name}-{expected}.safetensors").items():
        assert_close(model.state_dict()[key], tensor)
    assert read_metadata(FOLDER / f"{name}.ckpt")["averages"] == {"ema": 6}


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_that_was_uploaded_loads_from_its_url(name):
    fsspec.filesystem("memory").put(str(FOLDER / f"{name}.ckpt"), f"uploaded/{name}.ckpt", recursive=True)
    load_weights(model := Tiny(), f"memory://uploaded/{name}.ckpt")
    for key, tensor in load_file(FOLDER / f"{name}-ema.safetensors").items():
        assert_close(model.state_dict()[key], tensor)


@pytest.mark.parametrize("name", NAMES)
def test_every_file_of_the_other_rank_is_missed(name):
    files = [path for path in (FOLDER / f"{name}.ckpt").rglob("*1*.*") if "rank_0_" not in path.name]
    assert len(files) >= 2
    for number, file in enumerate(files):
        copy = shutil.copytree(FOLDER / f"{name}.ckpt", str(number), ignore=shutil.ignore_patterns(file.name))
        with pytest.raises(CheckpointError, match="is incomplete"):
            load_weights(Tiny(), copy)


def test_objects_are_passed_over_in_deepspeeds_pickles():
    (path,) = Path(shutil.copytree(FOLDER / "zero1.ckpt", "copy")).rglob("*model_states.pt")
    torch.save({**torch.load(path), "other": os.getcwd}, path)
    load_weights(untrusted := Tiny(), "copy")
    load_weights(trusted := Tiny(), "copy", trusted=True)
    torch.testing.assert_close(untrusted.state_dict(), trusted.state_dict(), rtol=0, atol=0)
