"""Which curves count as diverged. benchmarks/divergence.py asks the same of real jobs."""

import math

import numpy as np
import pytest

from lightning_kit.guard.divergence.loss_curve import LossCurve, Rise

WINDOW = 128
STEPS = np.arange(1500)
NOISE = np.random.default_rng(0).normal(size=len(STEPS))
LEARNING = 0.1 + 2.2 * np.exp(-STEPS / 60) + 0.03 * NOISE


def first_alarm(losses, curve=None, start=0):
    """The step at which the rise began, and the one at which it was a divergence."""
    curve = curve or LossCurve()
    for step, loss in enumerate(losses.tolist(), start):
        if curve.add(loss, Rise(step, step), WINDOW):
            return curve.rise.step, step
    return None


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, -1.2), (50, -1e4), (1, 500)])
def test_a_jump_is_named_whatever_the_sign_and_scale(scale, offset):
    assert first_alarm(np.where(STEPS < 600, LEARNING, 2.3) * scale + offset) == (600, 695)


def test_a_fine_tune_that_had_made_no_progress_is_judged_by_its_noise():
    assert first_alarm(3 + 0.1 * NOISE + (STEPS >= 600)) == (600, 695)


def test_a_slow_rise_does_not_carry_the_normal_level_along():
    steps = np.arange(9000)
    began, noticed = first_alarm(np.concatenate([LEARNING, 0.1 + steps / 9000]))
    assert len(STEPS) < began < noticed


@pytest.mark.parametrize(
    "losses",
    [
        pytest.param(LEARNING + 50 * ((STEPS >= 600) & (STEPS < 690)), id="a rise that passes"),
        pytest.param(LEARNING + 50 * (STEPS % 2) * (STEPS > 600), id="every other step"),
        pytest.param(np.exp(-STEPS / 50) + 1e-3 * (STEPS > 1000), id="a millionfold rise near zero"),
        pytest.param(3 + 1e-7 * (STEPS > 600), id="rounding in a flat curve"),
        pytest.param(np.zeros(len(STEPS)), id="zero"),
        pytest.param(LEARNING * np.exp(3 * NOISE), id="a heavy tail"),
        pytest.param(LEARNING + 0.3 * np.exp(-(STEPS % 400) / 150), id="warm restarts"),
    ],
)
def test_healthy_curves_give_no_alarm(losses):
    assert first_alarm(losses) is None


def test_weights_from_early_on_get_time_to_catch_up_and_no_more():
    def after_rollback(losses):
        curve = LossCurve()
        assert first_alarm(np.where(STEPS < 250, LEARNING, 9), curve) == (250, 345)
        curve.go_back(LEARNING[:32].tolist(), caught_up=1346)
        return first_alarm(losses, curve, 346)

    assert after_rollback(np.repeat(LEARNING[:300], 4)) is None  # at a quarter of the rate
    assert after_rollback(np.full(1200, 9.0)) == (346, 441)
    assert after_rollback(np.full(1200, 2.0))[1] == 1346


def test_a_higher_level_that_is_not_far_above_stops_counting_as_a_rise():
    curve = LossCurve()
    assert first_alarm(LEARNING + 0.25 * (STEPS >= 500), curve) is None
    assert curve.last_good_step == 500
    assert first_alarm(np.full(200, 0.35), curve, len(STEPS)) is None
    assert curve.last_good_step == math.inf
    assert first_alarm(np.full(200, 2.3), curve, 1700) == (1700, 1795)
