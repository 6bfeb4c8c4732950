"""The folder for what a run's checkpoints share: the base file, and the last good copy."""

from pathlib import Path
from typing import TYPE_CHECKING

from lightning_kit.io.storage import PathLike, absolute, folder_of, is_local

if TYPE_CHECKING:
    import pytorch_lightning as pl


def run_folder_of(trainer: "pl.Trainer", path: PathLike) -> str:
    """A checkpoint's own folder, unless a `filename` with "{val/loss}" made that one."""
    for saver in trainer.checkpoint_callbacks:
        folder, template = getattr(saver, "dirpath", None), getattr(saver, "filename", None) or ""
        if folder and "/" in template and is_local(path) and Path(absolute(path)).is_relative_to(folder):
            return absolute(folder)
    return folder_of(path)
