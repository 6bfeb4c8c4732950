"""`torch.load` and `torch.save`, verified, atomic and with clear errors."""

import os
import pickle
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_kit.errors import CheckpointError
from lightning_kit.io.around_objects import PICKLE_MODULE, has_objects, load_around_objects
from lightning_kit.io.conventions import IF_TRUSTED, OLD_FORMAT, USE_ANOTHER
from lightning_kit.io.outputs import mark_as_output
from lightning_kit.io.storage import PathLike, atomic_write
from lightning_kit.io.unbuilt import holds_unbuilt
from lightning_kit.io.zips import first_bytes, verify_archive

_BROKEN_PICKLE = (EOFError, IndexError, UnicodeDecodeError, struct.error)


def load_file(
    source: Any,
    shown: PathLike,
    *,
    trusted: bool,
    verify: bool,
    mapped: bool = False,
    plain_load: Callable[[Path], Any] | None = None,
) -> Any:
    """Load a local file, or a zip in memory, onto the CPU. Unless it is `trusted`, objects stay `Unbuilt`.

    With `mapped` or without `verify`, a file's tensor takes no memory until used.
    `plain_load` takes the place of `torch.load` for a file that has no objects to step over.
    """
    is_file = isinstance(source, Path)
    mmap = False
    if not (is_file and first_bytes(source).startswith(OLD_FORMAT)):
        can_be_mapped = verify_archive(source, shown, contents=verify, trusted=trusted)
        mmap = is_file and can_be_mapped and (mapped or not verify)
    if not is_file:
        source.seek(0)
    try:
        if not trusted and has_objects(source):
            load = partial(load_around_objects, source)
        elif plain_load:
            return plain_load(source)
        else:
            load = partial(torch.load, source, map_location="cpu", weights_only=not trusted)
        return _mapped_unless_replaced(source, load) if mmap else load(mmap=False)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{shown} is damaged, or holds pickled objects that cannot be stepped over, and can run code as "
            f"they load. {IF_TRUSTED}"
        ) from error
    except (AttributeError, ImportError) as error:
        raise CheckpointError(
            f"{shown} holds a pickled class that cannot be imported here: {error}. "
            "Make it importable under its old name."
        ) from error
    except (RuntimeError, *_BROKEN_PICKLE) as error:
        if "explicit pickle_module" in str(error):
            raise CheckpointError(
                f"{shown} holds pickled objects, which TORCH_FORCE_WEIGHTS_ONLY_LOAD forbids even to step "
                "over. Unset that variable: none of them runs unless you trust the file."
            ) from error
        reason = str(error).partition("\n")[0][:200]
        raise CheckpointError(
            f"{shown} is not a checkpoint, or is damaged ({reason}). {USE_ANOTHER}"
        ) from error


def _mapped_unless_replaced(path: Path, load: Callable[..., Any]) -> Any:
    """torch opens a file twice to map it. After a save in between, it would seek the tensors in another."""
    with path.open("rb") as file:  # While it is open, no other file gets its number.
        contents = load(mmap=True)
        try:
            is_replaced = not os.path.samestat(os.fstat(file.fileno()), path.stat())
        except FileNotFoundError:  # A mapping outlasts a deletion.
            is_replaced = False
    return load(mmap=False) if is_replaced else contents


def write_file(
    contents: dict[str, Any],
    path: PathLike,
    *,
    is_output: bool = False,
    last_check: Callable[[], object] = tuple,
) -> None:
    """Objects that were left `Unbuilt` are written as they were read. `last_check` may still refuse."""
    with atomic_write(path) as file:
        try:
            torch.save(contents, file, PICKLE_MODULE if holds_unbuilt(contents) else pickle)
        except RuntimeError as error:
            # torch hides a full disk behind its own complaint about the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        if is_output:
            mark_as_output(file)
        last_check()
