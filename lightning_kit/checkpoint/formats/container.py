"""What a format must do: recognise its files, outline them, and read them."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any, ClassVar

from lightning_kit.checkpoint.formats.outline import Outline
from lightning_kit.errors import CheckpointError
from lightning_kit.io.storage import PathLike, names_in

Load = Callable[[Path], Any]


class OtherFormat(CheckpointError):
    """A file that no format recognises."""


class Container:
    """A checkpoint on the local disk. Messages call it `shown`, which may be the URL that it came from."""

    has_only_weights: ClassVar[bool] = False  # and so does not say which they are
    can_be_mapped: ClassVar[bool] = False

    def __init__(self, path: Path, shown: PathLike, *, trusted: bool) -> None:
        self.path = path
        self.shown = shown
        self.trusted = trusted

    def read(self, *, read_tensors: bool = True, lazy: bool = False) -> Any:
        """What one process would have given to `torch.save`. Objects stay `Unbuilt` unless it is trusted.

        Without `read_tensors`, no tensor is checked, and only its shape and dtype can be relied on.
        `lazy` checks them all, but may leave them on disk, and an optimizer's out.
        """
        raise NotImplementedError

    def read_for_trainer(self, lightnings_load: Load | None = None, *, verify: bool = True) -> Any:
        """As `read`, through Lightning's own load wherever that can do it. One rank of several verifies."""
        if self.has_only_weights:
            raise CheckpointError(
                f"{self.shown} is not a checkpoint of Lightning's. Weights alone load with load_weights."
            )
        return self.read()

    def has_checksums(self) -> bool:
        """Whether `read` would notice a changed value."""
        return False


class FileContainer(Container):
    """Its module imports torch only within `read`."""

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Whether a file that starts so is of this format, whole or not."""
        raise NotImplementedError

    @staticmethod
    def outline(file: IO[bytes], shown: PathLike) -> Outline:
        """The file may be remote, and is read as little as can be."""
        raise NotImplementedError


class FolderContainer(Container):
    """Its static methods take a local folder or a URL."""

    last_file: ClassVar[str]  # It is written last, so a folder that has it is whole.

    @staticmethod
    def recognises(folder: str, names: Collection[str]) -> bool:
        """Whether a folder with these names in it has shards of this format, whole or not."""
        raise NotImplementedError

    @staticmethod
    def entries_file(folder: str) -> str:
        """The file that has Lightning's entries and ours, and so the folder's outline."""
        raise NotImplementedError

    @staticmethod
    def files(folder: str) -> list[str]:
        """What a download needs, relative to the folder."""
        return names_in(folder)
