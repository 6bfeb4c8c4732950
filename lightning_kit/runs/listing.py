"""The checkpoints beneath a folder, read as outlines."""

import math
import posixpath
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from lightning_kit.checkpoint.formats import read_outline
from lightning_kit.checkpoint.formats.container import OtherFormat
from lightning_kit.checkpoint.formats.outline import Outline, Unread
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import is_lightnings, sections_of
from lightning_kit.checkpoint.summary import divergence_marks
from lightning_kit.core.arguments import suggest
from lightning_kit.core.messages import progress, warn
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError, LightningKitError
from lightning_kit.frozen.base import BaseSection
from lightning_kit.frozen.base_file import base_paths
from lightning_kit.io.conventions import FORMAT, KEY, sibling_of, state_key_of
from lightning_kit.io.storage import PathLike, real_path
from lightning_kit.runs.finding import Found, size_of
from lightning_kit.runs.scores import Score, modes_in, scores_in
from lightning_kit.runs.settings import Settings

AVERAGED_FROM = "averaged_from"  # The section that marks a result of `average`.
SELECTED = "selected"  # The section that marks one of `select_weights`.

# A file with such a name is a row even if it is in no format that we know.
_CHECKPOINT = re.compile(r"\.(ckpt|pth?|safetensors|kit-tmp)(\.(gz|bz2|xz|zst))?$")


@dataclass
class Entry:
    """A checkpoint. If it could not be read, `problem` says why, and only its path and size are known."""

    path: str
    size: int = 0
    problem: str | None = None
    step: int | None = None
    scores: list[Score] = field(default_factory=list)
    modes: set[tuple[str, str]] = field(default_factory=set)  # Each monitor of its run, with its mode.
    averages: list[str] = field(default_factory=list)
    base: str | None = None  # Whether it is there.
    base_file: str | None = None
    nonfinite: bool = False
    diverged_at: int | None = None
    suspect_from: int | None = None
    is_average: bool = False
    is_selected: bool = False
    is_companion: bool = False  # NeMo keeps the average of `a.ckpt` in `a-EMA.ckpt`.
    settings: Settings = field(default_factory=Settings)

    def score(self, monitor: str) -> float | None:
        found = (each.value for each in self.scores if each.monitor == monitor)
        return next(filter(math.isfinite, found), None)

    def rank(self, monitor: str | None) -> float:
        """Lower is better, and infinity is unranked."""
        signs = {"min": 1, "max": -1, None: math.nan}
        found = (signs[each.mode] * each.value for each in self.scores if each.monitor == monitor)
        return math.inf if self.nonfinite else next(filter(math.isfinite, found), math.inf)


class Listing:
    def __init__(self, *folders: PathLike) -> None:
        found = Found(*map(str, folders))
        self.entries = [Entry(folder, problem=why) for folder, why in found.unreadable.items()]
        self._bases = found.bases
        self._base_places: set[str] = set()  # where the checkpoints look for theirs
        self._averages_by_keys: dict[Any, list[str]] = {}
        self._size_of = cache(size_of)
        for path, size in progress(found.candidates.items(), "Reading"):
            if entry := self._read(path, size):
                self.entries.append(entry)
        by_path = {entry.path: entry for entry in self.entries}
        for entry in self.entries:
            if companion := by_path.get(sibling_of(entry.path)):
                companion.is_companion = True
                entry.averages = entry.averages or ["ema"]

    @property
    def has_bases(self) -> bool:
        return bool(self._bases)

    def monitors(self, first: str | None = None) -> list[str]:
        """The monitored metrics: `first`, and then those that score the most files."""
        counts = Counter(score.monitor for entry in self.entries for score in entry.scores)
        if first is not None and first not in counts:
            raise ConfigError(f"No checkpoint has a score called {first!r}. {suggest(first, counts)}")
        return sorted(counts, key=lambda name: (name != first, -counts[name], name))

    def best_first(self, monitor: str | None = None) -> list[Entry]:
        monitors = self.monitors(monitor)
        modes = {each.mode for entry in self.entries for each in entry.scores if each.monitor in monitors[:1]}
        if modes >= {"min", "max"}:
            warn(
                f"Some checkpoints were ranked by the highest {monitors[0]} and some by the lowest, so the "
                "first row need not be the best. List each run's folder by itself."
            )

        def order(entry: Entry) -> tuple[Any, ...]:
            ranks = [*map(entry.rank, monitors)]
            return ranks, entry.problem is not None, entry.nonfinite, -(entry.step or 0), entry.path

        return sorted(self.entries, key=order)

    def unused_bases(self) -> dict[str, int]:
        """The base files that no checkpoint here can need. One that was not read may need any."""
        if any(entry.problem for entry in self.entries):
            return {}
        used = set(map(real_path, self._base_places))
        sought = {entry.base_file for entry in self.entries if entry.base in ("missing", "damaged")}
        return {
            path: size
            for path, size in self._bases.items()
            if real_path(path) not in used and posixpath.basename(path) not in sought
        }

    def _read(self, path: str, size: int) -> Entry | None:
        try:
            with read_outline(path) as outline:
                return self._describe(outline, path, size)
        except (CheckpointError, OSError) as error:
            if isinstance(error, OtherFormat) and not _CHECKPOINT.search(path):
                return None
            return Entry(path, size, problem=str(error))

    def _describe(self, outline: Outline, path: str, size: int) -> Entry | None:
        """None for what is whole but no checkpoint, such as a post-hoc snapshot."""
        checkpoint = outline.contents if isinstance(outline.contents, dict) else {}
        ours = checkpoint.get(KEY, {"format": FORMAT})
        if not (state_key_of(checkpoint) or is_lightnings(checkpoint) or "base" in ours):
            return None
        # The other sections have tensors, which an outline lacks.
        base = sections_of({KEY: {key: ours[key] for key in ("format", "base") if key in ours}}, path).base
        step = checkpoint.get("global_step")
        marks = divergence_marks(checkpoint)
        return Entry(
            path,
            size,
            step=step if isinstance(step, int) else None,
            scores=scores_in(outline, path),
            modes=modes_in(outline),
            averages=[str(name) for name in self._averages_in(checkpoint) if name != TRAINING],
            base=None if outline.has_only_weights else self._look_for(base, path),
            base_file=base.file and posixpath.basename(base.file),
            nonfinite="nonfinite" in ours,
            diverged_at=marks.get("diverged_at"),
            suspect_from=marks.get("suspect_from"),
            is_average=AVERAGED_FROM in ours,
            is_selected=SELECTED in ours,
            settings=Settings.of(checkpoint, path),
        )

    def _averages_in(self, checkpoint: dict[str, Any]) -> list[str]:
        if averages := checkpoint.get(KEY, {}).get("averages"):
            return [*averages["progress"]] or [averages["evaluated"]]
        # Others' averages show in the keys, so one file answers for all that have the same.
        keys = (*checkpoint, *checkpoint.get(state_key_of(checkpoint), ()))
        if keys not in self._averages_by_keys:
            self._averages_by_keys[keys] = _others_averages(checkpoint)
        return self._averages_by_keys[keys]

    def _look_for(self, base: BaseSection, path: str) -> str:
        """Only the base file's size is checked. `verify` reads it."""
        if not base.tensors:
            return "included"
        if not base.file:
            return "not saved"
        candidates = base_paths(base, path)
        self._base_places.update(candidates)
        sizes = [size for size in map(self._size_of, candidates) if size is not None]
        if not sizes:
            return "missing"
        needed = {each.digest: each.size for each in base.tensors.values() if each.dtype}
        return "present" if max(sizes) > sum(needed.values()) else "damaged"


def _others_averages(checkpoint: dict[str, Any]) -> list[str]:
    """Show the reader a checkpoint with the same keys and shapes, which spares a download."""
    blank = _with_zeros({key: value for key, value in checkpoint.items() if key != KEY})
    with suppress(LightningKitError):
        return [*CheckpointReader("an outline", trusted=False, checkpoint=blank).updates]
    return []


def _with_zeros(value: Any) -> Any:
    """An outline's contents with tensors that take next to no memory."""
    if isinstance(value, Unread):
        dtype = getattr(torch, value.dtype.name) if value.dtype else None
        return torch.zeros((), dtype=dtype).expand(tuple(value.shape))
    if isinstance(value, dict):
        return {key: _with_zeros(part) for key, part in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return list(map(_with_zeros, value))
    return value if isinstance(value, str | int | float) else None
