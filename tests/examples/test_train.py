"""examples/train.py, run as its users run it. The commands come from docs/how-to/examples.md."""

import csv
import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from lightning_kit import CheckpointError, LightningKitWarning, read_metadata
from lightning_kit.cli import main as command_line
from lightning_kit.core.versions import is_at_least
from tests import wandb_log
from tests.examples.script import QUICK, documented, run_here, run_in_new_process
from tests.helpers import run_python
from tests.test_docs import assert_shown, recipe

DEFAULT, SHORT, BRANCH, SWEEP, DDP = documented("Train the digits classifier")


def accuracies(printed):
    found = re.findall(r"^Test, (averaged|training).* accuracy ([\d.]+)%", printed, re.MULTILINE)
    return {weights: float(percent) for weights, percent in found}


def wandb_run(output):
    (file,) = output.glob("wandb/offline-run-*/*.wandb")
    return file


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    folder = tmp_path_factory.mktemp("café run")
    printed = run_in_new_process(*DEFAULT, cwd=folder)
    assert os.listdir(folder) == ["outputs"]
    (output,) = folder.glob("outputs/*/*")
    return printed, output


def test_the_default_run_is_accurate_small_and_quiet(default):
    printed, output = default
    assert accuracies(printed).keys() == {"averaged", "training"}
    assert accuracies(printed)["averaged"] >= 97
    assert "Epoch 19" in printed
    assert not re.search(r"warn|Tip:", printed, re.IGNORECASE), printed

    (base,) = output.glob("checkpoints/base-*.safetensors")
    frozen = sum(tensor.nbytes for tensor in load_file(base).values())
    size = (output / "checkpoints/last.ckpt").stat().st_size
    assert size < frozen / 4
    assert f"{size / 1e6:.2f} MB, instead of {(size + frozen) / 1e6:.2f} MB" in printed
    checkpoint = torch.load(output / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["optimizer_states"][0]["state"]
    assert read_metadata(output / "checkpoints/last.ckpt")["averages"] == {"ema": 360}


def test_the_docs_show_what_the_default_run_prints(default):
    printed, _ = default
    assert_shown(dict(recipe("examples.md", "Train the digits classifier"))["text"], printed)


def test_wandb_and_csv_hold_the_run(default):
    printed, output = default
    config, history = wandb_log.config(wandb_run(output)), wandb_log.history(wandb_run(output))
    assert config["_config"]["callbacks"]["executable"]["export_path"] == str(output / "model.pt2")
    assert config["_origin"]["hydra"]["choices"]["experiment"] == "digits"
    assert config["_num_params/trainable"] == 2048 * 10 + 10
    assert sum("gradients/head.1.weight" in row for row in history) == 36
    with (output / "csv/version_0/metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    for row in (history[-1], last):
        assert 100 * float(row["test/accuracy/ema"]) == pytest.approx(
            accuracies(printed)["averaged"], abs=0.01
        )
        assert row["test/loss/ema"] != row["test/loss/training"]


def test_the_suggested_commands_work(default, monkeypatch):
    printed, output = default
    monkeypatch.chdir(output.parents[2])
    inspect, plot, sweep = map(shlex.split, re.findall(r"^  ((?:lightning-kit|python) .*)", printed, re.M))
    for command in (inspect, plot):
        result = CliRunner().invoke(command_line, command[1:])
        assert result.exit_code == 0, result.output
    assert list(output.rglob("*.png"))
    assert sweep[2:] == SWEEP


SERVE = """
import sys, torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from lightning_kit import CheckpointError, load_executable

pixels, labels = load_digits(return_X_y=True)
_, pixels, _, labels = train_test_split(pixels, labels, test_size=360, stratify=labels, random_state=0)
logits = load_executable(sys.argv[1], device="cpu")(torch.tensor(pixels).float().view(-1, 1, 8, 8) / 16)
assert not {"pytorch_lightning", "lightning", "lightning_fabric", "digits"} & set(sys.modules)
loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
print((logits.argmax(1).numpy() == labels).mean(), loss.item())
"""


def test_the_exported_program_gives_the_averages_score_without_lightning_or_the_source(default):
    _, output = default
    served = map(float, run_python("-c", SERVE, output / "model.pt2").stdout.split())
    logged = wandb_log.history(wandb_run(output))[-1]
    assert list(served) == pytest.approx([logged["test/accuracy/ema"], logged["test/loss/ema"]], rel=1e-3)


def test_overriding_dropping_and_beginning_from_another_run(caplog):
    run_here(*SHORT, "logger=csv")
    first = read_metadata("outputs/short/checkpoints/last.ckpt")
    assert first["config"]["callbacks"]["ema"]["decay"] == 0.5
    with open("outputs/short/csv/version_0/metrics.csv") as file:
        assert 0.49 < max(float(row["ema/decay"] or 0) for row in csv.DictReader(file)) <= 0.5
    assert not Path("outputs/short/model.pt2").exists()

    caplog.set_level("INFO", "lightning_kit")
    run_here(*BRANCH, "logger=csv", "callbacks.executable.export_path=null")
    assert "callbacks.ema.decay: 0.5 -> None" in caplog.text
    resumed = Path("outputs/longer/checkpoints/last.ckpt")
    assert [(each["step"], each["averages"]["ema"]) for each in (first, read_metadata(resumed))] == [
        (18, 18),
        (36, 36),
    ]

    caplog.clear()  # The same command again continues this run, and not the one that it began from.
    run_here(*BRANCH, "logger=csv", "callbacks.executable.export_path=null")
    assert "callbacks.ema.decay" not in caplog.text


def test_each_job_of_a_multirun_has_its_own_run_and_a_true_summary_without_callbacks(capsys):
    # docs/how-to/projects.md has this fault of Hydra's.
    form = "callbacks.{}=null" if is_at_least("hydra-core", "1.4") else "~callbacks.{}"
    dropped = [form.format(name) for name in ("ema", "trainable_only", "watch", "executable")]
    returned = run_here(*SWEEP, *QUICK, *dropped)
    printed, jobs = capsys.readouterr().out, sorted(Path().glob("outputs/*/*/[0-9]-*"))
    logged = [next(row for row in wandb_log.history(wandb_run(job)) if "val/loss" in row) for job in jobs]
    assert returned == pytest.approx([row["val/loss"] for row in logged])
    assert len({(job / "run_id.txt").read_text() for job in jobs}) == 2
    assert [wandb_log.config(wandb_run(job))["_config"]["optimizer"]["lr"] for job in jobs] == [3e-4, 3e-3]
    assert accuracies(printed).keys() == {"training"}
    assert printed.count("with nothing left out") == 2
    assert "lightning-kit plot" not in printed


@pytest.mark.matrix
def test_a_ddp_multirun_writes_into_one_folder():
    printed = run_in_new_process(*DDP, *QUICK)
    (output,) = Path().glob("outputs/*/*")
    assert printed.count("Try next") == 2
    assert not re.search(r"warn", printed, re.IGNORECASE), printed
    for job, seed in zip(sorted(output.glob("[0-9]-*")), (1, 2), strict=True):
        assert wandb_log.config(wandb_run(job))["_config"]["seed"] == seed
        # Two ranks share the 18 batches of an epoch.
        assert read_metadata(job / "checkpoints/last.ckpt")["averages"] == {"ema": 9}


def test_a_corrupt_sample_ruins_a_run_without_the_guard_and_not_one_with_it(default, capsys):
    ruined, guarded = documented("See what a corrupt sample does")
    with pytest.warns(LightningKitWarning) as caught, pytest.raises(CheckpointError, match="has NaN or inf"):
        run_here(*ruined, "trainer.max_epochs=4")
    assert any("last-finite.ckpt" in str(each.message) for each in caught)
    kept = torch.load("outputs/ruined/checkpoints/last-finite.ckpt", weights_only=True)
    assert kept["global_step"] == 2 * 18
    assert all(each.isfinite().all() for each in kept["state_dict"].values())

    capsys.readouterr()
    with pytest.warns(LightningKitWarning, match=r"batch.image has NaN in samples? \d+ \(id [012]\)"):
        run_here(*guarded)
    assert accuracies(capsys.readouterr().out) == pytest.approx(accuracies(default[0]), abs=1)
