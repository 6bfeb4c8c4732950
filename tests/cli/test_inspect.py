"""`inspect` without torch says what `read_metadata` says with it, or leaves the file to that."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import lightning_kit as kit
from lightning_kit.checkpoint.summary import quick_summary
from tests.cli.folders import run, run_json, save
from tests.helpers import ROOT, Model, fit

ONE = torch.ones(2)
WITHOUT_TORCH = """
import sys
from lightning_kit.cli import main
sys.modules["torch"] = None
main()
"""


@pytest.mark.parametrize("callbacks", [[], ["EMACallback", "TrainableOnlyCheckpoint", "HparamLogger"]])
def test_a_runs_checkpoint_is_described_without_torch(callbacks):
    saver = ModelCheckpoint(".", "best", monitor="val_loss")
    fit(Model(), *(getattr(kit, name)() for name in callbacks), saver)
    command = [sys.executable, "-c", WITHOUT_TORCH, "inspect", "best.ckpt", "--json"]
    facts = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert facts == run_json("inspect best.ckpt")
    assert facts.pop("scores")[0]["value"] == saver.best_model_score.item()
    expected = kit.read_metadata("best.ckpt")
    assert facts == {key: value for key, value in expected.items() if key != "rng"}


def test_every_released_file_gets_the_same_summary_or_none():
    quick = {path: quick_summary(path) for path in (ROOT / "tests/fixtures").glob("*1/**/*")}
    assert sum(map(bool, quick.values())) > 3
    for path, found in quick.items():
        assert found is None or found == kit.read_metadata(path), path


def test_tied_tensors_count_once_and_views_by_their_own_size():
    flat = torch.ones(10, dtype=torch.bfloat16)
    save("a.ckpt", {"a": flat, "tied": flat.detach(), "view": flat[2:5], "flags": torch.ones(3).bool()})
    assert quick_summary("a.ckpt")["sizes"] == kit.read_metadata("a.ckpt")["sizes"] == {"state_dict": 29}


@pytest.mark.parametrize(
    "extra",
    [
        {"state_dict_ema": {"w": ONE}},
        {"average": {"shadow_params": [ONE], "decay": 0.9, "num_updates": 3}},
        {"swa": {"n_averaged": torch.tensor(2), "module.w": ONE}},
        {"lit": {"decay": torch.tensor(0.9), "num_updates": torch.tensor(2), "w": ONE}},
    ],
)
def test_another_librarys_average_is_still_seen(extra):
    save("a.ckpt", {"w": ONE}, **extra)
    assert [*run_json("inspect a.ckpt")["averages"]] == ["ema"]


@pytest.mark.parametrize("extra", [{"value": range(3)}, {range(3): 1}, {"value": [int]}])
def test_a_pickled_object_is_stepped_over(extra):
    save("a.ckpt", {"w": ONE}, more=extra)
    assert "state_dict: 8 B" in run("inspect a.ckpt")


def test_a_step_that_is_a_tensor_shows_as_its_number():
    kit.save_model_checkpoint(torch.nn.Linear(2, 2), "a.pt", global_step=torch.tensor(7))
    assert "step: 7" in run("inspect a.pt")


def test_a_record_that_the_directory_has_lost_is_noticed():
    save(path := Path("a.ckpt"), {"w": ONE})
    before, _, after = path.read_bytes().rpartition(b"/data/0")
    path.write_bytes(before + b"/data/x" + after)
    assert "damaged" in run("inspect a.ckpt", code=1)


@pytest.mark.parametrize("text", [b"mp_world_size", b"global_step", b"little"])
def test_a_flipped_bit_in_the_entries_of_a_zero_folder_is_called_damage(text):
    shutil.copytree(ROOT / "tests/fixtures/engines1/zero1.ckpt", "zero.ckpt")
    file = Path("zero.ckpt/checkpoint/mp_rank_00_model_states.pt")
    data = bytearray(file.read_bytes())
    data[data.index(text)] ^= 1
    file.write_bytes(data)
    assert "mp_rank_00_model_states.pt is damaged" in run("inspect zero.ckpt", code=1)
