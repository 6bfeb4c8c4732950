"""A run that has gone back equals one that never saw the steps that it left."""

import copy
import logging
import pickle
import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision

import lightning_kit as kit
from lightning_kit import ConfigError, DivergenceError
from lightning_kit.watch.plots.history import read_history
from lightning_kit.watch.plots.picture import draw
from tests.guard.runs import KEPT, NOTICED, RISE, batches, dying, rolling_back, run, state, without
from tests.guard.test_divergence import Logs, TwoOptimizers
from tests.helpers import Model, assert_identical, weights
from tests.versions import needs

# An earlier rise, for the tests that need no second generation. The run goes back to its start.
EARLY = range(16, 40)


def every_set(trainer, *names):
    sets = {}
    for name in ("training", *names):
        with kit.use_weights(trainer.lightning_module, name):
            sets[name] = state(trainer)
    return sets


def at_step(step, action):
    def act(trainer, module, *_):
        if trainer.global_step == step:
            with torch.no_grad():
                action(module)

    return LambdaCallback(on_train_batch_start=act)


@pytest.mark.parametrize("order", [1, -1])
def test_weights_buffers_optimizer_and_every_average_go_back(order):
    def others(folder):
        posthoc = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=16, dirpath=folder)
        return kit.EMACallback(0.9), posthoc, kit.TrainableOnlyCheckpoint()

    data = dying()
    guard = rolling_back()
    callbacks = [guard, *others("ours"), kit.WatchCallback(log_freq=31)][::order]
    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=NOTICED + 1)
    trainer, (message,) = run(Logs(), data, *callbacks, saver, logger=CSVLogger("logs"))
    clean, _ = run(Logs(), without(data, *range(KEPT, NOTICED + 1)), *others("clean"))

    assert_identical(*(every_set(each, "ema", "posthoc-0.1") for each in (trainer, clean)))
    assert_identical(kit.reconstruct_ema("ours", 0.1), kit.reconstruct_ema("clean", 0.1))
    assert f"back to the weights of step {KEPT}: its loss began to rise at step {RISE}," in message
    assert "learning rate" not in message
    assert (trainer.global_step, guard.skipped, guard.rollbacks) == (len(data), 0, 1)
    assert pickle.loads(pickle.dumps(guard)).rollbacks == 1
    # The save in the batch of the rollback has the good weights.
    assert kit.read_metadata(saver.best_model_path)["averages"] == {"ema": KEPT, "posthoc-0.1": KEPT}
    kit.export_weights(saver.best_model_path, "model.safetensors")

    history = read_history(Path("logs"))
    assert history.divergences == [(RISE, NOTICED, True)]
    (legend,) = draw(history, "run", divergences=history.divergences).legends
    assert [text.get_text() for text in legend.get_texts()][-2:] == ["divergence", "rollback"]


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Thaws(Model):
    """A layer joins the optimizer after the generation was taken."""

    def training_step(self, batch):
        if batch[1].mean() > 10 and not self.base.bias.requires_grad:
            self.optimizers().add_param_group({"params": [self.base.bias.requires_grad_()]})
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step >= EARLY.stop:  # As in the clean run, where it never thaws.
            self.base.bias.grad = None


class OwnAverage(Model):
    def on_fit_start(self):
        self.ema = kit.EMA(self, 0.9)

    def on_train_batch_start(self, *_):
        self.ema.update()


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=30)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.parametrize(
    ("build", "options", "accumulated"),
    [(Manual, dict, 1), (Thaws, dict, 1), (Model, scaled, 1), (Model, dict, 2)],
    ids=["manual", "a layer thaws", "GradScaler", "accumulation"],
)
def test_other_ways_to_train_go_back_too(build, options, accumulated):
    data = dying(44 * accumulated, range(EARLY.start * accumulated, EARLY.stop * accumulated))
    runs = []
    for given, guards in ((data, [rolling_back()]), (data[EARLY.stop * accumulated :], [])):
        callbacks = *guards, kit.EMACallback(0.9, start_step=2)
        trainer, messages = run(build(), given, *callbacks, accumulate_grad_batches=accumulated, **options())
        assert len(messages) == len(guards)
        runs.append({name: (each[0], each[1], each[3]) for name, each in every_set(trainer, "ema").items()})
    assert_identical(*runs)


def test_an_average_of_the_modules_own_goes_back():
    data = dying(44, EARLY)
    run(model := OwnAverage(), data, rolling_back())
    run(clean := OwnAverage(), data[EARLY.stop :])
    assert_identical(model.ema.shadow, clean.ema.shadow)


class Teacher(Model):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.head[3]).requires_grad_(False)

    def on_train_batch_start(self, *_):
        self.teacher.weight.data.lerp_(self.head[3].weight.data, 0.1)


def test_a_teacher_goes_back_and_the_frozen_base_is_never_copied():
    guard = rolling_back()
    held = []

    def measure(_):
        generations = guard._response._rollback._generations
        held.extend(sum(each.nbytes for each in one._memory.values()) for one in generations)

    data = dying()
    run(model := Teacher(), data, guard, at_step(RISE, measure))
    # The generation is taken before the module's own hook, as the clean run's step would be.
    run(clean := Teacher(), without(data, *range(KEPT, NOTICED + 1)))
    assert_identical(weights(model), weights(clean))
    assert len(held) == 2
    assert sum(held) < model.base.weight.nbytes / 2


def test_a_tensor_that_had_no_copy_is_named():
    _, (message,) = run(Teacher(), dying(40, EARLY), rolling_back())
    assert "teacher.weight changed outside the optimizer, had no copy, and did not go back." in message


def test_a_run_with_no_divergence_is_bit_identical():
    class Drops(Model):
        def forward(self, x):
            return super().forward(torch.nn.functional.dropout(x, 0.1))

    runs = []
    for guards in ([rolling_back()], []):
        torch.manual_seed(0)
        trainer, messages = run(Drops(), batches(70), *guards, kit.EMACallback(0.9, start_step=40))
        runs.append(every_set(trainer, "ema"))
        assert not messages
    assert_identical(*runs)


def test_nan_weights_are_answered_at_once():
    data = batches(12)
    guard = rolling_back()
    trainer, (message,) = run(Model(), data, at_step(8, lambda m: m.head[3].bias.fill_(torch.nan)), guard)
    assert "weights of step 0: its weights have NaN at step 8" in message
    assert_identical(state(trainer), state(run(Model(), data[9:])[0]))
    assert (guard.skipped, guard.rollbacks) == (1, 1)


def test_max_skips_is_answered_but_a_request_to_raise_stands():
    data = batches(12, corrupt=[5, 6])
    trainer, messages = run(Model(), data, rolling_back(max_skips=2))
    assert "weights of step 0: 2 steps in a row were bad. The last was step 6" in messages[-1]
    assert_identical(state(trainer), state(run(Model(), data[7:])[0]))
    with pytest.raises(DivergenceError, match="stopped the run after 1 bad steps in a row"):
        run(Model(), data, rolling_back(max_skips=1, on_nonfinite="raise"))


class Slope(pl.LightningModule):
    """Each step takes exactly the learning rate from the weight, and a batch of NaN is a bad one."""

    def __init__(self, schedule):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.schedule = schedule

    def training_step(self, batch):
        if self.schedule == "by hand":
            self.optimizers().param_groups[0]["lr"] = 0.5**self.global_step
        return self.weight * batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        schedulers = {
            "from its base": lambda: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
            "from the last rate": lambda: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        }
        if self.schedule not in schedulers:
            return optimizer
        return [optimizer], [{"scheduler": schedulers[self.schedule](), "interval": "step"}]


@pytest.mark.parametrize("schedule", ["from its base", "from the last rate", "by hand"])
def test_a_second_divergence_lowers_the_rate_under_any_schedule_and_a_resume_keeps_it(schedule):
    def fit(data, **options):
        guard = rolling_back(max_skips=1, diagnose=False)
        return guard, *run(Slope(schedule), list(torch.tensor(data)), guard, **options)

    _, trainer, messages = fit([1, torch.nan, 1, torch.nan, 1, 1])
    assert "learning rate" not in messages[0]
    assert "the learning rate is 0.25 times the scheduled one. This was rollback 2 of 3" in messages[1]
    assert trainer.lightning_module.weight == -0.25 * (0.5**4 + 0.5**5)
    trainer.save_checkpoint("one.ckpt")
    guard, trainer, _ = fit([1.0], ckpt_path="one.ckpt", max_epochs=2)
    assert trainer.lightning_module.weight == -0.25 * (0.5**4 + 0.5**5 + 0.5**6)
    assert guard.rollbacks == 2


def test_after_max_rollbacks_the_good_weights_are_in_the_module_and_on_disk():
    data = dying(120, range(RISE, 120))
    posthoc = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=8, dirpath="snapshots")
    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=20)
    with pytest.raises(DivergenceError, match=f"after 1 rollbacks.* step {KEPT} .*run/rolled-back.ckpt"):
        run(model := Model(), data, rolling_back(max_rollbacks=1), posthoc, saver)
    run(clean := Model(), data[:KEPT], kit.PostHocEMACallback(0.1, snapshot_every_n_steps=8, dirpath="clean"))
    assert_identical(weights(model), weights(clean))
    assert [path.name for path in Path("run").glob("before-*")] == ["before-divergence.ckpt"]
    assert_identical(torch.load("run/rolled-back.ckpt")["state_dict"], weights(clean))
    assert_identical(kit.reconstruct_ema("snapshots", 0.1), kit.reconstruct_ema("clean", 0.1))


@needs("pytorch-lightning", "2.6")
def test_an_exact_resume_from_before_a_rise_goes_back_to_its_checkpoint():
    def fit(data, **options):
        return run(Model(), data, kit.ExactResume(0), rolling_back(), kit.EMACallback(0.9), **options)

    data = dying(48, range(20, 44))
    fit(data, max_steps=18)[0].save_checkpoint("one.ckpt")
    trainer, (message,) = fit(data, ckpt_path="one.ckpt")
    assert "weights of step 18: its loss began to rise at step 20" in message
    clean, _ = fit(without(data, *range(18, 44)))
    assert_identical(every_set(trainer, "ema"), every_set(clean, "ema"))


class HiddenOptimizer(Manual):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        torch.optim.SGD(self.head.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    ("build", "callbacks", "cause"),
    [
        (TwoOptimizers, [], "it has 2 optimizers"),
        (HiddenOptimizer, [], "its SGD is not the optimizer that the Trainer has"),
        (Model, [StochasticWeightAveraging(0.1)], "the average of StochasticWeightAveraging"),
    ],
)
def test_what_would_go_back_only_in_part_is_refused_before_any_update(build, callbacks, cause):
    with pytest.raises(ConfigError, match=f"cannot roll this run back: {cause}.*on_divergence='warn'"):
        run(model := build(), batches(2), rolling_back(), *callbacks)
    assert_identical(dict(model.named_parameters()), dict(build().named_parameters()))


class Wrapper(torch.optim.Optimizer):
    """As SAM, it shares its groups with an optimizer that its `state_dict` does not show."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure):
        closure()
        self.update()

    def update(self):
        self.inner.step()


class Counts(Wrapper):
    """It has state that is wider than the parameters, and a count that only its `state_dict` shows."""

    count = 0

    def update(self):
        super().update()
        self.count += 1
        for each in self.param_groups[0]["params"]:
            self.state[each].setdefault("sum", torch.zeros((), dtype=torch.float64)).add_(0.1)

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = state_dict["count"]


@pytest.mark.parametrize("kind", [Wrapper, Counts])
def test_an_inner_optimizer_shared_groups_wide_state_and_a_count_go_back(kind):
    class Wrapped(Model):
        def configure_optimizers(self):
            return kind(self.head.parameters())

    data = dying(96)
    trainer, (message,) = run(Wrapped(), data, rolling_back())
    kept = int(re.search(r"weights of step (\d+)", message)[1])
    assert kept >= KEPT
    clean, _ = run(Wrapped(), without(data, *range(kept, NOTICED + 1)))
    (ours,), (theirs,) = trainer.optimizers, clean.optimizers
    assert_identical(state(trainer), state(clean))
    assert_identical(ours.inner.state_dict()["state"], theirs.inner.state_dict()["state"])
    assert ours.param_groups is ours.inner.param_groups
    if kind is Counts:
        assert ours.count == kept + 2
        assert {each["sum"].dtype for each in ours.state.values()} == {torch.float64}


def test_a_resume_from_the_branch_that_a_rollback_left_reconstructs_from_its_own_snapshots():
    def fit(folder, data, *guards, **options):
        posthoc = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=6)
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=12, save_top_k=-1)
        return run(Model(), data, posthoc, saver, *guards, **options)[1]

    fit("run", dying(54, EARLY), rolling_back())
    names = [path.name.strip(".").split("-")[1] for path in Path("run/posthoc").iterdir()]
    assert sorted(map(int, names)) == list(range(1, 10))
    fit("clean", batches(12))
    for folder in ("run", "clean"):
        messages = fit(folder, batches(12), ckpt_path=f"{folder}/step=12.ckpt", max_epochs=3, max_steps=18)
        assert not [each for each in messages if "snapshots" in each]
    assert_identical(*(kit.reconstruct_ema(f"{each}/posthoc", 0.1, step=12) for each in ("run", "clean")))


def test_the_rolled_back_file_starts_afresh_and_another_resume_tells_its_factor(caplog):
    def fit(data, guard, **options):
        saver = ModelCheckpoint("run", "{step}", every_n_train_steps=5, save_top_k=-1)
        caplog.clear()
        with caplog.at_level(logging.INFO, "lightning_kit"):
            run(model := Slope(None), list(torch.tensor(data)), guard, saver, **options)
        return model.weight.item()

    guards = [rolling_back(max_skips=1, diagnose=False, max_rollbacks=2) for _ in range(3)]
    with pytest.raises(DivergenceError, match="after 2 rollbacks"):
        fit([1, torch.nan] * 4, guards[0])
    assert fit([1.0] * 9, guards[1], ckpt_path="run/rolled-back.ckpt", max_steps=7) == -1
    assert "times the scheduled one" not in caplog.text
    assert fit([1.0] * 9, guards[2], ckpt_path="run/step=5.ckpt", max_steps=6) == -0.5
    assert "keeps the learning rate at 0.25 times the scheduled one" in caplog.text
    assert [guard.rollbacks for guard in guards] == [2, 0, 2]


def test_a_resume_whose_first_batches_are_bad_goes_back_to_its_start():
    first, _ = run(Model(), batches(18), rolling_back())
    first.save_checkpoint("one.ckpt")
    trainer, (message,) = run(
        Model(), dying(24, range(24)), rolling_back(), ckpt_path="one.ckpt", max_epochs=2
    )
    assert "weights of step 18: its loss began to rise at step 18" in message
    assert_identical(state(trainer), state(first))
