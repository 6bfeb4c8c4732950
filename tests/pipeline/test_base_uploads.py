"""The base goes along, once, when a logger uploads checkpoints."""

import shutil
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger

from lightning_kit import TrainableOnlyCheckpoint, close_loggers, load_weights
from tests import wandb_log
from tests.helpers import Model, assert_identical, fit, weights


def train(logger, **options):
    saver = ModelCheckpoint("run", "{epoch}", save_top_k=-1 if logger._log_model == "all" else 1)
    fit(model := Model(), TrainableOnlyCheckpoint(**options), saver, logger=logger)
    return model


@pytest.fixture
def wandb_artifacts(monkeypatch, tmp_path):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "staging"))

    def finish(logger):
        file = logger.experiment.settings.sync_file
        close_loggers(logger)
        return [record.artifact for record in wandb_log.records(file) if record.HasField("artifact")]

    yield finish
    close_loggers()


@pytest.mark.parametrize(("log_model", "count"), [("all", 2), (True, 1)])
def test_wandb_gets_the_base_once_and_its_downloads_load(log_model, count, wandb_artifacts):
    model = train(logger := WandbLogger(save_dir=Path.cwd(), log_model=log_model, mode="offline"))
    artifacts = wandb_artifacts(logger)
    assert sorted(each.type for each in artifacts) == ["base", *["model"] * count]
    shutil.rmtree("run")
    Path("download").mkdir()
    for entry in (entry for artifact in artifacts for entry in artifact.manifest.contents):
        shutil.copy(entry.local_path, f"download/{entry.path}")
    load_weights(loaded := Model(seed=1), "download/model.ckpt")
    assert_identical(weights(loaded), weights(model))


def test_no_base_is_uploaded_without_log_model(wandb_artifacts):
    train(logger := WandbLogger(save_dir=Path.cwd(), mode="offline"))
    assert not wandb_artifacts(logger)


@pytest.mark.parametrize(("log_model", "save_base"), [("all", True), (True, "memory://base-uploads")])
def test_mlflow_gets_the_base_once_and_its_downloads_load(log_model, save_base, tmp_path):
    def attempt(run_id=None):
        uri = f"sqlite:///{tmp_path}/runs.db"
        return MLFlowLogger(tracking_uri=uri, log_model=log_model, run_id=run_id, artifact_location="store")

    train(logger := attempt(), save_base=save_base)
    (base,) = Path("store").rglob("base-*")
    written = base.stat().st_mtime_ns
    shutil.rmtree("run")
    model = train(attempt(logger.run_id), save_base=save_base)
    assert base.stat().st_mtime_ns == written
    shutil.rmtree("run")
    Path("download").mkdir()
    logger.experiment.download_artifacts(logger.run_id, "", "download")
    (downloaded,) = Path("download").glob("**/epoch=1/epoch=1.ckpt")
    load_weights(loaded := Model(seed=1), downloaded)
    assert_identical(weights(loaded), weights(model))
