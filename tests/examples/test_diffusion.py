"""experiment=diffusion, with a small network and a short run."""

import math
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

from lightning_kit import load_from_checkpoint
from lightning_kit.watch.plots.history import read_history
from tests.examples.script import documented, example, run_here
from tests.helpers import make_trainer

(COMMAND,) = documented("Train a diffusion model")
diffusion = example("diffusion")


def test_the_picture_shows_each_set_of_weights_and_the_selection(monkeypatch):
    drawn, draw = [], diffusion.draw

    def noting_draw(*values):
        drawn.extend(values)
        return draw(*values)

    monkeypatch.setattr(diffusion, "draw", noting_draw)
    short = ["model.width=32", "trainer.max_epochs=10", "trainer.check_val_every_n_epoch=5"]
    posthoc = "callbacks.posthoc_ema.snapshot_every_n_steps=9"
    (score,) = run_here(*COMMAND, *short, posthoc, "run_name=short", "logger=csv")
    samples, losses = drawn
    assert imread("outputs/short/diffusion.png").std() > 0.1
    assert not torch.equal(samples["Training weights"], samples["Averaged weights (ema)"])
    assert pytest.approx(score, rel=1e-5) in list(losses.values())
    assert sum("sigma_rel" in name for name in losses) > 2

    history = read_history(Path("outputs/short/csv"))
    assert history.compared == {"val/loss": ["val/loss_training"]}
    assert pytest.approx(history.losses["val/loss_training"][89], rel=1e-5) in list(losses.values())

    selected = load_from_checkpoint(diffusion.Diffusion, "outputs/short/selected.ckpt")
    (metrics,) = make_trainer().validate(selected, example("digits").Digits(128))
    assert metrics["val/loss"] == min(losses.values())
    assert torch.equal(samples["Selected weights"], diffusion.sample(selected))


def test_a_perfect_network_has_no_loss_and_samples_its_one_image():
    image = torch.rand(1, 1, 8, 8)

    class Perfect(diffusion.Diffusion):
        def forward(self, noisy, angles):
            return (angles.cos() * noisy - (image.flatten(1) * 2 - 1)) / angles.sin()

    model = Perfect(4, 1, 0.0, None, None)
    assert math.isclose(model.held_out_loss(image, 0), 0, abs_tol=1e-9)
    torch.testing.assert_close(model.sample(3, steps=500), image[0].expand(3, 8, 8), rtol=0, atol=0.01)
