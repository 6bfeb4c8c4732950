"""With no arguments, the module ends up with a good average, and nothing of training is lost."""

import copy

import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from torch import nn

from lightning_kit import (
    EMA,
    EMACallback,
    HparamLogger,
    LightningKitWarning,
    PostHocEMACallback,
    WatchCallback,
    load_weights,
    use_weights,
)
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages
from tests.averaging import Trajectory, assert_close, averaged, ratio, recursive, training
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights

NAME = "head.3.weight"
RUNS = ["validate", "test", "predict"]


def from_hydra():
    with initialize_config_module("lightning_kit.configs", version_base="1.3"):
        return instantiate(compose("lightning_kit/callbacks/ema").callbacks.ema)


@pytest.mark.parametrize("build", [EMACallback, from_hydra])
def test_the_default_warm_up_is_the_ratio(build):
    fit(model := Model(), build(), trajectory := Trajectory())
    assert_close(weights(model)[NAME], recursive(trajectory.states, NAME, ratio))


@pytest.mark.parametrize(
    ("arguments", "decay_of"),
    [
        ({}, ratio),
        ({"warmup": lambda n: 0.9995}, lambda n: 0.9995),
        ({"warmup": lambda n: 0.9995, "decay": 0.5}, lambda n: 0.5),
    ],
)
def test_only_a_decay_that_was_given_caps_a_function(arguments, decay_of):
    net = nn.Linear(1, 1).double()
    average, states = EMA(net, **arguments), [weights(net)]
    for _ in range(9_200):  # The ratio reaches 0.999 at step 8,990.
        net.weight.data += 1
        average.update()
        states.append({"weight": net.weight.detach().clone()})
    assert_close(average.shadow["weight"], recursive(states, "weight", decay_of))


def test_a_run_of_the_debiased_average_resumes_from_it_with_no_jump():
    fit(first := Model(), EMACallback(warmup="debias")).save_checkpoint("old.ckpt")
    fit(resumed := Model(), EMACallback(), trajectory := Trajectory(), ckpt_path="old.ckpt", max_epochs=3)
    states = [averaged(first), *trajectory.states[1:]]
    assert_close(weights(resumed)[NAME], recursive(states, NAME, lambda n: ratio(8 + n)))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("run", ["fit", *RUNS])
@pytest.mark.parametrize("stays", [True, False])
def test_after_each_run_the_module_holds_what_was_asked_for(run, stays, precision):
    fit(plain := Model(), precision=precision)
    trainer = fit(model := Model(), EMACallback(apply_on_fit_end=stays), precision=precision)
    trainer.save_checkpoint("one.ckpt")
    scored = dict(torch.load("one.ckpt")["state_dict"])
    assert not torch.equal(scored[NAME], weights(plain)[NAME])
    if run != "fit":
        trainer = make_trainer(EMACallback(apply_on_fit_end=stays), precision=precision)
        getattr(trainer, run)(model := Model(seed=1).to(plain.dtype), loader(1), ckpt_path="one.ckpt")
    assert_identical(weights(model), scored if stays else weights(plain))

    trainer.save_checkpoint("again.ckpt")
    load_weights(model, "again.ckpt", weights="training")
    assert_identical(weights(model), weights(plain))


@pytest.mark.parametrize("arguments", [{"apply_on_fit_end": False}, {"evaluate": False}])
@pytest.mark.parametrize("run", RUNS)
def test_a_run_that_leaves_no_average_takes_back_an_earlier_one(run, arguments):
    fit(plain := Model())
    fit(model := Model(), EMACallback())
    getattr(make_trainer(EMACallback(**arguments)), run)(model, loader(1))
    assert_identical(weights(model), weights(plain))


def test_an_average_that_is_not_evaluated_is_neither_scored_nor_left():
    trainer = fit(model := Model(), ema := EMACallback(evaluate=False))
    fit(plain := Model())
    assert_identical(weights(model), weights(plain))
    ema.copy_to(model)
    trainer.test(model, loader(1))
    assert_identical(weights(model), averaged(model))


def test_the_modules_last_hooks_see_the_average():
    seen = []

    class Saves(Model):
        def on_fit_end(self):
            seen.append(weights(self))

        on_test_end = on_fit_end

    fit(model := Saves(), EMACallback()).save_checkpoint("one.ckpt")
    make_trainer(EMACallback()).test(Saves(), loader(1), ckpt_path="one.ckpt")
    assert_identical(seen, [averaged(model)] * 2)


@pytest.mark.parametrize(
    "build",
    [
        EMACallback,
        lambda: HparamLogger({}),
        lambda: WatchCallback(None),
        lambda: PostHocEMACallback(snapshot_every_n_steps=4),
    ],
)
@pytest.mark.filterwarnings("ignore:The Trainer has no logger", "ignore:The module was given other")
def test_the_next_fit_goes_on_from_the_training_weights_with_any_callback_of_ours(build):
    plain, model = Model(), Model()
    for each, first, second in ((plain, [], []), (model, [EMACallback()], [build()])):
        fit(each, *first).test(each, loader(1))
        fit(each, *second)
    assert_identical(training(model), weights(plain))


def test_the_training_weights_cost_one_copy_of_what_is_averaged():
    trainer = fit(model := Model(), EMACallback())
    trainer.test(model, loader(1))
    with use_weights(model, "training"):
        assert not attached(model, Averages).swap.backup
    averages = attached(model, Averages)
    sizes = [
        {k: t.nbytes for k, t in each.items()}
        for each in (averages.swap.backup, averages.by_name["ema"].shadow)
    ]
    assert sizes[0] == sizes[1]
    assert "base.weight" not in sizes[0]
    assert_identical(weights(copy.deepcopy(model)), averaged(model))


def test_an_edit_after_the_fit_is_what_the_next_fit_goes_on_from():
    fit(model := Model(), EMACallback())
    nn.init.zeros_(model.head[3].weight)
    edited = weights(model)
    with pytest.warns(LightningKitWarning, match="no longer theirs"):
        fit(model, EMACallback(), trajectory := Trajectory())
    assert_identical(trajectory.states[0], edited)


def test_a_test_that_fails_leaves_the_average_in_the_module():
    trainer = fit(model := Model(), EMACallback())
    before = weights(model)
    with pytest.raises(TypeError, match="0-d tensor"):
        trainer.test(model, [[torch.ones(1)]])
    assert_identical(weights(model), before)


def test_statistics_that_are_reset_between_two_fits_stay_reset():
    fit(model := Model(), EMACallback())
    model.head[1].reset_running_stats()
    fit(model, EMACallback(), trajectory := Trajectory())
    assert_identical(trajectory.states[0]["head.1.running_mean"], torch.zeros(8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_there_and_back_is_no_edit(dtype):
    fit(model := Model(), EMACallback())
    expected = {name: each for name, each in training(model).items() if name.startswith("head")}
    model.head.to(dtype).float()
    assert_identical({name: training(model)[name] for name in expected}, expected)


def test_statistics_that_are_recomputed_after_the_fit_are_the_averages_alone():
    trainer = fit(model := Model(), EMACallback())
    before = training(model)["head.1.running_var"]
    torch.optim.swa_utils.update_bn(loader(3), model)
    recomputed = model.head[1].running_var.clone()
    trainer.save_checkpoint("one.ckpt")
    assert_identical(training(model)["head.1.running_var"], before)
    saved = torch.load("one.ckpt")["state_dict"]["head.1.running_var"]
    assert_identical([saved, model.head[1].running_var], [recomputed] * 2)
