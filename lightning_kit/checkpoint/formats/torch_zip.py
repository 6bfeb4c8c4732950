"""What `torch.save` writes: a zip with one pickle, and a record for each tensor's storage."""

import errno
import io
import sys
import zipfile
import zlib
from typing import IO, Any

from lightning_kit.checkpoint.formats.container import FileContainer, Load, OtherFormat
from lightning_kit.checkpoint.formats.outline import Outline, OutlineUnpickler
from lightning_kit.core.versions import record_size
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import USE_ANOTHER, check_size
from lightning_kit.io.storage import PathLike
from lightning_kit.io.zips import has_checksums, is_folder, name_within, refuse_other_compression

_PICKLE = "data.pkl"


class TorchFile(FileContainer):
    """Any file that `torch.load` reads."""

    def read(self, *, read_tensors: bool = True, lazy: bool = False) -> Any:
        from lightning_kit.io.torch_file import load_file

        return load_file(self.path, self.shown, trusted=self.trusted, verify=read_tensors, mapped=lazy)

    def read_for_trainer(self, lightnings_load: Load | None = None, *, verify: bool = True) -> Any:
        from lightning_kit.io.torch_file import load_file

        return load_file(
            self.path, self.shown, trusted=self.trusted, verify=verify, plain_load=lightnings_load
        )


class TorchZip(TorchFile):
    can_be_mapped = True

    @staticmethod
    def recognises(start: bytes) -> bool:
        return b"PK".startswith(start[:2])

    @staticmethod
    def outline(file: IO[bytes], shown: PathLike) -> Outline:
        starts_as_torchs = f"/{_PICKLE}".encode() in file.read(512)
        file.seek(0)
        records = _open_records(file)
        if records and records.has_record(_PICKLE):
            return Outline(_read_pickle(records, file, shown), records)
        if records and not starts_as_torchs:
            return Outline(None)  # An executable.
        error = CheckpointError if starts_as_torchs else OtherFormat
        raise error(f"{shown} is truncated, or its directory is damaged. {USE_ANOTHER}")

    def has_checksums(self) -> bool:
        return has_checksums(self.path)


class _Records:
    """In place of torch's reader, which is ten times as fast but needs torch to be imported."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        refuse_other_compression(self._zip)
        self._records = {name_within(each): each for each in self._zip.infolist() if not is_folder(each)}

    def has_record(self, name: str) -> bool:
        return name in self._records

    def get_record_size(self, name: str) -> int:
        return self._records[name].file_size

    def get_record(self, name: str) -> bytes:
        with self._zip.open(self._records[name]) as stream:
            return stream.read(self.get_record_size(name))  # It checks the CRC.


def _open_records(file: IO[bytes]) -> Any:
    """None if the directory cannot be read."""
    torch = sys.modules.get("torch")
    try:
        return torch.PyTorchFileReader(file) if torch else _Records(file)
    except (RuntimeError, ValueError, zipfile.BadZipFile):
        return None
    except OSError as error:
        if error.errno == errno.EINVAL:  # In a short file, torch's search goes back past the start.
            return None
        raise


def _read_pickle(records: Any, file: IO[bytes], shown: PathLike) -> Any:
    check_size(record_size(records, file, _PICKLE), shown)
    data = records.get_record(_PICKLE)
    is_checked = isinstance(records, _Records)
    if not (is_checked or _has_its_checksum(data, file, records.get_record_offset(_PICKLE))):
        raise CheckpointError(f"{shown} is damaged: the record {_PICKLE} fails its checksum. {USE_ANOTHER}")
    return OutlineUnpickler(io.BufferedReader(io.BytesIO(data), 2**16)).load()  # It is faster with `peek`.


def _has_its_checksum(data: bytes, file: IO[bytes], offset: int) -> bool:
    """torch writes each record's checksum after it, unless told to write none, and never reads one."""
    file.seek(offset + len(data))
    return file.read(4) != b"PK\x07\x08" or int.from_bytes(file.read(4), "little") in (0, zlib.crc32(data))
