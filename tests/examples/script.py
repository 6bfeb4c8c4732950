"""Two ways to run examples/train.py, and the commands of docs/how-to/examples.md."""

import os
import re
import shlex
import sys
from importlib import import_module

import hydra
import pytest
import torch

from tests.helpers import ROOT, run_python

EXAMPLES = ROOT / "examples"
PAGE = (ROOT / "docs/how-to/examples.md").read_text(encoding="utf-8")
QUICK = ["trainer.max_epochs=1", "model.features=64", "callbacks.executable.export_path=null"]


def documented(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [shlex.split(line) for line in re.findall(r"^python examples/train\.py(.*)", section, re.M)]


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return import_module(name)


def run_here(*arguments):
    """Run in this process, which spares the imports. Returns what the script returned for each job."""
    returned = []

    @hydra.main(config_path=str(EXAMPLES / "conf"), config_name="train", version_base="1.3")
    def job(config):
        returned.append(import_module("train").main(config))

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setenv("HYDRA_FULL_ERROR", "1")
        # Hydra composes the whole config once more to read `hydra.mode`, which the example does not set.
        patch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "+trainer.enable_progress_bar=false"]
        patch.setattr(sys, "argv", ["train.py", *map(str, arguments), *quiet])
        job()
    return returned


def run_in_new_process(*arguments, cwd="."):
    """Run without the settings that keep W&B offline and quiet in other tests: the example needs none."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_MODE", "WANDB_SILENT", "WANDB_ERROR_REPORTING"):
            patch.delenv(name)
        # Should the example's own offline setting break, W&B stops for want of a key.
        patch.delenv("WANDB_API_KEY", raising=False)
        patch.setenv("NETRC", os.devnull)
        done = run_python(EXAMPLES / "train.py", *arguments, cwd=cwd, input="", timeout=900)
    return done.stdout + done.stderr


def assert_same_end(run, other):
    """Both runs' checkpoints hold the same weights, averages, optimizer state and best score, bit for bit."""

    def contents(folder, name):
        saved = torch.load(folder / "checkpoints" / name, weights_only=True)
        (best,) = (state for state in saved["callbacks"].values() if state.get("monitor"))
        return {
            "step": saved["global_step"],
            "best": best["best_model_score"],
            "evaluated": saved["state_dict"],
            "ours": dict(tensors_in(saved["lightning_kit"]["averages"])),
            "optimizer": saved["optimizer_states"][0]["state"],
        }

    for name in ("last.ckpt", "best.ckpt"):
        expected = contents(other, name)
        assert expected["ours"]
        torch.testing.assert_close(contents(run, name), expected, rtol=0, atol=0)


def tensors_in(tree, prefix=""):
    if isinstance(tree, torch.Tensor):
        yield prefix, tree
    for key, child in tree.items() if isinstance(tree, dict) else ():
        yield from tensors_in(child, f"{prefix}/{key}")
