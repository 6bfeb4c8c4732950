"""A load with averages and an omitted base reads the base once."""

import pytest

import lightning_kit as kit
from lightning_kit.core import content
from tests.helpers import Model, fit


def train(**options):
    other = kit.EMACallback(0.5, name="other", evaluate=False)
    return fit(Model(), kit.EMACallback(), other, kit.TrainableOnlyCheckpoint(), **options)


LOADS = {
    "resume": lambda: train(ckpt_path="last.ckpt", enable_checkpointing=False),
    "load_weights": lambda: kit.load_weights(Model(), "last.ckpt", averages=True),
    "load_weights, one set": lambda: kit.load_weights(Model(), "last.ckpt", weights="other"),
    "load_from_checkpoint": lambda: kit.load_from_checkpoint(Model, "last.ckpt", averages=True),
}


@pytest.mark.parametrize("load", LOADS)
def test_the_base_is_digested_once(load, monkeypatch):
    train(max_epochs=1).save_checkpoint("last.ckpt")
    shapes = []
    raw_bytes = content.raw_bytes
    monkeypatch.setattr(content, "raw_bytes", lambda tensor: shapes.append(tensor.shape) or raw_bytes(tensor))
    LOADS[load]()
    assert shapes.count(Model().base.weight.shape) == 1
