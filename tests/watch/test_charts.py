"""W&B drops a row, and a run's summary, that is longer than its limit."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from pytorch_lightning.loggers import WandbLogger
from wandb.util import MAX_LINE_BYTES

from lightning_kit import LightningKitWarning
from lightning_kit.trainer.backends import Backend
from lightning_kit.watch import charts
from lightning_kit.watch.statistics import summarize
from tests import wandb_log

VALUES = torch.randn(5000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 1000


def logged(count):
    """The rows of an offline run for a model with this many tensors, and the keys that were sent."""
    (summary,) = summarize([VALUES], Backend(), histograms=True)
    names = [f"model.layers.{number}.self_attn.q_proj.lora_A.default.weight" for number in range(count)]
    scalars = {f"{kind}/{name}": summary.norm for kind in ("grad_norm", "param_norm") for name in names}
    histograms = {f"{kind}/{name}": summary for kind in ("gradients", "parameters") for name in names}
    logger = WandbLogger(save_dir=Path.cwd(), offline=True)
    try:
        path = logger.experiment.settings.sync_file
        charts.send([logger], 7, scalars, histograms)
    finally:
        wandb.finish()
    return wandb_log.history(path), scalars, histograms


def size(row):
    return len(json.dumps(row, separators=(",", ":")))


def test_the_histograms_of_a_large_model_fit_in_one_row():
    (row,), scalars, histograms = logged(3000)
    assert size(row) < MAX_LINE_BYTES
    assert row.keys() >= {*scalars, *histograms}
    histogram = row[next(iter(histograms))]
    assert histogram["values"] == np.histogram(VALUES, bins=32)[0].tolist()
    assert histogram["bins"] == pytest.approx(np.histogram(VALUES, bins=32)[1])


def test_scalars_still_arrive_when_no_histogram_fits(monkeypatch):
    monkeypatch.setattr(charts, "WANDB_ROW_BYTES", 10_000)
    with pytest.warns(LightningKitWarning, match="gets only the scalars"):
        rows, scalars, _ = logged(200)
    assert max(map(size, rows)) < 10_000
    assert {row["trainer/global_step"] for row in rows} == {7}
    assert {key: value for row in rows for key, value in row.items() if "norm/" in key} == scalars
