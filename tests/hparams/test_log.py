import argparse
from pathlib import Path

import pytest
import pytorch_lightning as pl
import wandb
from omegaconf import OmegaConf

from lightning_kit import ConfigError, LightningKitWarning, close_loggers, log_hyperparameters
from tests import wandb_log
from tests.callbacks.test_hparams import COUNTS, WithOwn
from tests.helpers import fit
from tests.logged import hparams_tab, hparams_yaml


@pytest.mark.parametrize("kind", [dict, OmegaConf.create, lambda values: argparse.Namespace(**values)])
def test_one_logger_or_several_get_the_config_the_counts_and_the_extras(kind):
    first, second, third = (pl.loggers.CSVLogger(name) for name in "abc")
    config = kind({"lr": 0.1, "password": "x"})
    log_hyperparameters([first, second], config, WithOwn(), fold=Path("a"), hf_token="x")
    log_hyperparameters(third, key_prefix="run/", fold=1)
    expected = {"_config": {"lr": 0.1, "password": "***"}, "_fold": "a", "_hf_token": "***", **COUNTS}
    assert hparams_yaml(first) == hparams_yaml(second) == expected
    assert hparams_yaml(third) == {"run/fold": 1}


@pytest.mark.parametrize("nothing", [None, False, []])
def test_no_logger_warns(nothing):
    with pytest.warns(LightningKitWarning, match="no logger"):
        log_hyperparameters(nothing, {"a": 1})


def test_what_is_no_logger_is_refused():
    with pytest.raises(ConfigError, match=r"not a WithOwn\. Pass trainer\.loggers"):
        log_hyperparameters(WithOwn(), {"a": 1})


def test_a_failing_logger_costs_neither_the_run_nor_the_other_loggers():
    Path("file").touch()
    good = pl.loggers.CSVLogger("good")
    with pytest.warns(LightningKitWarning, match="CSVLogger did not take _a"):
        log_hyperparameters([pl.loggers.CSVLogger("file"), good], a=1)
    assert hparams_yaml(good) == {"_a": 1}


def test_tensorboard_shows_the_modules_own_beside_ours_and_warns_of_a_later_call():
    logger, model = pl.loggers.TensorBoardLogger("tb"), WithOwn()
    log_hyperparameters(logger, {"a": 1}, model)
    fit(model, logger=logger)
    with pytest.warns(LightningKitWarning, match="drops _late"):
        log_hyperparameters(logger, late=1)
    close_loggers(logger)
    assert hparams_tab(logger) == {"width": 3, "_config/a": 1, **COUNTS}
    assert hparams_yaml(logger)["_late"] == 1


def test_mlflow_gets_awkward_keys_long_values_and_changed_values(tmp_path):
    def resumed(run_id=None):
        return pl.loggers.MLFlowLogger(tracking_uri=f"sqlite:///{tmp_path}/runs.db", run_id=run_id)

    logger = resumed()
    config = {"a@b": 1, "a_b": 2, "..": 3, "": 4, "k" * 300: 5, "k" * 301: 6, "text": "x" * 1000, "lr": 0.1}
    log_hyperparameters(logger, {**config, "many": dict.fromkeys(range(150), 0)})
    for lr in (0.1, 0.2, 0.2, 0.1):
        log_hyperparameters(resumed(logger.run_id), {**config, "lr": lr})
    with pytest.warns(LightningKitWarning, match="first 6000 characters of _long"):
        log_hyperparameters(logger, long="x" * 7000)
    close_loggers(logger, status="failed")

    run = logger.experiment.get_run(logger.run_id)
    params = run.data.params
    assert [params[f"_config/lr{version}"] for version in ("", " v2", " v3")] == ["0.1", "0.2", "0.1"]
    assert (params["_config/a_b"], params["_config/text"]) == ("2", "x" * 1000)
    assert set("123456") <= set(params.values())
    assert len(params) == len(config) + 150 + 3
    assert run.info.status == "FAILED"


def test_each_job_gets_its_own_wandb_run_and_closing_starts_none(tmp_path):
    files = []
    for job, status in enumerate(["success", "failed"]):
        logger = pl.loggers.WandbLogger(save_dir=tmp_path)
        log_hyperparameters(logger, job=job)
        files.append(logger.experiment.settings.sync_file)
        close_loggers(logger if job else None, status=status)
    close_loggers([logger, pl.loggers.WandbLogger()])

    assert wandb.run is None
    assert len(list(Path("wandb").glob("offline-run-*"))) == 2
    assert [wandb_log.config(file)["_job"] for file in files] == [0, 1]
    exits = [r.exit.exit_code for file in files for r in wandb_log.records(file) if r.HasField("exit")]
    assert exits == [0, 1]


def test_extra_secret_keys_are_masked_and_not_logged_as_an_extra():
    logger = pl.loggers.CSVLogger("logs")
    log_hyperparameters(logger, {"patient": "Jane"}, extra_secret_keys="patient")
    assert logger.experiment.hparams == {"_config": {"patient": "***"}}
