"""What a skipped step logged, counted or queued is gone."""

import csv
import tracemalloc
from collections import Counter, defaultdict, deque

import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import Callback, EarlyStopping, LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from lightning_kit import DivergenceGuard
from lightning_kit.guard import buffers
from tests.guard.runs import assert_as_if_they_never_came, batches, run, without
from tests.guard.test_skipping import Operations
from tests.helpers import Model, assert_identical, loader


class Tallies(Model):
    """Each way to add up an epoch. `epochs` has the results."""

    def __init__(self, sync_dist=False):
        super().__init__()
        self.error, self.rank = torchmetrics.MeanSquaredError(), torchmetrics.SpearmanCorrCoef()
        levels = {f"at{n}": torchmetrics.Accuracy("binary", threshold=n / 10) for n in (3, 6)}
        same = {"f1": torchmetrics.F1Score("binary", threshold=0.3)}
        self.group = torchmetrics.MetricCollection({**levels, **same})
        self.outputs, self.by_stage = [], {"train": []}
        self.total, self.baseline, self.epochs, self.sync_dist = torch.zeros(()), 0.0, (), sync_dist

    def loss(self, batch):
        x, y = batch
        out = self(x)
        loss, value = nn.functional.mse_loss(out, y), out.detach()
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=self.sync_dist)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=self.sync_dist)
        self.log("latest", loss)
        self.error(value, y)
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.rank.update(value[:, 0], y[:, 0])
        self.group.update(value.sigmoid(), y > 0)
        self.log_dict(self.group, on_step=False, on_epoch=True)
        self.outputs.append(loss.detach())
        self.by_stage["train"].append(loss.item())
        self.total += loss.detach()
        self.baseline = 0.9 * self.baseline + 0.1 * loss.item()
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True, sync_dist=self.sync_dist)

    def on_train_epoch_end(self):
        kept = torch.stack(self.outputs), self.by_stage["train"][:], self.total.clone(), self.baseline
        self.epochs += ((dict(self.trainer.callback_metrics), self.rank.compute(), *kept),)


class ManualTallies(Tallies):
    automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        return loss


@pytest.mark.parametrize(
    ("build", "corrupt", "accumulated", "gone"),
    [
        (Tallies, [0], 1, [0]),
        (Tallies, [3, 4, 7], 1, [3, 4, 7]),
        (Tallies, [0, 7], 2, [0, 1, 6, 7]),
        (ManualTallies, [0, 7], 1, [0, 7]),
    ],
)
def test_each_epoch_ends_as_without_the_batches(build, corrupt, accumulated, gone):
    data, options = batches(corrupt=corrupt), {"max_epochs": 2, "accumulate_grad_batches": accumulated}
    stoppers = [EarlyStopping(name, patience=9) for name in ("loss_epoch", "latest")]
    run(guarded := build(), data, DivergenceGuard(), *stoppers, **options)
    run(clean := build(), without(data, *gone), **options)
    assert len(guarded.epochs) == 2
    assert_identical(guarded.epochs, clean.epochs)


def test_a_healthy_run_adds_up_what_lightning_alone_does():
    run(guarded := Tallies(), batches(), DivergenceGuard(), max_epochs=2, accumulate_grad_batches=3)
    run(clean := Tallies(), batches(), max_epochs=2, accumulate_grad_batches=3)
    assert_identical(guarded.epochs, clean.epochs)


def test_the_loggers_get_no_value_for_a_skipped_step():
    options = {"logger": CSVLogger("logs", "", ""), "log_every_n_steps": 1}
    run(Tallies(), batches(4, corrupt=[2]), DivergenceGuard(), **options)
    with open("logs/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file) if row["latest"]] == ["0", "1", "3"]


@pytest.mark.parametrize("corrupt", [[0], [0, 1, 4]])
def test_what_reads_a_logged_value_at_each_step(corrupt):
    class Reads(Tallies):
        def on_train_batch_end(self, *_):
            assert self.trainer.callback_metrics["latest"].shape == ()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.head.parameters(), 0.01)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "latest", "interval": "step"}]

    data, stopper = batches(corrupt=corrupt), EarlyStopping("loss_epoch")
    run(guarded := Reads(), data, DivergenceGuard(), stopper)
    run(clean := Reads(), without(data, *corrupt))
    assert_identical(guarded.epochs, clean.epochs)
    assert stopper.best_score == clean.epochs[0][0]["loss_epoch"]


class Gathers(Model):
    def __init__(self, length):
        super().__init__()
        start = [float(each) for each in range(length)]
        self.by_name, self.by_value, self.counts = defaultdict(list), dict.fromkeys(start), Counter()
        self.queue, self.window, self.rebuilt = deque(start), deque(start, max(length, 3)), start
        self.nested = {
            "train": {"float": 0.0, "tensor": torch.zeros(()), "mse": torchmetrics.MeanSquaredError()}
        }
        self.total, self.smooth, self.values = 0, None, torchmetrics.CatMetric()
        self.values.value.extend(torch.ones(1) for _ in start)

    def training_step(self, batch):
        loss, sums = self.loss(batch), self.nested["train"]
        value = loss.item()
        for each in (self.by_name["loss"], self.queue, self.window):
            each.append(value)
        self.by_value[value] = None
        self.counts["steps"] += 1
        self.rebuilt = [*self.rebuilt, value]
        self.total += value
        self.smooth = value if self.smooth is None else (self.smooth + value) / 2
        sums["float"] += value
        sums["tensor"] += value
        sums["mse"].update(batch[0], batch[0] * 2)
        self.values.update(torch.ones(1))
        return loss

    def gathered(self):
        sums = self.nested["train"]
        lists = map(list, (self.by_name["loss"], self.by_value, self.queue, self.window, self.rebuilt))
        numbers = self.counts["steps"], self.total, self.smooth, sums["float"], sums["tensor"]
        return *lists, *numbers, sums["mse"].compute(), self.values.compute()


@pytest.mark.parametrize("diagnose", [False, True])
@pytest.mark.parametrize("length", [0, 2000])
def test_the_modules_own_containers_and_totals(length, diagnose):
    data = batches(corrupt=[0, 6])
    run(guarded := Gathers(length), data, DivergenceGuard(diagnose=diagnose))
    run(clean := Gathers(length), without(data, 0, 6))
    assert_identical(guarded.gathered(), clean.gathered())


def test_what_has_been_gathered_is_not_copied_at_each_step():
    model, peaks = Model(), []
    model.values, model.outputs = torchmetrics.CatMetric(), [0.0] * 10**6
    model.window, model.by_id = deque(model.outputs, 10**6), dict.fromkeys(range(10**5))
    model.values.value.extend([torch.ones(1)] * 10**6)

    def measure(trainer, module, outputs, batch, index):
        if index == 0:
            tracemalloc.start()
        else:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    run(model, batches(2), LambdaCallback(on_train_batch_end=measure), DivergenceGuard())
    assert 0 < peaks[0] < 2**20


def test_a_metric_of_a_callback():
    class Scores(Callback):
        def __init__(self):
            self.error = torchmetrics.MeanSquaredError()

        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.error.update(outputs["loss"], torch.zeros(()))

    data = batches(corrupt=[2])
    run(Model(), data, DivergenceGuard(), guarded := Scores())
    run(Model(), without(data, 2), clean := Scores())
    assert guarded.error.compute() == clean.error.compute()


def test_a_skip_does_not_undo_a_validation_within_its_step():
    class Validates(Model):
        def __init__(self):
            super().__init__()
            self.count, self.error = torchmetrics.SumMetric(), torchmetrics.MeanSquaredError()
            self.scores = []

        def val_dataloader(self):
            return loader(1)

        def training_step(self, batch):
            self.error.update(self(batch[0]), batch[1])
            return self.loss(batch)

        def validation_step(self, batch):
            self.count.update(1)
            self.scores.append(self.error.compute())

    options = {"accumulate_grad_batches": 4, "limit_val_batches": 1, "val_check_interval": 1}
    run(model := Validates(), batches(corrupt=[5]), DivergenceGuard(), **options)
    assert model.count.compute() == len(model.scores) == 8
    assert torch.stack(model.scores).isfinite().all()


def test_a_manual_step_that_spans_two_epochs_mixes_no_means():
    class Spans(Model):
        automatic_optimization, seen, means = False, 0, ()

        def training_step(self, batch):
            self.seen += 1
            self.manual_backward(self.loss(batch) * (torch.nan if self.seen == 4 else 1))
            self.log("seen", float(self.seen), on_step=False, on_epoch=True, batch_size=1)
            if self.seen % 2 == 0:
                self.optimizers().step()
                self.zero_grad()

        def on_train_epoch_end(self):
            self.means += (self.trainer.callback_metrics["seen"].item(),)

    run(model := Spans(), batches(3), DivergenceGuard(diagnose=False), max_epochs=2)
    assert model.means == (2, 5.5)


def test_a_save_within_a_bad_accumulated_step_has_a_finite_metric():
    def save(trainer, module, outputs, batch, index):
        if index == 5:
            trainer.save_checkpoint("within.ckpt")

    (model := Tallies()).error.persistent(True)
    saver = LambdaCallback(on_train_batch_end=save)
    run(model, batches(corrupt=[5]), DivergenceGuard(), saver, accumulate_grad_batches=4)
    assert torch.load("within.ckpt")["state_dict"]["error.total"] == 4 * 16


class Queues(Model):
    """The queue has 2 MiB. A batch's last field is its place in it, or negative."""

    def __init__(self, write="in place"):
        super().__init__()
        self.register_buffer("queue", torch.ones(4096, 128))
        self.write = write

    def training_step(self, batch):
        x, y, place = batch
        if place >= 0 and self.write == "anew":
            self.queue = torch.cat([x, self.queue[:-8]])
        elif place >= 0:
            (self.queue.data if self.write == "data" else self.queue)[8 * place : 8 * place + 8] = x
        return self.loss((x, y))


def queued(first, corrupt):
    return [[*batch, index - first] for index, batch in enumerate(batches(corrupt=corrupt))]


@pytest.mark.parametrize("write", ["in place", "anew"])
@pytest.mark.parametrize(("first", "bad"), [(0, 0), (2, 2), (2, 3), (2, 5)])
def test_a_large_queue_whenever_it_is_first_written(write, first, bad):
    assert_as_if_they_never_came(lambda: Queues(write), queued(first, [bad]), [bad])


def test_a_late_write_that_torch_does_not_count_loses_its_nan_and_keeps_the_healthy_steps():
    data = queued(2, [4, 6])
    run(model := Queues("data"), data, DivergenceGuard(diagnose=False))
    expected = torch.ones(4096, 128)
    for index in (2, 3, 4, 5, 7):
        expected[8 * (index - 2) :][:8] = data[index][0].nan_to_num(1)
    assert_identical(model.queue, expected)


def test_a_queue_beyond_the_spare_memory_is_put_back_after_one_healthy_write(monkeypatch):
    monkeypatch.setattr(buffers, "_SPARE_BYTES", 0)
    assert_as_if_they_never_came(Queues, queued(2, [3]), [3])


def test_a_lazy_layer_that_a_bad_step_built():
    def build():
        model = Model()
        model.head[1] = nn.LazyBatchNorm1d(affine=False)
        return model

    run(guarded := build(), batches(corrupt=[0]), DivergenceGuard())
    run(clean := build(), batches()[1:])
    assert_identical(guarded.state_dict(), clean.state_dict())


def test_a_large_metric_that_training_leaves_alone_is_not_read_at_each_step():
    def read(classes):
        model, operations = Model(), Operations()
        model.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=classes)

        def start(trainer, module, batch, index):
            if index == 1:
                operations.__enter__()

        def end(*_):
            operations.__exit__(None, None, None)

        run(
            model, batches(3), LambdaCallback(on_train_batch_start=start, on_train_end=end), DivergenceGuard()
        )
        return operations.read

    assert read(2) == read(500) > 0
