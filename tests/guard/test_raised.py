"""A NaN that raises inside `training_step` is skipped, and no other exception is."""

import math
from functools import partial

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn, optim

from lightning_kit import DivergenceGuard, EMACallback, LightningKitError, WatchCallback
from tests.averaging import averaged
from tests.guard.runs import assert_as_if_they_never_came, batches, run, without
from tests.guard.test_skipping import Adversarial, OneBackwardTwoOptimizers, scaled
from tests.helpers import Model, assert_identical

# The first `torch.compile` of a process turns these checks off by default.
Normal = partial(torch.distributions.Normal, validate_args=True)
Categorical = partial(torch.distributions.Categorical, validate_args=True)


def likelihood(out, y):
    return -Normal(out, 1.0).log_prob(y).mean()


def matched(out, y):
    rows, columns = pytest.importorskip("scipy.optimize").linear_sum_assignment(torch.cdist(out, y).detach())
    return (out[rows] - y[columns]).square().mean()


def boxes(out, y):
    with torch.no_grad():
        sizes = out.exp()
        assert (sizes >= 0).all()
    return (out - y).square().mean()


def checked(out, y):
    if not out.isfinite().all():
        raise RuntimeError("The output is not finite")
    return (out - y).square().mean()


def checked_as_a_float(out, y):
    loss = (out - y).square().mean()
    value = loss.item()
    assert math.isfinite(value)
    return loss


LOSSES = {
    "float": checked_as_a_float,
    "multinomial": lambda out, y: out[torch.multinomial(out.detach()[:, 0].exp(), 8).sort().values].mean(),
    "normal": likelihood,
    "categorical": lambda out, y: -Categorical(logits=out).log_prob(y.argmax(1)).mean(),
    "matcher": matched,
    "assertion": boxes,
    "own check": checked,
    "cross entropy": lambda out, y: nn.functional.binary_cross_entropy(out.sigmoid(), y.abs()),
    "cholesky": lambda out, y: torch.linalg.cholesky(out.T @ out + torch.eye(2)).sum(),
}


def with_loss(function, base=Model):
    class Raises(base):
        def loss(self, batch):
            return function(self(batch[0]), batch[1])

    return Raises


@pytest.mark.parametrize("name", LOSSES)
def test_the_run_equals_one_without_the_batches(name):
    messages = assert_as_if_they_never_came(with_loss(LOSSES[name]), batches(corrupt=[0, 3]), [0, 3])
    assert ["it raised" in each and "batch.0 has NaN in sample 3" in each for each in messages] == [True] * 2


def test_a_label_that_is_nan():
    data = batches()
    data[2][1][3, 0] = torch.nan
    (message,) = assert_as_if_they_never_came(with_loss(likelihood), data, [2])
    assert "batch.1 has NaN in sample 3" in message


@pytest.mark.parametrize("corrupt", [3, 4, 5])
def test_with_accumulation_and_a_scaler(corrupt):
    def options():
        return {"accumulate_grad_batches": 3, **scaled()}

    data = batches(10, [corrupt])
    (message,) = assert_as_if_they_never_came(
        with_loss(likelihood), data, [3, 4, 5], options=options, skips=1
    )
    assert f"batch={corrupt}-" in message


class WithAClosure(OneBackwardTwoOptimizers):
    def training_step(self, batch):
        def closure():
            self.zero_grad()
            self.manual_backward(self.loss(batch))

        self.optimizers()[0].step(closure=closure)
        self.optimizers()[1].step()


@pytest.mark.parametrize("base", [OneBackwardTwoOptimizers, Adversarial, WithAClosure])
def test_manual_optimization(base):
    build, data = with_loss(likelihood, base), batches(corrupt=[2])
    (message,) = assert_as_if_they_never_came(build, data, [2], options=lambda: {"profiler": "simple"})
    assert "batch.0 has NaN in sample 3" in message


def test_a_layer_that_the_step_left_in_eval_mode_trains_on():
    class Peeks(Model):
        def training_step(self, batch):
            was_training = self.head.training
            self.head.eval()
            likelihood(self(batch[0]), batch[1])
            self.head.train(was_training)
            return self.loss(batch)

    assert_as_if_they_never_came(Peeks, batches(corrupt=[2]), [2], guard=DivergenceGuard(diagnose=False))


def test_beside_an_average_and_watching():
    build, data = with_loss(likelihood), batches(corrupt=[2])
    watch = WatchCallback(["all", "activations"], log_freq=1, on_nonfinite="raise")
    run(guarded := build(), data, EMACallback(0.8), watch, DivergenceGuard(), logger=True)
    run(clean := build(), without(data, 2), EMACallback(0.8))
    assert_identical(averaged(guarded, "ema"), averaged(clean, "ema"))


def test_a_detector_of_transformers():
    pytest.importorskip("scipy")
    from transformers import YolosConfig, YolosForObjectDetection

    class Detects(Model):
        def __init__(self):
            super().__init__()
            sizes = {
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_hidden_layers": 1,
                "image_size": [32, 32],
            }
            torch.manual_seed(0)
            self.net = YolosForObjectDetection(YolosConfig(**sizes, num_attention_heads=2)).train()

        def training_step(self, batch):
            return self.net(**batch).loss

    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}]
    data = [{"pixel_values": torch.randn(1, 3, 32, 32), "labels": labels} for _ in range(4)]
    data[2]["pixel_values"][0, 0, 0, 0] = torch.nan
    (message,) = assert_as_if_they_never_came(Detects, data, [2])
    assert "it raised ValueError" in message
    assert "batch.pixel_values has NaN" in message


def test_weights_that_raise_at_every_step_stop_the_run():
    def diverge(trainer, module, outputs, batch, index):
        if index == 2:
            module.head[3].weight.data.fill_(3e38)

    spoil = LambdaCallback(on_train_batch_end=diverge)
    with pytest.raises(LightningKitError, match=r"after 3 bad steps.*it raised.*weights have diverged"):
        run(with_loss(checked)(), batches(), spoil, DivergenceGuard(max_skips=3))


def wrong_shape(out, y):
    assert y.shape == (3,)


def wrong_length(out, y):
    error = out - y
    assert len(error) == 3, f"Not a whole batch: {error}"


def too_small(out, y):
    error = out - y
    assert (out > 100).all()
    return error


def out_of_memory(out, y):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("function", "kind", "corrupt"),
    [
        (lambda out, y: Normal(out, 0.0), ValueError, []),
        (lambda out, y: nn.functional.binary_cross_entropy(out * 0 + 2, out.sigmoid()), RuntimeError, []),
        (wrong_shape, AssertionError, []),
        (wrong_length, AssertionError, []),
        (too_small, AssertionError, []),
        (lambda out, y: y[torch.multinomial(-out.abs(), 1)], RuntimeError, []),
        (lambda out, y: out.view(7), RuntimeError, [0]),
        (lambda out, y: {}["nan"], KeyError, [0]),
        (out_of_memory, torch.OutOfMemoryError, [0]),
    ],
    ids=[
        "zero scale",
        "out of range",
        "assertion",
        "length",
        "other values",
        "negative weights",
        "shape",
        "key",
        "memory",
    ],
)
def test_any_other_exception_is_the_users_to_see_whatever_nan_lies_around(function, kind, corrupt):
    data, guard = batches(1, corrupt), DivergenceGuard()
    data[0][1][0] = torch.nan  # A missing label.
    with pytest.raises(kind):
        run(with_loss(function)(), data, guard)
    assert guard.skipped == 0


class Perturbs(Model):
    """As adversarial weight perturbation: its second pass runs with other weights."""

    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.head[3].bias.data += self.head[3].bias.grad
        likelihood(self(batch[0]), batch[1])


class Searches(Model):
    def configure_optimizers(self):
        return optim.LBFGS(self.head.parameters(), torch.inf)


@pytest.mark.parametrize(("build", "corrupt"), [(Perturbs, [0]), (with_loss(likelihood, Searches), [])])
def test_an_exception_in_the_middle_of_an_update_is_not_skipped(build, corrupt):
    with pytest.raises(ValueError, match="invalid values") as caught:
        run(build(), batches(1, corrupt), DivergenceGuard())
    assert "in the middle of an update" in caught.value.__notes__[0]
