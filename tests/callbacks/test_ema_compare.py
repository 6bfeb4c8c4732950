"""EMACallback(compare=True). Lightning alone is the oracle for the training weights' metrics."""

import csv
import pickle
import random
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric, MetricTracker, MinMaxMetric, MinMetric

from lightning_kit import ConfigError, EMACallback, ExactResume, LightningKitWarning, use_weights
from tests.averaging import averaged, training
from tests.contracts.kit import Sensitive, seed
from tests.helpers import Model, Steps, assert_identical, loader, make_trainer, weights
from tests.versions import needs


class Scores(pl.Callback):
    def __init__(self):
        self.rows = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.rows.append({name: value.item() for name, value in trainer.callback_metrics.items()})


class Noisy(Sensitive, Model):
    """Its validation draws from all three generators, as a diffusion loss does."""

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", self.loss((x + torch.randn_like(x) + random.random() + np.random.rand(), y)))


def run(build, *callbacks, val=lambda: loader(3), ckpt_path=None, **options):
    seed()
    model = build()
    scores = Scores()
    trainer = make_trainer(*callbacks, scores, **{"max_epochs": 3, "num_sanity_val_steps": 2, **options})
    trainer.fit(model, loader(), val(), ckpt_path=ckpt_path)
    return model, scores.rows, trainer


def assert_both_are_right(build, *others, **options):
    """Each pass gives what a run that validated only those weights gives, and training is the same."""
    _, alone, _ = run(build, *others, **options)
    plain, usual, _ = run(build, EMACallback(0.8), *others, **options)
    model, rows, _ = run(build, EMACallback(0.8, compare=True), *others, **options)
    assert_identical((training(model), averaged(model)), (training(plain), averaged(plain)))
    assert alone != usual
    for row, of_average, of_training in zip(rows, usual, alone, strict=True):
        assert row == of_average | {f"{name}_training": value for name, value in of_training.items()}


def test_both_passes_draw_the_same_numbers():
    assert_both_are_right(Noisy)


def test_a_callback_that_draws_does_not_set_the_passes_apart():
    def draw(*_):
        torch.rand(3), random.random()

    hooks = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
    assert_both_are_right(Noisy, LambdaCallback(**{f"on_validation_{name}": draw for name in hooks}))


def test_weights_that_draw_more_numbers_do_not_shift_the_next_batch():
    seen = []

    class Sampling(Model):
        def validation_step(self, batch, batch_idx):
            seen.append(torch.rand(()).item())
            torch.rand(int(self.loss(batch) * 1e6) % 50)

    run(Sampling, EMACallback(0.8, compare=True), max_epochs=1, num_sanity_val_steps=0)
    assert seen[:3] == seen[3:]


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"generator": torch.Generator().manual_seed(0)},
        lambda: {"num_workers": 1, "persistent_workers": True},
    ],
    ids=["global", "own generator", "persistent workers"],
)
def test_a_shuffled_loader_gives_both_the_same_batches(options):
    def shuffled():
        return DataLoader(loader(3).dataset, 8, shuffle=True, **options())

    assert_both_are_right(Noisy, val=shuffled, limit_val_batches=2, max_epochs=2)


class Meter:
    def __init__(self):
        self.total = torch.zeros(())
        self.counts = np.zeros(1)


class Stateful(Model):
    """Every way in which people keep a validation's sums and its best score."""

    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()
        self.lowest = MinMetric()
        self.noise = torch.Generator().manual_seed(0)
        self.best = 100.0
        self.on_validation_end()

    def on_train_start(self):
        self.lowest.reset()  # The sanity check has run.
        self.best = 100.0

    def on_validation_epoch_start(self):
        self.prototype = self.head[0].weight.sum()

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch) + torch.rand((), generator=self.noise)
        self.mean(loss)
        self.log("mean", self.mean)
        self.outputs["losses"].append(loss)
        self.meter.total += loss
        self.meter.counts += 1

    def on_validation_epoch_end(self):
        self.lowest(self.mean.compute())
        self.best = min(self.best, self.trainer.callback_metrics["mean"].item())
        self.log_dict({"lowest": self.lowest.compute(), "best": self.best, "prototype": self.prototype})
        self.log_dict({"sum": sum(self.outputs["losses"]), "meter": self.meter.total / self.meter.counts[0]})

    def on_validation_end(self):
        self.outputs = {"losses": []}
        self.meter = Meter()


def test_metrics_lists_meters_and_best_scores_are_not_mixed():
    assert_both_are_right(Stateful, max_epochs=5)


class Writing(Model):
    """Its validation writes a weight, a buffer and an attribute, all of which training reads."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2, max_norm=0.5)
        self.table.register_buffer("level", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        y = super().forward(x) + self.table(torch.arange(4)).sum(0) + self.table.level + self.calls / 100
        self.table.level += y.detach().mean() / 100
        self.calls += 1
        return y


@pytest.mark.parametrize("evaluate", [True, False])
def test_what_the_second_pass_writes_is_undone(evaluate):
    plain, usual, _ = run(Writing, EMACallback(0.8, evaluate=evaluate))
    model, rows, _ = run(Writing, EMACallback(0.8, evaluate=evaluate, compare=True))
    assert_identical((training(model), averaged(model)), (training(plain), averaged(plain)))
    assert [row["val_loss"] for row in rows] == [row["val_loss"] for row in usual]


def test_a_hook_that_steps_a_scheduler_saves_or_stops_does_so_once():
    class Manual(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": self.halving, "frequency": 1000}]

        def on_validation_epoch_end(self):
            self.lr_schedulers().step()
            calls.append(None)
            self.trainer.save_checkpoint(f"{len(calls)}.ckpt")
            self.trainer.should_stop = len(calls) == 2

    calls = []
    _, _, trainer = run(Manual, EMACallback(compare=True), num_sanity_val_steps=0)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01 / 2**3
    assert sorted(each.stem for each in Path().glob("*.ckpt")) == ["1", "3", "5"]


def test_each_average_that_is_not_evaluated_gets_its_own_name():
    _, slow, _ = run(Noisy, EMACallback(0.95, warmup="none"))
    _, fast, _ = run(Noisy, EMACallback(0.5))
    _, alone, _ = run(Noisy)
    other = EMACallback(0.95, warmup="none", name="slow", evaluate=False, compare=True)
    _, rows, _ = run(Noisy, other, EMACallback(0.5, compare=True))
    names = {"val_loss": fast, "val_loss_slow": slow, "val_loss_training": alone}
    assert rows == [{name: names[name][index]["val_loss"] for name in names} for index in range(3)]


def test_monitors_see_one_validation_and_can_follow_the_other_weights():
    class Plateau(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1 + 0 * self.loss(batch))

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": self.monitor}}

    def outcome(monitor, *callbacks):
        Plateau.monitor = monitor
        saver = ModelCheckpoint(monitor, monitor=monitor, save_top_k=-1)
        _, _, trainer = run(Plateau, *callbacks, saver, EarlyStopping(monitor, patience=3), max_epochs=9)
        return trainer.current_epoch, len(saver.best_k_models), trainer.optimizers[0].param_groups[0]["lr"]

    assert outcome("val_loss_training", EMACallback(compare=True)) == outcome("val_loss") == (4, 4, 0.001)


def test_loggers_get_the_suffix_on_every_road_and_the_experiment_is_left_alone():
    class Logging(Model):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch), on_step=True, on_epoch=True)

        def on_validation_epoch_end(self):
            assert isinstance(self.logger, CSVLogger)
            self.logger.log_metrics({"direct": self.head[0].weight.sum().item()}, step=self.global_step)
            self.logger.experiment.log_metrics({"raw": 1}, step=self.global_step)

    def columns(name, *callbacks):
        run(Logging, *callbacks, logger=CSVLogger(name, "", ""), log_every_n_steps=0, num_sanity_val_steps=0)
        with open(f"{name}/metrics.csv") as file:
            rows = list(csv.DictReader(file))
        return {
            key: [(row["step"], row[key]) for row in rows if row[key]] for key in rows[0].keys() - {"step"}
        }

    alone = columns("alone")
    twins = {f"{name}_training": alone[name] for name in ("loss_step", "loss_epoch", "direct")}
    assert columns("both", EMACallback(0.8, compare=True)) == columns("usual", EMACallback(0.8)) | twins


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
def test_validate_returns_both_for_each_loader_and_test_only_the_average(namespace):
    class Two(Steps, namespace.LightningModule):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("loss", self.loss(batch))

    def loaders():
        return [loader(1), loader(2)]

    model = Two()
    trainer = make_trainer(EMACallback(0.8, compare=True), lightning=namespace)
    trainer.fit(model, loader(), loaders())
    before = weights(model)
    both = trainer.validate(model, loaders())
    assert_identical(weights(model), before)
    with use_weights(model, "training"):
        alone = make_trainer(lightning=namespace).validate(model, loaders())
    for index in (0, 1):
        usual = f"loss/dataloader_idx_{index}"
        assert (
            both[index][f"loss_training/dataloader_idx_{index}"] == alone[index][usual] != both[index][usual]
        )
    assert list(trainer.test(model, loader(1))[0]) == ["test_loss"]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("once", [lambda: iter(loader()), lambda: (batch for batch in loader())])
def test_an_iterator_is_refused_before_the_first_step(once):
    trainer = make_trainer(EMACallback(compare=True))
    with pytest.raises(ConfigError, match="can be read only once"):
        trainer.fit(Model(), loader(), once())
    assert trainer.global_step == 0


def test_a_stream_that_does_not_start_over_is_refused_in_the_sanity_check():
    trainer = make_trainer(EMACallback(compare=True), num_sanity_val_steps=2)
    with pytest.raises(ConfigError, match="gave other batches"):
        trainer.fit(Model(), loader(), DataLoader(Stream(iter(loader().dataset)), 8))
    assert trainer.global_step == 0


def test_a_later_hitch_in_the_data_only_warns():
    class Hitching(Stream):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(self.samples[self.passes == 4 :])

    with pytest.warns(LightningKitWarning, match="at step 4 gave the two passes other batches"):
        run(Model, EMACallback(compare=True), val=lambda: DataLoader(Hitching(list(loader().dataset)), 8))


def test_a_name_that_the_module_uses_is_refused():
    class Clashing(Model):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"loss": 1.0, "loss_training": 2.0})

    with pytest.raises(ConfigError, match="would log loss_training"):
        run(Clashing, EMACallback(compare=True))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_in_the_second_pass_keeps_both_sets_and_the_trainer(error):
    def failing_at(call):
        calls = []

        class Failing(Model):
            def validation_step(self, batch, batch_idx):
                calls.append(None)
                if len(calls) == call:
                    raise error

        model = Failing()
        trainer = make_trainer(EMACallback(0.8, compare=True), logger=CSVLogger("."))
        try:
            trainer.fit(model, loader(), loader(1))
        except (error, SystemExit):
            assert type(trainer.logger) is CSVLogger
        assert trainer.interrupted
        trainer.save_checkpoint(f"{call}.ckpt")
        return training(model), averaged(model), torch.load(f"{call}.ckpt")["state_dict"]

    assert_identical(failing_at(2), failing_at(1))


@needs("pytorch-lightning", "2.6")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_exact_resume_gives_the_same_scores_of_both(order, workers):
    class Best(Noisy):
        def __init__(self):
            super().__init__(lr=0.1)
            self.total = MeanMetric()  # It outlasts each validation.

        def on_validation_epoch_end(self):
            self.total(self.trainer.callback_metrics["val_loss"])
            self.log("so_far", self.total.compute())

        def on_train_start(self):
            self.total.reset()  # The sanity check has run.

    def job(compare=True, ckpt_path=None):
        saver = ModelCheckpoint("run", "{epoch}", save_top_k=-1)
        kit = [EMACallback(0.8, compare=compare), ExactResume(0)][::order]
        val = DataLoader(
            loader(3).dataset, 8, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )
        model, rows, trainer = run(Best, *kit, saver, val=lambda: val, ckpt_path=ckpt_path)
        assert "run" not in vars(trainer.fit_loop.epoch_loop.val_loop)
        return training(model), rows

    whole, rows = job()
    resumed, later = job(ckpt_path="run/epoch=0.ckpt")
    assert_identical(resumed, whole)
    assert later == rows[1:]
    assert rows[-1]["so_far_training"] == pytest.approx(np.mean([row["val_loss_training"] for row in rows]))
    plain, usual = job(compare=False)
    assert_identical(whole, plain)
    assert [row["val_loss"] for row in rows] == [row["val_loss"] for row in usual]


def test_a_resume_from_within_a_validation_is_not_taken_for_other_batches():
    saver = ModelCheckpoint("run", "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    run(Model, EMACallback(compare=True), saver, val_check_interval=2, max_epochs=1)
    _, rows, _ = run(Model, EMACallback(compare=True), val_check_interval=2, ckpt_path="run/step=2.ckpt")
    assert rows[-1].keys() == {"val_loss", "val_loss_training"}


def test_the_second_pass_copies_no_weight():
    def note(module, batch, batch_idx):
        ema = trainer.callbacks[0]._averages()[0].shadow["head.0.weight"]
        places.append(module.head[0].weight.data_ptr())
        shadows.append(ema.data_ptr())

    places, shadows = [], []
    trainer = make_trainer(EMACallback(compare=True), max_epochs=1)
    trainer.fit(type("Noting", (Model,), {"validation_step": note})(), loader(), loader(1))
    assert places[0] == places[1] == shadows[0] != shadows[1]  # The two sets trade one another's memory.


def test_the_callback_keeps_the_setting_in_a_pickle():
    callback = EMACallback(compare=True)
    run(Model, callback)
    _, rows, _ = run(Model, pickle.loads(pickle.dumps(callback)))
    assert "val_loss_training" in rows[0]


def test_wrappers_of_metrics_and_a_history_are_not_mixed():
    class Tracking(Model):
        def __init__(self):
            super().__init__(lr=0.2)
            self.tracker = MetricTracker(MeanMetric(), maximize=False)
            self.extremes = MinMaxMetric(MeanMetric())
            self.history = []

        def on_validation_epoch_start(self):
            self.tracker.increment()

        def validation_step(self, batch, batch_idx):
            self.tracker.update(self.loss(batch))
            self.extremes.update(self.loss(batch))

        def on_validation_epoch_end(self):
            self.history.append(self.tracker.compute().item())
            self.log_dict({"steps": float(self.tracker.n_steps), "sum": sum(self.history)})
            self.log_dict(self.extremes.compute())

    assert_both_are_right(Tracking, max_epochs=4)


class Merging(Model):
    """As PEFT's `merge_adapter` does, to a base too large to be copied unasked."""

    def __init__(self):
        super().__init__()
        self.register_buffer("wide", torch.ones(300_000, dtype=torch.float64))
        self.is_merged = False

    def forward(self, x):
        return super().forward(x) * self.wide[0].float()

    def on_validation_start(self):
        assert not self.is_merged
        self.is_merged = True
        self.wide.data += self.head[3].bias[0]
        self.handle = self.head.register_forward_hook(lambda layer, inputs, output: output * 2)

    def on_validation_end(self):
        self.wide.data -= self.head[3].bias[0]
        self.handle.remove()
        self.is_merged = False


def test_a_start_hook_is_undone_on_the_same_weights_and_before_the_second_pass():
    assert_both_are_right(Merging)
    alone, _, _ = run(Merging)
    model, _, trainer = run(Merging, EMACallback(0.8, apply_on_fit_end=False))
    trainer.validate(model, loader(1))
    assert_identical(weights(model), weights(alone))
    assert "on_validation_end" not in vars(model)
