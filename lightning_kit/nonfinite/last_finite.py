"""`last-finite.ckpt`: saves of weights that went to NaN or inf must not cost a run its last good file.

A healthy save is only noted. The copy is made when a bad one comes, before it replaces or removes anything.
A save of weights that have exploded is a bad one too, though nothing refuses its file.
"""

import math
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import xxhash

from lightning_kit.checkpoint.formats import local_checkpoint, set_aside
from lightning_kit.checkpoint.formats.dcp_folder import META_FILE
from lightning_kit.checkpoint.formats.zero_folder import LATEST_FILE
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import (
    AveragesSection,
    Checkpoint,
    ExplodedSection,
    NonfiniteSection,
    describe_mark,
    sections_of,
)
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.errors import CheckpointError
from lightning_kit.io.formats import KEY
from lightning_kit.io.storage import (
    PathLike,
    absolute,
    copy_file,
    discard,
    folder_of,
    is_local,
    kind_of,
    locate,
    make_folder,
    names_in,
    old_name,
    way_to,
)
from lightning_kit.nonfinite.check import FiniteCheck, entries_in_parts
from lightning_kit.nonfinite.growth import Growth
from lightning_kit.nonfinite.mark import entries_of, mark_of, refuse_nonfinite
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.lightning import is_a, private
from lightning_kit.trainer.ranks import failing_together, on_rank_zero
from lightning_kit.trainer.wrapping import Original

COPY_NAME = re.compile(r"last-finite(-weights)?(-v\d+)?\.ckpt")
_ENTRIES = (f"/{META_FILE}", "_model_states.pt")  # the second is DeepSpeed's


class _File(NamedTuple):
    step: int
    can_resume: bool


class _Kept(NamedTuple):
    may_replace: bool  # False if the path holds a good file, of which no copy could be made
    good: str | None
    link: dict[str, Any]  # the entries by which the bad file names the good one


def last_finite(trainer: pl.Trainer, max_step: float = math.inf) -> str | None:
    """The newest existing good checkpoint that this Trainer wrote or resumed from."""
    return keeper.newest(max_step=max_step) if (keeper := _keeper(trainer)) else None


def before_training(trainer: pl.Trainer) -> None:
    if keeper := _keeper(trainer):
        keeper.start()


def _keeper(trainer: pl.Trainer) -> "LastFinite | None":
    pipeline = vars(trainer.strategy).get("_lightning_kit")
    return pipeline.finite if pipeline and pipeline.trainer is trainer else None


class LastFinite:
    """Knows a Trainer's good files. All ranks know the same, and rank zero copies."""

    def __init__(self, trainer: pl.Trainer, wrap: Callable[[object, str, Callable[..., Any]], None]) -> None:
        self._trainer, self._wrap = trainer, wrap
        self._files: dict[str, _File] = {}  # Of equal files, the later entry counts.
        self._copies: set[str] = set()
        self._growth = Growth()
        self._exploded: set[str] = set()  # the files that hold such weights
        self._mark: NonfiniteSection | None = None  # that of the first bad save, until the weights recover
        self._was_bad = False  # the latest save
        self._resumed: str | None = None
        self.has_started = False  # whether this run has begun to train

    @property
    def _check(self) -> FiniteCheck:
        return attached(self._trainer.lightning_module, FiniteCheck)

    def newest(
        self, folder: str | None = None, *, to_resume: bool = False, max_step: float = math.inf
    ) -> str | None:
        _finish_writes(self._trainer)
        for path, file in sorted(self._files.items(), key=itemgetter(1))[::-1]:
            is_wanted = folder in (None, run_folder_of(self._trainer, path)) and file.can_resume >= to_resume
            # A link may have taken its place.
            if is_wanted and file.step <= max_step and kind_of(path) and not os.path.islink(path):
                return path
        return None

    def start(self) -> None:
        """Note the weights before a run's first batch."""
        if self.has_started:
            return
        self.has_started, resumed, self._resumed = True, self._resumed, None
        dead = [] if trainer_backend(self._trainer).why_unsupported else self._check.record(self._trainer)
        if dead and resumed:  # Lightning alone writes no mark.
            self._files.pop(resumed, None)
            warn(f"{resumed} has NaN in {first_names(dead)}. Resume from an earlier checkpoint.")
        elif resumed:
            self._growth.resume(self._trainer.global_step, self._check.sizes)

    def review(self, checkpoint: Checkpoint, path: str) -> None:
        """Note the file that the Trainer loads, and refuse it or warn if it is marked."""
        sections = sections_of(checkpoint, path)
        mark, link = sections.nonfinite, sections.nonfinite or sections.exploded
        good = named_by(link, path) if link else _resolved(path)
        if mark and self._trainer.state.fn == "fit":
            refuse_nonfinite(mark, path, good, self._trainer.lightning_module)
        if not trainer_backend(self._trainer).why_unsupported:
            self._check.before_load(self._trainer, mark)
        if self._trainer.state.fn == "fit":
            own = _describe(checkpoint)
            self._files = {other: file for other, file in self._files.items() if file.step <= own.step}
            if good:
                self._files[good] = own._replace(step=link.last_finite_step or 0) if link else own
            self._mark, self._resumed = mark, None if mark else _resolved(path)
            self._growth = Growth(sections.exploded.sizes if sections.exploded else None)
            if sections.exploded and good:
                self._exploded.add(_resolved(path))
        if mark:
            warn(f"{path} is marked: it has {describe_mark(mark)}. {_advice(good)}")

    def write(self, checkpoint: Checkpoint, filepath: PathLike, write: Callable[[], None]) -> None:
        """Write the checkpoint. A bad one is marked, and comes after the copy of the last good one."""
        path = _resolved(filepath, follow_link=False)
        if self._resumed:  # A resumed fit may save before its first batch.
            self.start()
        self._was_bad = False
        if trainer_backend(self._trainer).why_unsupported:
            self._replace(path, write)
            return
        mark = self._find_nonfinite(checkpoint)
        if mark:
            self._write_nonfinite(checkpoint, path, write, mark)
        elif self._has_exploded(checkpoint):
            self._write_exploded(checkpoint, path, write)
        else:
            self._write_good(checkpoint, path, write)

    def _find_nonfinite(self, checkpoint: Checkpoint) -> NonfiniteSection | None:
        trainer, ours = self._trainer, checkpoint[KEY]
        backend = trainer_backend(trainer)
        averages = AveragesSection.model_construct(**ours["averages"]) if "averages" in ours else None
        entries = {}
        if backend.has_own_folders:
            entries = entries_in_parts(trainer.lightning_module, backend, averages)
        elif trainer.is_global_zero or backend.saves_shards:
            entries = entries_of(checkpoint.get("state_dict", {}), averages)
        mark = self._check.check(trainer, entries)
        if constant := self._check.constant_nan():
            ours["constant_nan"] = constant
        return mark

    def _has_exploded(self, checkpoint: Checkpoint) -> bool:
        had_exploded = bool(self._growth.exploded)
        has_exploded = self._growth.note(_describe(checkpoint).step, self._check.sizes)
        if had_exploded and not self._growth.exploded:
            self._copies.clear()  # The recovery is a guess, so the copy from before it must stay.
        return has_exploded

    def _write_good(self, checkpoint: Checkpoint, path: str, write: Callable[[], None]) -> None:
        self._replace(path, write)
        self._files[path] = _describe(checkpoint)
        # A weights-only file has one set of weights, and the others may still be bad.
        if self._files[path].can_resume or "averages" not in checkpoint[KEY]:
            self._mark = None
            self._check.broken = set()

    def _write_exploded(self, checkpoint: Checkpoint, path: str, write: Callable[[], None]) -> None:
        kept = self._keep_on_rank_zero(path)
        checkpoint[KEY]["exploded"] = {"sizes": self._growth.exploded, **kept.link}
        if kept.may_replace:
            self._replace(path, write)
        self._exploded.add(path)

    def _write_nonfinite(
        self, checkpoint: Checkpoint, path: str, write: Callable[[], None], mark: NonfiniteSection
    ) -> None:
        kept = self._keep_on_rank_zero(path)
        checkpoint[KEY]["nonfinite"] = {**mark.model_dump(), "step": (self._mark or mark).step, **kept.link}
        if kept.may_replace:
            self._replace(path, write)
        if not self._mark:
            self._mark = mark
            warn(f"The weights are no longer finite: they have {describe_mark(mark)}. {_advice(kept.good)}")

    def _replace(self, path: str, write: Callable[[], None]) -> None:
        with failing_together(self._trainer):
            write()
        self._files.pop(path, None)
        self._copies.discard(path)
        self._exploded.discard(path)

    def _keep_on_rank_zero(self, path: str) -> _Kept:
        """Before a bad save. All ranks learn of the copies."""
        self._was_bad = True
        self._wrap(self._trainer.strategy, "remove_checkpoint", self._remove)

        def keep() -> tuple[_Kept, dict[str, _File], set[str]]:
            return self._keep_and_link(path), self._files, self._copies

        kept, self._files, self._copies = on_rank_zero(self._trainer, keep)
        return kept

    def _keep_and_link(self, path: str) -> _Kept:
        may_replace = self._keep(path)
        folder = run_folder_of(self._trainer, path)
        good = self.newest(folder, to_resume=True) or self.newest(to_resume=True) or self.newest()
        link = {}
        if good and (folder_of(good) == folder_of(path) or (is_local(good) and is_local(path))):
            link = {
                "last_finite": way_to(good, folder_of(path)),
                "last_finite_step": self._files[good].step,
                "last_finite_digest": _digest(good),
            }
        return _Kept(may_replace, good, link)

    def _remove(self, original: Original, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        is_at_risk = (self._mark or self._was_bad) and self._trainer.is_global_zero
        if not is_at_risk or self._keep(_resolved(filepath, follow_link=False)):
            original(filepath, *args, **kwargs)

    def _keep(self, path: str) -> bool:
        """Copy the last good files of a path's folder. Return whether it may now be replaced or removed."""
        folder = run_folder_of(self._trainer, path)
        full, newest = self.newest(folder, to_resume=True), self.newest(folder)
        # An earlier process may have got further than this one.
        is_known = path in self._files or path in self._exploded
        is_ahead = not is_known and _finite_step(path) > (self._files[newest].step if newest else -1)
        try:
            if source := full or newest:
                self._copy_own(source, f"{folder}/last-finite.ckpt")
            if full and newest and newest != full:  # It must not displace the one that a fit can resume.
                self._copy_own(newest, f"{folder}/last-finite-weights.ckpt")
            if is_ahead:
                _copy(path, _free_name(folder))
        except Exception as error:  # Each kind of server has its own errors, and none may end the run.
            if is_ahead or path in self._files:
                warn(f"{path} is left as it is: its weights are finite, and no copy could be made ({error}).")
                return False
        return True

    def _copy_own(self, source: str, target: str) -> None:
        if source != target:
            if target not in self._copies and kind_of(target):  # An earlier process left it.
                _copy(target, _free_name(folder_of(target)))
            self._copies.add(target)
            self._files.pop(target, None)
            _copy(source, target)
            self._files[target] = self._files[source]


def _advice(good: str | None) -> str:
    return f"The last good checkpoint is {good}." if good else "No finite checkpoint is known."


def _describe(checkpoint: Checkpoint) -> _File:
    can_resume = (
        "optimizer_states" in checkpoint or "lr_schedulers" in checkpoint
    )  # An engine takes the first.
    return _File(checkpoint.get("global_step", 0), can_resume)


def _resolved(path: PathLike, *, follow_link: bool = True) -> str:
    """One spelling for each file. A save replaces a link, and a load follows it."""
    if not is_local(path):
        return str(path)
    local = Path(absolute(path))
    return (local.resolve() if follow_link else local.parent.resolve() / local.name).as_posix()


def _finish_writes(trainer: pl.Trainer) -> None:
    plugin = trainer.strategy.checkpoint_io
    if is_a(plugin, "AsyncCheckpointIO") and (executor := private(plugin, "_executor")):
        executor.submit(tuple).result()  # Its one thread takes the jobs in turn.


def _finite_step(path: str) -> int:
    """The step of a file that this run does not know, or -1 unless it can be read and is finite."""
    with suppress(CheckpointError, FileNotFoundError):
        reader = CheckpointReader(path, trusted=False, read_tensors=False)
        if not reader.sections.nonfinite and not mark_of(CheckpointReader(path, trusted=False)):
            return _describe(reader.checkpoint).step
    return -1


def named_by(mark: NonfiniteSection | ExplodedSection, path: str) -> str | None:
    """The good file of a marked one. A later run may have given it a version number, and taken its name."""
    if not mark.last_finite:
        return None
    # A checkpoint may come from anyone, so it never sends us to a URL that the user has not named.
    named = os.path.normpath(f"{folder_of(_resolved(path))}/{mark.last_finite}") if is_local(path) else ""
    named = named.replace(os.sep, "/")
    is_there = (os.path.isfile(named) or os.path.isdir(named)) and "::" not in named
    folder = os.path.dirname(named) if is_there else folder_of(path)
    copies = [f"{folder}/{name}" for name in sorted(names_in(folder)) if COPY_NAME.fullmatch(name)]
    return next((p for p in [named] * is_there + copies if _digest(p) == mark.last_finite_digest), None)


def _digest(path: str) -> str | None:
    """Of a file's end, where a zip lists its records' checksums."""
    filesystem, inner = locate(path)
    with suppress(OSError, ValueError):
        if kind_of(path) == "directory":  # The file with Lightning's entries stands for it.
            inner = min(name for name in filesystem.find(inner) if name.endswith(_ENTRIES))
        return xxhash.xxh3_64_hexdigest(filesystem.tail(inner, 4096))
    return None


def _free_name(folder: str) -> str:
    paths = (f"{folder}/last-finite{f'-v{number}' if number else ''}.ckpt" for number in count())
    return next(path for path in paths if not kind_of(path))


def _copy(source: str, target: str) -> None:
    """No hard link: some writers overwrite a file in place."""
    with local_checkpoint(source) as local:
        if "directory" in (kind_of(source), kind_of(target)) and kind_of(target):
            set_aside(target)
            discard(target)  # What is left is no whole checkpoint.
        pairs = [(local, target)]
        if local.is_dir():
            files = sorted(
                filter(Path.is_file, local.rglob("*")), key=lambda f: f.name in (META_FILE, LATEST_FILE)
            )
            pairs = [(file, f"{target}/{file.relative_to(local).as_posix()}") for file in files]
            for folder in {folder_of(place) for _, place in pairs}:
                make_folder(folder)
        for file, place in pairs:
            copy_file(file, place)
        discard(old_name(target))
        if is_local(target):  # Lightning alone takes the latest file whose name begins with "last".
            with suppress(OSError):
                shutil.copystat(local, target)
