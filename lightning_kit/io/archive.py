"""The zip archives that torch writes: verifying, reading and writing them, with clear errors."""

import io
import pickle
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch

from lightning_kit.core.messages import progress
from lightning_kit.errors import CheckpointError
from lightning_kit.io.around_objects import PICKLE_MODULE, load_around_objects
from lightning_kit.io.formats import (
    IF_TRUSTED,
    NON_TENSOR_LIMIT,
    OLD_FORMAT,
    USE_ANOTHER,
    check_size,
    is_safetensors,
)
from lightning_kit.io.outputs import mark_archive
from lightning_kit.io.storage import PathLike, atomic_write
from lightning_kit.io.unbuilt import holds_unbuilt

_CHUNK = 2**20
# What zipfile raises for a damaged directory, which can claim any offset, name or compression.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


class _LimitedReader(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if size and size > NON_TENSOR_LIMIT:  # zipfile reads the directory at once, at the size it claims.
            raise zipfile.BadZipFile("its directory is larger than 1 GiB")
        return super().read(size)


@contextmanager
def open_archive(source: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Open a zip of which no read unpacks more than was asked for."""
    opened = _LimitedReader(io.FileIO(source)) if isinstance(source, Path) else nullcontext(source)
    with opened as file, zipfile.ZipFile(file) as archive:
        if any(r.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for r in archive.infolist()):
            raise zipfile.BadZipFile("it is compressed in a way that torch cannot read")
        yield archive


def verify_archive(
    local_path: Path | IO[bytes], shown_name: PathLike, *, contents: bool = True, trusted: bool = False
) -> bool:
    """Check a zip's directory and, with `contents`, every record against the CRC that torch wrote.

    Returns whether it can be mapped. torch would take a compressed record's bytes for the tensor's.
    """
    try:
        with open_archive(local_path) as archive:
            others = (r for r in archive.infolist() if not r.filename.partition("/")[2].startswith("data/"))
            check_size(sum(record.file_size for record in others), shown_name, trusted=trusted)
            is_mappable = not any(record.compress_type for record in archive.infolist())
            # torch's own reader skips a record that has the folder bit, and would load uninitialised memory.
            damaged = next((r.filename for r in archive.infolist() if r.external_attr & 0x10), None)
            damaged = damaged or (_first_damaged(archive) if contents and _has_crcs(archive) else None)
    except (PermissionError, CheckpointError):
        raise
    except _ZIP_ERRORS as error:
        raise CheckpointError(f"{shown_name} {_why_unreadable(local_path)}") from error
    if damaged:
        raise CheckpointError(
            f"{shown_name} is damaged: the record {damaged} fails its checksum. {USE_ANOTHER}"
        )
    return is_mappable


def _has_crcs(archive: zipfile.ZipFile) -> bool:
    return any(record.CRC for record in archive.infolist())  # torch can be told to write none.


def has_checksums(local_path: Path) -> bool:
    """Whether a changed value would show in this file, which is known to be readable."""
    start = first_bytes(local_path)
    if not start.startswith(b"PK\x03\x04") or is_safetensors(start):
        return False
    with open_archive(local_path) as archive:
        return _has_crcs(archive)


def _first_damaged(archive: zipfile.ZipFile) -> str | None:
    # All are opened before any thread reads: some Pythons' `open` seeks from where the last reader left off.
    streams = {}
    for record in archive.infolist():
        if record.file_size <= _CHUNK and _is_stored_soundly(archive.fp, record):
            continue
        try:
            stream = archive.open(record)
        except zipfile.BadZipFile:
            return record.filename
        if record.file_size > _CHUNK:
            streams[record] = stream
        elif not _is_sound(stream):
            return record.filename
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
        # A pool takes no work once the main thread has ended, as in `atexit`.
        checks = (threads.map if threading.main_thread().is_alive() else map)(_is_sound, streams.values())
        records = zip(progress(streams, "Verifying"), checks, strict=True)
        try:
            return next((record.filename for record, is_sound in records if not is_sound), None)
        finally:
            threads.shutdown(cancel_futures=True)


def _is_stored_soundly(file: Any, record: zipfile.ZipInfo) -> bool:
    """A shortcut for a small record, five times as fast as zipfile's reader, which judges all the others."""
    file.seek(record.header_offset)
    header = file.read(30)
    if len(header) < 30 or not header.startswith(b"PK\x03\x04") or record.compress_type:
        return False
    name_size, extra_size = struct.unpack("<HH", header[26:])
    rest = file.read(name_size + extra_size + record.file_size)
    is_named = rest[:name_size] == record.filename.encode() and record.compress_size == record.file_size
    return is_named and zlib.crc32(rest[name_size + extra_size :]) == record.CRC


def _is_sound(stream: IO[bytes]) -> bool:
    try:
        with stream:
            while stream.read(_CHUNK):
                pass
    except zipfile.BadZipFile:
        return False
    return True


def _why_unreadable(source: Path | IO[bytes]) -> str:
    start = first_bytes(source) if isinstance(source, Path) else b"PK"
    if not start:
        return f"is empty. {USE_ANOTHER}"
    if is_safetensors(start):
        return "is not a checkpoint of Lightning's. Weights alone load with load_weights."
    if start.startswith(b"PK"[: len(start)]):
        return f"is truncated, or its directory is damaged. {USE_ANOTHER}"
    return "is not a checkpoint: it was not written by torch.save. Check the path."


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


@contextmanager
def verified(
    local_path: Path, path: PathLike, *, contents: bool = True, trusted: bool = False
) -> Iterator[bool]:
    """Verify a file for the block to load, and make torch's errors clear. Yields whether it is mappable."""
    is_zip = not first_bytes(local_path).startswith(OLD_FORMAT)
    is_mappable = is_zip and verify_archive(local_path, path, contents=contents, trusted=trusted)
    try:
        yield is_mappable
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds pickled objects that cannot be stepped over, and can run code as "
            f"they load. {IF_TRUSTED}"
        ) from error
    except (AttributeError, ImportError) as error:
        raise CheckpointError(
            f"{path} holds a pickled class that cannot be imported here: {error}."
        ) from error
    except (RuntimeError, EOFError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise CheckpointError(
            f"{path} is not a checkpoint, or is damaged ({reason}). {USE_ANOTHER}"
        ) from error


def load_file(local_path: Path, path: PathLike, *, trusted: bool, verify: bool, mapped: bool = False) -> Any:
    """Load a file onto the CPU. Unless it is `trusted`, its pickled objects stay `Unbuilt`.

    With `mapped` or without `verify`, a tensor takes no memory until used.
    """
    with verified(local_path, path, contents=verify, trusted=trusted) as is_mappable:
        return load_around_objects(local_path, trusted=trusted, mmap=(mapped or not verify) and is_mappable)


def write_file(contents: dict[str, Any], path: PathLike, *, is_output: bool = False) -> None:
    """Objects that were left `Unbuilt` are written as they were read."""
    with atomic_write(path) as file:
        try:
            torch.save(contents, file, PICKLE_MODULE if holds_unbuilt(contents) else pickle)
        except RuntimeError as error:
            # torch hides a full disk behind its own complaint about the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        if is_output:
            mark_archive(file)
