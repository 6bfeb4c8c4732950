import math
from pathlib import Path

import pytest
import torch

from lightning_kit import EMACallback, HparamLogger, TrainableOnlyCheckpoint
from tests.averaging import training
from tests.cli.folders import Scripted, run, run_json, save
from tests.helpers import fit


def test_settings_and_the_layers_that_moved_most():
    states = []
    for name, lr in ("a", 0.01), ("b", 0.1):
        config = {"model": {"lr": lr}, "trainer": {"default_root_dir": f"runs/{name}"}}
        model, callbacks = Scripted(lr=lr), [HparamLogger(config), EMACallback(), TrainableOnlyCheckpoint()]
        fit(model, *callbacks, max_epochs=1).save_checkpoint(f"{name}.ckpt")
        states.append(training(model))
    next(Path().glob("base-*")).unlink()  # Equal digests say that it has not moved.

    def flat(state, layer):
        return torch.cat([v.flatten() for k, v in state.items() if k.startswith(layer) and v.ndim]).double()

    expected = {
        layer: float((flat(states[1], layer) - flat(states[0], layer)).norm() / flat(states[0], layer).norm())
        for layer in ("head.0", "head.1", "head.3")
    }
    report = run_json("diff a.ckpt b.ckpt --weights training")
    assert report["config"] == {"model.lr": {"a": 0.01, "b": 0.1}}
    assert {row["layer"]: row["relative"] for row in report["moved"]} == pytest.approx(expected, rel=1e-12)
    assert [row["layer"] for row in report["moved"]] == sorted(expected, key=expected.get, reverse=True)
    assert run_json("diff a.ckpt b.ckpt")["moved"] != report["moved"]
    assert "  model.lr: 0.01 -> 0.1\n" in run("diff a.ckpt b.ckpt")
    assert run("diff a.ckpt a.ckpt") == f"Unchanged: {len(states[0])} tensors\n"


def test_different_bases_are_named_and_measured_if_they_are_there():
    for seed in (0, 1):
        fit(Scripted(seed=seed), TrainableOnlyCheckpoint(), max_epochs=1).save_checkpoint(f"{seed}.ckpt")
    report = run_json("diff 0.ckpt 1.ckpt")
    assert (report["different_base"], report["unmeasured"]) == (["base.weight"], [])
    assert {row["layer"]: row["relative"] for row in report["moved"]}["base"] == pytest.approx(
        2**0.5, rel=0.02
    )
    next(Path().glob("base-*")).unlink()
    assert "Changed, but not measured: base.weight\n" in run("diff 0.ckpt 1.ckpt")


def test_entries_that_came_went_or_have_no_ratio():
    one, inf = torch.ones(2), math.inf
    old = {"gone": one, "wide": one, "n": torch.tensor(1), "zero": 0 * one, "nan": one}
    new = {"\x1b[2J": one, "wide": torch.ones(3), "n": torch.tensor(2), "zero": one, "nan": one * math.nan}
    save("a.ckpt", {**old, "mask": torch.tensor([-inf, 2])}, hyper_parameters={"password": "hunter2", "x": 1})
    save("b.ckpt", {**new, "mask": torch.tensor([-inf, 3])}, hyper_parameters={"password": "hunter3"})
    report = run_json("diff a.ckpt b.ckpt")
    assert report["config"] == {"password": {"a": "***", "b": "***"}, "x": {"a": 1}}
    assert [report[key] for key in ("added", "removed", "unmeasured")] == [["\x1b[2J"], ["gone"], ["n"]]
    assert report["reshaped"] == {"wide": [[2], [3]]}
    moved = [(row["layer"], row["relative"]) for row in report["moved"]]
    assert moved == [("nan", "NaN"), ("zero", "Infinity"), ("mask", 0.5)]
    assert "Added: \\x1b[2J\n" in run("diff a.ckpt b.ckpt")
