"""What train.py prints."""

import logging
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
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # A run that continues.
    rank_zero_module.log.addFilter(_is_no_advertisement)
    for client in ("httpx", "httpx2"):  # Each request to the Hugging Face Hub.
        logging.getLogger(client).setLevel(logging.WARNING)


def _is_no_advertisement(record):
    return "Tip:" not in record.getMessage()


def print_summary(trainer, config, validation, scores, notes):
    """Print the scores, the experiment's notes, the files of this run, and what can be done with them."""
    job = HydraConfig.get()
    output = Path(job.runtime.output_dir)
    rows, commands = [("Validation", _scores(validation))], []
    for weights, metrics in scores.items():
        kind = "training" if weights == "training" else f"averaged ({weights})"
        rows.append((f"Test, {kind} weights", _scores(metrics)))
    rows += [(label, _short(note) if isinstance(note, Path) else note) for label, note in notes.items()]

    best = trainer.checkpoint_callback
    if best and best.best_model_score is not None and not config.evaluate:
        rows.append((f"Best {best.monitor}", f"{best.best_model_score:.4f}, {_short(best.best_model_path)}"))
    checkpoint = Path(config.evaluate or output / "checkpoints/last.ckpt")
    if checkpoint.is_file():
        size, omitted = checkpoint.stat().st_size, read_metadata(checkpoint)["base_size"]
        beside = f"instead of {(size + omitted) / 1e6:.2f} MB" if omitted else "with nothing left out"
        rows.append(("Checkpoint", f"{size / 1e6:.2f} MB, {beside}"))
        commands.append(["lightning-kit", "inspect", _short(checkpoint)])
    rows.append(("Outputs", _short(output)))

    tables = [Path(each.log_dir, "metrics.csv") for each in trainer.loggers if isinstance(each, CSVLogger)]
    if tables and tables[0].exists() and "grad_norm/" in tables[0].read_text(encoding="utf-8"):
        commands.append(["lightning-kit", "plot", _short(tables[0].parent)])
    experiment = [each for each in job.overrides.task if each.startswith("experiment=")]
    commands.append(["python", sys.argv[0], "--multirun", *experiment, "optimizer.lr=3e-4,3e-3"])

    width = max(len(label) for label, _ in rows) + 2
    print("", *(f"{label:<{width}}{text}" for label, text in rows), "\nTry next:", sep="\n")
    print(*(f"  {shlex.join(command)}" for command in commands), sep="\n", flush=True)


def _scores(metrics):
    named = {key.partition("/")[2] or key: value for key, value in metrics.items()}
    return ", ".join(
        f"{name} {value:{'.2%' if name == 'accuracy' else '.4f'}}" for name, value in named.items()
    )


def _short(path):
    """The path as seen from where the command was typed."""
    path, start = Path(path), HydraConfig.get().runtime.cwd
    return str(path.relative_to(start) if path.is_relative_to(start) else path)
