"""The kit in projects that were not written for it."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.cli import LightningCLI

from lightning_kit import ConfigError, load_from_checkpoint, read_metadata
from lightning_kit.core.versions import is_at_least
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, loader, weights


def test_project_laid_out_like_lightning_hydra_template(monkeypatch):
    # Hydra 1.4's partials cannot be pickled, so Lightning removes them from the hyperparameters.
    keeps_partials = not is_at_least("hydra-core", "1.4")
    shutil.copytree(Path(__file__).parent / "template", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend("src")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    for overrides in ([], ["trainer.max_epochs=2", r"ckpt_path=run/epoch\=0.ckpt"]):
        monkeypatch.setattr(
            sys, "argv", ["train.py", "hydra/job_logging=none", "hydra/hydra_logging=none", *overrides]
        )
        runpy.run_path(str(Path("src/train.py").resolve()), run_name="__main__")

    facts = read_metadata("run/epoch=1.ckpt")
    assert (facts["averages"], list(facts["omitted"])) == ({"ema": 8}, ["net.0.weight"])
    assert facts["config"]["model"]["optimizer"]["betas"] == [0.9, 0.99]
    assert Path("run/epoch=1.ckpt").stat().st_size < facts["omitted"]["net.0.weight"] / 4

    absent = {} if keeps_partials else {"optimizer": None, "scheduler": None}
    whole = load_from_checkpoint(
        sys.modules["module"].Regressor, "run/epoch=1.ckpt", trusted=True, init_args=absent
    )
    module = sys.modules.pop("module")
    with pytest.raises(ConfigError, match=r"net .*optimizer .*scheduler" if keeps_partials else "net"):
        load_from_checkpoint(module.Regressor, "run/epoch=1.ckpt")
    parts = {"net": module.Net(512), "optimizer": None, "scheduler": None}
    loaded = load_from_checkpoint(module.Regressor, "run/epoch=1.ckpt", init_args=parts)
    assert_identical(
        loaded.net[2].bias, torch.load("run/epoch=1.ckpt", weights_only=False)["state_dict"]["net.2.bias"]
    )
    assert_identical(weights(whole), weights(loaded))
    if keeps_partials:
        assert whole.hparams.optimizer.keywords["betas"] == [0.9, 0.99]


CLI_CONFIG = """
model:
  lr: 1e-2
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: {class_path: CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: lightning_kit.EMACallback
      init_args: {decay: 0.9, exclude: head.1, warmup: ratio}
    - class_path: lightning_kit.TrainableOnlyCheckpoint
      init_args: {save_base: "bases é", keep: [base.bias]}
    - class_path: lightning_kit.WatchCallback
      init_args: {log: all, log_freq: 2, modules: head}
    - class_path: lightning_kit.HparamLogger
      init_args: {extras: {fold: 3}}
    - class_path: lightning_kit.ExecutableMetadataCallback
      init_args: {export_path: model.pt2}
    - class_path: lightning_kit.PostHocEMACallback
      init_args: {sigma_rels: [0.05, 0.1], snapshot_every_n_steps: 2}
    - class_path: lightning_kit.ExactResume
    - class_path: ModelCheckpoint
      init_args: {dirpath: run, filename: "{epoch}", save_top_k: -1}
"""


class ForTheCLI(Model):
    def __init__(self, lr: float = 0.1):
        super().__init__(lr=lr)
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(1)


def test_lightning_cli_with_a_yaml_file(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    Path("config.yaml").write_text(CLI_CONFIG, encoding="utf-8")
    LightningCLI(ForTheCLI, args=["fit", "--config", "config.yaml"])
    resume = ["--ckpt_path", "run/epoch=0.ckpt", "--trainer.max_epochs", "2"]
    model = LightningCLI(
        ForTheCLI, args=["fit", "--config", "logs/lightning_logs/version_0/config.yaml", *resume]
    ).model

    assert read_metadata("run/epoch=1.ckpt")["averages"]["ema"] == 8
    assert read_metadata("run/epoch=1.ckpt")["config"]["model"] == {"lr": 0.01}
    assert len(list(Path("bases é").iterdir())) == 1
    assert Path("model.pt2").exists()
    loaded = load_from_checkpoint(ForTheCLI, "run/epoch=1.ckpt")
    assert loaded.lr == 0.01
    assert_identical(weights(loaded), averaged(model))
