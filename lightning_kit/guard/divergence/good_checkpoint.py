"""The last checkpoint from before a rise of the loss. The saves during the rise would replace it."""

import math
import posixpath
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import pytorch_lightning as pl

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import DivergenceSection
from lightning_kit.core.messages import warn
from lightning_kit.errors import CheckpointError
from lightning_kit.io.storage import discard, kind_of, real_path
from lightning_kit.nonfinite.good_files import FiniteFile, GoodFiles
from lightning_kit.pipeline.run import last_finite, run_of
from lightning_kit.pipeline.snapshot_folder import checkpoint_folder
from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.ranks import on_rank_zero

_STEM = "before-divergence"


class GoodCopy:
    """`before-divergence.ckpt`, for the rise that is under way. All ranks must make the same calls."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._path: str | None = None
        self.step: int | None = None  # that of the copy
        self._is_kept = False

    def make(self, trainer: pl.Trainer, last_good_step: float) -> None:
        if self._path is None and (copied := on_rank_zero(trainer, partial(_copy, trainer, last_good_step))):
            path, file, is_earlier_copy = copied
            self._take(trainer, path, file)
            self._is_kept |= is_earlier_copy

    def keep(self) -> None:
        """The rise was a divergence."""
        self._is_kept = True

    def end_rise(self, trainer: pl.Trainer) -> None:
        """A rise that passed by itself leaves no file behind."""
        if self._path and not self._is_kept:
            _good_files(trainer).note(self._path, None)
            if trainer.is_global_zero:
                discard(self._path)
        self.forget()

    def link(self) -> dict[str, Any]:
        """For a checkpoint. It gets no path, which may be private, and may move."""
        return {"good_file": posixpath.basename(self._path), "good_step": self.step} if self._path else {}

    def follow_link(self, trainer: pl.Trainer, section: DivergenceSection, resumed: str) -> None:
        self.forget()
        if section.good_file is None:
            return
        folder = run_folder_of(trainer, resumed)
        path = real_path(posixpath.join(folder, posixpath.basename(section.good_file)))
        with suppress(CheckpointError, FileNotFoundError):
            file = FiniteFile.of(CheckpointReader(path, trusted=False, read_tensors=False).checkpoint)
            if file.step == section.good_step:
                self._take(trainer, path, file)
                self.keep()

    def _take(self, trainer: pl.Trainer, path: str, file: FiniteFile) -> None:
        _good_files(trainer).note(path, file)
        self._path = path
        self.step = file.step


def way_back(trainer: pl.Trainer, last_good_step: float = math.inf) -> str:
    if path := last_finite(trainer, last_good_step):
        return f"The last good checkpoint is {path}. Mend the cause, and resume from there."
    if path := last_finite(trainer):
        return f"The last checkpoint, {path}, has the diverged weights, and no earlier one is left."
    return "The run has no checkpoint yet to go back to."


def forget_later_files(trainer: pl.Trainer, last_good_step: int) -> None:
    """After a rollback they belong to a future that the run has left."""
    _good_files(trainer).go_back_to(last_good_step, {})


def save_rolled_back(trainer: pl.Trainer) -> str:
    """All ranks must call it."""
    path = on_rank_zero(trainer, partial(_free_path, checkpoint_folder(trainer), "rolled-back"))
    trainer.save_checkpoint(path, weights_only=False)
    storage_of(trainer).wait_for_writes()
    return path


def _good_files(trainer: pl.Trainer) -> GoodFiles:
    return run_of(trainer).last_finite.good_files


def _copy(trainer: pl.Trainer, last_good_step: float) -> tuple[str, FiniteFile, bool] | None:
    """The copy, and whether an earlier divergence has made it."""
    storage = storage_of(trainer)
    storage.wait_for_writes()
    files = _good_files(trainer)
    resumable = files.newest(to_resume=True, max_step=last_good_step)
    source = resumable or files.newest(max_step=last_good_step)
    if source is None:
        return None
    file = FiniteFile(files.step_of(source), can_resume=resumable is not None)
    if posixpath.basename(source).startswith(_STEM):
        return source, file, True
    try:
        target = _free_path(run_folder_of(trainer, source), _STEM)
        storage.copy(source, target)
    except Exception as error:  # Each kind of server has its own errors, and none may end the run.
        warn(f"DivergenceGuard could not copy {source}, the last checkpoint before the loss rose: {error}")
        return None
    return target, file, False


def _free_path(folder: str, stem: str) -> str:
    paths = (f"{folder}/{stem}{f'-v{number}' if number else ''}.ckpt" for number in count())
    return next(path for path in paths if not kind_of(path))
