"""What may be a checkpoint beneath some folders, by names alone."""

import os
import posixpath
import re
from collections import deque
from contextlib import suppress
from pathlib import Path

from lightning_kit.checkpoint.formats import has_shards
from lightning_kit.frozen.base_file import BASE_FILE
from lightning_kit.io.storage import is_local, kind_of, locate, not_found, real_path

# Any other file is opened, as a checkpoint may have any name.
_NO_CHECKPOINT = re.compile(
    r"(?i)(\.(csv|jsonl?|ya?ml|txt|log|md|pyc?|png|jpe?g|gif|wav|mp4|np[yz]|parquet|wandb|pt2)|tfevents[^/]*"
    r"|\.onnx(\..*data)?)$"
)


class Found:
    def __init__(self, *tops: str) -> None:
        self.candidates: dict[str, int] = {}  # a file or a sharded folder -> its size
        self.bases: dict[str, int] = {}  # a base file -> its size
        self.unreadable: dict[str, str] = {}  # a folder -> why
        for top in tops:
            kind = kind_of(top)
            if kind is None:
                raise not_found(top)
            if kind == "file":
                self.candidates[top] = size_of(top) or 0
            else:
                self._walk(top if top.endswith("://") else top.rstrip("/") or "/")

    def _walk(self, top: str) -> None:
        waiting = deque([top])
        seen = set()
        while waiting:
            folder = waiting.popleft()
            if real_path(folder) in seen:
                continue
            seen.add(real_path(folder))
            for inner in self._enter(folder):
                if os.path.islink(inner):  # Last, so that a folder goes by its own name if it has one here.
                    waiting.append(inner)
                else:
                    waiting.appendleft(inner)

    def _enter(self, folder: str) -> list[str]:
        """Note a folder's files, and return its folders."""
        try:
            sizes = _contents(folder)
        except OSError as error:
            self.unreadable[folder] = str(error)
            return []
        if has_shards(folder, sizes):
            filesystem, inner = locate(folder)
            self.candidates[folder] = filesystem.du(inner)
            sizes = {name: size for name, size in sizes.items() if BASE_FILE.fullmatch(name)}
        folders = []
        for name, size in sorted(sizes.items()):
            path = posixpath.join(folder, name)
            if size is None:
                folders.append(path)
            elif BASE_FILE.fullmatch(name):
                self.bases[path] = size
            elif not _NO_CHECKPOINT.search(name):
                self.candidates[path] = size
        return folders


def _contents(folder: str) -> dict[str, int | None]:
    """The names in a folder, each with its size, or None for a folder."""
    filesystem, inner = locate(folder)
    sizes: dict[str, int | None] = {}
    if is_local(folder):  # fsspec does not follow links, and leaves out one that leads nowhere.
        for path in Path(inner).iterdir():
            if path.is_dir():
                sizes[path.name] = None
            elif path.is_file() or not path.exists():  # To open a pipe would block.
                sizes[path.name] = path.stat().st_size if path.exists() else 0
    else:
        for info in filesystem.ls(inner, detail=True):
            if info["name"].strip("/") != inner.strip("/"):
                sizes[Path(info["name"]).name] = None if info["type"] == "directory" else info["size"] or 0
    sizes.pop(".git", None)
    return {} if "pyvenv.cfg" in sizes else sizes


def size_of(path: str) -> int | None:
    filesystem, inner = locate(path)
    with suppress(OSError):
        return int(filesystem.size(inner))
    return None
