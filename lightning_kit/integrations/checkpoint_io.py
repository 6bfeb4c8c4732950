"""Where and how a Trainer writes its checkpoints."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_kit.files.checkpoint import write_checkpoint
from lightning_kit.files.storage import PathLike, absolute, folder_of, is_local, make_folder
from lightning_kit.integrations.lightning import is_a, namespace


def stock_io(trainer: pl.Trainer) -> Any:
    """The TorchCheckpointIO, also from inside the asynchronous wrapper. None for a user's own plugin."""
    plugin: Any = trainer.strategy.checkpoint_io
    while is_a(plugin, "_WrappingCheckpointIO") and hasattr(plugin, "checkpoint_io"):
        plugin = plugin.checkpoint_io
    return plugin if type(plugin) is namespace(trainer).plugins.TorchCheckpointIO else None


def home_of(trainer: pl.Trainer, path: PathLike) -> str:
    """The folder for a checkpoint's base: its own, unless a `filename` with "{val/loss}" made that one."""
    for saver in trainer.checkpoint_callbacks:
        folder, template = getattr(saver, "dirpath", None), getattr(saver, "filename", None) or ""
        if folder and "/" in template and is_local(path) and Path(absolute(path)).is_relative_to(folder):
            return absolute(folder)
    return folder_of(path)


def make_writes_atomic(trainer: pl.Trainer) -> None:
    if plugin := stock_io(trainer):
        plugin.save_checkpoint = _save_atomically


def _save_atomically(checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
    if storage_options is not None:
        raise TypeError("storage_options needs a CheckpointIO of your own; the stock one does not take them.")
    make_folder(folder_of(path))
    write_checkpoint(checkpoint, path)
