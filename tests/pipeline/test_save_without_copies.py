"""A save that runs no hook of the user's points the parameters at their averages, and moves no weight."""

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit import CheckpointSection, EMACallback, TrainableOnlyCheckpoint, load_weights, use_weights
from tests.averaging import Trajectory, assert_close, assert_debiased, averaged, debiased, training
from tests.helpers import Model, assert_identical, fit, weights


def ema(**options):
    return EMACallback(0.8, warmup="debias", **options)


def at_the_end(job):
    return LambdaCallback(on_train_end=job)


class Copies(TorchDispatchMode):
    """The shapes of the tensors that are copied."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.partition(".")[0] in ("copy_", "_to_copy", "clone"):
            self.shapes.append(args[0].shape)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("has_hook", [False, True])
def test_only_a_hook_makes_a_save_copy_weights(has_hook):
    model, copies = Model(), Copies()
    if has_hook:
        model.on_save_checkpoint = lambda checkpoint: None

    def save(trainer, _):
        with copies:
            trainer.save_checkpoint("one.ckpt")

    fit(model, ema(), TrainableOnlyCheckpoint(), ModelCheckpoint("."), at_the_end(save))
    assert (model.head[0].weight.shape in copies.shapes) == has_hook


@pytest.mark.parametrize("plugin", [None, AsyncCheckpointIO])
def test_the_file_has_both_sets_and_training_goes_on_in_the_same_memory(plugin):
    model, trajectory, places = Model(), Trajectory(), set()
    note = LambdaCallback(on_train_batch_start=lambda *_: places.add(model.head[0].weight.data_ptr()))
    saves = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    slow = EMACallback(0.95, warmup="debias", name="slow", evaluate=False)
    fit(model, ema(), slow, trajectory, note, saves, plugins=plugin and plugin())
    fit(plain := Model())

    assert len(places) == 1
    assert_identical(training(model), weights(plain))
    assert_debiased(model, trajectory.states, 0.8)
    assert_debiased(model, trajectory.states, 0.95, "slow")
    for step in (2, 5, 8):
        states = trajectory.states[: step + 1]
        evaluated = torch.load(f"step={step}.ckpt")["state_dict"]
        assert_close(evaluated["head.0.weight"], debiased(states, "head.0.weight", 0.8))
        load_weights(loaded := Model(seed=1), f"step={step}.ckpt", weights="training")
        assert_identical(weights(loaded), states[-1])


@pytest.mark.parametrize("kind", ["module", "layer", "state dict", "callback", "callback's state", "section"])
def test_a_hook_sees_the_average_through_an_earlier_view(kind):
    model, seen = Model(), []
    view = model.head[0].weight.detach().t()

    def look(*_, **__):
        seen.append(view.t().clone())
        return {}

    class Layer(nn.Module):
        get_extra_state = look

    class Stateful(LambdaCallback):
        state_dict = look

    class Section(CheckpointSection):
        section = "mine"
        describe = look

    callbacks = {
        "callback": [LambdaCallback(on_save_checkpoint=look)],
        "callback's state": [Stateful()],
        "section": [Section()],
    }
    if kind == "module":
        model.on_save_checkpoint = look
    elif kind == "layer":
        model.layer = Layer()
    elif kind == "state dict":
        model.head.register_state_dict_pre_hook(look)

    def save(trainer, _):
        seen.clear()
        trainer.save_checkpoint("one.ckpt")
        seen.append(None)

    fit(model, ema(), *callbacks.get(kind, []), at_the_end(save))
    expected = torch.load("one.ckpt")["state_dict"]["head.0.weight"]
    with use_weights(model, "training"):
        assert not torch.equal(model.head[0].weight, expected)
    assert seen[0] is not None
    assert torch.equal(seen[0], expected)


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_frozen_tensor_in_a_weights_memory_is_saved_as_its_average(kind):
    model = Model()
    alias = model.head[0].weight.detach().t()
    if kind == "buffer":
        model.register_buffer("alias", alias)
    else:
        model.alias = nn.Parameter(alias, requires_grad=False)
    fit(model, ema(), ModelCheckpoint(".", "one"))
    state = torch.load("one.ckpt")["state_dict"]
    assert torch.equal(state["alias"].t(), averaged(model)["head.0.weight"])
    assert torch.equal(state["head.0.weight"], averaged(model)["head.0.weight"])


def test_a_save_within_another_average_leaves_that_one_in_the_weights_own_memory():
    model = Model()
    view = model.head[0].weight.detach()

    def save(trainer, _):
        with use_weights(model, "slow"):
            before = view.clone()
            trainer.save_checkpoint("one.ckpt")
            assert torch.equal(view, before)
            assert torch.equal(model.head[0].weight, before)

    fit(model, ema(), EMACallback(0.95, name="slow", evaluate=False), at_the_end(save))
    assert torch.equal(
        torch.load("one.ckpt")["state_dict"]["head.0.weight"], averaged(model)["head.0.weight"]
    )


def test_a_save_that_fails_leaves_both_sets():
    model, trajectory = Model(), Trajectory()

    def save(trainer, *_):
        with pytest.raises(IsADirectoryError):
            trainer.save_checkpoint(".")

    fit(model, ema(), TrainableOnlyCheckpoint(), trajectory, LambdaCallback(on_train_batch_end=save))
    fit(plain := Model())
    assert_identical(training(model), weights(plain))
    assert_debiased(model, trajectory.states, 0.8)
