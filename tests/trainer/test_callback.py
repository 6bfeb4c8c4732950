"""A safe loader that is allowed a callback's class needs nothing else."""

from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from pytorch_lightning.loggers import CSVLogger

import lightning_kit as kit
from tests.helpers import Model, fit

NAMES, FOLDER = OmegaConf.create(["head"]), Path("folder")
ARGUMENTS = {
    kit.EMACallback: {"include": NAMES, "device": "cpu"},
    kit.PostHocEMACallback: {"snapshot_every_n_steps": 2, "dirpath": FOLDER},
    kit.TrainableOnlyCheckpoint: {"keep": NAMES, "save_base": FOLDER},
    kit.WatchCallback: {"log": OmegaConf.create(["gradients"]), "modules": NAMES},
    kit.HparamLogger: {"config": OmegaConf.create({"data": FOLDER}), "extras": {"out": FOLDER}},
    kit.ExecutableMetadataCallback: {
        "export_path": FOLDER / "net.pt2",
        "dynamic_shapes": OmegaConf.create({"x": {1: None}}),
    },
    kit.ExactResume: {"seed": 0},
    kit.DivergenceGuard: {"spike_sigmas": 6},
}


def classes_in(callback):
    torch.save(callback, "callback.pt")
    return torch.serialization.get_unsafe_globals_in_checkpoint("callback.pt")


@pytest.mark.parametrize("cls", ARGUMENTS)
def test_a_pickle_holds_no_path_no_config_and_after_a_fit_no_module(cls):
    callback = cls(**ARGUMENTS[cls])
    assert classes_in(callback) == [f"{cls.__module__}.{cls.__name__}"]
    fit(Model(), callback, logger=CSVLogger("logs"))
    assert classes_in(callback) == [f"{cls.__module__}.{cls.__name__}"]
