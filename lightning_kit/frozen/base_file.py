"""The file that holds what checkpoints leave out. docs/formats.md defines it."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from lightning_kit.core.content import digest
from lightning_kit.core.messages import progress
from lightning_kit.core.state import State
from lightning_kit.frozen.base import BaseSection
from lightning_kit.io.storage import (
    PathLike,
    atomic_write,
    folder_of,
    follow,
    is_local,
    local_copy,
    make_folder,
    real_path,
)
from lightning_kit.io.tensor_file import stream_tensors, unpacked
from lightning_kit.io.torch_file import load_file

BASE_FILE = re.compile(r"base-[0-9a-f]{16}\.(safetensors|pt)")


def index_of(digests: dict[str, str]) -> dict[str, str]:
    """The file's metadata: from each digest to the first key that has it."""
    return {found: key for key, found in reversed(digests.items())}


def base_paths(section: BaseSection, checkpoint_path: PathLike, extra_folder: str | None = None) -> list[str]:
    """Where a checkpoint's base file may be, nearest first."""
    if section.file is None:
        return []
    homes = [folder_of(checkpoint_path)]
    if is_local(checkpoint_path):
        homes.append(folder_of(real_path(checkpoint_path)))
    recorded = [follow(way, home) for way in section.folders for home in homes if is_local(home)]
    folders = filter(None, [*homes, extra_folder, *recorded])
    return list(dict.fromkeys(posixpath.join(folder, os.path.basename(section.file)) for folder in folders))


class BaseFiles:
    """Writes base files as safetensors, and reads those and the plain files of a `CheckpointIO`."""

    suffix = ".safetensors"

    def name_for(self, digests: Iterable[str]) -> str:
        return f"base-{xxhash.xxh3_64_hexdigest(''.join(sorted(digests)).encode())}{self.suffix}"

    def write(self, path: str, values: State, index: dict[str, str], full_tensors: Iterator[Any]) -> bool:
        """Returns whether the base is safe. `full_tensors` supplies each value whole, in turn."""
        make_folder(posixpath.dirname(path))
        with atomic_write(path) as file:
            stream_tensors(file, values, index, full_tensors)
        return True

    def read(self, path: str, digests: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yield those of the digests that the file holds undamaged, each with its value."""
        if path.endswith(BaseFiles.suffix):
            yield from _read_safetensors(path, digests)
            return
        try:
            values = self._load(path)["state_dict"].values()
        except Exception:  # A plugin has errors of its own. The caller reports the file as unusable.
            return
        stored = {digest(value): value for value in values}
        yield from ((wanted, stored[wanted]) for wanted in digests if wanted in stored)

    def is_sound(self, path: str, digests: Collection[str]) -> bool:
        """Whether the file holds all of the digests undamaged."""
        return sum(1 for _ in self.read(path, digests)) == len(digests)

    def _load(self, path: str) -> Any:
        with local_copy(path) as local_path:
            return load_file(local_path, path, trusted=False, verify=False)


class PluginBaseFiles(BaseFiles):
    """Sends the base where a `CheckpointIO` of the user's sends checkpoints. It may encrypt them."""

    suffix = ".pt"

    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin

    def write(self, path: str, values: State, index: dict[str, str], full_tensors: Iterator[Any]) -> bool:
        """A plugin may expect a whole checkpoint, or change the tensors, so what it wrote is read back."""
        state = dict(zip(values, full_tensors, strict=True))
        with suppress(Exception):  # A full disk shows again at the checkpoint itself.
            self._plugin.save_checkpoint({"state_dict": state}, path)
            if self.is_sound(path, index):
                return True
            self._plugin.remove_checkpoint(path)
        return False

    def _load(self, path: str) -> Any:
        return self._plugin.load_checkpoint(path)


def _read_safetensors(path: str, digests: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        with local_copy(path) as local_path, safe_open(local_path, framework="pt") as file:
            index = file.metadata() or {}
            for wanted in progress(digests, "Reading the base"):
                if wanted not in index:
                    continue
                value = file.get_tensor(index[wanted])
                if digest(value) == wanted:
                    yield wanted, value
                    continue
                with suppress(Exception):  # Damaged bytes can fail in any way. The caller reports them.
                    value = unpacked(value)
                if digest(value) == wanted:
                    yield wanted, value
    except (FileNotFoundError, SafetensorError):
        return
