import copy
import csv
import gc
import weakref

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from torch import nn

from lightning_kit import ConfigError, EMACallback, LightningKitError, LightningKitWarning, use_weights
from tests.averaging import Trajectory, assert_close, assert_debiased, averaged, debiased, training
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights
from tests.versions import EMAWeightAveraging

DECAY = 0.8


class NoDeadBias(Model):
    """BatchNorm cancels the bias before it, which then has no gradient to speak of."""

    def __init__(self):
        super().__init__()
        self.head[0].bias = None


class TwoOptimizers(NoDeadBias):
    """As a GAN is written: two steps a batch, the other half frozen by hand, and one batch in four idle."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers() if batch_idx != 2 else ():
            self.head.requires_grad_(False)
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.requires_grad_(True)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.head[:2], self.head[2:])]


class Wrapper(torch.optim.Optimizer):
    """As Lookahead is written: it never calls `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.param_groups, self.state = inner.param_groups, inner.state

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


class Wrapped(NoDeadBias):
    def configure_optimizers(self):
        return Wrapper(super().configure_optimizers())


class WithLBFGS(NoDeadBias):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.head.parameters(), lr=0.1, max_iter=3)


@pytest.mark.parametrize(
    ("build", "options", "steps"),
    [
        (NoDeadBias, {}, 8),
        (NoDeadBias, {"accumulate_grad_batches": 3}, 4),
        (TwoOptimizers, {}, 6),
        (Wrapped, {"accumulate_grad_batches": 2}, 4),
        (WithLBFGS, {}, 8),
    ],
)
def test_one_update_a_step(build, options, steps):
    model, ema, trajectory = build(), EMACallback(DECAY, warmup="debias"), Trajectory()
    fit(model, ema, trajectory, **options)
    assert ema.num_updates == steps
    assert_debiased(model, trajectory.states, DECAY)


@pytest.mark.parametrize("fused", [False, True])
def test_no_update_for_a_step_that_the_scaler_skipped(fused):
    class Overflowing(NoDeadBias):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e30 if batch_idx == 1 else 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), lr=0.01, fused=fused)

    model, ema, trajectory = Overflowing(), EMACallback(DECAY, warmup="debias"), Trajectory()
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=16))
    trainer = fit(model, ema, trajectory, plugins=[precision])
    assert (trainer.global_step, ema.num_updates) == (8, 6)
    assert_debiased(model, trajectory.states, DECAY)


def test_every_evaluation_hook_sees_the_average_and_training_never_does():
    seen = {}

    class Looking(Model):
        def look(self, *_):
            seen.setdefault(self.trainer.state.fn, []).append(self.head[3].weight.clone())

        on_validation_epoch_start = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = look
        validation_step = test_step = predict_step = look

    model, trajectory = Looking(), Trajectory()
    trainer = fit(model, EMACallback(DECAY, warmup="debias"), trajectory, max_epochs=1)
    for run in (trainer.validate, trainer.test, trainer.predict):
        run(model, loader(1))
    assert len(seen) == 4
    for tensors in seen.values():
        for tensor in tensors:
            assert_close(tensor, debiased(trajectory.states, "head.3.weight", DECAY))
    assert_identical(training(model), trajectory.states[-1])


@pytest.mark.parametrize("options", [{"start_step": 100}, {"every_n_steps": 100}, {"evaluate": False}])
def test_evaluation_sees_training_weights_until_there_is_an_average_to_score(options):
    plain = fit(Model())
    assert fit(Model(), EMACallback(DECAY, **options)).callback_metrics == plain.callback_metrics


def test_start_step_and_every_n_steps():
    model, ema, trajectory = (
        NoDeadBias(),
        EMACallback(DECAY, warmup="debias", start_step=2, every_n_steps=2),
        Trajectory(),
    )
    fit(model, ema, trajectory)
    assert ema.num_updates == 3
    assert_debiased(model, trajectory.states[2::2], DECAY**2)


def test_only_normalisation_statistics_are_averaged_among_buffers():
    class Spectral(Model):
        def __init__(self):
            super().__init__(lr=0.1)
            torch.manual_seed(0)
            nn.utils.parametrizations.spectral_norm(self.head[3])
            self.register_buffer("queue", torch.zeros(3))
            self.register_buffer("threshold", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.queue = self.queue + 1
            return self.loss(batch)

        def on_validation_epoch_end(self):
            self.threshold += 1

    model, trajectory = Spectral(), Trajectory()
    trainer = fit(model, EMACallback(DECAY, warmup="debias"), trajectory)
    assert (model.queue.tolist(), model.threshold.item()) == ([8, 8, 8], 2)
    oracle = Spectral().eval()
    names = [*dict(model.named_parameters()), "head.1.running_mean", "head.1.running_var"]
    oracle.load_state_dict({**weights(model), **{n: debiased(trajectory.states, n, DECAY) for n in names}})
    assert_close(trainer.callback_metrics["val_loss"], oracle.loss(next(iter(loader(1)))).detach())


@pytest.mark.parametrize("hook", ["setup", "configure_model", "lazy", "compile"])
def test_late_lazy_and_compiled_layers_are_averaged_without_a_deep_copy(hook):
    class Late(NoDeadBias):
        def __deepcopy__(self, memo):
            raise AssertionError("deep-copied")

        def build(self, *_, **__):
            self.head.append(nn.LazyLinear(2) if hook == "lazy" else nn.Linear(2, 2))
            if hook == "compile":
                self.head = torch.compile(self.head, backend="eager")

    setattr(Late, "setup" if hook in ("lazy", "compile") else hook, Late.build)
    model, states = Late(), [None]
    fit(
        model,
        EMACallback(DECAY, warmup="debias"),
        LambdaCallback(on_train_batch_end=lambda *_: states.append(weights(model))),
    )
    assert_debiased(model, states, DECAY)


def test_layers_unfrozen_and_frozen_mid_run_have_the_average_of_their_whole_trajectory():
    class Changing(NoDeadBias):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 3:
                self.base.weight.requires_grad_(True)
                self.trainer.optimizers[0].add_param_group({"params": [self.base.weight]})
                self.head[3].requires_grad_(False)

    model, trajectory = Changing(), Trajectory()
    fit(model, EMACallback(DECAY, warmup="debias"), trajectory)
    assert_debiased(model, trajectory.states, DECAY)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_interrupt_during_validation_keeps_training_weights(error):
    class Failing(Model):
        def validation_step(self, batch, batch_idx):
            raise error

    model, trajectory = Failing(), Trajectory()
    saver = ModelCheckpoint(".", "failed", save_on_exception=True)
    with pytest.raises((RuntimeError, SystemExit)):
        fit(model, saver, EMACallback(DECAY), trajectory)
    assert_identical(weights(model), trajectory.states[-1])
    loaded = Model()
    make_trainer(EMACallback()).test(loaded, loader(1), ckpt_path="failed.ckpt")
    assert_identical(training(loaded), trajectory.states[-1])
    assert_identical(averaged(loaded), averaged(model))


@pytest.mark.parametrize("how", ["apply_on_fit_end", "copy_to"])
def test_applied_average_keeps_the_training_weights_for_saves_and_further_fits(how):
    model, trajectory = Model(), Trajectory()
    ema = EMACallback(DECAY, warmup="debias", apply_on_fit_end=how == "apply_on_fit_end")
    trainer = fit(model, ema, trajectory, max_epochs=1)
    if how == "copy_to":
        ema.copy_to(model)
    trainer.test(model, loader(1))
    assert_close(model.head[3].weight, debiased(trajectory.states, "head.3.weight", DECAY))
    with use_weights(model, "training"):
        assert_identical(weights(model), trajectory.states[-1])

    trainer.save_checkpoint("applied.ckpt")
    loaded = Model()
    make_trainer(EMACallback()).test(loaded, loader(1), ckpt_path="applied.ckpt")
    assert_identical(training(loaded), trajectory.states[-1])

    twin = Model()
    fit(twin, EMACallback(DECAY, warmup="debias"), max_epochs=1)
    for each in (model, twin):
        fit(each, EMACallback(DECAY, warmup="debias"), max_epochs=1)
    assert_identical((training(model), averaged(model)), (training(twin), averaged(twin)))


def test_copy_to_fills_another_module_completely():
    model, ema, other = Model(), EMACallback(DECAY), Model(seed=1)
    with pytest.raises(LightningKitError, match="no average yet"):
        ema.copy_to(other)
    fit(model, ema)
    ema.copy_to(other)
    assert_identical(weights(other), averaged(model))
    with pytest.raises(ConfigError, match="shares parameters"):
        ema.copy_to(copy.copy(model))


@pytest.mark.parametrize("applied", [False, True])
def test_weights_loaded_by_hand_drop_the_average(applied):
    model, other = Model(), Model(seed=1)
    trainer = fit(model, EMACallback(DECAY, apply_on_fit_end=applied))
    model.load_state_dict(other.state_dict())
    with pytest.warns(LightningKitWarning, match="'ema' is no longer theirs"):
        score = trainer.test(model, loader(1))
    assert score == make_trainer().test(other, loader(1))
    assert_identical(weights(model), weights(other))


def test_each_module_has_its_own_average():
    ema, first, second = EMACallback(DECAY), Model(), Model(seed=1)
    trainer = fit(first, ema)
    score = trainer.test(first, loader(1))
    assert trainer.test(second, loader(1)) == make_trainer().test(second, loader(1))
    fit(second, ema)
    fit(alone := Model(seed=1), EMACallback(DECAY))
    assert_identical(averaged(second), averaged(alone))
    assert make_trainer(EMACallback()).test(first, loader(1)) == score
    with use_weights(first, "training"):
        assert make_trainer().test(first, loader(1)) != score


def test_average_survives_new_callback_instances_a_cast_and_a_stray_forward_pass():
    class Configured(Model):
        def configure_callbacks(self):
            return EMACallback(DECAY)

    model = Configured()
    fit(model)
    average = averaged(model)["head.3.weight"]
    model(torch.randn(4, 128))
    for _ in range(2):
        make_trainer(precision="bf16-true").test(model, loader(1))
    assert_identical(averaged(model)["head.3.weight"], average.bfloat16())


def test_copies_of_the_module_carry_no_average_and_it_dies_with_the_module():
    model = Model()
    fit(model, EMACallback(DECAY))
    for twin in (copy.deepcopy(model), copy.copy(model)):
        with pytest.raises(ConfigError, match="no weights called 'ema'"):
            averaged(twin)
    reference = weakref.ref(model)
    del model, twin
    gc.collect()
    assert reference() is None


def test_use_weights_nests_and_works_inside_autocast():
    class Both(Model):
        def validation_step(self, batch, batch_idx):
            self.outputs = [self(batch[0])]
            with use_weights(self, "training"):
                self.outputs.append(self(batch[0]))
                with use_weights(self, "ema"):
                    self.outputs.append(self(batch[0]))
            self.outputs.append(self(batch[0]))

    model = Both()
    fit(model, EMACallback(DECAY), precision="bf16-mixed")
    expected = []
    for state in (averaged(model), training(model)):
        (oracle := Model().eval()).load_state_dict(state)
        with torch.autocast("cpu"), torch.no_grad():
            expected.append(oracle(next(iter(loader(1)))[0]))
    assert_identical(model.outputs, [expected[0], expected[1], expected[0], expected[0]])
    assert not torch.equal(*expected)


def test_teacher_between_forward_and_backward_leaves_training_alone():
    class Teacher(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            with use_weights(self, "ema"), torch.no_grad():
                self.head[3](torch.ones(8))
            return loss

    model, plain = Teacher(), Model()
    fit(model, EMACallback(DECAY, apply_on_fit_end=False))
    fit(plain)
    assert_identical(training(model), weights(plain))
    with use_weights(model, "ema"):
        through_the_average = model(torch.randn(4, 128)).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        through_the_average.backward()


def test_use_weights_around_a_run_decides_what_is_scored_and_refuses_training():
    model = Model()
    trainer = fit(model, EMACallback(DECAY))
    with use_weights(model, "training"):
        assert trainer.test(model, loader(1)) == make_trainer().test(model, loader(1))
    before = training(model)
    with use_weights(model, "ema"), pytest.raises(LightningKitError, match="holds the averaged weights"):
        fit(model, EMACallback(DECAY))
    assert_identical(training(model)["head.3.weight"], before["head.3.weight"])


def test_several_named_averages():
    model, trajectory = NoDeadBias(), Trajectory()
    fit(
        model,
        EMACallback(0.5, warmup="debias", name="fast", evaluate=False),
        EMACallback(DECAY, warmup="debias", device="cpu"),
        trajectory,
    )
    assert_debiased(model, trajectory.states, 0.5, "fast")
    assert_debiased(model, trajectory.states, DECAY)


def test_decay_and_distance_are_logged_at_the_logging_interval():
    model, trajectory = Model(), Trajectory()
    trainer = fit(
        model,
        EMACallback(DECAY, warmup="debias", buffers=[]),
        trajectory,
        logger=CSVLogger("."),
        log_every_n_steps=4,
    )
    with open(f"{trainer.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["ema/decay"]]
    assert [row["step"] for row in rows] == ["3", "7"]
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    last = torch.cat([trajectory.states[-1][name].flatten() for name in names])
    average = torch.cat([debiased(trajectory.states, name, DECAY).flatten() for name in names])
    assert float(rows[1]["ema/distance"]) == pytest.approx(
        float((average - last).norm() / last.norm()), rel=1e-4
    )
    assert float(rows[1]["ema/decay"]) == pytest.approx(1 - (1 - DECAY) / (1 - DECAY**8))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: StochasticWeightAveraging(0.1), "StochasticWeightAveraging also averages"),
        (EMAWeightAveraging, "EMAWeightAveraging also averages"),
        (lambda: EMACallback(name="other"), "both have evaluate=True"),
    ],
)
def test_conflicting_callbacks_are_refused_before_the_first_step(other, message):
    model = Model()
    with pytest.raises(ConfigError, match=message):
        fit(model, EMACallback(), other())
    assert model.global_step == 0


def test_schedule_free_optimizers_and_the_reserved_name_are_refused():
    class ScheduleFree(torch.optim.SGD):
        train = eval = lambda self: None

    model = Model()
    model.configure_optimizers = lambda: ScheduleFree(model.parameters())
    with pytest.raises(ConfigError, match="ScheduleFree is schedule-free"):
        fit(model, EMACallback())
    with pytest.raises(ConfigError, match="name='training'"):
        EMACallback(name="training")


def test_arguments_as_typed_in_yaml_give_the_same_run():
    typed, clean = Model(), Model()
    fit(typed, EMACallback(decay="8e-1", start_step=2e0, include="None", evaluate="true", exclude="*.3"))
    fit(clean, EMACallback(0.8, start_step=2, exclude=["*.3"]))
    assert_identical(averaged(typed), averaged(clean))


@pytest.mark.filterwarnings("ignore::lightning_kit.errors.LightningKitWarning")
def test_merged_adapter_is_not_scored_under_a_leftover_averaged_head():
    import peft

    model = Model()
    model.head = peft.get_peft_model(model.head, peft.LoraConfig(target_modules=["0"], modules_to_save=["3"]))
    trainer = fit(model, EMACallback(DECAY))
    model.head = model.head.merge_and_unload()  # It merges the training weights.
    assert trainer.test(model, loader(1)) == make_trainer().test(model, loader(1))


def test_validation_before_a_fit_leaves_no_trace_in_the_average():
    class LoadsLate(Model):
        def on_train_start(self):
            self.load_state_dict(Model(seed=3).state_dict())

    fit(expected := LoadsLate(), EMACallback(DECAY, warmup="none"))
    trainer = make_trainer(EMACallback(DECAY, warmup="none"))
    trainer.validate(model := LoadsLate(), loader(1))
    trainer.fit(model, loader(), loader(1))
    assert_identical(averaged(model), averaged(expected))


def test_fit_that_trains_without_one_seen_step_warns():
    class Forgets(Model):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))

    model = Forgets()
    model.automatic_optimization = False
    with pytest.warns(LightningKitWarning, match="averaged nothing"):
        fit(model, EMACallback(DECAY))


def test_use_weights_with_a_lazy_layer_that_is_not_built_yet():
    model = Model()
    model.spare = nn.LazyLinear(2)
    fit(model, EMACallback(DECAY))
    average = model.head[0].weight.detach().clone()
    with use_weights(model, "training"):
        assert not torch.equal(model.head[0].weight, average)
