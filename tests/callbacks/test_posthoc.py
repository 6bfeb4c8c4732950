import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_kit import (
    CheckpointError,
    ConfigError,
    LightningKitWarning,
    PostHocEMACallback,
    reconstruct_ema,
)
from lightning_kit.ema.posthoc import Exponential, Profile, exponent_of
from tests.averaging import Trajectory, assert_close, debiased
from tests.helpers import Model, assert_identical, fit, make_trainer


def true_average(states, name, sigma_rel):
    """Each step's share is the integral of t^g over it. The exponent comes from bisection."""
    low, high = 0.0, 1e4
    for _ in range(60):
        g = (low + high) / 2
        low, high = (g, high) if (g + 1) / ((g + 2) ** 2 * (g + 3)) > sigma_rel**2 else (low, g)
    shares = (torch.linspace(0, 1, len(states), dtype=torch.float64) ** (g + 1)).diff()
    return torch.tensordot(shares, torch.stack([state[name].double() for state in states[1:]]), dims=1)


class Noisy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.early = nn.Parameter(torch.zeros(300))
        self.late = nn.Parameter(torch.zeros(300), requires_grad=False)
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)

    def training_step(self, batch, batch_idx):
        self.late.requires_grad_(self.global_step >= 50)
        return (self.early - batch).square().sum() + (self.late - batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, trajectory = tmp_path_factory.mktemp("snapshots"), Trajectory()
    batches = list(1 + 3 * torch.randn(320, 300, generator=torch.Generator().manual_seed(0)))
    callback = PostHocEMACallback(snapshot_every_n_steps=20, dirpath=folder)
    make_trainer(callback, trajectory, max_epochs=1).fit(Noisy(), iter(batches))
    assert len(list(folder.iterdir())) == 16
    return folder, trajectory.states


def test_exponents_are_the_papers():
    assert [exponent_of("sigma_rel", s) for s in (0.05, 0.10)] == pytest.approx([16.9722, 6.9372], abs=1e-4)


@pytest.mark.parametrize(("sigma_rel", "step"), [(0.04, None), (0.075, None), (0.15, None), (0.08, 200)])
def test_sixteen_snapshots_are_within_five_percent(run, sigma_rel, step):
    folder, states = run[0], run[1][: (step or 320) + 1]
    result = reconstruct_ema(folder, sigma_rel, step=step)
    assert list(result) == ["early", "late"]
    for name, tensor in result.items():
        truth = true_average(states, name, sigma_rel)
        assert (tensor - truth).norm() < 0.05 * (truth - states[-1][name]).norm()


def test_very_wide_average_is_within_five_percent_except_for_a_late_layer_which_warns(run):
    with pytest.warns(LightningKitWarning, match=r"cannot represent sigma_rel=0\.25"):
        result = reconstruct_ema(run[0], 0.25)
    truth = true_average(run[1], "early", 0.25)
    assert (result["early"] - truth).norm() < 0.05 * (truth - run[1][-1]["early"]).norm()


def test_a_kept_width_is_exact(run):
    assert_close(reconstruct_ema(run[0], 0.05)["late"], true_average(run[1], "late", 0.05))


def test_requests_that_cannot_be_met(run):
    with pytest.warns(LightningKitWarning, match="cannot represent sigma_rel=0.005"):
        reconstruct_ema(run[0], 0.005)
    with pytest.raises(ConfigError, match=r"step=321.*at most 320"):
        reconstruct_ema(run[0], 0.1, step=321)
    with pytest.raises(ConfigError, match=r"sigma_rel=0\.3 .*0\.288"):
        reconstruct_ema(run[0], 0.3)
    with pytest.raises(CheckpointError, match="no snapshots"):
        reconstruct_ema("nowhere", 0.1)
    with pytest.raises(ConfigError, match="snapshot_every_n_steps=0"):
        PostHocEMACallback(snapshot_every_n_steps=0)
    with pytest.raises(ConfigError, match=r"sigma_rels=\[\]"):
        PostHocEMACallback([], snapshot_every_n_steps=1)


def test_resume_ignores_an_abandoned_future_and_other_widths_are_refused():
    def callback(dirpath="resumed", widths=(0.05, 0.1)):
        return PostHocEMACallback(widths, snapshot_every_n_steps=2, dirpath=dirpath)

    class Diverging(Model):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 1.0 if self.current_epoch else self.lr

    fit(Diverging(), callback(), ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=4)
    fit(Model(), callback(), ckpt_path="epoch=0.ckpt")
    fit(Model(), callback("memory://whole"))
    assert_identical(reconstruct_ema("resumed", 0.07), reconstruct_ema("memory://whole", 0.07))

    before = sorted(Path("resumed").iterdir())
    with pytest.raises(ConfigError, match=r"holds the average posthoc-0\.1,"):
        fit(Model(), callback(widths=(0.05, 0.2)), ckpt_path="epoch=0.ckpt")
    with pytest.raises(ConfigError, match="sigma_rels has changed"), pytest.warns(LightningKitWarning):
        fit(Model(), callback(widths=(0.05, 0.1, 0.2)), ckpt_path="epoch=0.ckpt")
    assert sorted(Path("resumed").iterdir()) == before


class Kill(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise MemoryError


@pytest.mark.parametrize("folder", ["shared", "memory://shared"])
def test_rerun_needs_no_manual_step_and_each_run_in_a_folder_stays_whole(folder, caplog):
    def train(lr, dirpath, *callbacks, **options):
        fit(
            Model(lr=lr), PostHocEMACallback(snapshot_every_n_steps=2, dirpath=dirpath), *callbacks, **options
        )

    train(0.1, "finished", max_epochs=3)
    train(0.01, "rerun")
    train(0.1, folder, max_epochs=3)
    with pytest.raises(MemoryError):
        train(0.01, folder, Kill())
    train(0.01, folder, ModelCheckpoint("saved", save_last=True), ckpt_path="last")
    assert "keeps its snapshots of other runs" in caplog.text

    with pytest.warns(LightningKitWarning, match="the run that wrote last") as caught:
        assert_identical(reconstruct_ema(folder, 0.07), reconstruct_ema("rerun", 0.07))
    rerun, killed, finished = re.findall(r"\w+-\d+-step-\d+\.pt", str(caught[0].message))
    assert killed.endswith("-step-2.pt")
    assert_identical(reconstruct_ema(f"{folder}/{rerun}", 0.07), reconstruct_ema("rerun", 0.07))
    assert_identical(reconstruct_ema(f"{folder}/{finished}", 0.07), reconstruct_ema("finished", 0.07))


def test_resumed_run_takes_no_snapshot_of_one_that_came_in_between():
    def callback(dirpath="shared"):
        return PostHocEMACallback(snapshot_every_n_steps=2, dirpath=dirpath)

    fit(Model(), callback(), max_epochs=1).save_checkpoint("first.ckpt")
    fit(Model(lr=0.1), callback(), max_epochs=3)
    fit(Model(), callback(), ckpt_path="first.ckpt")
    fit(Model(), callback("whole"))
    with pytest.warns(LightningKitWarning, match="another run"):
        assert_identical(reconstruct_ema("shared", 0.07), reconstruct_ema("whole", 0.07))


def test_fast_dev_run_leaves_the_folder_to_the_real_run():
    fit(Model(), PostHocEMACallback(snapshot_every_n_steps=2), fast_dev_run=True)
    assert not Path("posthoc").exists()
    assert fit(Model(), PostHocEMACallback(snapshot_every_n_steps=2)).global_step == 8


@pytest.mark.parametrize(("decay", "step"), [(0.95, None), (0.98, None), (0.97, 200)])
def test_the_classic_average_is_within_ten_percent(run, decay, step):
    states = run[1][: (step or 320) + 1]
    truth = debiased(states, "early", decay)
    result = reconstruct_ema(run[0], decay=decay, step=step)["early"]
    assert (result - truth).norm() < 0.1 * (truth - states[-1]["early"]).norm()


def test_a_decay_on_a_run_of_millions_of_steps_has_the_profile_of_its_closed_form():
    decay, step = 0.99999, 5_000_000
    profile = Exponential(step, decay)
    assert profile.norm == pytest.approx((1 - decay) / (1 + decay), rel=1e-4)
    assert profile.overlap(Profile(step, 1.0)) == pytest.approx(2 * (step - 1e5) / step**2, rel=1e-5)


@pytest.mark.parametrize(
    ("width", "message"),
    [
        ({}, "needs one width"),
        ({"sigma_rel": 0.1, "decay": 0.9}, "needs one width"),
        ({"decay": 1}, "above 0 and below 1"),
    ],
)
def test_an_average_needs_one_valid_width(run, width, message):
    with pytest.raises(ConfigError, match=message):
        reconstruct_ema(run[0], **width)


def test_a_decay_that_is_too_short_for_the_snapshots_warns(run):
    with pytest.warns(LightningKitWarning, match=r"cannot represent decay=0\.5 at step 320"):
        reconstruct_ema(run[0], decay=0.5)
