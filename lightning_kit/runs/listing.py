"""The checkpoints beneath a folder, read as outlines."""

import math
import os
import posixpath
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lightning_kit.checkpoint.formats import has_shards, read_outline
from lightning_kit.checkpoint.formats.container import OtherFormat
from lightning_kit.checkpoint.formats.outline import Unread
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import is_lightnings, sections_of
from lightning_kit.core.arguments import suggest
from lightning_kit.core.messages import progress
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError, LightningKitError
from lightning_kit.frozen.base import BaseSection
from lightning_kit.frozen.base_file import BASE_FILE, places
from lightning_kit.io.formats import FORMAT, KEY, sibling_of, state_key_of
from lightning_kit.io.storage import PathLike, is_local, kind_of, locate, not_found, real_path, scratch_folder
from lightning_kit.runs.scores import Score, scores_in
from lightning_kit.runs.settings import Settings

AVERAGED_FROM = "averaged_from"  # The section that marks a result of `average`.

# A file with such a name is a row even if it is in no format that we know.
_CHECKPOINT = re.compile(r"\.(ckpt|pth?|safetensors|kit-tmp)(\.(gz|bz2|xz|zst))?$")
# Any other file is opened, as a checkpoint may have any name.
_NO_CHECKPOINT = re.compile(
    r"(?i)(\.(csv|jsonl?|ya?ml|txt|log|md|pyc?|png|jpe?g|gif|wav|mp4|np[yz]|parquet|wandb|pt2)|tfevents[^/]*)$"
)


@dataclass
class Entry:
    """A checkpoint. If it could not be read, `problem` says why, and only its path and size are known."""

    path: str
    size: int = 0
    problem: str | None = None
    step: int | None = None
    scores: list[Score] = field(default_factory=list)
    averages: list[str] = field(default_factory=list)
    base: str | None = None  # Whether it is there.
    base_file: str | None = None
    nonfinite: bool = False
    is_average: bool = False
    is_companion: bool = False  # NeMo keeps the average of `a.ckpt` in `a-EMA.ckpt`.
    settings: Settings = field(default_factory=Settings)

    def rank(self, monitor: str | None) -> float:
        """Lower is better, and infinity is unranked."""
        signs = {"min": 1, "max": -1, None: math.nan}
        found = (signs[each.mode] * each.value for each in self.scores if each.monitor == monitor)
        return math.inf if self.nonfinite else next(filter(math.isfinite, found), math.inf)


class Listing:
    def __init__(self, *folders: PathLike) -> None:
        self.entries: list[Entry] = []
        self._bases: dict[str, int] = {}  # path -> size
        self._base_places: set[str] = set()
        self._averages: dict[Any, list[str]] = {}
        self._size_of = cache(_size_of)
        for path, size in progress([each for f in folders for each in self._find(str(f))], "Reading"):
            try:
                self.entries.extend(self._read(path, size))
            except (CheckpointError, OSError) as error:
                if not isinstance(error, OtherFormat) or _CHECKPOINT.search(path):
                    self.entries.append(Entry(path, size, problem=str(error)))
        by_path = {entry.path: entry for entry in self.entries}
        for entry in self.entries:
            if companion := by_path.get(sibling_of(entry.path)):
                companion.is_companion, entry.averages = True, entry.averages or ["ema"]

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
        return sorted(
            self.entries,
            key=lambda entry: (
                *map(entry.rank, monitors),
                *(entry.problem is not None, entry.nonfinite, -(entry.step or 0), entry.path),
            ),
        )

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

    def _find(self, top: str) -> Iterator[tuple[str, int]]:
        """Each file or sharded folder that may be a checkpoint, with its size."""
        kind = kind_of(top)
        if kind is None:
            raise not_found(top)
        if kind == "file":
            yield top, self._size_of(top) or 0
            return
        folders, seen = deque([top if top.endswith("://") else top.rstrip("/") or "/"]), set()
        while folders:
            real = real_path(folder := folders.popleft())
            if real in seen:
                continue
            seen.add(real)
            try:
                found = _contents(folder)
            except OSError as error:
                self.entries.append(Entry(folder, problem=str(error)))
                continue
            if has_shards(folder, found):
                filesystem, inner = locate(folder)
                yield folder, filesystem.du(inner)
                found = {name: size for name, size in found.items() if BASE_FILE.fullmatch(name)}
            for name, size in sorted(found.items()):
                path = posixpath.join(folder, name)
                if size is None:  # A folder goes by its own name, where a link leads to it as well.
                    (folders.append if os.path.islink(path) else folders.appendleft)(path)
                elif BASE_FILE.fullmatch(name):
                    self._bases[path] = size
                elif not _NO_CHECKPOINT.search(name):
                    yield path, size

    def _read(self, path: str, size: int) -> Iterator[Entry]:
        """Yields nothing for what is whole but no checkpoint, such as a post-hoc snapshot."""
        with read_outline(path) as outline:
            checkpoint = outline.contents if isinstance(outline.contents, dict) else {}
            state = checkpoint.get(state_key_of(checkpoint))
            ours = checkpoint.get(KEY, {"format": FORMAT})
            if state is None and not is_lightnings(checkpoint) and "base" not in ours:
                return
            base = sections_of({KEY: {k: ours[k] for k in ("format", "base") if k in ours}}, path).base
            if averages := ours.get("averages"):
                names = [*averages["progress"]] or [averages["evaluated"]]
            else:  # Others' averages show in the keys, so one file answers for all that have the same.
                keys = (*checkpoint, *(state or ()))
                if keys not in self._averages:
                    self._averages[keys] = _others_averages(checkpoint)
                names = self._averages[keys]
            step = checkpoint.get("global_step")
            entry = Entry(
                path,
                size,
                step=step if isinstance(step, int) else None,
                scores=scores_in(outline, path),
                averages=[str(name) for name in names if name != TRAINING],
                base=None if outline.has_only_weights else self._look_for(base, path),
                base_file=base.file and posixpath.basename(base.file),
                nonfinite="nonfinite" in ours,
                is_average=AVERAGED_FROM in ours,
                settings=Settings.of(checkpoint, path),
            )
        yield entry

    def _look_for(self, base: BaseSection, path: str) -> str:
        """Only the base file's size is checked. `verify` reads it."""
        if not base.tensors or not base.file:
            return "not saved" if base.tensors else "included"
        sizes = {place: self._size_of(place) for place in places(base, path)}
        self._base_places.update(sizes)
        found = [size for size in sizes.values() if size is not None]
        needed = sum({each.digest: each.size for each in base.tensors.values() if each.dtype}.values())
        return "missing" if not found else "present" if max(found) > needed else "damaged"


def _contents(folder: str) -> dict[str, int | None]:
    """The names in a folder, each with its size, or None for a folder."""
    filesystem, inner = locate(folder)
    if is_local(folder):  # fsspec does not follow links, and leaves out one that leads nowhere.
        paths = [p for p in Path(inner).iterdir() if p.is_file() or p.is_dir() or not p.exists()]  # No pipes.
        found = {p.name: None if p.is_dir() else p.stat().st_size if p.exists() else 0 for p in paths}
    else:
        infos = (i for i in filesystem.ls(inner, detail=True) if i["name"].strip("/") != inner.strip("/"))
        found = {Path(i["name"]).name: None if i["type"] == "directory" else i["size"] or 0 for i in infos}
    return {} if "pyvenv.cfg" in found else {name: size for name, size in found.items() if name != ".git"}


def _size_of(path: str) -> int | None:
    filesystem, inner = locate(path)
    with suppress(OSError):
        return int(filesystem.size(inner))
    return None


def _others_averages(checkpoint: dict[str, Any]) -> list[str]:
    """Show the reader a file with the same keys and shapes, which spares a download."""
    with scratch_folder() as folder, suppress(LightningKitError):
        blank = folder / "blank"
        torch.save(_with_zeros({key: value for key, value in checkpoint.items() if key != KEY}), blank)
        return [*CheckpointReader(blank, trusted=False, read_tensors=False).updates]
    return []


def _with_zeros(value: Any) -> Any:
    """An outline's contents as something that torch can save in next to no space."""
    if isinstance(value, Unread):
        dtype = getattr(torch, value.dtype.name) if value.dtype else None
        return torch.zeros((), dtype=dtype).expand(tuple(value.shape))
    if isinstance(value, dict):
        return {key: _with_zeros(part) for key, part in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return list(map(_with_zeros, value))
    return value if isinstance(value, str | int | float) else None
