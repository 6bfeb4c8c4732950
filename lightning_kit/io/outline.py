"""What a file holds, but for its tensors' elements. It runs no code, and fetches only the bytes that it uses.

`torch.load` takes a hundred times as long, and needs a local file.
Nothing here imports torch.
"""

import io
import json
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import IO, Any, NamedTuple

from lightning_kit.core.versions import record_size
from lightning_kit.errors import CheckpointError
from lightning_kit.io.formats import META_FILE, OLD_FORMAT, ZERO_SUBFOLDER, check_size, is_safetensors
from lightning_kit.io.storage import PathLike, kind_of, locate
from lightning_kit.io.unbuilt import InertUnpickler

_BLOCK = 2**16
_DEEPSPEED_FILES = [f"{ZERO_SUBFOLDER}/{rank}mp_rank_00_model_states.pt" for rank in ("", "zero_pp_rank_0_")]


class Dtype(NamedTuple):
    name: str
    size: int
    code: str  # struct's, for a number that ends with an element's bytes


_DTYPES = {
    "FloatStorage": Dtype("float32", 4, "f"),
    "DoubleStorage": Dtype("float64", 8, "d"),
    "HalfStorage": Dtype("float16", 2, "e"),
    "BFloat16Storage": Dtype("bfloat16", 2, "f"),
    "LongStorage": Dtype("int64", 8, "q"),
    "IntStorage": Dtype("int32", 4, "i"),
    "CharStorage": Dtype("int8", 1, "b"),
    "ByteStorage": Dtype("uint8", 1, "B"),
    "BoolStorage": Dtype("bool", 1, "?"),
}


class OtherFormat(CheckpointError):
    """A file that does not start as one of torch.save's or safetensors' does."""


class Unread(tuple[Any, ...]):
    """In place of a tensor: what it would have been built from. A tuple is the fastest to make."""

    __slots__ = ()
    storage, offset, shape, stride = (property(itemgetter(index)) for index in range(4))

    @property
    def dtype(self) -> Dtype | None:
        return _DTYPES.get(self.storage[1].__name__) if self.storage else None


class _Unpickler(InertUnpickler):
    persistent_load = tuple

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: Unread(arguments)  # A pickle could set attributes on the class itself.
        return super().find_class(module, name)


class _Archive:
    """In place of torch's reader, which is ten times as fast but needs torch to be imported."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        files = (record for record in self._zip.infolist() if not record.external_attr & 0x10)
        self._records = {record.filename.partition("/")[2]: record for record in files}

    def has_record(self, name: str) -> bool:
        return name in self._records

    def get_record_size(self, name: str) -> int:
        return self._records[name].file_size

    def get_record(self, name: str) -> bytes:
        record = self._records[name]
        if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("it is compressed in a way that torch cannot read")
        with self._zip.open(record) as stream:
            return stream.read(record.file_size)  # It checks the CRC.


class Outline:
    """`contents` has an `Unread` for each tensor, and an `Unbuilt` for each object."""

    def __init__(self, file: IO[bytes], path: PathLike) -> None:
        start = file.read(512)
        file.seek(0)
        self._archive: Any = None
        self.contents: Any
        if start.startswith(b"PK\x03\x04"):
            self.contents = self._from_archive(file, path, is_torchs=b"/data.pkl" in start)
        elif start.startswith(OLD_FORMAT):  # Three pickles describe the format and the machine.
            *_, self.contents = (_Unpickler(file).load() for _ in range(4))
        elif is_safetensors(start):
            self.contents = {"state_dict": _from_safetensors(file, path)}
        else:
            raise OtherFormat(f"{path} is {'not a checkpoint' if start else 'empty'}.")

    def _from_archive(self, file: IO[bytes], path: PathLike, *, is_torchs: bool) -> Any:
        torch = sys.modules.get("torch")
        with suppress(RuntimeError, zipfile.BadZipFile):
            self._archive = torch.PyTorchFileReader(file) if torch else _Archive(file)
        archive = self._archive
        if archive is None or not archive.has_record("data.pkl"):
            if archive and not is_torchs:
                return None  # An executable.
            error = CheckpointError if is_torchs else OtherFormat
            raise error(f"{path} is truncated, or its directory is damaged.")
        check_size(record_size(archive, file, "data.pkl"), path)
        data = archive.get_record("data.pkl")
        if torch and not _has_its_checksum(data, file, archive.get_record_offset("data.pkl")):
            raise CheckpointError(f"{path} is damaged: the record data.pkl fails its checksum.")
        return _Unpickler(io.BufferedReader(io.BytesIO(data), _BLOCK)).load()  # It is faster with `peek`.

    def has_elements(self, storages: Iterable[str]) -> bool:
        """Whether the directory lists these. A file of another format has none, and may be cut short."""
        return self._archive is not None and all(self._archive.has_record(f"data/{key}") for key in storages)

    def number(self, value: Any) -> float | None:
        """Read a tensor of one element."""
        if not isinstance(value, Unread):
            return value if isinstance(value, int | float) else None
        if self._archive is None or (dtype := value.dtype) is None:
            return None
        data = self._archive.get_record(f"data/{value.storage[2]}")[value.offset * dtype.size :][: dtype.size]
        padding = bytes(struct.calcsize(code := f"<{dtype.code}") - dtype.size)
        return float(struct.unpack(code, padding + data)[0])


def _has_its_checksum(data: bytes, file: IO[bytes], offset: int) -> bool:
    """torch writes each record's checksum after it, unless told to write none, and never reads one."""
    file.seek(offset + len(data))
    return file.read(4) != b"PK\x07\x08" or int.from_bytes(file.read(4), "little") in (0, zlib.crc32(data))


def _from_safetensors(file: IO[bytes], path: PathLike) -> dict[str, Unread]:
    check_size(length := int.from_bytes(file.read(8), "little"), path)
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    end = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if file.seek(end - 1) and not file.read(1):
        raise CheckpointError(f"{path} is truncated.")
    return {key: Unread((None, 0, entry["shape"])) for key, entry in header.items()}


def contents_file(path: PathLike) -> str:
    """The file that has a checkpoint's outline: itself, or one in a sharded folder or in DeepSpeed's."""
    if kind_of(path) != "directory":
        return str(path)
    files = [f"{str(path).rstrip('/')}/{name}" for name in (META_FILE, *_DEEPSPEED_FILES)]
    return next(filter(kind_of, files), files[0])


@contextmanager
def read_outline(path: PathLike) -> Iterator[Outline]:
    """Whatever goes wrong in the block is taken for damage: the contents may be of any shape."""
    filesystem, inner = locate(path)
    with filesystem.open(inner, "rb", block_size=_BLOCK) as file:
        try:
            yield Outline(file, path)
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            raise CheckpointError(f"{path} is not a checkpoint, or is damaged ({error!r:.100}).") from error
