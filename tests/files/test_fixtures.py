"""Files that a released version wrote must open, whole, in every later one."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_kit import (
    export_weights,
    load_from_checkpoint,
    load_weights,
    read_metadata,
    reconstruct_ema,
    use_weights,
)
from tests.fixtures.make import CONFIG, Fixture, callbacks, train
from tests.helpers import ROOT, assert_identical, weights


@pytest.fixture(params=sorted((ROOT / "tests/fixtures").glob("format*")), ids=lambda path: path.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return torch.load("expected.pt")


def test_checkpoints(expected):
    sets = {
        "full.ckpt": ["training", "ema", "posthoc-0.1"],
        "sharded.ckpt": ["training", "ema"],
        "weights_only.ckpt": ["ema"],
    }
    for path, names in sets.items():
        for name in names:
            model = load_from_checkpoint(Fixture, path, weights=name)
            torch.testing.assert_close(weights(model.head), expected[name])
            assert (model.hparams.folder, model.hparams.args.a) == (Path("data"), 1)
    load_weights(model, "model.pt")
    assert_identical(weights(model.head), expected["training"])
    facts = read_metadata("full.ckpt")
    assert (facts["step"], facts["config"], facts["purpose"]) == (4, {"width": 3}, "training")


def test_resume(expected):
    train(resumed := Fixture(CONFIG), *callbacks(), ckpt_path="full.ckpt", max_epochs=2)
    with use_weights(resumed, "ema"):
        torch.testing.assert_close(weights(resumed.head), expected["ema after another epoch"])
    assert len(list(Path("posthoc").iterdir())) == 4


def test_snapshots_and_adapter(expected):
    average = {key.removeprefix("head."): value for key, value in reconstruct_ema("posthoc", 0.1).items()}
    torch.testing.assert_close(average, expected["posthoc-0.1"])
    export_weights("adapter.ckpt", "adapter", format="peft")
    assert_identical(safetensors.torch.load_file("adapter/adapter_model.safetensors"), expected["adapter"])
