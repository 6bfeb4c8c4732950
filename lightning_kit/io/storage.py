"""Local paths and fsspec URLs: writes that are all or nothing, and reads through a local file.

A path that is returned from here has forward slashes on Windows too, so `posixpath` can split and extend it.
"""

import atexit
import errno
import os
import posixpath
import re
import shutil
import socket
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_kit.errors import ConfigError, without_passwords
from lightning_kit.io.write_behind import WriteBehindFile

PathLike: TypeAlias = str | os.PathLike[str]

TEMPORARY = ".kit-tmp"
_ABANDONED_AFTER_SECONDS = 3600
_WAITS_FOR_READERS = (0.01, 0.1, 0.5, 1, 2, 4)
# How mounts say that they have no rename.
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)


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


def not_found(path: PathLike) -> FileNotFoundError:
    return FileNotFoundError(without_passwords(f"{path} does not exist."))


def folder_of(path: PathLike) -> str:
    return posixpath.dirname(absolute(path))


def real_path(path: PathLike) -> str:
    """One spelling for all the ways to a file: links are followed."""
    return absolute(os.path.realpath(absolute(path))) if is_local(path) else str(path).rstrip("/")


def is_same(first: PathLike, second: PathLike) -> bool:
    """Whether two paths or URLs lead to one place. On macOS they may differ in case and still do."""
    with suppress(OSError):
        if is_local(first) and is_local(second):
            return os.path.samefile(absolute(first), absolute(second))
    return locate(real_path(first)) == locate(real_path(second))


def ways_to(target: PathLike, folder: PathLike) -> list[str]:
    """What a file in `folder` records of another folder, to find it after a move. `follow` reads these.

    A way is relative, as the paths are spelled and as links lead. A local one is absolute as well.
    """
    if not (is_local(target) and is_local(folder)):
        ways = [way_to(target, folder)] if locate(target)[0] == locate(folder)[0] else []
    else:
        ways = [way_to(target, folder), way_to(real_path(target), real_path(folder)), absolute(target)]
    return [*dict.fromkeys(filter(None, ways))]


def way_to(path: PathLike, folder: PathLike) -> str | None:
    """A path relative to a folder of the same file system. None if they are on two drives."""
    if not is_local(path):
        return posixpath.relpath(locate(path)[1], locate(folder)[1])
    with suppress(ValueError):
        return os.path.relpath(absolute(path), absolute(folder)).replace(os.path.sep, "/")
    return None


def follow(way: str, folder: str) -> str | None:
    """Where a path that a file records leads, from a folder as it is spelled.

    None for another server or Windows share than the folder's: a file may come from anyone, so it never sends
    us to one that the user has not named.
    """
    if "://" in way or "::" in way:
        return None
    if url := re.fullmatch(r"(.*://[^/]*)(.*)", folder):
        return url[1] + posixpath.normpath(posixpath.join("/", url[2], way))
    path = os.path.normpath(os.path.join(f"{folder.rstrip('/')}/", way)).replace(os.path.sep, "/")
    drive, own = (os.path.normcase(os.path.splitdrive(each)[0]) for each in (path, folder))
    return path if drive == own or drive[:1].isalpha() else None


def exists(path: PathLike) -> bool:
    filesystem, inner = locate(path)
    return bool(filesystem.exists(inner))


def make_folder(path: PathLike) -> None:
    filesystem, inner = locate(path)
    filesystem.makedirs(inner, exist_ok=True)


def old_name(path: str) -> str:
    """Where a file or folder waits while it is replaced in two renames. A kill may leave it there."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}.old")


def kind_of(path: PathLike) -> str | None:
    """Either "file" or "directory", or None if missing. Unlike `exists`, it raises a server's errors."""
    filesystem, inner = locate(path)
    filesystem.invalidate_cache()
    try:
        return "directory" if filesystem.info(inner)["type"] == "directory" else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None


def version_of(path: PathLike) -> str | None:
    """What changes whenever a file is written, as its size and its time do. None if it is missing."""
    filesystem, inner = locate(path)
    return str(filesystem.ukey(inner)) if kind_of(path) else None


def move_aside(path: str, last: str) -> None:
    """Move a file or a folder to its `old_name`. `last` is the file without which it is not whole."""
    filesystem, inner = locate(path)
    discard(old_name(path))
    if _has_rename(filesystem):
        filesystem.mv(inner, old_name(inner))
        return
    for file in filesystem.find(inner):
        filesystem.cp_file(file, old_name(inner) + file.removeprefix(inner))
    filesystem.rm_file(locate(last)[1])  # From here on, readers take the copy.
    discard(path)


def _has_rename(filesystem: Any) -> bool:
    """An object store has none."""
    return getattr(filesystem.mv, "__func__", None) is not AbstractFileSystem.mv


def discard(path: PathLike) -> None:
    """Delete a file or a folder that nothing needs, if it is there and the server lets us."""
    _discard(*locate(path))


def _discard(filesystem: Any, inner: str) -> None:
    with suppress(Exception):
        filesystem.invalidate_cache()
        if filesystem.info(inner)["type"] == "directory":
            filesystem.rm(inner, recursive=True)
        else:
            filesystem.rm_file(inner)


def names_in(folder: PathLike) -> list[str]:
    """The names in a folder as it is now, or none if it is missing."""
    filesystem, inner = locate(folder)
    if kind_of(folder) != "directory":
        return []
    if isinstance(filesystem, LocalFileSystem):  # Its `ls` takes seven times as long.
        return os.listdir(inner)
    return [name for each in filesystem.ls(inner, detail=False) if (name := posixpath.basename(each))]


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """A temporary folder. Windows deletes no file that is still mapped, so such a one goes at exit."""
    folder = tempfile.mkdtemp(prefix="." if parent else None, dir=parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if os.path.exists(folder):
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


@contextmanager
def local_copy(path: PathLike, files: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a local path for a file, or for a folder's `files`. A remote one is downloaded, for the block."""
    found = absolute(path)
    if not exists(found) and exists(old_name(found)):
        found = old_name(found)
    filesystem, source = locate(found)
    if not filesystem.exists(source):
        raise not_found(path)
    if isinstance(filesystem, LocalFileSystem):
        yield Path(source)
        return
    with scratch_folder() as folder:
        copy = folder / "download"
        if filesystem.info(source)["type"] == "directory":
            copy.mkdir()
            for name in files:
                (copy / name).parent.mkdir(exist_ok=True)
                filesystem.get_file(f"{source}/{name}", str(copy / name))
        else:
            filesystem.get_file(source, str(copy))
        yield copy


def upload(source: Path, url: PathLike) -> None:
    """Replace a remote file, all or nothing."""
    filesystem, inner = locate(url)
    if not _has_rename(filesystem):
        with _all_or_nothing(filesystem):
            filesystem.put_file(str(source), inner)
        return
    uploaded = f"{inner}.{uuid.uuid4().hex}{TEMPORARY}"
    old = old_name(inner)
    try:
        filesystem.put_file(str(source), uploaded)
        if not _renamed(filesystem, uploaded, inner):
            _discard(filesystem, old)
            filesystem.mv(inner, old)
            filesystem.mv(uploaded, inner)
    except BaseException:
        _discard(filesystem, uploaded)
        raise
    _discard(filesystem, old)


def _all_or_nothing(filesystem: Any) -> AbstractContextManager[Any]:
    """fsspec's own `put_file` commits the part written on an exception, unless a transaction is open.

    S3 and its like have their own upload, and one instance for all threads, whose writes would join ours.
    """
    is_generic = getattr(filesystem.put_file, "__func__", None) is AbstractFileSystem.put_file
    return filesystem.transaction if is_generic and not filesystem._intrans else nullcontext()


def _renamed(filesystem: Any, source: str, target: str) -> bool:
    """Some servers rename onto no existing file. Each says so with its own error, or with none."""
    try:
        filesystem.mv(source, target)
    except Exception:
        if not (filesystem.exists(source) and filesystem.isfile(target)):
            raise
        return False
    return not filesystem.exists(source)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a local temporary file, which replaces `path` if the block ends without an error.

    Its `name` can be opened for a last check after a `flush()`. The folder of a local path must exist.
    """
    filesystem, inner = locate(path)
    if not isinstance(filesystem, LocalFileSystem):
        with tempfile.TemporaryDirectory() as folder:
            staged = Path(folder, "upload")
            with staged.open("w+b") as file:
                yield file
            upload(staged, path)
        return

    target = Path(inner)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create {target.parent}.")
    if target.is_dir() and not target.is_symlink():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file.")
    refuse_special_file(path)
    _remove_leftovers(target.parent)
    file = _open_locked(target.parent)
    keep = False
    try:
        with file:
            copy_permissions(target, Path(file.name))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # Windows renames no open file; elsewhere the lock outlasts the rename.
            if not _replaced(file.name, target):
                file.close()  # A bucket's mount lets nobody read a file that is being written.
                keep = True
                _copy_over(file.name, target)
                keep = False
    finally:
        if not keep:
            with suppress(OSError):  # A mount may forbid deleting, too.
                os.unlink(file.name)
    _sync_folder(target.parent)


def refuse_special_file(path: PathLike) -> None:
    """A rename would put a file in the place of a pipe or a device, such as /dev/null."""
    mode = os.stat(absolute(path)).st_mode if is_local(path) and exists(path) else stat.S_IFREG
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ConfigError(f"Cannot write {path}: it is a pipe, a socket or a device. Name a file.")


def copy_permissions(old: Path, new: Path) -> None:
    """Let the same people read a replacement, as far as the file system has such rules."""
    if sys.platform == "win32":  # Its files take their rules from their folder.
        return
    with suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
    with suppress(OSError):
        shutil.copystat(old, new)  # The mode, and any access control list.
        os.utime(new)


def copy_file(source: PathLike, target: PathLike) -> None:
    """Copy between any two paths or URLs, all or nothing."""
    filesystem, inner = locate(source)
    with filesystem.open(inner, "rb") as whole, atomic_write(target) as copy:
        shutil.copyfileobj(whole, copy, 2**24)


def _replaced(source: str, target: Path) -> bool:
    """False where no rename can be had. Windows has none while a reader or a scanner holds either file."""
    for seconds in _WAITS_FOR_READERS:
        try:
            os.replace(source, target)
            return True
        except OSError as error:
            if error.errno in _NO_RENAME:
                break
            if not (sys.platform == "win32" and error.errno == errno.EACCES and not target.is_dir()):
                raise
        time.sleep(seconds)
    return False


def _copy_over(source: str, target: Path) -> None:
    try:
        with open(source, "rb") as whole, target.open("wb") as copy:
            shutil.copyfileobj(whole, copy, 2**24)
            copy.flush()
            os.fsync(copy.fileno())
    except BaseException as error:
        error.add_note(
            f"{target} may be cut short, as it was copied in place. Replace it: the whole file is {source}."
        )
        raise


def _open_locked(folder: Path) -> Any:
    while True:
        file = WriteBehindFile(str(folder / f".{socket.gethostname()}.{uuid.uuid4().hex[:12]}{TEMPORARY}"))
        with suppress(OSError):  # Some cluster file systems have no locks; then nobody's clean-up gets one.
            _lock(file, wait=True)
        if os.path.exists(file.name):  # Another writer's clean-up may have come before our lock.
            return file
        file.close()


def _remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of killed writers. A living writer holds a lock on its file."""
    for leftover in folder.glob(f".*{TEMPORARY}"):
        with suppress(OSError):
            # Locks may not reach across machines, so another machine's file must be old as well.
            is_ours = leftover.name.startswith(f".{socket.gethostname()}.")
            is_old = time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS
            if sys.platform == "win32":  # It deletes no open file, and a writer closes its own to rename it.
                if is_old:
                    leftover.unlink()
            elif is_ours or is_old:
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
