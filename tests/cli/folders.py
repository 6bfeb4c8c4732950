"""What the tests of `ls`, `diff` and `average` share."""

import json
import shlex

import torch
from click.testing import CliRunner

from lightning_kit.cli import main
from tests.helpers import Model, weights
from tests.servers import shown

KEY = "lightning_kit"


class Scripted(Model):
    """Logs the given scores, one an epoch, and remembers the weights that each validation scored."""

    def __init__(self, scores=(3.0, 1.0, 2.0), seed=0, lr=0.01):
        super().__init__(seed, lr)
        self.save_hyperparameters("lr")
        self.scores, self.scored = scores, []

    def validation_step(self, batch, batch_idx):
        self.scored.append(weights(self))
        self.log_dict({"loss": self.scores[self.current_epoch], "epochs": self.current_epoch + 1.0})


def run(command, code=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def run_json(command):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = CliRunner().invoke(main, [*shlex.split(command), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=refuse)


def rows(folder=".", options=""):
    found = run_json(f"ls {folder} {options}")["checkpoints"]
    return {row["path"].removeprefix(f"{shown(folder)}/"): row for row in found}


def scores(folder="."):
    return {name: {s["monitor"]: s["value"] for s in row["scores"]} for name, row in rows(folder).items()}


def save(path, state, step=1, **entries):
    torch.save({"state_dict": state, "global_step": step, "pytorch-lightning_version": "2", **entries}, path)
    return path


def mark_nonfinite(path):
    checkpoint = torch.load(path)
    checkpoint.setdefault(KEY, {"format": 1})["nonfinite"] = {"step": 1, "tensors": {"training": ["w"]}}
    torch.save(checkpoint, path)
