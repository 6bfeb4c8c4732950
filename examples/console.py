"""What train.py prints. Training depends on none of it."""

import logging
import shlex
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd
from omegaconf import DictConfig
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_kit import read_metadata
from lightning_kit.cli import main as command_line

# Hydra 1.4 gives these before `main` runs. 1.3 needs `version_base`, and no whitelist fits a script that
# builds whatever its user names.
warnings.filterwarnings("ignore", "The version_base parameter is deprecated")
warnings.filterwarnings("ignore", r"hydra.utils.instantiate\(\) resolved _target_")


def silence_noise() -> None:
    """Drop the messages that a user of this script can do nothing with."""
    warnings.filterwarnings("ignore", ".*does not have many workers")  # The data is in memory.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch deprecates.
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # A run that continues.
    for package in ("pytorch_lightning", "lightning.pytorch"):  # Where both are installed, either may log.
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(is_not_a_tip)
    for client in ("httpx", "httpx2"):  # Each request to the Hugging Face Hub.
        logging.getLogger(client).setLevel(logging.WARNING)


def is_not_a_tip(record: logging.LogRecord) -> bool:
    return "Tip:" not in record.getMessage()


def print_summary(
    trainer: pl.Trainer,
    config: DictConfig,
    validation: Mapping[str, float],
    test: Mapping[str, Mapping[str, float]],
    report: Mapping[str, str | Path],
) -> None:
    """Print the scores, the experiment's report, the files of this run, and what can be done with them."""
    output = Path(HydraConfig.get().runtime.output_dir)
    checkpoint = Path(config.evaluate or output / "checkpoints/last.ckpt")

    # The test's rows compare the sets of weights.
    usual = {key: value for key, value in validation.items() if not key.endswith("_training")}
    rows = [("Validation", format_metrics(usual))]
    for weights, metrics in test.items():
        kind = "training" if weights == "training" else f"averaged ({weights})"
        rows.append((f"Test, {kind} weights", format_metrics(metrics)))
    for label, value in report.items():
        rows.append((label, format_path(value) if isinstance(value, Path) else value))
    best = trainer.checkpoint_callback
    if isinstance(best, ModelCheckpoint) and best.best_model_score is not None and not config.evaluate:
        path = format_path(best.best_model_path)
        rows.append((f"Best {best.monitor}", f"{best.best_model_score:.4f}, {path}"))
    if checkpoint.is_file():
        rows.append(("Checkpoint", format_size(checkpoint)))
    rows.append(("Outputs", format_path(output)))

    width = max(len(label) for label, _ in rows) + 2
    table = [f"{label:<{width}}{text}" for label, text in rows]
    commands = [f"  {shlex.join(command)}" for command in next_commands(trainer, checkpoint)]
    print("", *table, "", "Try next:", *commands, sep="\n", flush=True)


class SweepTable(Callback):
    """Ends a multirun with its checkpoints, best first."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            command = ["ls", config.hydra.sweep.dir]
            print(f"\n$ lightning-kit {shlex.join(command)}", flush=True)
            command_line(command, standalone_mode=False)


def next_commands(trainer: pl.Trainer, checkpoint: Path) -> list[list[str]]:
    commands = []
    if checkpoint.exists():
        commands.append(["lightning-kit", "inspect", format_path(checkpoint)])
    logs = [Path(each.log_dir, "metrics.csv") for each in trainer.loggers if isinstance(each, CSVLogger)]
    if logs and logs[0].exists() and "grad_norm/" in logs[0].read_text(encoding="utf-8"):
        commands.append(["lightning-kit", "plot", format_path(logs[0].parent)])
    experiment = [each for each in HydraConfig.get().overrides.task if each.startswith("experiment=")]
    commands.append(["python", sys.argv[0], "--multirun", *experiment, "optimizer.lr=3e-4,3e-3"])
    return commands


def format_metrics(metrics: Mapping[str, float]) -> str:
    named = {key.partition("/")[2] or key: value for key, value in metrics.items()}
    return ", ".join(
        f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:.4f}"
        for name, value in named.items()
    )


def format_size(checkpoint: Path) -> str:
    size, omitted = checkpoint.stat().st_size, read_metadata(checkpoint)["base_size"]
    if omitted:
        return f"{size / 1e6:.2f} MB, instead of {(size + omitted) / 1e6:.2f} MB"
    return f"{size / 1e6:.2f} MB, with nothing left out"


def format_path(path: str | Path) -> str:
    """The path as seen from where the command was typed."""
    path, start = Path(path), get_original_cwd()
    return str(path.relative_to(start) if path.is_relative_to(start) else path)
