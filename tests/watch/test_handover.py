"""Optimizers that change the gradients within their `step`."""

from itertools import pairwise

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.optim import SGD, Optimizer

from lightning_kit import EMACallback, WatchCallback
from tests.averaging import Trajectory
from tests.helpers import assert_identical, make_trainer, weights
from tests.resume_helpers import Rows
from tests.zoo import Task, batches

RATE = 0.5


def parameters_of(optimizer):
    return optimizer.param_groups[0]["params"]


def assign_noise(optimizer):
    for parameter in parameters_of(optimizer):
        parameter.grad = parameter.grad / 3 + 0.01


def add_noise_in_place(optimizer):
    for parameter in parameters_of(optimizer):
        parameter.grad.data.div_(3).add_(0.01)


class Wrapping(Optimizer):
    """Built as Opacus's DPOptimizer is: it runs no hook, and may gather several batches for one step."""

    def __init__(self, parameters, change, gathers=1):
        self.inner, self.change, self.gathers, self.calls = SGD(parameters, RATE), change, gathers, 0
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        if closure:
            closure()
        self.calls += 1
        self._is_last_step_skipped = bool(self.calls % self.gathers)
        if not self._is_last_step_skipped:
            self.change(self)
            self.inner.step()


class Extending(SGD):
    """Whether `super().step()` runs hooks depends on whether the process has ever built a plain SGD."""

    def __init__(self, parameters, change, runs_hooks=False):
        super().__init__(parameters, RATE)
        self.change = change
        plain = SGD.step.__wrapped__ if hasattr(SGD.step, "hooked") else SGD.step
        self.stock_step = Optimizer.profile_hook_step(plain) if runs_hooks else plain

    def step(self, closure=None):
        if closure:
            closure()
        self.change(self)
        self.stock_step(self)


class FromScratch(Optimizer):
    def __init__(self, parameters, change):
        super().__init__(parameters, {})
        self.change = change

    def step(self, closure=None):
        if closure:
            closure()
        self.change(self)
        for parameter in parameters_of(self):
            parameter.data -= RATE * parameter.grad


def fit(build, *callbacks, manual=False, **options):
    class Optimized(Task):
        def configure_optimizers(self):
            return build(self.parameters())

        def training_step(self, x):
            if not manual:
                return self.loss(x)
            self.zero_grad()
            self.manual_backward(self.loss(x))
            self.optimizers(use_pl_optimizer=False).step()
            return None

    model, trajectory, logger = Optimized(), Trajectory(), Rows()
    model.automatic_optimization = not manual
    trainer = make_trainer(*callbacks, trajectory, logger=logger, max_epochs=1, **options)
    trainer.fit(model, batches())
    assert "_after_closure" not in vars(trainer.precision_plugin)
    return [row["grad_norm/net.weight"] for _, row in logger.rows], trajectory.states, model


def used_norms(states):
    updates = (after["net.weight"] - before["net.weight"] for before, after in pairwise(states))
    return [float(update.double().norm()) / RATE for update in updates if update.any()]


CHANGING = {
    "wraps and assigns": lambda parameters: Wrapping(parameters, assign_noise),
    "wraps and writes": lambda parameters: Wrapping(parameters, add_noise_in_place),
    "extends and assigns": lambda parameters: Extending(parameters, assign_noise),
    "extends and writes": lambda parameters: Extending(parameters, add_noise_in_place),
    "extends with hooks": lambda parameters: Extending(parameters, add_noise_in_place, runs_hooks=True),
    "assigns": lambda parameters: FromScratch(parameters, assign_noise),
}
SET_UPS = {
    "plain": dict,
    "clipped": lambda: {"gradient_clip_val": 0.01},
    "manual": lambda: {"manual": True},
    "scaled": lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8))},
}


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("kind", CHANGING)
def test_the_logged_gradient_is_the_one_that_the_update_used(kind, set_up):
    logged, states, model = fit(CHANGING[kind], WatchCallback(log_freq=1), **SET_UPS[set_up]())
    assert len(logged) == 4
    assert logged == pytest.approx(used_norms(states), rel=1e-4)
    assert_identical(weights(model), weights(fit(CHANGING[kind], **SET_UPS[set_up]())[2]))


def test_a_call_that_only_gathers_is_no_step_and_logs_nothing():
    ema = EMACallback()
    logged, states, _ = fit(lambda each: Wrapping(each, assign_noise, 2), WatchCallback(log_freq=1), ema)
    assert len(logged) == ema.num_updates == 2
    assert logged == pytest.approx(used_norms(states), rel=1e-4)


class Clearing(SGD):
    def step(self, closure):
        super().step(closure)
        self.zero_grad(set_to_none=False)


class Scribbling(FromScratch):
    """Uses the gradients' memory after the update, as schedule-free optimizers do."""

    def step(self, closure):
        super().step(closure)
        add_noise_in_place(self)


class Logging(SGD):
    def step(self, closure):
        return super().step(closure)


@pytest.mark.parametrize(
    "build",
    [
        lambda parameters: Wrapping(parameters, id),
        lambda parameters: Extending(parameters, id),
        lambda parameters: Clearing(parameters, RATE),
        lambda parameters: Scribbling(parameters, id),
        lambda parameters: Logging(parameters, RATE, momentum=0.9, nesterov=True, foreach=True),
    ],
)
def test_an_optimizer_that_uses_them_as_they_come_is_read_before_the_trainer_clips(build):
    task = Task()
    task.loss(next(iter(batches()))).backward()
    logged, _, _ = fit(build, WatchCallback(log_freq=1), gradient_clip_val=0.01)
    assert logged[0] == pytest.approx(float(task.net.weight.grad.norm()), rel=1e-4)
