import contextlib
import copy
import csv
import json
import math
import pickle
import warnings
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import wandb
from pytorch_lightning.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_kit import ConfigError, LightningKitError, LightningKitWarning, WatchCallback
from tests import wandb_log
from tests.helpers import Model, Steps, assert_identical, fit, loader, make_trainer, weights

HEAD = [f"head.{layer}.{leaf}" for layer in (0, 1, 3) for leaf in ("weight", "bias")]


class Rows(pl.loggers.Logger):
    """A logger of the user's own, which keeps the watched rows by step."""

    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if "epoch" not in metrics:
            assert step not in self.rows
            self.rows[step] = metrics


def watch(model, *arguments, trainer=None, **options):
    logger = Rows()
    fit(model, WatchCallback(*arguments, **options), logger=logger, **(trainer or {}))
    return logger.rows


def of_kind(row, kind):
    return {key.removeprefix(f"{kind}/"): value for key, value in row.items() if key.startswith(f"{kind}/")}


def norm(tensor):
    return tensor.detach().double().norm().item()


def scaled(init_scale=1024.0, device="cpu"):
    return {
        "plugins": MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=init_scale))
    }


class Plain(Model):
    """SGD, so that an update is the gradient times 0.5. `spoil` maps a batch's number to a bad gradient."""

    def __init__(self, fused=False, spoil=()):
        super().__init__()
        self.fused, self.spoil, self.batches = fused, dict(spoil), 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, fused=self.fused)

    def on_after_backward(self):
        if self.batches in self.spoil:
            self.head[3].weight.grad[0, :3] = self.spoil[self.batches]
        self.batches += 1


def test_values_match_a_plain_loop_with_accumulation_and_clipping():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "max_epochs": 1}
    rows = watch(Plain(), "all", 1, trainer=options)

    model, batches = Plain(), list(loader())
    parameters = {name: model.get_parameter(name) for name in HEAD}
    assert list(rows) == [0, 1]
    for step, row in rows.items():
        model.zero_grad()
        sum(model.loss(batch) / 2 for batch in batches[2 * step : 2 * step + 2]).backward()
        gradients = {name: norm(parameter.grad) for name, parameter in parameters.items()}
        total = nn.utils.clip_grad_norm_(parameters.values(), 0.01).item()
        before = weights(model)
        model.configure_optimizers().step()
        sizes = {name: norm(before[name]) for name in [*HEAD, *["base.weight", "base.bias"] * (step == 0)]}
        ratios = {name: norm(p - before[name]) / sizes[name] for name, p in parameters.items() if sizes[name]}
        assert of_kind(row, "grad_norm") == pytest.approx(gradients | {"total": total}, rel=1e-5, abs=1e-6)
        assert of_kind(row, "param_norm") == pytest.approx(sizes, rel=1e-5)
        assert of_kind(row, "update_ratio") == pytest.approx(ratios, rel=1e-4, abs=1e-7)
        assert total > 0.1


@pytest.mark.parametrize(
    ("log", "kinds"),
    [("gradients", {"grad_norm"}), ("parameters", {"param_norm", "update_ratio"}), (None, set())],
)
def test_log_chooses_the_keys(log, kinds):
    assert {key.split("/")[0] for row in watch(Model(), log, 4).values() for key in row} == kinds


def test_resumed_run_watches_the_same_steps_with_the_same_values():
    fit(Model(), max_epochs=1).save_checkpoint("first.ckpt")
    whole = watch(Model(), log_freq=3, trainer={"max_epochs": 3})
    assert list(whole) == [2, 5, 8, 11]
    del whole[2]
    assert watch(Model(), log_freq=3, trainer={"max_epochs": 3, "ckpt_path": "first.ckpt"}) == whole


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [False, True])
class TestGradScaler:
    def options(self, device, **more):
        return {"accelerator": device, **scaled(device=device), **more}

    def test_gradients_are_unscaled(self, fused, device):
        row = watch(Plain(fused), "all", 1, trainer=self.options(device, max_steps=1))[0]
        for name in ("head.0.weight", "head.3.weight"):
            update = row[f"update_ratio/{name}"] * row[f"param_norm/{name}"]
            assert row[f"grad_norm/{name}"] == pytest.approx(update / 0.5, rel=1e-4)

    @pytest.mark.parametrize("on_nonfinite", ["warn", "raise"])
    def test_overflow_is_no_alarm_and_no_step(self, fused, device, on_nonfinite):
        model = Plain(fused, spoil={0: math.inf, 3: math.nan})
        rows = watch(model, "all", 3, on_nonfinite=on_nonfinite, trainer=self.options(device))
        assert list(rows) == [4, 7]
        assert all(math.isfinite(value) for row in rows.values() for value in row.values())

    def test_overflow_in_a_part_that_is_not_watched_is_no_step(self, fused, device):
        model = Plain(fused, spoil={3: math.inf})
        assert list(watch(model, "all", 4, modules="head.0", trainer=self.options(device))) == [4]

    def test_nan_loss_is_an_alarm_although_no_step_is_ever_taken(self, fused, device):
        model = Plain(fused)
        model.base.bias[0] = math.nan
        with pytest.warns(LightningKitWarning, match="NaN or inf at step 2") as caught:
            rows = watch(model, log_freq=3, trainer=self.options(device))
        assert len(ours(caught)) == 1
        assert rows[2]["nonfinite/head.3.bias"] == 2


def ours(caught):
    return [str(warning.message) for warning in caught if warning.category is LightningKitWarning]


def test_overflow_is_an_alarm_once_the_scale_is_down_to_one():
    model = Plain(spoil=dict.fromkeys(range(8), math.nan))
    with pytest.raises(LightningKitError, match="at step 2"):
        watch(model, on_nonfinite="raise", trainer=scaled(4.0))


def test_gradients_that_the_module_unscaled_are_not_divided_again():
    class Unscaling(Plain):
        def on_after_backward(self):
            self.trainer.precision_plugin.scaler.unscale_(self.trainer.optimizers[0])

    expected = watch(Plain(), log_freq=1, trainer=scaled())[0]
    assert watch(Unscaling(fused=True), log_freq=1, trainer=scaled())[0] == pytest.approx(expected)


@pytest.mark.parametrize("log", ["gradients", "parameters", "all"])
def test_first_nan_gives_one_warning_and_a_count(log):
    with pytest.warns(LightningKitWarning, match=r"step 3, in the gradients of head\.3\.weight\.") as caught:
        rows = watch(Plain(spoil={3: math.nan}), log, 2)
    assert len(ours(caught)) == 1
    assert [of_kind(rows[step], "nonfinite") for step in (1, 3)] == [{}, {"head.3.weight": 3}]
    assert rows[5]["nonfinite/head.0.weight"] == 8 * 256


@pytest.mark.parametrize("logged", [True, False])
def test_raise_stops_an_unwatched_step_before_the_update(logged):
    model, good, logger = Plain(spoil={2: math.inf}), Plain(), Rows()
    fit(good, max_steps=2)
    with pytest.raises(LightningKitError, match=r"step 2, in the gradients of head\.3\.weight\."):
        fit(model, WatchCallback("all" if logged else None, on_nonfinite="raise"), logger=logged and logger)
    assert_identical(dict(model.named_parameters()), dict(good.named_parameters()))
    assert logger.rows == ({2: {"nonfinite/head.3.weight": 3}} if logged else {})


def test_raise_passes_huge_gradients_and_unwatched_parts():
    once = {"max_steps": 1}
    rows = watch(Plain(spoil={0: 1e30}), log_freq=1, on_nonfinite="raise", trainer=once)
    assert rows[0]["grad_norm/total"] == pytest.approx(math.sqrt(3) * 1e30)
    assert watch(Plain(spoil={0: math.nan}), log_freq=1, modules="head.0", on_nonfinite="raise", trainer=once)


def test_parameters_without_a_gradient_or_an_optimizer_are_named_once():
    class Forgetful(Model):
        def configure_optimizers(self):
            return torch.optim.SGD([*self.head.parameters(), self.spare], lr=0.1)

    model = Forgetful()
    model.spare = nn.Parameter(torch.ones(2))
    model.base.bias.requires_grad_()
    with pytest.warns(LightningKitWarning) as caught:
        rows = watch(model, log_freq=2)
    unused, stray = ours(caught)
    assert "got no gradient at step 1: spare." in unused
    assert "none of the Trainer's optimizers at step 1: base.bias." in stray
    assert set(of_kind(rows[7], "grad_norm")) == {*HEAD, "total"}


def test_skipped_batch_is_no_alarm():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else self.loss(batch)

    assert list(watch(Skipping(), log_freq=1, on_nonfinite="raise", trainer={"max_epochs": 1})) == [0, 2, 3]


def test_layer_that_thaws_later_appears():
    class Thawing(Plain):
        def on_train_epoch_start(self):
            self.base.requires_grad_(self.current_epoch == 1)

    rows = watch(Thawing(), "all", 2)
    assert [step for step in rows if "grad_norm/base.weight" in rows[step]] == [5, 7]
    assert [step for step in rows if "param_norm/base.weight" in rows[step]] == [1, 5, 7]


def test_tied_sparse_lazy_and_compiled_layers():
    class Unusual(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4, sparse=True)
            self.first = torch.compile(nn.Linear(4, 4, bias=False), backend="eager", disable=True)
            self.second = nn.Linear(4, 4, bias=False)
            self.second.weight = self.first.weight
            self.lazy = nn.LazyLinear(1, bias=False)

        def training_step(self, batch):
            return self.lazy(self.second(self.first(self.table(torch.tensor([1, 1, 3]))))).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    model, logger = Unusual(), Rows()
    make_trainer(WatchCallback("all", 1), logger=logger, max_steps=1).fit(model, loader())
    names = ("table.weight", "first.weight", "lazy.weight")
    expected = {name: norm(model.get_parameter(name).grad.to_dense()) for name in names}
    expected["total"] = math.hypot(*expected.values())
    assert of_kind(logger.rows[0], "grad_norm") == pytest.approx(expected)


def test_quantized_base_is_passed_over():
    model = Model()
    packed = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    model.packed = nn.Parameter(packed, requires_grad=False)
    assert watch(model, "all", 8) == watch(Model(), "all", 8) != {}


def test_lbfgs_is_read_at_its_first_evaluation():
    class Searching(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.head.parameters(), max_iter=3)

    model, once = Searching(), {"max_steps": 1}
    row, start = watch(model, "all", 1, trainer=once)[0], Model().head[3].weight
    assert of_kind(row, "grad_norm") == of_kind(watch(Model(), log_freq=1, trainer=once)[0], "grad_norm")
    assert row["update_ratio/head.3.weight"] == pytest.approx(
        norm(model.head[3].weight - start) / norm(start)
    )


class Gan(pl.LightningModule):
    """The generator steps in the first of four batches. Its loss also reaches the critic's gradients."""

    def __init__(self, raw=False):
        super().__init__()
        self.automatic_optimization, self.raw = False, raw
        self.generator, self.critic = nn.Linear(128, 4, bias=False), nn.Linear(4, 1, bias=False)
        self.used = []

    def training_step(self, batch, batch_idx):
        self.used.append({})
        turns = zip(("critic", "generator"), self.optimizers(not self.raw), (1, -7), strict=True)
        for name, optimizer, factor in list(turns)[: 2 if batch_idx == 0 else 1]:
            optimizer.zero_grad()
            self.manual_backward(factor * self.critic(self.generator(batch[0])).float().mean())
            weight = getattr(self, name).weight
            before = weight.detach().clone()
            optimizer.step()
            self.used[-1][f"{name}.weight"] = norm(weight - before) / 0.1

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.critic, self.generator)]


@pytest.mark.parametrize("precision", [dict, lambda: scaled(8.0)])
def test_each_optimizer_shows_the_gradients_that_it_used(precision):
    model, logger = Gan(), Rows()
    make_trainer(WatchCallback(log_freq=1), logger=logger, **precision()).fit(model, loader())
    assert len(logger.rows) == 8
    for row, used in zip(logger.rows.values(), model.used, strict=True):
        assert of_kind(row, "grad_norm") == pytest.approx(
            used | {"total": math.hypot(*used.values())}, rel=1e-3
        )


def test_optimizer_that_sits_out_a_watched_step_is_read_at_its_next():
    logger = Rows()
    make_trainer(WatchCallback(log_freq=4), logger=logger).fit(Gan(), loader())
    critic = {"grad_norm/critic.weight", "grad_norm/total"}
    assert {step: set(row) for step, row in logger.rows.items()} == {
        3: critic,
        4: {"grad_norm/generator.weight"},
        7: critic,
    }


def test_batches_without_a_step_are_not_counted():
    class Accumulating(Plain):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2 == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()

    model = Accumulating()
    model.automatic_optimization = False
    assert list(watch(model, log_freq=2)) == [2, 6]


def test_optimizer_that_bypasses_lightning_is_read_like_any_other():
    driven = Gan()
    (raw := Gan(raw=True)).load_state_dict(driven.state_dict())
    rows = watch(raw, "all", 2)
    assert rows
    assert rows == watch(driven, "all", 2)


def test_modules_picks_parts_and_a_frozen_part_that_was_asked_for_stays():
    row = watch(Model(), "all", 2, modules=["head.3", "base.w*"])[7]
    assert set(of_kind(row, "param_norm")) == {"head.3.weight", "head.3.bias", "base.weight"}
    assert row["grad_norm/total"] == pytest.approx(
        math.hypot(row["grad_norm/head.3.weight"], row["grad_norm/head.3.bias"])
    )


def test_modules_maps_names_to_networks_outside_the_module():
    outside = nn.Linear(2, 2, bias=False)

    class Borrowing(Model):
        def forward(self, x):
            return outside(super().forward(x))

        def configure_optimizers(self):
            return torch.optim.SGD([*self.head.parameters(), outside.weight], lr=0.1)

    model = Borrowing()
    row = watch(
        model, log_freq=1, modules={"extra": outside, "last": model.head[3]}, trainer={"max_steps": 1}
    )[0]
    assert set(of_kind(row, "grad_norm")) == {"extra.weight", "last.weight", "last.bias", "total"}
    assert row["grad_norm/extra.weight"] == pytest.approx(norm(outside.weight.grad))


def test_unwatch_stops_some_and_then_all():
    callback, logger = WatchCallback(log_freq=1, modules="head"), Rows()

    class Unwatching(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                callback.unwatch(["head.0", "*.bias"])
                for name in ("head.0", "base"):
                    with pytest.warns(LightningKitWarning, match=name):
                        callback.unwatch(name)
            if batch_idx == 2:
                callback.unwatch()

    fit(Unwatching(), callback, logger=logger, max_epochs=1)
    assert list(logger.rows) == [0, 1]
    assert set(of_kind(logger.rows[1], "grad_norm")) == {"head.1.weight", "head.3.weight", "total"}
    with pytest.warns(LightningKitWarning, match="nothing is being watched"):
        callback.unwatch()


def test_unwatch_before_the_fit_is_checked_when_the_model_is_known():
    callback, logger = WatchCallback(log_freq=8), Rows()
    callback.unwatch(["head.[01]", "tail"])
    with pytest.warns(LightningKitWarning, match="tail"):
        fit(Model(), callback, logger=logger)
    assert set(of_kind(logger.rows[7], "grad_norm")) == {"head.3.weight", "head.3.bias", "total"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log": "gradient"}, "'gradients', 'parameters', 'all', None"),
        ({"log_freq": 0}, "log_freq=0"),
        ({"log_frequency": 5}, "Did you mean 'log_freq'"),
        ({"on_nonfinite": "stop"}, "'warn', 'raise'"),
        ({"modules": nn.Linear(1, 1)}, "mapping from names to networks"),
        ({"modules": {"net": "head"}}, "mapping from names to networks"),
        ({"modules": []}, "empty"),
        ({"modules": "haed"}, "Nearest names: head"),
        ({"criterion": nn.functional.mse_loss, "log_graph": True}, "must be a module"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        watch(Model(), **options)


def test_opaque_strategy_is_refused_for_a_fit_only():
    trainer = make_trainer()
    trainer.strategy.__class__ = pl.strategies.XLAStrategy  # A real one needs a TPU.
    WatchCallback().setup(trainer, Model(), "test")
    with pytest.raises(ConfigError, match="XLAStrategy"):
        WatchCallback().setup(trainer, Model(), "fit")


def test_without_a_logger_it_warns_once_and_reads_nothing():
    callback = WatchCallback("all", 1)
    with pytest.warns(LightningKitWarning, match="no logger") as caught:
        fit(Plain(spoil={1: math.nan}), callback)
    fit(Model(), callback)
    assert len(ours(caught)) == 1


def test_graph_options_that_have_no_effect_warn():
    with pytest.warns(LightningKitWarning, match="without log_graph"):
        WatchCallback(criterion=nn.MSELoss())
    with pytest.warns(LightningKitWarning, match="Add a WandbLogger"):
        watch(Model(), log_graph=True)


def test_second_fit_keeps_the_keys_and_training_is_undisturbed():
    callback, plain = WatchCallback("all", 1, on_nonfinite="raise"), Model()
    fit(plain)
    loggers = Rows(), Rows()
    for logger in loggers:
        model = Model()
        trainer = fit(model, callback, logger=logger)
        assert_identical(weights(model), weights(plain))
        assert not trainer.optimizers[0]._optimizer_step_post_hooks
        callback = pickle.loads(pickle.dumps(callback))
    assert loggers[0].rows == loggers[1].rows != {}


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
def test_real_loggers_get_the_same_numbers_on_the_axis_of_self_log(namespace):
    criterion = nn.MSELoss()

    class Logging(Steps, namespace.LightningModule):
        def training_step(self, batch, batch_idx):
            assert not any(module._forward_hooks for module in self.modules())
            assert bool(nn.modules.module._global_forward_hooks) == (batch_idx == 0)
            copy.deepcopy(self.head)
            self.log("batch", float(batch_idx))
            return criterion(self(batch[0]), batch[1])

    loggers = [
        namespace.loggers.WandbLogger(save_dir=Path.cwd(), offline=True),
        namespace.loggers.TensorBoardLogger("tb", prefix="run"),
        namespace.loggers.CSVLogger("csv"),
    ]
    model = Logging()
    model.idle = nn.ReLU()
    callback = WatchCallback("all", 2, log_graph=True, criterion=criterion)
    options = {"accumulate_grad_batches": 2, "log_every_n_steps": 2, "max_epochs": 1}
    try:
        make_trainer(callback, lightning=namespace, logger=loggers, **options).fit(model, loader())
        settings = loggers[0].experiment.settings
    finally:
        wandb.finish()
    gradient = model.head[0].weight.grad.double().numpy()
    counts, edges = np.histogram(gradient, 64)

    watched, logged = wandb_log.history(settings.sync_file)
    assert (watched["trainer/global_step"], logged["trainer/global_step"], logged["batch"]) == (1, 1, 3)
    assert watched["gradients/head.0.weight"]["values"] == counts.tolist()
    assert watched["gradients/head.0.weight"]["bins"] == pytest.approx(edges)
    assert watched["grad_norm/head.0.weight"] == pytest.approx(np.linalg.norm(gradient))
    assert set(of_kind(watched, "parameters")) == {*HEAD, "base.weight", "base.bias"}

    graph = Path(settings.files_dir, wandb_log.summary(settings.sync_file)["graph_0"]["path"])
    nodes = json.loads(graph.read_text())["nodes"]
    assert [(node["name"], node["output_shape"], sum(node["num_parameters"])) for node in nodes] == [
        ("base", [[8, 256]], 33024),
        ("head.0", [[8, 8]], 2056),
        ("head.1", [[8, 8]], 16),
        ("head.2", [[8, 8]], 0),
        ("head.3", [[8, 2]], 18),
        ("head", [[8, 2]], 2090),
        ("criterion", [[]], 0),
    ]

    events = EventAccumulator(loggers[1].log_dir).Reload()
    (event,) = events.Histograms("run-gradients/head.0.weight")
    assert (event.step, event.histogram_value.bucket) == (1, counts.tolist())
    assert event.histogram_value.bucket_limit == pytest.approx(edges[1:])
    assert events.Scalars("run-grad_norm/total")[0].value == pytest.approx(watched["grad_norm/total"])

    row = next(csv.DictReader(Path(loggers[2].log_dir, "metrics.csv").read_text().splitlines()))
    scalars = {key: value for key, value in watched.items() if "_norm/" in key or "_ratio/" in key}
    assert {key: float(value) for key, value in row.items() if value} == scalars | {"step": 1}


def test_mlflow_gets_scalars_and_nan(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # Setting a database up takes seconds.
    logger = pl.loggers.MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())
    with pytest.warns(LightningKitWarning, match="NaN"):
        fit(Plain(spoil={3: math.nan}), WatchCallback(log_freq=2), logger=logger, max_epochs=1)
    good, bad = sorted(
        logger.experiment.get_metric_history(logger.run_id, "grad_norm/total"), key=lambda m: m.step
    )
    assert (good.step, good.value) == (1, watch(Plain(), log_freq=2)[1]["grad_norm/total"])
    assert math.isnan(bad.value)


def test_histograms_can_be_turned_off():
    logger = pl.loggers.TensorBoardLogger("tb")
    fit(Model(), WatchCallback(log_freq=4, histograms=False), logger=logger)
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    assert "grad_norm/total" in tags["scalars"]
    assert tags["histograms"] == []


@pytest.mark.parametrize("ending", ["error", "cancelled"])
def test_graph_hook_does_not_outlive_a_first_batch_that_never_ends(ending):
    class Ending(Model):
        def on_train_batch_start(self, batch, batch_idx):
            assert nn.modules.module._global_forward_hooks
            return -1 if ending == "cancelled" else 1 / 0

        def on_train_epoch_end(self):
            assert not nn.modules.module._global_forward_hooks

    with contextlib.suppress(ZeroDivisionError):
        fit(
            Ending(),
            WatchCallback(log_graph=True),
            logger=pl.loggers.WandbLogger(save_dir=Path.cwd(), offline=True),
        )
    wandb.finish()
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_unwatched_steps_never_wait_for_the_gpu(precision):
    def count_waits(*callbacks):
        class Counting(Plain):
            def on_train_batch_start(self, batch, batch_idx):
                torch.cuda.set_sync_debug_mode("warn")

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                fit(Counting(fused=True), *callbacks, logger=Rows(), accelerator="cuda", precision=precision)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    count_waits()  # Whatever torch sets up once is out of the way after this.
    assert count_waits() == count_waits(WatchCallback("all", 100)) < count_waits(WatchCallback("all", 4))
