"""The finite files of a Trainer, and the one rule that keeps them.

Before a bad save replaces or removes a path, the best files of its folder are copied. If the path holds good
weights and a copy fails, it is left as it is.
"""

import math
import os
import re
from contextlib import suppress
from itertools import count
from typing import NamedTuple, Self

import pytorch_lightning as pl

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import RESUME_RESTORES_RATE, Checkpoint
from lightning_kit.checkpoint.summary import divergence_marks
from lightning_kit.core.messages import warn
from lightning_kit.errors import CheckpointError
from lightning_kit.io.storage import folder_of, kind_of
from lightning_kit.nonfinite.mark import mark_of
from lightning_kit.run_storage import Storage
from lightning_kit.trainer.ranks import on_rank_zero

COPY_NAME = re.compile(r"last-finite(-weights)?(-v\d+)?\.ckpt")


class FiniteFile(NamedTuple):
    step: int
    can_resume: bool
    has_exploded: bool = False
    is_suspect: bool = False  # from within a rise of the loss, or from after a divergence

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        # An engine takes the optimizers' states out.
        can_resume = "optimizer_states" in checkpoint or "lr_schedulers" in checkpoint
        return cls(
            checkpoint.get("global_step", 0), can_resume, is_suspect=bool(divergence_marks(checkpoint))
        )


class GoodFiles:
    """Those that this Trainer wrote or resumed from. Any other file is an earlier process's."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._files: dict[str, FiniteFile] = {}  # Of equal files, the later entry counts.
        self._replaceable: set[str] = set()  # the copies that a later one may replace

    def note(self, path: str, file: FiniteFile | None) -> None:
        """The path now holds this file, or with None, weights that are not finite."""
        self._files.pop(path, None)
        self._replaceable.discard(path)
        if file:
            self._files[path] = file

    def go_back_to(self, step: int, found: dict[str, FiniteFile]) -> None:
        """At a resume. What lies beyond its step now counts as an earlier process's."""
        self._files = {path: file for path, file in self._files.items() if file.step <= step} | found

    def keep_copies(self) -> None:
        """The copies so far make way for later ones, as an earlier process's do."""
        self._replaceable.clear()

    def file_at(self, path: str) -> FiniteFile:
        return self._files[path]

    def step_of(self, path: str) -> int:
        return self._files[path].step

    def newest(
        self,
        folder: str | None = None,
        *,
        to_resume: bool = False,
        max_step: float = math.inf,
        or_suspect: bool = True,
    ) -> str | None:
        """The newest good file that is still there. Wait for the storage's writes first."""
        for path in sorted(self._files, key=self._files.__getitem__)[::-1]:
            file = self._files[path]
            if file.has_exploded or file.step > max_step or (to_resume and not file.can_resume):
                continue
            if file.is_suspect and not or_suspect:
                continue
            # A link may have taken its place.
            if (
                folder in (None, run_folder_of(self._trainer, path))
                and kind_of(path)
                and not os.path.islink(path)
            ):
                return path
        return None

    def secure_together(self, storage: Storage, path: str) -> bool:
        """As `secure`, on every rank. All of them learn of the copies."""
        may_replace, self._files = on_rank_zero(
            self._trainer, lambda: (self.secure(storage, path), self._files)
        )
        return may_replace

    def secure(self, storage: Storage, path: str) -> bool:
        """Apply the rule, on rank zero. Return whether the path may now be replaced or removed."""
        storage.wait_for_writes()
        folder = run_folder_of(self._trainer, path)
        newest = self.newest(folder)
        resumable = self.newest(folder, to_resume=True)
        if path in self._files:
            is_ahead = False
            is_precious = not self._files[path].has_exploded
        else:  # An earlier process may have got further than this one.
            is_ahead = is_precious = _finite_step(path) > (self._files[newest].step if newest else -1)
        try:
            if newest:
                self._copy(storage, resumable or newest, f"{folder}/last-finite.ckpt")
            if newest and resumable not in (None, newest):
                self._copy(storage, newest, f"{folder}/last-finite-weights.ckpt")
            if is_ahead:
                storage.copy(path, _free_name(folder))
        except Exception as error:  # Each kind of server has its own errors, and none may end the run.
            if is_precious:
                warn(
                    f"{path} is left as it is: its weights are finite, and no copy could be made ({error}). "
                    f"Resume from that file. {RESUME_RESTORES_RATE}"
                )
                return False
        return True

    def _copy(self, storage: Storage, source: str, target: str) -> None:
        if source == target:
            return
        if target not in self._replaceable and kind_of(target):
            storage.copy(target, _free_name(folder_of(target)))
        self._replaceable.add(target)
        self._files.pop(target, None)
        storage.copy(source, target)
        self._files[target] = self._files[source]


def _finite_step(path: str) -> int:
    """The step of a file that this Trainer does not know, or -1 unless it can be read and is finite."""
    with suppress(CheckpointError, FileNotFoundError):
        reader = CheckpointReader(path, trusted=False, read_tensors=False)
        if not reader.sections.nonfinite and not mark_of(CheckpointReader(path, trusted=False)):
            return FiniteFile.of(reader.checkpoint).step
    return -1


def _free_name(folder: str) -> str:
    paths = (f"{folder}/last-finite{f'-v{number}' if number else ''}.ckpt" for number in count())
    return next(path for path in paths if not kind_of(path))
