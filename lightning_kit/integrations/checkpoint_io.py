"""Lightning's CheckpointIO plugin: whether it is the stock one, and making its writes atomic."""

from typing import Any

import pytorch_lightning as pl

from lightning_kit.files.checkpoint import write_checkpoint
from lightning_kit.files.storage import folder_of, make_folder
from lightning_kit.integrations.lightning import is_a, namespace


def stock_io(trainer: pl.Trainer) -> Any:
    """The TorchCheckpointIO, also from inside the asynchronous wrapper. None for a user's own plugin."""
    plugin: Any = trainer.strategy.checkpoint_io
    while is_a(plugin, "_WrappingCheckpointIO") and hasattr(plugin, "checkpoint_io"):
        plugin = plugin.checkpoint_io
    return plugin if type(plugin) is namespace(trainer).plugins.TorchCheckpointIO else None


def make_writes_atomic(trainer: pl.Trainer) -> None:
    if plugin := stock_io(trainer):
        plugin.save_checkpoint = _save_atomically


def _save_atomically(checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
    if storage_options is not None:
        raise TypeError("storage_options needs a CheckpointIO of your own; the stock one does not take them.")
    make_folder(folder_of(path))
    write_checkpoint(checkpoint, path)
