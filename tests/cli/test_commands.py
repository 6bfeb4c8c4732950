import json
import re
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn

import lightning_kit
from lightning_kit import HparamLogger, LightningKitWarning, PostHocEMACallback, reconstruct_ema
from lightning_kit.cli import main
from lightning_kit.core.versions import require
from tests.averaging import training
from tests.contracts.kit import kit
from tests.helpers import ROOT, Model, assert_identical, fit, run_python, weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("trained"), Model()
    callbacks = [
        *kit(folder, ["ema", "small", "watch", "executable"]),
        HparamLogger({"lr": 0.01, "note": "\x1b[2J", "api_key": "hunter2"}),
        PostHocEMACallback(snapshot_every_n_steps=2, dirpath=folder / "posthoc"),
    ]
    fit(model, *callbacks, logger=CSVLogger(folder)).save_checkpoint(folder / "last.ckpt")
    return folder, model


@pytest.fixture(autouse=True)
def in_a_copy_of_the_run(trained, isolated):
    shutil.copytree(trained[0], ".", dirs_exist_ok=True)


def run(command, code=0):
    if "model.pt2" in command:
        require("An executable")
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_inspect():
    text = run("inspect last.ckpt")
    for line in (
        "step: 8",
        "omitted: 1 tensors, 131.1 kB (base.weight)",
        "  ema: 8 updates",
        "  lr: 0.01",
        "  torch: ",
    ):
        assert f"\n{line}" in f"\n{text}"
    assert "\x1b" not in text
    assert "hunter2" not in text
    facts = json.loads(run("inspect last.ckpt --json"))
    kept = sum(tensor.nbytes for name, tensor in weights(Model()).items() if name != "base.weight")
    assert (facts["sizes"]["state_dict"], facts["omitted"]) == (kept, {"base.weight": 131072})
    assert json.loads(run("inspect model.pt2 --json"))["purpose"] == "inference"


def test_verify_and_its_exit_codes():
    assert json.loads(run("verify last.ckpt --json"))["base"] == "verified"
    assert "is whole" in run("verify model.pt2")
    next(Path().glob("base-*")).unlink()
    assert "back beside the checkpoint" in run("verify last.ckpt", code=3)
    data = bytearray(Path("last.ckpt").read_bytes())
    data[data.index(Model().base.bias.numpy().tobytes())] ^= 1
    Path("last.ckpt").write_bytes(data)
    run("inspect last.ckpt")  # It reads no tensor.
    (message,) = run("verify last.ckpt", code=1).splitlines()
    assert "fails its checksum" in message
    assert run("verify nothing.ckpt", code=1) == "Error: nothing.ckpt does not exist.\n"


def test_export_posthoc_and_plot(trained):
    run("export last.ckpt head.safetensors --weights training --submodule head")
    head = {key[5:]: each for key, each in training(trained[1]).items() if key.startswith("head.")}
    assert_identical(safetensors.torch.load_file("head.safetensors"), head)
    assert "no weights called 'slow'" in run("export last.ckpt out --weights slow", code=2)
    run("posthoc posthoc wide.safetensors --sigma-rel 0.08")
    assert_identical(safetensors.torch.load_file("wide.safetensors"), reconstruct_ema("posthoc", 0.08))
    with pytest.warns(LightningKitWarning, match=r"cannot represent decay=0\.5"):  # from four snapshots
        classic = reconstruct_ema("posthoc", decay=0.5)
    with warnings.catch_warnings(action="ignore"):
        run("posthoc posthoc classic.safetensors --decay 0.5")
    assert_identical(safetensors.torch.load_file("classic.safetensors"), classic)
    run("plot . --out watch.png")
    assert Path("watch.png").read_bytes().startswith(b"\x89PNG")


def test_imports_are_lazy():
    script = """
import sys, lightning_kit, lightning_kit.cli
def loaded(): return sorted({"torch", "pytorch_lightning", "lightning", "wandb", "hydra"} & set(sys.modules))
lightning_kit.cli.main(["export", "--help"], standalone_mode=False)
assert loaded() == [], loaded()
for command in ("inspect last.ckpt", "verify model.pt2", "export last.ckpt out", "ls ."):
    lightning_kit.cli.main(command.split(), standalone_mode=False)
lightning_kit.EMA, lightning_kit.load_weights
assert loaded() == ["torch"], loaded()
from tests.contracts.kit import kit
from tests.helpers import ROOT, Model, fit, pl
fit(Model(), *kit(".", ["ema", "small", "watch", "hparams"]), logger=pl.loggers.CSVLogger("."))
assert "wandb" not in loaded()
"""
    assert "Usage:" in run_python("-c", script).stdout


def test_every_public_name_resolves():
    assert all(getattr(lightning_kit, name).__name__ == name for name in lightning_kit.__all__)


class Settings:
    pass


@pytest.mark.parametrize(
    "kind", ["class of a training script", "torchscript", "mistyped protocol", "cut legacy"]
)
def test_command_gives_one_message_and_no_traceback(kind, monkeypatch):
    arguments = ["one.ckpt"]
    if kind == "class of a training script":
        torch.save({"state_dict": {}, "settings": Settings()}, "one.ckpt")
        monkeypatch.delattr(sys.modules[__name__], "Settings")
        arguments.append("--trusted")
    elif kind == "torchscript":
        torch.jit.script(nn.Linear(2, 2)).save("one.ckpt")
    elif kind == "cut legacy":
        torch.save({"state_dict": {"a": torch.ones(3)}}, "one.ckpt", _use_new_zipfile_serialization=False)
        Path("one.ckpt").write_bytes(Path("one.ckpt").read_bytes()[:-5])
    else:
        arguments = ["memroy://one.ckpt"]
    result = CliRunner().invoke(main, ["inspect", *arguments])
    assert isinstance(result.exception, SystemExit)
    assert result.output.startswith("Error: ")


def test_the_documented_commands():
    commands = re.findall(
        r"^lightning-kit (.*)", (ROOT / "docs/cli.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert {command.split()[0] for command in commands} == set(main.commands)
    torch.save({"state_dict": weights(Model()), "state_dict_ema": weights(Model())}, "theirs.ckpt")
    fit(Model(), ModelCheckpoint("runs", "{epoch}", monitor="val_loss", save_top_k=-1))
    for command in commands:
        run(command)
