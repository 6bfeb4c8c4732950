"""Uploading the base file, once, for the loggers whose `log_model` uploads checkpoints."""

import posixpath
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import pytorch_lightning as pl

from lightning_kit.core.versions import mlflow_checkpoint_prefix
from lightning_kit.frozen.base import BaseSection
from lightning_kit.io.storage import exists, local_copy
from lightning_kit.trainer.lightning import among, is_a, namespace, private
from lightning_kit.trainer.wrapping import Original, Wrappers


class BaseUploads:
    """Knows the base files of a Trainer's checkpoints, and sends them after the first that a logger sends."""

    def __init__(self, trainer: pl.Trainer, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self._wrappers = wrappers
        self._paths: dict[str, str] = {}

    def add(self, section: BaseSection, folder: str) -> None:
        trainer = self._trainer
        for logger in among(trainer.loggers, "WandbLogger", "MLFlowLogger"):
            if section.file and private(logger, "_log_model"):
                self._paths[section.file] = posixpath.join(folder, section.file)
                self._wrappers.add(
                    logger, "_scan_and_log_checkpoints", partial(self._after_checkpoints, logger)
                )
                if is_a(logger, "MLFlowLogger"):  # It gives each checkpoint a folder, below the base file.
                    prefix = PurePosixPath(mlflow_checkpoint_prefix(logger, namespace(trainer).__version__))
                    section.folders = [*section.folders, "/".join([".."] * (len(prefix.parts) + 1))]

    def _after_checkpoints(self, logger: Any, original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        sent = private(logger, "_logged_model_time")  # The logger may serve other Trainers too.
        for name, path in self._paths.items():
            if sent and name not in sent and exists(path):
                send = _send_to_mlflow if is_a(logger, "MLFlowLogger") else _send_to_wandb
                send(logger, path, name)
                sent[name] = 0.0


def _send_to_wandb(logger: Any, path: str, name: str) -> None:
    import wandb

    # Named for its content, so that other runs and later attempts add no second copy.
    artifact = wandb.Artifact(PurePosixPath(name).stem, type="base")
    with local_copy(path) as local_path:
        artifact.add_file(str(local_path), name=name)
        logger.experiment.log_artifact(artifact)


def _send_to_mlflow(logger: Any, path: str, name: str) -> None:
    if all(each.path != name for each in logger.experiment.list_artifacts(logger.run_id)):
        with local_copy(path) as local_path:
            # MLflow takes the name from the file, and a download has another.
            named = local_path if local_path.name == name else local_path.rename(local_path.with_name(name))
            logger.experiment.log_artifact(logger.run_id, str(named))
