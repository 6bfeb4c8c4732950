"""Optimizers that the Trainer does not drive."""

import csv
import math
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch.optim import optimizer as torchs_hooks
from torch.utils.data import DataLoader

from lightning_kit import EMACallback, LightningKitError, LightningKitWarning, WatchCallback, use_weights
from tests.averaging import Trajectory, assert_close, assert_debiased, averaged, recursive
from tests.helpers import assert_identical, make_trainer, weights
from tests.zoo import (
    STEPPERS,
    FitsALatentToo,
    StepsInBackward,
    StepsTheRawOptimizer,
    Task,
    TwoPass,
    TwoPassWithoutAStep,
    UpdatesByHand,
    batches,
)


@pytest.mark.parametrize("kind", STEPPERS)
def test_each_step_is_averaged_once(kind):
    callbacks = (
        EMACallback(0.8, warmup="debias"),
        EMACallback(0.5, warmup="none", name="plain", evaluate=False),
    )
    make_trainer(*callbacks, trajectory := Trajectory()).fit(task := kind(), batches(), batches(1))
    assert callbacks[0].num_updates == (4 if kind in (UpdatesByHand, FitsALatentToo) else 8)
    assert_debiased(task, trajectory.states, 0.8)
    assert_close(averaged(task, "plain")["net.bias"], recursive(trajectory.states, "net.bias", lambda n: 0.5))
    assert not list(torchs_hooks._global_optimizer_pre_hooks.values())


def test_a_save_in_a_batch_without_a_step_owes_no_update():
    saves = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint("one.ckpt"))
    make_trainer(saves, EMACallback(0.8, warmup="debias"), trajectory := Trajectory()).fit(
        task := UpdatesByHand(), batches()
    )
    assert_debiased(task, trajectory.states, 0.8)


@pytest.mark.parametrize("kind", [TwoPass, StepsInBackward, StepsTheRawOptimizer])
def test_the_gradients_that_make_the_update_are_logged(kind):
    class WithoutMomentum(kind):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["momentum"] = 0

    logger, trajectory = CSVLogger("logs"), Trajectory()
    make_trainer(WatchCallback("all", 2), trajectory, logger=logger).fit(WithoutMomentum(), batches())
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert len(rows) == 4
    for row, before, after in zip(rows, trajectory.states[1::2], trajectory.states[2::2], strict=True):
        updates = {name: (after[name] - before[name]).double().norm().item() for name in before}
        for name, update in updates.items():
            assert float(row[f"grad_norm/{name}"]) == pytest.approx(update / 0.5, rel=1e-3)
            assert float(row[f"update_ratio/{name}"]) == pytest.approx(
                update / before[name].norm().item(), rel=1e-3
            )
        assert float(row["grad_norm/total"]) == pytest.approx(math.hypot(*updates.values()) / 0.5, rel=1e-3)


@pytest.mark.parametrize("kind", [TwoPass, StepsInBackward, StepsTheRawOptimizer])
def test_a_nan_is_raised_before_any_weight_takes_it(kind):
    task = kind()
    with pytest.raises(LightningKitError, match=r"NaN or inf at step 0, in the gradients of net\."):
        make_trainer(WatchCallback(None, on_nonfinite="raise")).fit(
            task, DataLoader(torch.full((2, 128), math.nan))
        )
    assert_identical(weights(task), weights(kind()))


class UpdatesInAHook(Task):
    def on_train_start(self):
        def update(parameter):
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None

        for parameter in self.trainable():
            parameter.register_post_accumulate_grad_hook(update)


@pytest.mark.parametrize("kind", [TwoPassWithoutAStep, UpdatesInAHook])
def test_gradients_that_no_optimizers_step_uses_give_a_warning_at_once(kind):
    with pytest.warns(LightningKitWarning, match="cannot see this run's gradients"):
        make_trainer(WatchCallback(None, on_nonfinite="raise")).fit(kind(), batches(1))


@pytest.mark.parametrize("options", [{}, {"start_step": 6}, {"warmup": "none", "every_n_steps": 4}])
def test_a_write_to_an_average_with_no_update_changes_neither_set_of_weights(options):
    def write(trainer, task, *_):
        if not ema.num_updates:
            expected = weights(task)
            with use_weights(task, "ema"), torch.no_grad():
                assert_identical(weights(task), expected)
                task.net.weight.zero_()
                with use_weights(task, "training"):
                    assert_identical(weights(task), expected)

    ema = EMACallback(0.8, **options)
    make_trainer(ema, LambdaCallback(on_train_batch_start=write)).fit(task := Task(), batches())
    make_trainer(EMACallback(0.8, **options)).fit(plain := Task(), batches())
    assert_identical((weights(task), averaged(task)), (weights(plain), averaged(plain)))


def test_training_inside_use_weights_is_refused_from_the_first_step():
    make_trainer(EMACallback()).validate(task := Task(), batches(1))
    with use_weights(task, "ema"), pytest.raises(LightningKitError, match="Leave the use_weights block"):
        make_trainer(EMACallback()).fit(task, batches(1))


def test_the_smallest_update_by_hand_is_a_step_also_for_a_callback_that_has_seen_an_optimizer():
    class Nudges(UpdatesByHand):
        def training_step(self, x):
            weight = self.net.weight.data
            weight[0, 0] = torch.nextafter(weight[0, 0], torch.tensor(1.0))

    make_trainer(ema := EMACallback()).fit(Task(), batches())
    make_trainer(ema).fit(Nudges(), batches())
    assert ema.num_updates == 8
