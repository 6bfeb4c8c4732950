"""The containers that a checkpoint comes in. Each has a file here, and a line in `FORMATS`."""

import pkgutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

from lightning_kit.checkpoint.formats.container import Container, FileContainer, FolderContainer, OtherFormat
from lightning_kit.checkpoint.formats.outline import Outline
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import USE_ANOTHER
from lightning_kit.io.storage import PathLike, absolute, kind_of, local_copy, locate, move_aside, old_name

C = TypeVar("C")

# Each is imported when its turn comes, so that a file is recognised and outlined without torch.
FORMATS = (
    "lightning_kit.checkpoint.formats.safetensors_file:SafetensorsFile",
    "lightning_kit.checkpoint.formats.torch_zip:TorchZip",
    "lightning_kit.checkpoint.formats.torch_legacy:TorchLegacyFile",
    "lightning_kit.checkpoint.formats.zero_folder:ZeroFolder",
    "lightning_kit.checkpoint.formats.dcp_folder:DcpFolder",
)

_START = 512  # bytes
_BLOCK = 2**16


@contextmanager
def open_checkpoint(path: PathLike, *, trusted: bool, downloaded: Path | None = None) -> Iterator[Container]:
    """The container at a path or URL, to be read within the block."""
    with local_checkpoint(downloaded or path) as local_path:
        if local_path.is_dir():
            yield _whole_folder(local_path, path)(local_path, path, trusted=trusted)
        else:
            with local_path.open("rb") as file:
                start = file.read(_START)
            yield _file_format(start, path)(local_path, path, trusted=trusted)


@contextmanager
def read_outline(path: PathLike) -> Iterator[Outline]:
    """Whatever goes wrong in the block is taken for damage: the contents may be of any shape."""
    if kind_of(path) == "directory":
        path = _whole_folder(path, path).entries_file(_without_slash(path))
    filesystem, inner = locate(path)
    with filesystem.open(inner, "rb", block_size=_BLOCK) as file:
        try:
            container = _file_format(file.read(_START), path)
            file.seek(0)
            outline = container.outline(file, path)
            outline.has_only_weights = container.has_only_weights
            yield outline
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            raise CheckpointError(
                f"{path} is not a checkpoint, or is damaged ({error!r:.100}). {USE_ANOTHER}"
            ) from error


def local_checkpoint(path: PathLike) -> AbstractContextManager[Path]:
    """A local path for a file or a sharded folder. A remote one is downloaded, for the block."""
    found = absolute(path)
    if not last_written(found) and last_written(old_name(found)):
        path = old_name(found)
    container = folder_format(path)
    # Any other folder may hold anything, so none of it is downloaded.
    return local_copy(path, container.files(_without_slash(path)) if container else ())


def folder_format(folder: PathLike) -> type[FolderContainer] | None:
    """None unless it is a folder, and a checkpoint whose save came to its end."""
    if kind_of(folder) != "directory":  # Some servers answer with an error for a name beneath a file.
        return None
    for container in _formats(FolderContainer):
        if kind_of(f"{_without_slash(folder)}/{container.last_file}") == "file":
            return container
    return None


def has_shards(folder: str, names: Collection[str]) -> bool:
    """Whether a folder that has these names is a checkpoint, whole or not."""
    return any(container.recognises(folder, names) for container in _formats(FolderContainer))


def last_written(path: str) -> str | None:
    """The file whose arrival made a checkpoint. None for a folder whose upload was cut short."""
    if kind_of(path) == "file":
        return path
    container = folder_format(path)
    return f"{path}/{container.last_file}" if container else None


def set_aside(path: str) -> None:
    """Free the name of a file for a folder, or that of a folder for a file. Readers still find it."""
    if last := last_written(path):
        move_aside(path, last)


def _file_format(start: bytes, shown: PathLike) -> type[FileContainer]:
    if not start:
        raise OtherFormat(f"{shown} is empty. {USE_ANOTHER}")
    for container in _formats(FileContainer):
        if container.recognises(start):
            return container
    raise OtherFormat(f"{shown} is not a checkpoint: it was not written by torch.save. Check the path.")


def _whole_folder(folder: PathLike, shown: PathLike) -> type[FolderContainer]:
    container = folder_format(folder)
    if container is None:
        names = " or ".join(each.last_file for each in _formats(FolderContainer))
        raise CheckpointError(
            f"{shown} is a folder, but no whole sharded checkpoint: it has no file called {names}. "
            "Check the path, and copy the shards from every node."
        )
    return container


def _formats(kind: type[C]) -> Iterator[type[C]]:
    for name in FORMATS:
        container = pkgutil.resolve_name(name)
        if issubclass(container, kind):
            yield container


def _without_slash(folder: PathLike) -> str:
    return str(folder).rstrip("/")
