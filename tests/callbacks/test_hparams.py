import json
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as unified
import pytest
import pytorch_lightning as pl
import torch
import yaml
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler

from lightning_kit import ConfigError, HparamLogger, LightningKitWarning, close_loggers, log_hyperparameters
from tests import wandb_log
from tests.helpers import Model, Steps, assert_identical, fit, loader, make_trainer, run_python, weights
from tests.logged import hparams_tab, hparams_yaml
from tests.versions import needs

FROZEN, HEAD = 128 * 256 + 256, 256 * 8 + 8 + 2 * 8 + 8 * 2 + 2
COUNTS = {
    "_num_params/total": FROZEN + HEAD,
    "_num_params/trainable": HEAD,
    "_num_params/non_trainable": FROZEN,
}


class WithOwn(Model):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()


class Data(pl.LightningDataModule):
    def __init__(self, classes=None, password="hunter2"):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.hparams.classes = 10

    def train_dataloader(self):
        return loader()


def csv():
    return pl.loggers.CSVLogger("csv")


def wandb():
    # W&B's helper process would read a relative path from the folder of an earlier test.
    return pl.loggers.WandbLogger(save_dir=Path.cwd())


def tensorboard(**options):
    return pl.loggers.TensorBoardLogger("tb", **options)


def test_values_show_in_every_real_logger_and_secrets_in_none(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2")
    written = {"lr": 0.1, "net": {"lr": "${lr}", "gap": "???", "broken": "${nope}"}, "api_key": "hunter2"}
    written |= {"env": "${oc.env:SERVICE_TOKEN}", "url": "db://me:hunter2@host", "shell": r"\${1"}
    config = OmegaConf.create({**written, "data": "wandb-artifact://a/b/c:v0"})
    loggers = [csv(), tensorboard(), wandb()]
    trainer = make_trainer(HparamLogger(config, extras={"fold": 2}), logger=loggers, limit_val_batches=0)
    trainer.fit(WithOwn(), datamodule=Data())
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    run = loggers[2].experiment.settings.sync_file
    close_loggers(loggers)

    net = {"lr": 0.1, "gap": "???", "broken": "${nope}"}
    shown = {**written, "net": net, "api_key": "***", "url": "db://me:***@host", "data": config.data}
    rest = {**COUNTS, "_fold": 2, "width": 3, "_datamodule": {"classes": 10, "password": "***"}}
    for logger in loggers[:2]:
        assert hparams_yaml(logger).items() >= {"_config": shown, **rest}.items()
    in_wandb = {**shown, "shell": "${1", "data": [config.data]}
    assert wandb_log.config(run).items() >= {"_config": in_wandb, **rest}.items()
    tab = {**COUNTS, "width": 3, "_config/net/lr": 0.1, "_config/api_key": "***", "_datamodule/classes": 10}
    assert hparams_tab(loggers[1]).items() >= tab.items()
    section = torch.load("weights.ckpt", weights_only=True)["lightning_kit"]["config"]
    assert section["config"] == {**shown, "shell": "${1"}
    assert "hunter2" not in json.dumps(section)
    logs = [file for file in Path().rglob("*") if file.is_file() and file.suffix != ".ckpt"]
    assert not [file for file in logs if b"hunter2" in file.read_bytes()]


class Late(WithOwn):
    """A tied layer, one from `setup`, one from `configure_model` and a lazy one: 6 + 12 + 20 + 129."""

    def setup(self, stage):
        self.base = self.head = None
        self.first = nn.Linear(2, 2)
        self.tied = nn.Linear(2, 2)
        self.tied.weight, self.tied.bias = self.first.weight, self.first.bias
        self.second = nn.Linear(3, 3).requires_grad_(False)

    def configure_model(self):
        self.third, self.lazy = nn.Linear(4, 4), nn.LazyLinear(1)

    def forward(self, x):
        return self.lazy(x).expand(-1, 2)


@pytest.mark.parametrize(("stage", "batches"), [("fit", 1), ("fit", 3), ("test", 2), ("predict", 2)])
def test_tied_late_and_lazy_layers_are_counted_in_time_for_tensorboard(stage, batches):
    loggers = [csv(), tensorboard()]
    trainer = make_trainer(HparamLogger(key_prefix="kit/"), logger=loggers, max_epochs=1)
    getattr(trainer, stage)(Late(), loader(batches))
    expected = {"kit/num_params/total": 167, "kit/num_params/trainable": 155, "width": 3}
    assert hparams_yaml(loggers[0]).items() >= expected.items()
    assert hparams_tab(loggers[1]).items() >= expected.items()


def test_a_lazy_layer_that_never_runs_is_named():
    model = Model()
    model.unused = nn.LazyLinear(2)
    with pytest.warns(LightningKitWarning, match="leave out unused.weight"):
        fit(model, HparamLogger(), logger=csv())


def test_a_test_after_the_fit_keeps_what_the_fit_logged():
    model, loggers = Model(), [csv(), tensorboard()]
    trainer = fit(model, HparamLogger({"a": 1}), logger=loggers)
    model.freeze()
    trainer.test(model, loader())
    assert hparams_yaml(loggers[0]).items() >= COUNTS.items()


def test_the_config_is_logged_even_if_the_run_fails_before_its_first_batch():
    class Broken(WithOwn):
        def configure_model(self):
            raise MemoryError

    loggers = [csv(), tensorboard()]
    with pytest.raises(MemoryError):
        fit(Broken(), HparamLogger({"a": 1}), logger=loggers)
    assert hparams_yaml(loggers[0])["_config"] == {"a": 1}
    assert hparams_tab(loggers[1])["_config/a"] == 1
    assert "log_hyperparams" not in vars(loggers[1])


def test_tensorboard_takes_the_modules_own_call_with_metrics():
    class Recipe(Model):
        def on_train_start(self):
            self.logger.log_hyperparams({"mine": 1}, {"hp/score": 0})

        def on_fit_start(self):
            log_hyperparameters(self.logger, fold=2)

    logger = tensorboard(default_hp_metric=False)
    fit(Recipe(), HparamLogger({"a": 1}), logger=logger)
    assert hparams_tab(logger).items() >= {"mine": 1, "_fold": 2, "_config/a": 1}.items()
    with pytest.warns(LightningKitWarning, match="without a metric"):
        fit(Model(), HparamLogger({"a": 1}), logger=tensorboard(default_hp_metric=False))


def test_tensorboard_warns_only_when_an_earlier_run_in_its_folder_hides_a_value():
    for _ in range(2):
        fit(Model(), HparamLogger({"a": 1}), logger=tensorboard(version=0))
    with pytest.warns(LightningKitWarning, match=r"drops _config/a\. "):
        trainer = fit(Model(), HparamLogger({"a": 2}), logger=tensorboard(version=0))
    assert hparams_yaml(trainer.logger)["_config"] == {"a": 2}


class Scheduled(Model):
    def __init__(self, schedule=None, **options):
        super().__init__(**options)
        self.schedule = schedule

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.schedule is None:
            return optimizer
        scheduler = {"scheduler": self.schedule(optimizer), "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def train(model, *callbacks, epochs, resume=True):
    trainer = fit(model, *callbacks, max_epochs=epochs, ckpt_path="a.ckpt" if resume else None)
    trainer.save_checkpoint("a.ckpt")
    return trainer


def test_a_resume_prints_the_changed_keys(caplog):
    old = {"net": {"depth": 2, "same": float("nan")}, "gone": 1, "site": "hunter2"}
    train(Model(), HparamLogger(old), epochs=1, resume=False)
    new = {"net": {"depth": 3, "same": float("nan")}, "added": "x", "site": "other"}
    with caplog.at_level(logging.INFO, "lightning_kit"):
        train(Model(), HparamLogger(new, extra_secret_keys="site"), epochs=2)
    (message,) = [record.message for record in caplog.records if record.name.endswith("hparams")]
    assert message.split("\n  ")[1:] == ["net.depth: 2 -> 3", "gone: 1 -> (absent)", "added: (absent) -> 'x'"]


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        lambda optimizer: lr_scheduler.StepLR(optimizer, 1),
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99),
    ],
)
def test_a_resume_warns_of_a_new_learning_rate_but_not_of_a_scheduled_one(schedule):
    train(Scheduled(schedule), HparamLogger(), epochs=3, resume=False)
    train(Scheduled(schedule), HparamLogger(), epochs=4)
    for epochs in (5, 6):  # The second resume is overridden as much as the first.
        with pytest.warns(
            LightningKitWarning, match=r"settings: lr \(optimizer 0, group 0\) is \S+, not 0.5\. "
        ):
            trainer = train(Scheduled(schedule, lr=0.5), HparamLogger(), epochs=epochs)
        assert trainer.optimizers[0].param_groups[0]["lr"] <= 0.01


def test_a_resume_warns_of_a_longer_schedule_that_has_no_effect():
    def model(length):
        return Scheduled(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length))

    train(model(2), HparamLogger(), epochs=1, resume=False)
    with pytest.warns(LightningKitWarning, match=r"settings: T_max \(scheduler 0\) is 2, not 9\. "):
        train(model(9), HparamLogger(), epochs=2)


def test_a_stock_checkpoint_gets_the_warning_too_unless_the_module_applies_the_rate():
    class Reapplies(Model):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.lr

    train(Model(), epochs=1, resume=False)
    fit(Reapplies(lr=0.5), HparamLogger(), ckpt_path="a.ckpt")
    with pytest.warns(LightningKitWarning, match="is 0.01, not 0.5"):
        fit(Model(lr=0.5), HparamLogger(), ckpt_path="a.ckpt")


def test_origin_has_the_commit_and_the_masked_command(monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    def origin():
        return hparams_yaml(fit(Model(), HparamLogger(), logger=csv()).logger)["_origin"]

    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", "hunter2", "name=a b"])
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    assert origin() == {"command": "train.py --api-key '***' 'name=a b'"}
    Path("code.py").write_text("1")
    git("init"), git("add", "code.py"), git("commit", "-m", "Start")
    assert origin()["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    Path("code.py").write_text("22")
    assert origin()["git"]["dirty"] is True

    with pytest.warns(LightningKitWarning, match="W&B records the command line"):
        trainer = fit(Model(), HparamLogger(), logger=wandb())
    close_loggers(trainer.loggers)


def test_training_is_undisturbed_by_a_resolver_that_draws_numbers():
    class Noisy(Steps, unified.LightningModule):
        def forward(self, x):
            return super().forward(x + torch.rand(()))

    def trained(*callbacks):
        torch.manual_seed(0)
        fit(model := Noisy(), *callbacks, lightning=unified, logger=unified.loggers.CSVLogger("csv"))
        return weights(model)

    OmegaConf.register_new_resolver("draw", lambda: torch.rand(()).item(), replace=True)
    assert_identical(trained(HparamLogger(OmegaConf.create({"a": "${draw:}"}))), trained())
    assert (
        0 <= yaml.safe_load(Path("csv/lightning_logs/version_0/hparams.yaml").read_text())["_config"]["a"] < 1
    )


def test_a_pickled_callback_logs_a_config_that_could_not_be_pickled():
    callback = pickle.loads(pickle.dumps(HparamLogger({"a": 1, "f": lambda: 0}, extras={"fold": 2})))
    logged = hparams_yaml(fit(Model(), callback, logger=csv()).logger)
    assert (logged["_config"]["a"], logged["_fold"]) == (1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extra": {}}, "Did you mean 'extras'"),
        ({"extras": [1]}, "must map names"),
        ({"extras": {"config": 1}}, "cannot be called 'config'"),
        ({"key_prefix": 1}, "key_prefix=1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        HparamLogger(**arguments)


def test_a_second_instance_is_refused():
    with pytest.raises(ConfigError, match="takes one HparamLogger"):
        fit(Model(), HparamLogger(), HparamLogger())


SHARDED_APP = """
import argparse, hydra, pytorch_lightning as pl, torch, wandb
from pathlib import Path
from torch.distributed.fsdp import fully_shard
from lightning_kit import HparamLogger, close_loggers, log_hyperparameters
from tests.helpers import Model, loader, make_trainer

class Sharded(Model):
    def configure_model(self):
        self.odd = torch.nn.Linear(3, 7)
        fully_shard(self, mesh=self.device_mesh["data_parallel"])

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    config.lr *= 2
    loggers = [pl.loggers.WandbLogger(), pl.loggers.CSVLogger("csv", version=0)]
    strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = make_trainer(HparamLogger(), logger=loggers, strategy=strategy, devices=2, max_epochs=1)
    trainer.fit(Sharded(), loader())
    log_hyperparameters(loggers, rank=trainer.global_rank)
    Path(f"rank{trainer.global_rank}").write_text(str(wandb.run is not None))
    trainer.strategy.barrier()
    close_loggers(loggers)

argparse.ArgumentParser._check_help = lambda *_: None
main()
"""


@needs("pytorch-lightning", "2.3")
@pytest.mark.matrix
def test_a_sharded_hydra_job_logs_its_own_config_and_global_counts_from_rank_zero():
    Path("app.py").write_text(SHARDED_APP)
    Path("app.yaml").write_text("defaults: [{size: small}, _self_]\nlr: 1\ndb: {password: null}\n")
    Path("size").mkdir()
    Path("size/small.yaml").write_text("width: ${lr}\n")
    run_python("app.py", "lr=4", "db.password=hunter2", "+copy=${db.password}")

    (run,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["True", "False"]
    logged = wandb_log.config(run)
    assert logged["_config"] == {
        "size": {"width": 8},
        "lr": 8,
        "db": {"password": "***"},
        "copy": "${db.password}",
    }
    assert logged["_origin"]["hydra"] == {
        "overrides": ["lr=4", "db.password=***", "+copy=${db.password}"],
        "choices": {"size": "small"},
    }
    assert (logged["_num_params/total"], logged["_num_params/trainable"]) == (FROZEN + HEAD + 28, HEAD + 28)
    assert logged["_rank"] == 0
    assert "hunter2" not in json.dumps(logged)
