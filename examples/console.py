"""What train.py prints."""

import os
import shlex
import sys
import warnings
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.rank_zero import rank_zero_module

from lightning_kit import read_metadata


def quieten():
    """Drop the messages that a user of this script can do nothing with."""
    warnings.filterwarnings("ignore", ".*does not have many workers")  # The data is in memory.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch deprecates.
    rank_zero_module.log.addFilter(_is_no_advertisement)


def _is_no_advertisement(record):
    return "Tip:" not in record.getMessage()


def print_summary(trainer, scores):
    """Print the test scores, the files that this run has written, and what can be done with them."""
    job = HydraConfig.get()
    output = Path(job.runtime.output_dir)
    rows, commands = [], []
    for weights, metrics in scores.items():
        values = ", ".join(_score(name, value) for name, value in metrics.items())
        rows.append(
            (f"Test, {'training' if weights == 'training' else f'averaged ({weights})'} weights", values)
        )

    saver = trainer.checkpoint_callback
    if checkpoint := saver and (saver.last_model_path or saver.best_model_path):
        size, omitted = os.path.getsize(checkpoint), sum(read_metadata(checkpoint)["omitted"].values())
        beside = f"instead of {(size + omitted) / 1e6:.2f} MB" if omitted else "with nothing left out"
        rows.append(("Checkpoint", f"{size / 1e6:.2f} MB, {beside}"))
        commands.append(["lightning-kit", "inspect", _short(checkpoint)])
    rows.append(("Outputs", _short(output)))

    tables = [Path(each.log_dir, "metrics.csv") for each in trainer.loggers if isinstance(each, CSVLogger)]
    if tables and tables[0].exists() and "grad_norm/" in tables[0].read_text(encoding="utf-8"):
        commands.append(["lightning-kit", "plot", _short(tables[0].parent)])
    commands.append(["python", sys.argv[0], "--multirun", "optimizer.lr=3e-4,3e-3"])

    width = max(len(label) for label, _ in rows) + 2
    print("", *(f"{label:<{width}}{text}" for label, text in rows), "\nTry next:", sep="\n")
    print(*(f"  {shlex.join(command)}" for command in commands), sep="\n", flush=True)


def _score(key, value):
    name = key.removeprefix("test/")
    return f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:.4f}"


def _short(path):
    """The path as seen from where the command was typed."""
    path, start = Path(path), HydraConfig.get().runtime.cwd
    return str(path.relative_to(start) if path.is_relative_to(start) else path)
