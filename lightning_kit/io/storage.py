"""Local paths and fsspec URLs: writes that are all or nothing, and reads through a local file."""

import os
import posixpath
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_kit.errors import ConfigError

PathLike: TypeAlias = str | os.PathLike[str]

_SUFFIX = ".kit-tmp"
_ABANDONED_AFTER_SECONDS = 3600


def locate(path: PathLike) -> tuple[Any, str]:
    """Return the file system of a path or URL, and the absolute path within it."""
    try:
        filesystem, inner = url_to_fs(os.fspath(path))
    except ValueError as error:
        raise ConfigError(f"{path} is not a path or a URL that fsspec knows: {error}.") from error
    return filesystem, inner


def is_local(path: PathLike) -> bool:
    return isinstance(locate(path)[0], LocalFileSystem)


def absolute(path: PathLike) -> str:
    """An absolute path, or a URL as it was given."""
    return locate(path)[1] if is_local(path) else str(path)


def folder_of(path: PathLike) -> str:
    return posixpath.dirname(absolute(path))


def exists(path: PathLike) -> bool:
    filesystem, inner = locate(path)
    return bool(filesystem.exists(inner))


def make_folder(path: PathLike) -> None:
    filesystem, inner = locate(path)
    filesystem.makedirs(inner, exist_ok=True)


@contextmanager
def local_copy(path: PathLike) -> Iterator[Path]:
    """Yield a local path for a file or folder. A remote one is downloaded once, for the block's duration."""
    filesystem, inner = locate(path)
    if not filesystem.exists(inner):
        raise FileNotFoundError(f"{path} does not exist.")
    if isinstance(filesystem, LocalFileSystem):
        yield Path(inner)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "download")
        filesystem.get_file(inner, str(copy))
        yield copy


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a local temporary file, which replaces `path` if the block ends without an error.

    Its `name` can be opened for a last check after a `flush()`. The folder of a local path must exist.
    """
    filesystem, inner = locate(path)
    if not isinstance(filesystem, LocalFileSystem):
        with tempfile.TemporaryDirectory() as folder:
            staged, uploaded = Path(folder, "upload"), f"{inner}.{uuid.uuid4().hex}{_SUFFIX}"
            with staged.open("w+b") as file:
                yield file
            filesystem.put_file(str(staged), uploaded)
            filesystem.cp_file(uploaded, inner)  # `mv` would read brackets in the name as a pattern.
            filesystem.rm_file(uploaded)
        return

    target = Path(inner)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create {target.parent}.")
    _remove_leftovers(target.parent)
    file = _open_locked(target.parent)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # Windows renames no open file; elsewhere the lock outlasts the rename.
            os.replace(file.name, target)
    finally:
        Path(file.name).unlink(missing_ok=True)
    _sync_folder(target.parent)


def _open_locked(folder: Path) -> Any:
    while True:
        file = (folder / f".{socket.gethostname()}.{uuid.uuid4().hex[:12]}{_SUFFIX}").open("x+b")
        with suppress(OSError):  # Some cluster file systems have no locks; then nobody's clean-up gets one.
            _lock(file, wait=True)
        if os.path.exists(file.name):  # Another writer's clean-up may have come before our lock.
            return file
        file.close()


def _remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of killed writers. A living writer holds a lock on its file."""
    for leftover in folder.glob(f".*{_SUFFIX}"):
        with suppress(OSError):
            # Locks may not reach across machines, so another machine's file must be old as well.
            is_ours = leftover.name.startswith(f".{socket.gethostname()}.")
            if is_ours or time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                with leftover.open("r+b") as file:
                    _lock(file, wait=False)
                    leftover.unlink()


def _lock(file: IO[bytes], *, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, where the system lets a folder be synced."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
