"""The zips that torch writes: opening and verifying them. torch itself checks no CRC."""

import io
import threading
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from lightning_kit.core.messages import progress
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import NON_TENSOR_LIMIT, USE_ANOTHER, check_size
from lightning_kit.io.storage import PathLike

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
        refuse_other_compression(archive)
        yield archive


def refuse_other_compression(archive: zipfile.ZipFile) -> None:
    if {record.compress_type for record in archive.infolist()} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise zipfile.BadZipFile("it is compressed in a way that torch cannot read")


def name_within(record: zipfile.ZipInfo) -> str:
    """torch puts all records in one folder, of any name."""
    return record.filename.partition("/")[2]


def is_folder(record: zipfile.ZipInfo) -> bool:
    """torch's own reader skips a record that has the folder bit, and would load uninitialised memory."""
    return bool(record.external_attr & 0x10)


def verify_archive(
    source: Path | IO[bytes], shown: PathLike, *, contents: bool = True, trusted: bool = False
) -> bool:
    """Check a zip's directory and its records' CRCs. Without `contents`, those of tensors are left out.

    Returns whether it can be mapped. torch would take a compressed record's bytes for the tensor's.
    """
    try:
        with open_archive(source) as archive:
            records = archive.infolist()
            others = [record for record in records if not name_within(record).startswith("data/")]
            check_size(sum(record.file_size for record in others), shown, trusted=trusted)
            damaged = next(filter(is_folder, records), None)
            if not damaged and _has_crcs(archive):
                damaged = _first_damaged(archive, records if contents else others)
    except PermissionError:
        raise
    except _ZIP_ERRORS as error:
        raise CheckpointError(f"{shown} {_why_unreadable(source)}") from error
    if damaged:
        raise CheckpointError(
            f"{shown} is damaged: the record {damaged.filename} fails its checksum. {USE_ANOTHER}"
        )
    return not any(record.compress_type for record in records)


def has_checksums(path: Path) -> bool:
    """Whether a changed value would show in this zip, which is known to be readable."""
    with open_archive(path) as archive:
        return _has_crcs(archive)


def _has_crcs(archive: zipfile.ZipFile) -> bool:
    return any(record.CRC for record in archive.infolist())  # torch can be told to write none.


def _first_damaged(archive: zipfile.ZipFile, records: list[zipfile.ZipInfo]) -> zipfile.ZipInfo | None:
    import torch  # An outline needs this module, and no torch.

    # All are opened before any thread reads: some Pythons' `open` seeks from where the last reader left off.
    large = {}
    for record in records:
        try:
            stream = archive.open(record)
        except zipfile.BadZipFile:
            return record
        if record.file_size > _CHUNK:
            large[record] = stream
        elif not _is_sound(stream):
            return record
    threads = ThreadPoolExecutor(min(torch.get_num_threads(), 8))
    # A pool takes no work once the main thread has ended, as in `atexit`.
    map_streams = threads.map if threading.main_thread().is_alive() else map
    try:
        checks = zip(progress(large, "Verifying"), map_streams(_is_sound, large.values()), strict=True)
        return next((record for record, is_sound in checks if not is_sound), None)
    finally:
        threads.shutdown(cancel_futures=True)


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
    if b"PK".startswith(start[:2]):
        return f"is truncated, or its directory is damaged. {USE_ANOTHER}"
    return "is not a checkpoint: it was not written by torch.save. Check the path."


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)
