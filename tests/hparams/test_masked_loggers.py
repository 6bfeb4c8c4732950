"""What Lightning and the module send to the loggers, beside the kit's own values."""

import argparse
import copy
import dataclasses
import pickle
from pathlib import Path

import lightning.pytorch as unified
import pydantic
import pytest
import pytorch_lightning as pl
import torch
import xxhash
from omegaconf import OmegaConf

from lightning_kit import HparamLogger, close_loggers, log_hyperparameters
from tests import wandb_log
from tests.helpers import ROOT, Model, Steps, fit, loader, make_trainer, run_python
from tests.logged import hparams_tab, hparams_yaml

SECRET = "Zq8vN2xK7pLm4RtY"


class Served(Model):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters()


class Data(pl.LightningDataModule):
    def __init__(self, cohort, is_logged):
        super().__init__()
        self.save_hyperparameters("cohort", logger=is_logged)

    def train_dataloader(self):
        return loader(1)


class Client:
    def __init__(self, password):
        self.password = password


def local_loggers():
    return [pl.loggers.CSVLogger("logs/csv"), pl.loggers.TensorBoardLogger("logs/tb")]


def logs_with(text):
    return [file for file in Path("logs").rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_the_modules_secrets_reach_no_logger_and_stay_in_the_module_and_its_checkpoint(tmp_path):
    own = {"width": 3, "api_key": "short", "store": {"url": f"db://me:{SECRET}@host", "n": 1}, "copy": SECRET}
    model = Served(**copy.deepcopy(own))
    Path("logs").mkdir()
    mlflow = pl.loggers.MLFlowLogger(tracking_uri=f"sqlite:///{tmp_path}/logs/runs.db")
    loggers = [*local_loggers(), pl.loggers.WandbLogger(save_dir=tmp_path / "logs"), mlflow]
    trainer = fit(model, HparamLogger({"password": SECRET}), logger=loggers, max_epochs=1)
    trainer.test(model, loader(1), verbose=False)
    trainer.save_checkpoint("a.ckpt")
    run = loggers[2].experiment.settings.sync_file
    close_loggers(loggers)

    shown = {"width": 3, "api_key": "***", "store": {"url": "db://me:***@host", "n": 1}, "copy": "***"}
    for logged in (hparams_yaml(loggers[0]), hparams_yaml(loggers[1]), wandb_log.config(run)):
        assert logged.items() >= shown.items()
    for logged in (hparams_tab(loggers[1]), mlflow.experiment.get_run(mlflow.run_id).data.params):
        assert logged.items() >= {"api_key": "***", "store/url": "db://me:***@host", "copy": "***"}.items()
    assert not logs_with(SECRET)
    assert model.hparams == model.hparams_initial == torch.load("a.ckpt")["hyper_parameters"] == own
    assert not [logger for logger in loggers if "log_hyperparams" in vars(logger)]


def test_what_holds_no_secret_is_logged_as_by_lightning_alone():
    def logged(*callbacks):
        own = {"loss": torch.nn.MSELoss(), "sizes": (1, 2), "at": Path("a"), "table": [0] * 2000}
        logger = pl.loggers.TensorBoardLogger("logs")
        fit(Served(**own, api_key=SECRET), *callbacks, logger=logger, max_epochs=1)
        return hparams_tab(logger)

    assert logged(HparamLogger()).items() >= {**logged(), "api_key": "***"}.items()


@pytest.mark.parametrize(
    "holder",
    [
        Client(SECRET),
        [argparse.Namespace(token=SECRET)],
        pydantic.SecretStr(SECRET),
        pydantic.AnyUrl(f"db://me:{SECRET}@host"),
        OmegaConf.create({"login": "${oc.env:LOGIN}"}),
    ],
    ids=lambda holder: type(holder).__name__,
)
def test_a_secret_within_an_object_is_not_logged(holder, monkeypatch):
    monkeypatch.setenv("LOGIN", SECRET)
    fit(Served(holder=holder), logger=local_loggers(), max_epochs=1)
    assert logs_with(SECRET)
    Path("logs").rename("alone")
    fit(Served(holder=holder), HparamLogger(), logger=local_loggers(), max_epochs=1)
    assert not logs_with(SECRET)


def test_hyperparameters_that_are_one_config_are_masked_in_either_namespace(monkeypatch):
    class Configured(Steps, unified.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    monkeypatch.setenv("LOGIN", SECRET)
    model = Configured(OmegaConf.create({"login": "${oc.env:LOGIN}", "width": 3}))
    logger = unified.loggers.CSVLogger("logs")
    fit(model, HparamLogger(), lightning=unified, logger=logger, max_epochs=1)
    assert hparams_yaml(logger)["width"] == 3
    assert not logs_with(SECRET)
    assert OmegaConf.is_interpolation(model.hparams, "login")


def test_a_hugging_face_config_among_the_modules_own_does_not_cost_the_file():
    config = pytest.importorskip("transformers").GPT2Config()
    logger = pl.loggers.TensorBoardLogger("logs")
    fit(Served(config=config, api_key=SECRET), HparamLogger({"a": 1}), logger=logger, max_epochs=1)
    assert "_config:\n  a: 1\n" in Path(logger.log_dir, "hparams.yaml").read_text()
    assert not logs_with(SECRET)


def test_a_call_late_in_the_run_is_masked_by_the_extra_keys_too():
    class Late(Model):
        def on_train_end(self):
            self.logger.log_hyperparams(params=argparse.Namespace(patient="Jane", fold=1))

    trainer = fit(Late(), HparamLogger(extra_secret_keys="patient"), logger=pl.loggers.CSVLogger("logs"))
    assert trainer.logger.experiment.hparams.items() >= {"patient": "***", "fold": 1}.items()


def test_the_function_masks_what_a_later_fit_logs():
    loggers, model = local_loggers(), Served(api_key=SECRET, patient="Jane Doe")
    log_hyperparameters(loggers, {"copy": SECRET}, model, extra_secret_keys="patient")
    fit(model, logger=loggers, max_epochs=1)
    assert [hparams_yaml(logger)["api_key"] for logger in loggers] == ["***"] * 2
    assert logs_with(SECRET) == logs_with("Jane Doe") == []
    assert pickle.loads(pickle.dumps(loggers[0])).log_dir == loggers[0].log_dir


def test_a_datamodule_is_logged_only_if_lightning_logs_it():
    make_trainer(HparamLogger(), logger=local_loggers()).fit(Model(), Data("cohort-a", is_logged=False))
    if hasattr(make_trainer(), "enable_autolog_hparams"):
        trainer = make_trainer(HparamLogger(), logger=local_loggers(), enable_autolog_hparams=False)
        trainer.fit(Model(), Data("cohort-a", is_logged=True))
    assert not logs_with("cohort-a")
    make_trainer(HparamLogger(), logger=local_loggers()).fit(Model(), Data("cohort-a", is_logged=True))
    assert logs_with("cohort-a")


def test_the_commit_stays_whole_though_the_config_withholds_it(monkeypatch):
    commit = "0123456789abcdef0123456789abcdef01234567"
    monkeypatch.setattr("lightning_kit.hparams.provenance._git_state", lambda _: {"commit": commit})
    monkeypatch.setenv("REVISION", commit)
    callback = HparamLogger(OmegaConf.create({"revision": "${oc.env:REVISION}"}))
    for logger in fit(Model(), callback, logger=local_loggers(), max_epochs=1).loggers:
        assert hparams_yaml(logger)["_origin"]["git"]["commit"] == commit


SPAWNS = f"""
import multiprocessing, pickle, sys
from pathlib import Path
from lightning_kit import HparamLogger
from tests.hparams.test_masked_loggers import Served, fit, local_loggers

def train(callback):
    fit(Served(copy="{SECRET}"), callback, logger=local_loggers(), max_epochs=1)

if __name__ == "__main__":
    callback = HparamLogger({{"password": "{SECRET}"}})
    Path("callback.pkl").write_bytes(pickle.dumps(callback))
    rank = multiprocessing.get_context("spawn").Process(target=train, args=(callback,))
    rank.start()
    rank.join()
    sys.exit(rank.exitcode)
"""


@pytest.mark.matrix
def test_a_pickle_lets_a_spawned_rank_find_a_secret_but_no_other_process_check_a_guess():
    Path("spawns.py").write_text(SPAWNS)
    run_python("spawns.py")
    assert logs_with("copy: '***'")
    assert not logs_with(SECRET)
    theirs = pickle.loads(Path("callback.pkl").read_bytes())
    logger = fit(Served(guess=SECRET), theirs, logger=pl.loggers.CSVLogger("guess"), max_epochs=1).logger
    assert hparams_yaml(logger).items() >= {"guess": SECRET, "_config": {"password": "***"}}.items()


def test_a_released_pickle_works_and_does_not_pass_its_checksums_on():
    checksum = xxhash.xxh32_intdigest(SECRET.encode()).to_bytes(4, "little")
    released = (ROOT / "tests/fixtures/checksums1/callback.pkl").read_bytes()
    callback = pickle.loads(released)
    logger = fit(Served(api_key=SECRET), callback, logger=pl.loggers.CSVLogger("logs"), max_epochs=1).logger
    assert hparams_yaml(logger).items() >= {"_config": {"password": "***", "width": 3}}.items()
    assert not logs_with(SECRET)
    assert checksum in released
    assert checksum not in pickle.dumps(callback)


@dataclasses.dataclass
class Reticent:
    password: str = SECRET

    def to_dict(self):
        return {}


@pytest.mark.parametrize("value", [Reticent(), {**dict.fromkeys(map(str, range(1200))), "password": SECRET}])
def test_a_secret_is_found_where_the_kits_own_log_would_not_look(value):
    fit(Served(store=value), HparamLogger({}), logger=local_loggers(), max_epochs=1)
    assert logs_with("store")
    assert not logs_with(SECRET)


@pytest.mark.matrix
def test_a_logger_goes_on_masking_in_a_spawned_rank():
    model, logger = Served(api_key=SECRET), pl.loggers.CSVLogger("logs")
    log_hyperparameters(logger, {}, model)
    assert SECRET.encode() not in pickle.dumps(logger)
    fit(model, logger=logger, strategy="ddp_spawn", max_epochs=1)
    assert logs_with("api_key")
    assert not logs_with(SECRET)
