import random

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_kit import DivergenceGuard, ExactResume
from lightning_kit.guard.spikes import SpikeTest
from tests.guard.runs import assert_as_if_they_never_came, batches, run, state
from tests.helpers import Model, assert_identical


def with_wrong_labels(count, indices):
    data = batches(count)
    for index in indices:
        data[index][1] += 50
    return data


def test_one_spike_does_not_hide_the_next():
    data = with_wrong_labels(30, [20, 21, 25])
    data[20][1] *= 1000
    messages = assert_as_if_they_never_came(Model, data, [20, 21, 25], guard=DivergenceGuard(spike_sigmas=6))
    assert "step 21 (epoch 0, batch 21): its loss is 2" in messages[1]
    assert_identical(torch.load(messages[1].split()[-1][:-1])["batch"], data[21])


def test_spikes_are_not_skipped_by_default():
    assert not assert_as_if_they_never_came(Model, with_wrong_labels(30, [25]), [])


def test_a_spike_in_the_gradient_alone():
    class Steep(Model):
        def loss(self, batch):
            x, y, slope = batch
            bias = self.head[0].bias.sum()
            return super().loss((x, y)) + slope * (bias - bias.detach())

    data = [[*batch, 1000.0 * (index == 20)] for index, batch in enumerate(batches(24))]
    (message,) = assert_as_if_they_never_came(Steep, data, [20], guard=DivergenceGuard(spike_sigmas=6))
    assert f"its gradient norm is {1000 * 8**0.5:.4g}" in message


def skipped(levels, sigmas=6, window=128, max_skips=10):
    noise, rows, test = random.Random(0), [], SpikeTest(sigmas, window, max_skips)
    values = [level * noise.uniform(0.9, 1.1) for level in levels]
    return [index for index, value in enumerate(values) if test.judge(rows, value, 1.0)]


@pytest.mark.parametrize("window", [4, 16, 128, 2000])
@pytest.mark.parametrize("max_skips", [2, 3, 10, 1000])
@pytest.mark.parametrize("pattern", [[2], [1e6], [1, 50]], ids=str)
def test_a_lasting_change_of_level_costs_a_few_steps(window, max_skips, pattern):
    found = skipped([1] * 300 + pattern * 300, 20 if window == 4 else 6, window, max_skips)
    after = [index for index in found if 300 <= index < 320]
    assert 1 <= len(after) <= min(5, max_skips - 1) * (2 if window == 4 else 1)
    assert len(found) - len(after) <= (30 if window == 4 else 1)


def test_spikes_that_keep_coming_are_all_skipped():
    assert skipped([1] * 20 + [9, *[1] * 9] * 50) == list(range(20, 520, 10))


def test_a_flat_curve_has_no_spikes():
    rows, test = [], SpikeTest(6, 128, 10)
    assert not any(test.judge(rows, 0.5 + 1e-7 * (step == 50), 0.0) for step in range(60))


@pytest.mark.parametrize("step", [21, 27])
def test_the_window_and_the_counts_resume_exactly(step):
    data = with_wrong_labels(40, [20, 22, *range(25, 40)])
    data[5][0][0, 0] = torch.nan
    guards = [DivergenceGuard(spike_sigmas=6, window=24) for _ in range(2)]
    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=step, save_top_k=-1)
    whole, _ = run(Model(), data, guards[0], ExactResume(0), saver)
    resumed, _ = run(Model(), data, ExactResume(0), guards[1], ckpt_path=f"run/step={step}.ckpt")
    assert 6 <= guards[0].skipped <= 8
    assert guards[0].state_dict() == guards[1].state_dict()
    assert_identical(state(resumed), state(whole))
