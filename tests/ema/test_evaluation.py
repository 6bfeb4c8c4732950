"""What forward passes derive from the average stays with it. What a hook puts in is kept, or refused."""

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint, ModelPruning
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn

from lightning_kit import ConfigError, EMACallback, LightningKitWarning, load_weights, use_weights
from lightning_kit.ema.evaluation.traces import LARGEST_BUFFER
from tests.averaging import Trajectory, averaged, training
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights

X = next(iter(loader(1)))[0]


class Probed(Model):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.seen = self(X)


def assert_saved_as_scored(trainer, model, fresh):
    trainer.save_checkpoint("one.ckpt")
    fresh.load_state_dict(torch.load("one.ckpt")["state_dict"])
    assert_identical([fresh.eval()(X), model.eval()(X)], [model.seen] * 2)


@pytest.mark.parametrize("lottery", [False, True])
@pytest.mark.parametrize("every", [1, 3])
def test_pruning_takes_out_what_it_does_without_the_kit(every, lottery):
    """In an epoch without a validation, only the save swaps the weights."""

    def pruned(*callbacks):
        model = Model(lr=0.1)
        layers = [(model.head[0], "weight"), (model.head[3], "weight")]
        options = {"use_lottery_ticket_hypothesis": lottery, "make_pruning_permanent": False}
        pruning = ModelPruning("l1_unstructured", layers, amount=0.2, **options)
        saver = ModelCheckpoint(f"{len(callbacks)}", every_n_train_steps=1)
        fit(model, pruning, saver, *callbacks, max_epochs=5, check_val_every_n_epoch=every)
        return training(model)

    assert_identical(pruned(EMACallback()), pruned())


@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_cached_weight_is_that_of_the_set_in_the_module(wrap):
    def cached(*callbacks):
        torch.manual_seed(0)
        wrap((model := Model()).head[3])
        found = []
        looks = LambdaCallback(on_train_epoch_end=lambda *_: found.append(model.head[3].weight.detach()))
        fit(model, looks, *callbacks)
        return model, found

    model, found = cached(EMACallback())
    assert_identical(found, cached()[1])
    left = model.head[3].weight
    model.eval()(X)
    assert_identical(left, model.head[3].weight)


@pytest.mark.parametrize("options", [{}, {"buffers": []}, {"device": "cpu", "every_n_steps": 2}])
@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_epoch_start"])
def test_recomputed_statistics_are_the_averages_alone(hook, options):
    recomputing = type("Recomputing", (Probed,), {hook: lambda self: update_bn(loader(3), self)})
    trainer = fit(model := recomputing(), EMACallback(**options))
    assert_saved_as_scored(trainer, model, Model())
    fit(plain := Model())
    assert_identical(training(model)["head.1.running_var"], plain.head[1].running_var)


def test_statistics_recomputed_in_a_block_are_saved_and_spoiled_ones_are_not():
    trainer = fit(model := Probed(), EMACallback(apply_on_fit_end=False))
    before = weights(model)
    with use_weights(model, "ema"), torch.no_grad():
        update_bn(loader(3), model)
        recomputed = model.head[1].running_var.clone()
    with use_weights(model, "ema"), torch.no_grad():
        model.train()(X * torch.nan)
    trainer.save_checkpoint("one.ckpt")
    assert_identical(torch.load("one.ckpt")["state_dict"]["head.1.running_var"], recomputed)
    assert_identical(model.head[1].running_var, before["head.1.running_var"])


class Observer(nn.Module):
    """As a quantisation observer that is left on: it scales by the largest value that it has seen."""

    def __init__(self, kind, size=1):
        super().__init__()
        self.kind = kind
        if kind == "attribute":
            self.largest = torch.zeros(size)
        else:
            self.register_buffer("largest", torch.zeros(size), persistent=kind != "unsaved")

    def forward(self, x):
        largest = self.largest.maximum(x.detach().abs().max() * (1 if self.training else 3))
        if self.kind == "in place":
            self.largest.data.copy_(largest)
        else:
            self.largest = largest
        return x / largest[0]


def observed(*arguments):
    (model := Probed()).head.insert(3, Observer(*arguments))
    model.head.insert(3, nn.Linear(8, 8))
    nn.init.eye_(model.head[3].weight)
    nn.init.zeros_(model.head[3].bias)
    return model


@pytest.mark.parametrize(
    "arguments", [["in place"], ["assigned"], ["unsaved"], ["attribute"], ["in place", LARGEST_BUFFER // 4]]
)
def test_training_never_sees_what_an_observer_saw_of_the_average(arguments):
    fit(never_validated := observed(*arguments), limit_val_batches=0, max_epochs=3)
    fit(model := observed(*arguments), EMACallback(), max_epochs=3)
    assert_identical(training(model), weights(never_validated))


def test_a_buffer_past_the_limit_is_shared():
    fit(model := observed("in place", LARGEST_BUFFER // 4 + 1), EMACallback())
    assert_identical(training(model)["head.4.largest"], averaged(model)["head.4.largest"])


@pytest.mark.parametrize("kind", ["in place", "assigned"])
def test_what_an_observer_saw_is_saved_with_the_average_and_a_resume_stays_exact(kind):
    assert_saved_as_scored(fit(model := observed(kind), EMACallback()), model, observed(kind))
    make_trainer(EMACallback()).test(tested := observed(kind), loader(1), ckpt_path="one.ckpt")
    assert_identical((weights(tested), training(tested)), (weights(model), training(model)))
    fit(resumed := observed(kind), EMACallback(), ckpt_path="one.ckpt", max_epochs=4)
    fit(whole := observed(kind), EMACallback(), max_epochs=4)
    assert_identical((weights(resumed), training(resumed)), (weights(whole), training(whole)))


def test_what_hooks_put_into_buffers_and_attributes_is_kept():
    found = []

    class Tuning(Probed):
        def on_validation_epoch_end(self):
            self.head[4].largest = torch.full((1,), 100.0 + self.current_epoch)
            self.head[3].scale = torch.tensor(float(self.current_epoch))

        def on_train_batch_start(self, batch, batch_idx):
            if self.current_epoch:
                found.append((self.head[4].largest.item(), self.head[3].scale.item()))

    for kind in ("assigned", "attribute"):
        (model := Tuning()).head = observed(kind).head
        fit(model, EMACallback())
    assert found == [(100, 0)] * 8


def test_metrics_and_counters_go_on_as_without_the_kit():
    import torchmetrics

    class Counting(Model):
        def __init__(self):
            super().__init__()
            self.head[2].rows, self.head[2].calls = torchmetrics.SumMetric(), 0

        def validation_step(self, batch, batch_idx):
            self.head[2].rows.update(len(batch[0]))
            self.head[2].calls += 1

    fit(model := Counting(), EMACallback(), max_epochs=3)
    assert (model.head[2].rows.compute(), model.head[2].calls) == (24, 3)


class Masked(nn.Linear):
    """As PixelCNN's convolutions and EEGNet's constraints are written."""

    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("validations", [0, 1.0])
def test_a_forward_pass_that_writes_its_weight_is_no_hook(precision, validations):
    def run(*callbacks):
        torch.manual_seed(0)
        (model := Model()).head[3] = Masked(8, 2)
        trainer = fit(model, *callbacks, precision=precision, limit_val_batches=validations)
        trainer.test(model, loader(2))
        trainer.predict(model, loader(2))
        return {
            name: each.tril() if name == "head.3.weight" else each for name, each in training(model).items()
        }

    assert_identical(run(EMACallback()), run())


def load(model):
    model.load_state_dict(Model(seed=3).state_dict())


def replace_parameter(model):
    model.head[3].weight = nn.Parameter(Model(seed=3).head[3].weight.detach().to(model.dtype))


def replace_layer(model):
    model.head[3] = nn.Sequential(Model(seed=3).head[3].to(model.dtype))


def write_data(model):
    model.head[3].weight.data.copy_(Model(seed=3).head[3].weight)


WRITES = [load, replace_parameter, replace_layer, write_data]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_epoch_end", "an earlier callback"])
@pytest.mark.parametrize("write", WRITES)
def test_weights_that_a_validation_hook_puts_in_are_refused(write, hook, precision):
    is_callback = hook == "an earlier callback"
    model = type("Writing", (Model,), {} if is_callback else {hook: write})()
    earlier = LambdaCallback(on_validation_epoch_end=lambda _, module: is_callback and write(module))
    with pytest.raises(
        ConfigError, match=r"hook changed head\.\d\.weight.*use_weights\(module, 'training'\)"
    ):
        fit(model, earlier, EMACallback(), trajectory := Trajectory(), precision=precision)
    assert_identical(model.head[0].weight.detach(), trajectory.states[-1]["head.0.weight"])
    assert not torch.equal(averaged(model)["head.0.weight"], Model(seed=3).head[0].weight.to(model.dtype))


def test_a_write_is_noticed_before_a_block_swaps_it_out():
    class Writing(Model):
        def on_validation_epoch_end(self):
            load(self)
            with use_weights(self, "training"):
                pass

    with pytest.raises(ConfigError, match="hook changed"):
        fit(Writing(), EMACallback(), precision="bf16-true")


@pytest.mark.parametrize("write", [load, replace_parameter, write_data])
def test_the_remedy_trains_as_lightning_alone_does(write):
    class Writing(Model):
        def on_validation_epoch_end(self):
            if self.current_epoch == 0:
                with use_weights(self, "training"):
                    write(self)

    fit(model := Writing(), EMACallback())
    fit(plain := Writing())
    assert_identical(training(model), weights(plain))


def test_a_hook_may_write_the_average_on_purpose():
    class Writing(Model):
        def on_validation_epoch_end(self):
            with use_weights(self, "ema"):
                self.head[3].bias.zero_()

    fit(model := Writing(), EMACallback())
    fit(plain := Model())
    assert_identical(training(model), weights(plain))
    assert not model.head[3].bias.any()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("replaces", [False, True])
def test_a_parameter_that_only_validation_fits_is_kept(precision, replaces):
    class Calibrated(Model):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(1))

        def on_validation_epoch_end(self):
            if replaces:
                with torch.inference_mode(False):
                    self.temperature = nn.Parameter(self.temperature.detach() * 2)
            else:
                self.temperature.data *= 2

    trainer = fit(model := Calibrated(), EMACallback(), precision=precision)
    trainer.validate(model, loader(1))
    assert [each["temperature"].item() for each in (weights(model), training(model))] == [8, 8]
    assert not torch.equal(weights(model)["head.3.bias"], training(model)["head.3.bias"])


@pytest.mark.parametrize("stays", [False, True])
def test_weights_that_a_hook_loads_outside_a_fit_are_scored_and_kept(stays):
    class LoadsTheBest(Model):
        on_test_start = load

    trainer = fit(model := LoadsTheBest(), EMACallback(apply_on_fit_end=stays))
    with pytest.warns(LightningKitWarning, match="no longer theirs"):
        score = trainer.test(model, loader(1))
    assert score == make_trainer().test(Model(seed=3), loader(1))
    assert_identical([weights(model), training(model)], [weights(Model(seed=3))] * 2)


def test_our_loader_works_inside_a_validation_hook():
    class GoesBack(Model):
        def on_validation_epoch_end(self):
            load_weights(self, "best.ckpt")

    fit(best := Model(seed=3)).save_checkpoint("best.ckpt")
    with pytest.warns(LightningKitWarning, match="no longer theirs"):
        fit(model := GoesBack(), EMACallback())
    assert_identical(training(model), weights(best))


def test_a_loader_that_ends_before_its_length_is_told_from_a_hook_too():
    class Short(torch.utils.data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return iter(loader(2))

    class Writing(Model):
        on_validation_epoch_end = load

    short = torch.utils.data.DataLoader(Short(), batch_size=None)
    with pytest.raises(ConfigError, match="hook changed"):
        make_trainer(EMACallback()).fit(Writing(), loader(), short)


@pytest.mark.parametrize("hook", ["on_validation_batch_start", "on_validation_batch_end"])
@pytest.mark.parametrize("write", [load, replace_parameter])
def test_weights_that_a_batchs_hook_puts_in_are_refused(write, hook):
    model = type("Writing", (Model,), {hook: lambda self, *_: write(self)})()
    with pytest.raises(ConfigError, match="hook changed"):
        fit(model, EMACallback())


@pytest.mark.parametrize("hook", ["on_validation_epoch_start", "on_validation_epoch_end"])
def test_a_forward_pass_in_a_hook_may_write_its_weight(hook):
    class Recommender(Model):
        def __init__(self):
            super().__init__(lr=0.3)
            self.items = nn.Embedding.from_pretrained(torch.eye(20)[:, :2] + 3, freeze=False, max_norm=1)

        def forward(self, x):
            return super().forward(x) + self.items(torch.tensor([self.global_step]))

        def look_up_all(self):
            self.items(torch.arange(20))

    setattr(Recommender, hook, Recommender.look_up_all)
    trainer = fit(model := Recommender(), ema := EMACallback())
    trainer.validate(model, loader(1))
    assert ema.num_updates == 8
    assert not torch.equal(training(model)["head.3.bias"], model.head[3].bias)


def quantized(kind=Probed):
    model = kind()
    model.head.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(model.head, inplace=True)
    return model


@pytest.mark.parametrize("hook", ["on_validation_epoch_start", "on_validation_epoch_end"])
def test_quantisation_aware_training_does_not_depend_on_the_average(hook):
    sampling = type("Sampling", (Model,), {hook: lambda self: self(3 * X)})
    fit(model := quantized(sampling), EMACallback(), max_epochs=3)
    fit(never_validated := quantized(), limit_val_batches=0, max_epochs=3)
    assert_identical(training(model), weights(never_validated))


def test_a_quantised_average_is_saved_with_the_ranges_that_were_scored():
    class Noting(Model):
        def on_validation_epoch_end(self):
            self.scored = weights(self)

    fit(model := quantized(Noting), EMACallback()).save_checkpoint("one.ckpt")
    assert_identical([weights(model), dict(torch.load("one.ckpt")["state_dict"])], [model.scored] * 2)
    fit(quantized(), EMACallback(), ckpt_path="one.ckpt", max_epochs=3)
