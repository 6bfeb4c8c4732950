"""A fit shares its process with other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn

from lightning_kit import EMACallback
from tests.averaging import Trajectory, assert_debiased
from tests.helpers import make_trainer
from tests.zoo import StepsInBackward, Task, batches

TORCH = import_module("torch.optim.optimizer")
REGISTER = [TORCH.register_optimizer_step_pre_hook, TORCH.register_optimizer_step_post_hook]


def step():
    torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1).step()


@pytest.mark.parametrize("register", REGISTER)
@pytest.mark.parametrize("moment", ["start", "end"])
def test_a_step_that_is_under_way_outlives_the_start_and_the_end_of_a_fit(register, moment):
    is_inside, may_go_on, steps = threading.Event(), threading.Event(), []

    def wait(*_):
        if threading.current_thread() is not threading.main_thread():
            is_inside.set()
            may_go_on.wait()

    def begin_step(*_, **__):
        steps.append(pool.submit(step))
        is_inside.wait()

    def finish_step(*_):
        may_go_on.set()
        steps[0].result()

    with ThreadPoolExecutor() as pool, register(wait), register(lambda *_: None):
        if moment == "start":
            meeting = LambdaCallback(setup=begin_step, on_train_batch_end=finish_step)
        else:
            meeting = LambdaCallback(on_train_batch_end=begin_step)
        make_trainer(ema := EMACallback(), meeting, max_epochs=1).fit(Task(), batches(1))
        finish_step()
    assert ema.num_updates == 1


@pytest.mark.parametrize("register", REGISTER)
def test_the_hooks_of_others_run_and_can_be_removed_whenever_they_were_added(register):
    calls, own = [], dict(vars(TORCH))
    handles = [register(lambda *_: calls.append("before"))]

    def exchange(*_):
        handles.pop().remove()
        handles.append(register(lambda *_: calls.append("during")))

    make_trainer(EMACallback(), LambdaCallback(on_train_batch_end=exchange), max_epochs=1).fit(
        Task(), batches(2)
    )
    step()
    handles.pop().remove()
    step()
    assert calls == ["before", "during", "during"]
    assert all(vars(TORCH)[name] is value for name, value in own.items())


def test_two_fits_at_once_each_average_their_own_steps():
    both_are_training = threading.Barrier(2)

    def meet(trainer, *_):
        if trainer.fit_loop.total_batch_idx < 2:
            both_are_training.wait(100)

    def fit(task, count):
        ema, trajectory = EMACallback(0.8, warmup="debias"), Trajectory()
        make_trainer(ema, trajectory, LambdaCallback(on_train_batch_end=meet), max_epochs=1).fit(
            task, batches(count)
        )
        assert_debiased(task, trajectory.states, 0.8)
        return ema.num_updates

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(fit, [Task(), StepsInBackward()], [2, 4])) == [2, 4]


def test_a_compiled_step_is_seen():
    class Compiled(Task):
        def on_train_start(self):
            self.automatic_optimization = False
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0  # Or the weights would give it away.
            self.step = torch.compile(self.trainer.optimizers[0].step, backend="eager")

        def training_step(self, x):
            self.zero_grad()
            self.manual_backward(self.net(x).square().mean())
            self.step()

    make_trainer(ema := EMACallback()).fit(Compiled(), batches())
    assert ema.num_updates == 8
