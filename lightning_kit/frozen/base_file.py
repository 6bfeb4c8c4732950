"""The safetensors file that holds what checkpoints leave out. docs/formats.md defines it."""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from lightning_kit.core.content import digest
from lightning_kit.core.messages import progress
from lightning_kit.frozen.base import BaseSection
from lightning_kit.io.storage import PathLike, folder_of, follow, is_local, local_copy, real_path
from lightning_kit.io.tensor_file import unpacked


def base_file_name(digests: Iterable[str]) -> str:
    return f"base-{xxhash.xxh3_64_hexdigest(''.join(sorted(digests)).encode())}.safetensors"


def index_of(digests: dict[str, str]) -> dict[str, str]:
    """The file's metadata: from each digest to the first key that has it."""
    return {found: key for key, found in reversed(digests.items())}


def places(section: BaseSection, checkpoint_path: PathLike, extra_folder: str | None = None) -> list[str]:
    """Where a checkpoint's base file may be, nearest first."""
    if section.file is None:
        return []
    homes = [folder_of(checkpoint_path)]
    if is_local(checkpoint_path):
        homes.append(folder_of(real_path(checkpoint_path)))
    recorded = [follow(way, home) for way in section.folders for home in homes if is_local(home)]
    folders = filter(None, [*homes, extra_folder, *recorded])
    return list(dict.fromkeys(posixpath.join(folder, os.path.basename(section.file)) for folder in folders))


def read_base(path: str, digests: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield those of the digests that the file holds undamaged, each with its value."""
    try:
        with local_copy(path) as local_path, safe_open(local_path, framework="pt") as file:
            index = file.metadata() or {}
            for wanted in progress(digests, "Reading the base"):
                if wanted in index:
                    stored = file.get_tensor(index[wanted])
                    if digest(stored) == wanted:
                        yield wanted, stored
                    elif (value := _unpacked_or_none(stored)) is not None and digest(value) == wanted:
                        yield wanted, value
    except (FileNotFoundError, SafetensorError):
        return


def is_sound(path: str, digests: Collection[str]) -> bool:
    """Whether the file holds all of the digests undamaged."""
    return sum(1 for _ in read_base(path, digests)) == len(digests)


def _unpacked_or_none(stored: Any) -> Any:
    try:
        return unpacked(stored)
    except Exception:  # Damaged bytes can fail in any way; the caller reports the tensor as damaged.
        return None
