"""`last-finite.ckpt`: saves of weights that went to NaN or inf must not cost a run its last good file.

A healthy save is only noted. A bad one comes after the copy of the last good file, and names that. A save of
weights that have exploded is a bad one too, though nothing refuses its file.
"""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import xxhash

from lightning_kit.checkpoint.formats import folder_format
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import (
    RESUME_RESTORES_RATE,
    Checkpoint,
    ExplodedSection,
    NonfiniteSection,
    Sections,
    describe_mark,
)
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import (
    PathLike,
    absolute,
    folder_of,
    is_local,
    locate,
    names_in,
    real_path,
    way_to,
)
from lightning_kit.nonfinite.check import FiniteCheck, Growth, entries_of
from lightning_kit.nonfinite.good_files import COPY_NAME, FiniteFile, GoodFiles
from lightning_kit.run_storage import Storage, storage_of
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.lightning import among, private
from lightning_kit.trainer.ranks import on_rank_zero
from lightning_kit.trainer.wrapping import Original, Wrappers


class Verdict(NamedTuple):
    """On one save."""

    path: str
    file: FiniteFile | None = None  # None unless its weights are known to be finite
    mark: NonfiniteSection | None = None
    good: str | None = None  # for a bad save, the file to go back to
    may_write: bool = True


class LastFinite:
    """Follows the health of a Trainer's saves. All ranks know the same, and rank zero copies."""

    def __init__(self, trainer: pl.Trainer, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self._wrappers = wrappers
        self.good_files = GoodFiles(trainer)
        self._growth = Growth()
        self._first_mark: NonfiniteSection | None = None  # until the weights recover
        self._is_failing = False  # whether the latest save was a bad one
        self._unchecked: str | None = None  # the file resumed from, until its weights have been looked at

    @property
    def _check(self) -> FiniteCheck:
        return attached(self._trainer.lightning_module, FiniteCheck)

    def review(self, checkpoint: Checkpoint, sections: Sections, path: str) -> None:
        """Note the file that the Trainer is about to load, and warn if it is marked."""
        mark = sections.nonfinite
        link = mark or sections.exploded
        good = named_by(link, path) if link else real_path(path)
        if not trainer_backend(self._trainer).why_unsupported:
            self._check.before_load(self._trainer, mark)
        if self._trainer.state.fn == "fit":
            own = FiniteFile.of(checkpoint)
            found = {}
            if good:
                found[good] = own._replace(step=link.last_finite_step or 0) if link else own
            if good and sections.exploded:
                found[real_path(path)] = own._replace(has_exploded=True)
            self.good_files.go_back_to(own.step, found)
            self._first_mark = mark
            self._unchecked = None if mark else real_path(path)
            self._growth = Growth(sections.exploded.sizes if sections.exploded else None)
        if mark:
            warn(f"{path} is marked: it has {describe_mark(mark)}. {_advice(self._trainer, good)}")

    def begin_training(self) -> None:
        """Note the weights before a run's first batch."""
        resumed = self._unchecked
        self._unchecked = None
        dead = [] if trainer_backend(self._trainer).why_unsupported else self._check.record(self._trainer)
        if resumed and dead:  # Lightning alone writes no mark.
            self.good_files.note(resumed, None)
            warn(
                f"{resumed} has NaN in {first_names(dead)}. Resume from an earlier checkpoint. "
                f"{RESUME_RESTORES_RATE}"
            )
        elif resumed:
            self._growth.resume(self._trainer.global_step, self._check.sizes)

    def before_write(self, storage: Storage, checkpoint: Checkpoint, filepath: PathLike) -> Verdict:
        """Check the weights. If they are bad, copy the last good file, and say so in the checkpoint."""
        path = _replaced_by_a_save(filepath)
        self._is_failing = False
        if storage.backend.why_unsupported:
            return Verdict(path)
        if self._unchecked:  # A resumed fit may save before its first batch.
            self.begin_training()
        ours = checkpoint[KEY]
        mark = self._check.check(self._trainer, entries_of(*storage.weights_to_write(checkpoint)))
        if constant := self._check.constant_nan():
            ours["constant_nan"] = constant
        file = FiniteFile.of(checkpoint)
        if not mark and not self._has_exploded(file.step):
            return Verdict(path, file)

        self._is_failing = True
        self._wrappers.add(self._trainer.strategy, "remove_checkpoint", self._remove)
        may_write = self.good_files.secure_together(storage, path)
        good, link = on_rank_zero(self._trainer, partial(self._way_back, path))
        if not mark:
            ours["exploded"] = {"sizes": self._growth.exploded, **link}
            return Verdict(path, file._replace(has_exploded=True), None, good, may_write)
        ours["nonfinite"] = {**mark.model_dump(), "step": (self._first_mark or mark).step, **link}
        return Verdict(path, None, mark, good, may_write)

    def after_write(self, verdict: Verdict, checkpoint: Checkpoint) -> None:
        if verdict.may_write:
            self.good_files.note(verdict.path, verdict.file)
        if verdict.mark and not self._first_mark:
            self._first_mark = verdict.mark
            found = describe_mark(verdict.mark)
            advice = _advice(self._trainer, verdict.good)
            warn(f"The weights are no longer finite: they have {found}. {advice}")
        if self._is_failing or not verdict.file:
            return
        # A weights-only file has one set of weights, and the others may still be bad.
        if verdict.file.can_resume or "averages" not in checkpoint[KEY]:
            self._first_mark = None
            self._check.broken = set()

    def _has_exploded(self, step: int) -> bool:
        had_exploded = bool(self._growth.exploded)
        has_exploded = self._growth.note(step, self._check.sizes)
        if had_exploded and not has_exploded:
            self.good_files.keep_copies()  # The recovery is a guess, so the copy from before it must stay.
        return has_exploded

    def _way_back(self, path: str) -> tuple[str | None, dict[str, Any]]:
        """The good file for a bad one, and the entries that name it, if a relative path leads there."""
        newest = self.good_files.newest
        good = (
            newest(run_folder_of(self._trainer, path), to_resume=True) or newest(to_resume=True) or newest()
        )
        if not good or not (folder_of(good) == folder_of(path) or (is_local(good) and is_local(path))):
            return good, {}
        return good, {
            "last_finite": way_to(good, folder_of(path)),
            "last_finite_step": self.good_files.step_of(good),
            "last_finite_digest": end_digest(good),
        }

    def _remove(self, original: Original, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        """A `ModelCheckpoint` removes its previous file right after a save."""
        is_at_risk = self._is_failing and self._trainer.is_global_zero
        if not is_at_risk or self.good_files.secure(storage_of(self._trainer), _replaced_by_a_save(filepath)):
            original(filepath, *args, **kwargs)


def _advice(trainer: pl.Trainer, good: str | None) -> str:
    if good:
        return f"The last good checkpoint is {good}."
    if among(private(trainer, "callbacks"), "DivergenceGuard"):
        return "No finite checkpoint is known. Start the run again, and save more often."
    return (
        "No finite checkpoint is known. Start the run again with DivergenceGuard, which skips a bad step and "
        "names its cause."
    )


def _replaced_by_a_save(path: PathLike) -> str:
    """As `real_path`, but a save replaces a link that a load would follow."""
    if not is_local(path):
        return real_path(path)
    local = Path(absolute(path))
    return (local.parent.resolve() / local.name).as_posix()


def named_by(link: NonfiniteSection | ExplodedSection, path: str) -> str | None:
    """The good file of a bad one. A later run may have given it a version number, and taken its name."""
    if not link.last_finite:
        return None
    folder = folder_of(path)
    candidates = []
    # A checkpoint may come from anyone, so it never sends us to a URL that the user has not named.
    if is_local(path):
        named = os.path.normpath(f"{folder_of(real_path(path))}/{link.last_finite}").replace(os.sep, "/")
        if (os.path.isfile(named) or os.path.isdir(named)) and "::" not in named:
            folder = os.path.dirname(named)
            candidates.append(named)
    candidates += [f"{folder}/{name}" for name in sorted(names_in(folder)) if COPY_NAME.fullmatch(name)]
    return next((each for each in candidates if end_digest(each) == link.last_finite_digest), None)


def end_digest(path: str) -> str | None:
    """Of a file's end, where a zip lists its records' checksums."""
    with suppress(OSError, ValueError, CheckpointError):
        folder = folder_format(path)  # The file with Lightning's entries stands for it.
        filesystem, inner = locate(folder.entries_file(path) if folder else path)
        return xxhash.xxh3_64_hexdigest(filesystem.tail(inner, 4096))
    return None
