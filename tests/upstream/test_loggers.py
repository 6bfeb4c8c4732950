"""What HparamLogger relies on in Lightning's loggers, OmegaConf and Hydra."""

import inspect

import pytorch_lightning as pl
from hydra.core import utils
from omegaconf import OmegaConf

from tests.logged import hparams_tab, hparams_yaml


def test_tensorboard_keeps_only_the_first_call():
    logger = pl.loggers.TensorBoardLogger("tb")
    for params in ({"first": 1}, {"second": 2}):
        logger.log_hyperparams(params)
        logger.finalize("success")
    assert hparams_tab(logger) == hparams_yaml(logger) == {"first": 1}


def test_private_attributes_of_loggers_and_modules():
    assert pl.loggers.TensorBoardLogger("tb", default_hp_metric=False)._default_hp_metric is False
    assert pl.loggers.WandbLogger()._experiment is None
    assert pl.loggers.WandbLogger()._wandb_init.get("anonymous") is None
    assert pl.LightningModule()._log_hyperparams is False
    assert pl.LightningDataModule()._log_hyperparams is False


def test_omegaconf_nodes_show_what_was_written():
    config = OmegaConf.create({"a": {"b": "${c}", "d": "???"}})
    node = config.a._get_node("b")
    assert (node._is_interpolation(), node._value()) == (True, "${c}")
    assert config.a._get_node("d")._is_missing()
    assert config.a._get_root() is config


def test_hydra_keeps_the_jobs_own_config_in_its_job_return():
    assert "ret.cfg = task_cfg" in inspect.getsource(utils)
    assert "task_function(task_cfg)" in inspect.getsource(utils)
