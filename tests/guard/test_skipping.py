import csv
import json
import pickle

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit import (
    ConfigError,
    DivergenceGuard,
    EMACallback,
    ExactResume,
    LightningKitError,
    PostHocEMACallback,
    WatchCallback,
    load_weights,
)
from lightning_kit.cli import main
from tests import zoo
from tests.averaging import averaged
from tests.guard.runs import assert_as_if_they_never_came, batches, run, state, without
from tests.helpers import Model, Steps, assert_identical, loader, weights
from tests.versions import needs


def with_optimizer(make):
    class Trained(Model):
        def configure_optimizers(self):
            return make(list(self.head.parameters()))

    return Trained


class CountsItsSteps(optim.SGD):
    """As many optimizers outside torch: a step moves on, with or without gradients."""

    def step(self, closure=None):
        loss = closure()
        group = self.param_groups[0]
        group["step"] = group.get("step", 0) + 1
        for parameter in group["params"]:
            parameter.data.mul_(0.99).sub_(parameter.grad, alpha=0.1 / group["step"])
        return loss


class Wraps(optim.Optimizer):
    """As Lookahead, it skips `Optimizer.__init__`, and so runs no hooks."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}
        self.zero_grad, self.state_dict = inner.zero_grad, inner.state_dict

    def step(self, closure=None):
        loss = closure()
        self.inner.step()
        return loss


OPTIMIZERS = {
    "adamw": lambda each: optim.AdamW(each, 0.01, weight_decay=0.5),
    "fused": lambda each: optim.AdamW(each, 0.01, weight_decay=0.5, fused=True),
    "momentum": lambda each: optim.SGD(each, 0.1, momentum=0.9, weight_decay=0.1),
    "lbfgs": lambda each: optim.LBFGS(each, 0.1, max_iter=3),
    "counting": CountsItsSteps,
    "wrapper": lambda each: Wraps(optim.Adam(each, 0.01)),
}


def scaled(scale=1024.0):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))]}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_and_every_average_go_on_as_if_the_batches_had_never_come(name):
    build, data, bad = with_optimizer(OPTIMIZERS[name]), batches(corrupt=[0, 3, 4, 7]), [0, 3, 4, 7]
    assert_as_if_they_never_came(build, data, bad)
    models = build(), build()
    averagers = [
        [EMACallback(0.8), PostHocEMACallback(snapshot_every_n_steps=2, dirpath=folder)] for folder in "ab"
    ]
    run(models[0], data, averagers[0][0], DivergenceGuard(), averagers[0][1])
    run(models[1], without(data, *bad), *averagers[1])
    for which in ("ema", "posthoc-0.1"):
        assert_identical(*(averaged(model, which) for model in models))


@pytest.mark.parametrize(
    "name", ["AdamP", "Lamb", "Lion", "Prodigy", "Ranger", "SOAP", "MADGRAD", "AdaFactor"]
)
def test_optimizers_of_another_library(name):
    library = pytest.importorskip("pytorch_optimizer")
    build = with_optimizer(lambda each: getattr(library, name)(each, lr=0.01, weight_decay=0.1))
    models = build(), build()
    run(models[0], batches(corrupt=[2]), DivergenceGuard())
    run(models[1], without(batches(), 2))
    assert_identical(*map(weights, models))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"gradient_clip_val": 0.1},
        lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"precision": "64-true"},
        scaled,
        pytest.param(lambda: {"accelerator": "gpu", "precision": "16-mixed"}, marks=pytest.mark.gpu),
    ],
    ids=["norm", "value", "bf16", "double", "scaler", "gpu"],
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_under_clipping_and_each_precision(options, value):
    assert_as_if_they_never_came(Model, batches(corrupt=[2], value=value), [2], options=options)


@pytest.mark.parametrize("name", ["adamw", "fused"])
def test_a_scalers_overflows_are_left_to_the_scaler(name):
    build, data = with_optimizer(OPTIMIZERS[name]), batches(16, corrupt=[12])
    guard = DivergenceGuard(max_skips=2, spike_sigmas=6)
    messages = assert_as_if_they_never_came(build, data, [12], guard=guard, options=lambda: scaled(2.0**21))
    assert len(messages) == 1
    assert run(build(), data[:12], **scaled(2.0**21))[0].precision_plugin.scaler.get_scale() <= 2.0**18


@pytest.mark.parametrize("corrupt", [3, 4, 5])
def test_with_accumulation_the_whole_step_goes(corrupt):
    data, options = batches(10, [corrupt]), lambda: {"accumulate_grad_batches": 3}
    (message,) = assert_as_if_they_never_came(Model, data, [3, 4, 5], options=options, skips=1)
    assert f"batch={corrupt}-" in message


def test_the_other_namespace():
    class Unified(Steps, lightning.pytorch.LightningModule):
        pass

    assert_as_if_they_never_came(
        Unified, batches(corrupt=[2]), [2], options=lambda: {"lightning": lightning.pytorch}
    )


class OneBackwardTwoOptimizers(Model):
    automatic_optimization = False

    def configure_optimizers(self):
        return optim.Adam(self.head[3].parameters(), 0.01), optim.Adam(self.head[:2].parameters(), 0.01)

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()


class Adversarial(OneBackwardTwoOptimizers):
    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)


class CallsBackwardItself(OneBackwardTwoOptimizers):
    def manual_backward(self, loss):
        loss.backward()


@pytest.mark.parametrize("build", [OneBackwardTwoOptimizers, Adversarial, CallsBackwardItself])
def test_manual_optimization(build):
    (message,) = assert_as_if_they_never_came(build, batches(corrupt=[2]), [2])
    assert "batch.0 has NaN in sample 3 of 8" in message


def test_manual_optimization_under_a_scaler():
    assert_as_if_they_never_came(Adversarial, batches(corrupt=[2]), [2], options=scaled)


def test_no_optimizer_steps_if_only_the_gradients_of_a_later_one_are_bad():
    class BadInTheFirstLayer(OneBackwardTwoOptimizers):
        def loss(self, batch):
            x, y, offset = batch
            return super().loss((x, y)) + (self.head[0].bias * 0 + offset).sqrt().sum()

    data = [[*batch, torch.tensor(float(index != 2))] for index, batch in enumerate(batches())]
    (message,) = assert_as_if_they_never_came(BadInTheFirstLayer, data, [2])
    assert "its gradients have NaN or inf" in message


def test_an_optimizer_that_stepped_before_the_bad_pass_keeps_its_step():
    class SecondSeesTheData(Adversarial):
        def loss(self, batch):
            return super().loss(batch if self.head[0].bias.requires_grad else batches()[0])

    trainer, _ = run(model := SecondSeesTheData(), batches(corrupt=[2]), guard := DivergenceGuard())
    assert [int(next(iter(each.state.values()))["step"]) for each in trainer.optimizers] == [8, 7]
    assert guard.skipped == 1
    assert all(each.isfinite().all() for each in weights(model).values())


def test_a_plain_backward_pass_between_two_steps_is_judged_too():
    class SecondCallsBackwardItself(OneBackwardTwoOptimizers):
        def training_step(self, batch):
            first, second = self.optimizers()
            self.zero_grad()
            self.manual_backward(self.loss(batches()[0]))
            first.step()
            (self.head[0].bias * batch[0].mean()).sum().backward()
            second.step()

    _, (message,) = run(model := SecondCallsBackwardItself(), batches(corrupt=[2]), DivergenceGuard())
    assert "step 2" in message
    assert all(each.isfinite().all() for each in weights(model).values())


def test_an_optimizer_that_the_trainer_does_not_know_keeps_its_state():
    class KeepsOneToItself(OneBackwardTwoOptimizers):
        def configure_optimizers(self):
            known, self.own = super().configure_optimizers()
            return known

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.own.step()

    assert_as_if_they_never_came(KeepsOneToItself, batches(corrupt=[2]), [2])


@pytest.mark.parametrize("build", [zoo.TwoPass, zoo.StepsInBackward, zoo.StepsTheRawOptimizer])
def test_steps_behind_lightnings_back(build):
    data, models = [x for x, _ in batches(corrupt=[2])], (build(), build())
    _, (message,) = run(
        models[0], data, EMACallback(0.8), WatchCallback(None, on_nonfinite="raise"), DivergenceGuard()
    )
    run(models[1], without(data, 2), EMACallback(0.8))
    assert "batch has NaN in sample 3" in message
    for which in ("training", "ema"):
        assert_identical(*(averaged(model, which) for model in models))


@pytest.mark.parametrize("build", [zoo.UpdatesByHand, zoo.TwoPassWithoutAStep])
def test_updates_that_no_step_makes_get_a_warning(build):
    _, (message,) = run(build(), [x for x, _ in batches()], DivergenceGuard())
    assert "cannot check or skip" in message


# torch 2.6 fails to compile the second, with or without the guard.
@pytest.mark.parametrize("build", [Model, pytest.param(Adversarial, marks=needs("torch", "2.7"))])
def test_a_compiled_module_is_not_compiled_again(build):
    def graphs(data, *callbacks):
        torch.compiler.reset()
        compiled = []
        model = torch.compile(build(), backend=lambda graph, _: compiled.append(graph) or graph.forward)
        trainer, messages = run(model, data, *callbacks)
        return len(compiled), state(trainer), messages

    count, trained, (message,) = graphs(batches(12, corrupt=[2]), DivergenceGuard())
    clean_count, clean, _ = graphs(without(batches(12), 2))
    assert count == clean_count > 0
    assert_identical(trained, clean)
    assert "sample 3" in message


class KeepsStatistics(Model):
    """The ways in which real layers keep state: codebooks, queues, running means and caches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("replaced", torch.zeros(128))
        self.register_buffer("queue", torch.zeros(4096, 128))
        self.register_buffer("mask", torch.tensor(-torch.inf).expand(4, 4))
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.codebook = nn.Parameter(torch.zeros(128), requires_grad=False)
        self.norm, self.table_length = nn.LazyBatchNorm1d(), 0

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.replaced = 0.9 * self.replaced + 0.1 * x.mean(0)
        self.queue.data[:8] += x
        self.codebook.data.lerp_(x.mean(0), 0.1)
        if batch_idx >= self.table_length:
            self.table_length, self.table = batch_idx + 2, torch.ones(batch_idx + 2)
        return self.loss((self.norm(x), y)) * self.table[batch_idx]


def test_what_the_forward_pass_wrote_is_put_back():
    data = batches(corrupt=[2])
    trainers = run(KeepsStatistics(), data, DivergenceGuard())[0], run(KeepsStatistics(), without(data, 2))[0]
    assert_identical(*map(state, trainers))


def test_a_trainable_codebook_that_the_forward_pass_writes_is_put_back():
    class Quantises(Model):
        def __init__(self):
            super().__init__()
            self.codebook = nn.Embedding(8, 128, _weight=torch.zeros(8, 128))

        def loss(self, batch):
            self.codebook.weight.data.lerp_(batch[0], 0.1)
            return super().loss((batch[0] + self.codebook.weight.detach(), batch[1]))

    assert_as_if_they_never_came(Quantises, batches(corrupt=[2]), [2])


def test_a_scripted_part_and_a_complex_scalar():
    def build():
        model = Model()
        model.head = torch.jit.script(model.head)
        model.phase = nn.Parameter(torch.ones((), dtype=torch.cdouble))
        return model

    with torch.jit.optimized_execution(False):  # Or its rounding depends on the number of calls so far.
        (message,) = assert_as_if_they_never_came(build, batches(corrupt=[2]), [2])
    assert "sample 3" in message


class DropsBadLosses(Model):
    def training_step(self, batch):
        return {"loss": loss} if (loss := self.loss(batch)).isfinite() else None


@pytest.mark.parametrize(
    ("build", "value", "cause"),
    [(Model, 1e25, "in the running variance of head.1"), (DropsBadLosses, torch.nan, "NaN in sample 3")],
)
def test_a_batch_that_spoils_only_the_statistics_is_skipped(build, value, cause):
    (message,) = assert_as_if_they_never_came(build, batches(corrupt=[2], value=value), [2])
    assert "its normalisation statistics have NaN or inf" in message
    assert cause in message


def test_statistics_that_were_spoiled_from_the_start_are_no_alarm():
    def build():
        model = Model()
        model.head[1].running_var[0] = torch.inf
        return model

    assert not assert_as_if_they_never_came(build, batches(), [])


class Validated(Model):
    def val_dataloader(self):
        return loader(1)


@pytest.mark.parametrize("order", [1, -1])
def test_validation_within_a_bad_accumulated_step_scores_finite_statistics(order):
    options = {"accumulate_grad_batches": 4, "limit_val_batches": 1, "val_check_interval": 1}
    callbacks = DivergenceGuard(), EMACallback(0.5), ExactResume()
    stopper, data = EarlyStopping("val_loss", patience=99), batches(12, corrupt=[5])
    trainer, (_,) = run(model := Validated(), data, *callbacks[::order], stopper, **options)
    run(clean := Validated(), without(data, 4, 5, 6, 7), EMACallback(0.5), **options)
    assert trainer.global_step == 3
    for which in ("training", "ema"):
        assert_identical(averaged(model, which), averaged(clean, which))
    assert {"run", "on_run_start"}.isdisjoint(vars(trainer.fit_loop.epoch_loop.val_loop))


@pytest.mark.parametrize("saves", [True, False])
def test_a_save_or_a_stop_within_a_bad_accumulated_step_has_finite_statistics(saves):
    def stop(trainer, module, outputs, batch, index):
        trainer.should_stop = index == 5
        if saves and index == 5:
            trainer.save_checkpoint("within.ckpt")

    data, stopper = batches(corrupt=[5]), LambdaCallback(on_train_batch_end=stop)
    run(model := Model(), data, stopper, DivergenceGuard(), accumulate_grad_batches=4)
    run(clean := Model(), data[:4], accumulate_grad_batches=4)
    assert_identical(
        dict(torch.load("within.ckpt")["state_dict"]) if saves else weights(model), weights(clean)
    )


def test_a_bad_batch_stays_out_of_the_statistics_that_weight_averaging_renews():
    data, models = batches(corrupt=[2]), (Model(), Model())
    run(models[0], data, DivergenceGuard(), StochasticWeightAveraging(0.01, 1), max_epochs=2)
    run(models[1], without(data, 2), StochasticWeightAveraging(0.01, 1), max_epochs=2)
    assert_identical(*map(weights, models))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.read = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.read += sum(each.numel() for each in args if isinstance(each, torch.Tensor))
        return func(*args, **(kwargs or {}))


def test_a_healthy_step_waits_once_has_no_hook_and_leaves_the_base_alone(monkeypatch):
    def measured(base_size, *callbacks):
        model, waits, operations, hooks = Model(), [], Operations(), []
        model.unused = nn.Parameter(torch.zeros(base_size), requires_grad=False)
        model.register_buffer("constant", torch.zeros(2**18 + base_size))

        def start(trainer, module, batch, index):
            if index == 2:
                operations.__enter__()
                for name in ("tolist", "item", "__bool__", "__float__", "__int__"):
                    method = getattr(torch.Tensor, name)
                    patch.setattr(torch.Tensor, name, lambda t, method=method: waits.append(1) or method(t))

        def look(*_):
            hooks.extend(h for m in model.modules() for h in (*m._forward_hooks, *m._forward_pre_hooks))

        with monkeypatch.context() as patch:
            first = LambdaCallback(on_train_batch_start=start, on_before_backward=look)
            run(model, batches(5), first, *callbacks)
        operations.__exit__(None, None, None)
        assert not hooks
        return len(waits), operations.read

    waits, read = measured(10, DivergenceGuard(spike_sigmas=6))
    assert waits == measured(10)[0] + 3
    assert read == measured(10**6, DivergenceGuard(spike_sigmas=6))[1]


def test_a_huge_but_finite_gradient_is_no_alarm():
    class Huge(Model):
        def loss(self, batch):
            return super().loss(batch) * 1e25

    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    assert not assert_as_if_they_never_came(Huge, batches(), [], options=lambda: options)


def test_schedulers_and_global_step_advance():
    build = with_optimizer(
        lambda each: {
            "optimizer": (optimizer := optim.SGD(each, 1.0)),
            "lr_scheduler": {"scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"},
        }
    )
    trainer, _ = run(build(), batches(corrupt=[2]), DivergenceGuard())
    assert (trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]) == (8, 0.5**8)


def test_too_many_in_a_row_stop_the_run_and_name_the_last_good_checkpoint():
    data, saver = (
        batches(12, corrupt=[1, 2, 6, 7, 8]),
        ModelCheckpoint("run", "{step}", every_n_train_steps=5),
    )
    with pytest.raises(
        LightningKitError, match=r"after 3 bad steps in a row.*batch 8.*sample 3.*run/step=5.ckpt"
    ):
        run(model := Model(), data, DivergenceGuard(max_skips=3), saver)
    run(clean := Model(), without(data[:6], 1, 2))
    assert_identical(weights(model), weights(clean))
    load_weights(model, "run/step=5.ckpt")


@pytest.mark.parametrize(
    ("every", "advice"),
    [(1, "last good checkpoint is .*last-finite.ckpt"), (6, "step=6.ckpt, has the diverged weights")],
)
def test_a_checkpoint_of_diverged_weights_is_not_called_good(every, advice):
    def diverge(trainer, module, outputs, batch, index):
        if index == 3:
            module.head[3].weight.data.fill_(1e30)

    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=every)
    with pytest.raises(LightningKitError, match=advice):
        run(
            Model(),
            batches(),
            LambdaCallback(on_train_batch_end=diverge),
            DivergenceGuard(max_skips=3),
            saver,
        )
    if every == 1:
        assert torch.load("run/last-finite.ckpt")["global_step"] == 3


def test_raise_stops_at_the_first_with_the_weights_from_before_it():
    with pytest.raises(LightningKitError, match=r"stopped the run at step 2 .*sample 3.*no checkpoint yet"):
        run(model := Model(), batches(corrupt=[2]), DivergenceGuard(on_nonfinite="raise"))
    run(clean := Model(), batches()[:2])
    assert_identical(weights(model), weights(clean))
    assert "training_step" not in vars(model.trainer.strategy)


def test_only_the_first_few_are_reported_and_every_logger_counts_them_all(tmp_path):
    loggers = [CSVLogger("csv", "", "0"), TensorBoardLogger("board", "", "0")]
    _, messages = run(Model(), batches(corrupt=[1, 3, 4, 6, 7]), DivergenceGuard(), logger=loggers)
    assert ["only counted" in message for message in messages] == [False, False, True]
    assert len(list(tmp_path.glob("csv/0/guard/*.pt"))) == 3
    expected = list(zip([0, 1, 3, 4, 6, 7], range(6), strict=True))
    assert [
        (e.step, e.value) for e in EventAccumulator("board/0").Reload().Scalars("guard/skipped")
    ] == expected
    assert (tmp_path / "csv/0/metrics.csv").read_text().split()[1:] == [f"{n},{step}" for step, n in expected]


def test_watching_does_not_take_a_skipped_loss_for_the_cause_of_a_later_overflow():
    watch, data = WatchCallback(None, on_nonfinite="raise"), batches(corrupt=[0])
    run(Model(), data, watch, guard := DivergenceGuard(), **scaled(2.0**24))
    assert guard.skipped == 1


def test_the_learning_rate_finder_may_diverge():
    def steps(*callbacks):
        finder = pl.callbacks.LearningRateFinder(
            max_lr=1e30, num_training_steps=20, early_stop_threshold=None, update_attr=False
        )
        return run(Model(), batches(), *callbacks, finder, max_epochs=3)[0].global_step

    assert steps(guard := DivergenceGuard(max_skips=1)) == steps() >= 20
    assert guard.skipped == 0


def test_a_learning_rate_finder_that_follows_a_skipped_step_trains():
    class InSecondEpoch(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def losses(data, *callbacks):
        finder = InSecondEpoch(min_lr=0.01, num_training_steps=5, update_attr=False)
        run(Model(), data, finder, *callbacks, max_epochs=2)
        return finder.optimal_lr.results["loss"]

    assert losses(batches(corrupt=[7]), DivergenceGuard()) == pytest.approx(losses(batches()[:7]))


def test_a_new_run_starts_a_new_count_and_a_pickle_keeps_it():
    guard = DivergenceGuard(diagnose=False)
    for _ in range(2):
        _, (message,) = run(Model(), batches(corrupt=[2]), guard)
        assert message == "DivergenceGuard skipped step 2 (epoch 0, batch 2): its loss is nan."
        assert pickle.loads(pickle.dumps(guard)).skipped == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"on_nonfinite": "warn"},
        {"spike_sigmas": 0},
        {"spike_sigmas": True},
        {"window": 1},
        {"max_skips": 0},
        {"sigmas": 6},
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        DivergenceGuard(**arguments)


@pytest.mark.parametrize("order", [1, -1])
def test_watching_logs_what_it_would_without_the_batch_and_the_plot_marks_the_step(order):
    def logged(name, data, *callbacks):
        watch = WatchCallback(["all", "activations"], log_freq=2)
        run(Model(), data, *[watch, *callbacks][::order], logger=CSVLogger(name, "", ""))
        with open(f"{name}/metrics.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["activation_rms/head"]]
        return [
            {key: cell for key, cell in row.items() if key not in ("step", "guard/skipped")} for row in rows
        ]

    data = batches(9, corrupt=[3])
    expected = logged("clean", without(data, 3))
    assert len(expected) == 4
    assert logged("guarded", data, DivergenceGuard()) == expected
    printed = CliRunner().invoke(main, ["plot", "guarded", "--json"])
    assert json.loads(printed.stdout)["skipped_steps"] == [3]
