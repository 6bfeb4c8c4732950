"""Where a run's post-hoc snapshots go by default: beside its first checkpoints, for all of its life."""

import posixpath

import pytorch_lightning as pl

from lightning_kit.core.messages import warn
from lightning_kit.ema.schedule import Progress
from lightning_kit.ema.snapshots import all_snapshots
from lightning_kit.io.storage import absolute, folder_of, follow
from lightning_kit.trainer.lightning import among
from lightning_kit.trainer.log import KitLogger

log = KitLogger(__name__)

_NAME = "posthoc"


def checkpoint_folder(trainer: pl.Trainer) -> str:
    """That of the first `ModelCheckpoint`, or else the logger's. All ranks must ask."""
    savers = among(trainer.checkpoint_callbacks, "ModelCheckpoint")
    folder = savers[0].dirpath if savers else trainer.log_dir
    return absolute(folder or trainer.default_root_dir)


def snapshot_folder(trainer: pl.Trainer, checkpoints: str, progress: Progress) -> str:
    """A logger gives a resumed run a new folder, but a reconstruction needs all its snapshots in one."""
    folder = posixpath.join(checkpoints, _NAME)
    if progress.snapshots:
        homes = [checkpoints, folder_of(trainer.ckpt_path)] if trainer.ckpt_path else [checkpoints]
        known = [follow(way, home) for way in (*progress.folders, _NAME) for home in homes]
        # A file that records no folder is from a run that wrote here.
        known.append(posixpath.join(absolute(trainer.default_root_dir), _NAME))
        for place in dict.fromkeys(filter(None, known)):
            if not set(progress.snapshots).isdisjoint(all_snapshots(place)):
                return place
        warn(
            f"The run's earlier snapshots, up to {progress.snapshots[-1]}, were not found. Move them to "
            f"{folder}, where the next ones go."
        )
    log.info(f"Post-hoc snapshots go to {folder}.")
    return folder
