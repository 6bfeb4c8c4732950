"""The last checkpoint from before a rise of the loss. The saves during the rise would replace it."""

import posixpath
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import pytorch_lightning as pl

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import RESUME_RESTORES_RATE, DivergenceSection
from lightning_kit.core.messages import warn
from lightning_kit.errors import CheckpointError
from lightning_kit.guard.divergence.loss_curve import LossCurve
from lightning_kit.io.storage import discard, folder_of, kind_of, real_path
from lightning_kit.nonfinite.good_files import FiniteFile, GoodFiles
from lightning_kit.nonfinite.last_finite import end_digest
from lightning_kit.pipeline.run import last_finite, run_of
from lightning_kit.pipeline.snapshot_folder import checkpoint_folder
from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.ranks import on_rank_zero

_STEM = "before-divergence"
MEND_AND_RESUME = f"Mend the cause, and resume from there. {RESUME_RESTORES_RATE}"


class GoodCopy:
    """The run's one `before-divergence.ckpt`. All ranks must make the same calls.

    A later rise replaces it with a later good file. It stays once any rise has been a divergence, or
    training has ended high in one.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._path: str | None = None
        self.step: int | None = None  # that of the copy
        self._digest: str | None = None  # None for a file that this run did not make
        self._is_kept = False
        self._is_settled = False  # whether the rise that is under way needs no further copy

    def make(self, trainer: pl.Trainer, curve: LossCurve) -> None:
        """Call during a suspect rise. A save in its faint beginning may have cost the file from before."""
        if self._is_settled:
            return
        if copied := on_rank_zero(trainer, partial(self._copy, trainer, curve)):
            if self._path not in (None, copied[0]):
                self._is_kept = False
            self._take(trainer, *copied)
            self._is_settled = True

    def keep(self) -> None:
        """The rise was a divergence, or training has ended high in it."""
        self._is_kept = True

    def end_rise(self, trainer: pl.Trainer) -> None:
        """A rise that passed by itself leaves no file behind."""
        self._is_settled = False
        if self._path and self._is_kept:
            return
        if self._path and self._digest:
            _good_files(trainer).note(self._path, None)
            if trainer.is_global_zero and self._is_ours():
                discard(self._path)
        self.forget()

    def end_training(self, trainer: pl.Trainer) -> None:
        """No step is left that could confirm a rise, so the saves that follow make no copy either."""
        self.end_rise(trainer)
        self._is_settled = True

    def way_back(self, trainer: pl.Trainer, last_good_step: float, suspect_since: int | None) -> str:
        if path := self._file_to_name(trainer, last_good_step):
            return f"The last good checkpoint is {path}. {MEND_AND_RESUME}"
        if suspect_since is not None and (path := self._file_to_name(trainer, suspect_since)):
            return (
                f"No checkpoint from before the rise is left, but {path} is from before it stood out from "
                f"the noise. {MEND_AND_RESUME}"
            )
        if path := last_finite(trainer):
            return f"The last checkpoint, {path}, has the diverged weights, and no earlier one is left."
        return "The run has no checkpoint yet to go back to."

    def link(self) -> dict[str, Any]:
        """For a checkpoint. It gets no path, which may be private, and may move."""
        if self._path is None:
            return {}
        return {
            "good_file": posixpath.basename(self._path),
            "good_step": self.step,
            "good_digest": self._digest,
            "good_is_kept": self._is_kept,
        }

    def follow_link(self, trainer: pl.Trainer, section: DivergenceSection, resumed: str) -> None:
        self.forget()
        if section.good_file is None:
            return
        folder = run_folder_of(trainer, resumed)
        path = real_path(posixpath.join(folder, posixpath.basename(section.good_file)))
        with suppress(CheckpointError, FileNotFoundError):
            file = FiniteFile.of(CheckpointReader(path, trusted=False, read_tensors=False).checkpoint)
            if file.step == section.good_step and section.good_digest in (None, end_digest(path)):
                self._take(trainer, path, file, section.good_digest)
                self._is_kept = section.good_is_kept

    def _file_to_name(self, trainer: pl.Trainer, max_step: float) -> str | None:
        """Of the good files of one step, the copy is the one that no later save replaces."""
        path = _last_good(trainer, max_step)
        if path and self._path and _good_files(trainer).step_of(path) == self.step and kind_of(self._path):
            return self._path
        return path

    def _take(self, trainer: pl.Trainer, path: str, file: FiniteFile, digest: str | None) -> None:
        _good_files(trainer).note(path, file)
        self._path = path
        self.step = file.step
        self._digest = digest

    def _is_ours(self) -> bool:
        """Another run or the user may have put a file in its place, and a checkpoint may name any file."""
        if not (self._path and self._digest and _is_copy(self._path)):
            return False
        return end_digest(self._path) == self._digest

    def _copy(self, trainer: pl.Trainer, curve: LossCurve) -> tuple[str, FiniteFile, str | None] | None:
        storage = storage_of(trainer)
        steps = curve.last_good_step, curve.suspect_since or 0
        found = (_last_good(trainer, step, to_resume=full) for step in steps for full in (True, False))
        source = next(filter(None, found), None)
        if source is None:
            return None
        file = _good_files(trainer).file_at(source)
        if _is_copy(source):
            return source, file, self._digest if source == self._path else None
        folder = run_folder_of(trainer, source)
        try:
            own = self._path if self._path and folder_of(self._path) == folder and self._is_ours() else None
            target = own or _free_path(folder, _STEM)
            storage.copy(source, target)
            return target, file, end_digest(target)
        except Exception as error:  # Each kind of server has its own errors, and none may end the run.
            warn(
                f"DivergenceGuard could not copy {source}, the last checkpoint before the loss rose: "
                f"{error}. Copy it yourself, if it is still there."
            )
            return None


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


def _last_good(trainer: pl.Trainer, max_step: float, *, to_resume: bool = False) -> str | None:
    """A file from within an earlier rise counts only if there is no other."""
    storage_of(trainer).wait_for_writes()
    newest = partial(_good_files(trainer).newest, to_resume=to_resume, max_step=max_step)
    return newest(or_suspect=False) or newest()


def _is_copy(path: str) -> bool:
    return posixpath.basename(path).startswith(_STEM)


def _free_path(folder: str, stem: str) -> str:
    paths = (f"{folder}/{stem}{f'-v{number}' if number else ''}.ckpt" for number in count())
    return next(path for path in paths if not kind_of(path))
