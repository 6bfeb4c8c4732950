"""What the kit adds to an ONNX file: its metadata, a checksum, and the data file of a large model.

The `onnx` package would parse every weight to get at the metadata, so those few fields are handled here.
"""

import io
import json
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from lightning_kit.errors import CheckpointError
from lightning_kit.executable.record import Record, parse_record
from lightning_kit.io.conventions import KEY
from lightning_kit.io.outputs import OUTPUT_MARK, suffix_of
from lightning_kit.io.storage import (
    PathLike,
    atomic_write,
    copy_file,
    discard,
    exists,
    folder_of,
    is_local,
    locate,
    names_in,
)

RECORD_LIMIT = 256 * 2**20
_DATA_FILE = f"{KEY}.data_file"
_DATA_CHECKSUM = f"{KEY}.data_checksum"
_DATA_NAME = re.compile(r"([^/\\:]+)\.[0-9a-f]{12}\.data")
# protobuf's numbers for a model's `metadata_props`, for their two fields, and for two kinds of value.
_METADATA, _ENTRY_KEY, _ENTRY_VALUE = 14, 1, 2
_NUMBER, _BYTES = 0, 2


def is_onnx(path: PathLike) -> bool:
    return suffix_of(path) == ".onnx"


def new_data_name(path: PathLike) -> str:
    """Each export's data file has a name of its own, so that one rename replaces the pair."""
    return f"{_name_of(path)}.{uuid.uuid4().hex[:12]}.data"


def _name_of(path: PathLike) -> str:
    """Without what another system would read as a folder or a drive."""
    return re.sub(r"[\\:]", "_", posixpath.basename(locate(path)[1]))


def finish(file: IO[bytes], record: str, data: Path | None) -> None:
    """Add our metadata to a saved model. protobuf takes fields that are appended as a part of it."""
    entries = {KEY: record}
    if data:
        with data.open("rb") as weights:
            entries |= {_DATA_FILE: data.name, _DATA_CHECKSUM: _checksum(weights, data.stat().st_size)}
    file.seek(0, io.SEEK_END)
    file.write(_encoded(entries))
    file.write(_seal(_checksum(file, file.tell())))
    file.flush()


@contextmanager
def replacing_pair(path: PathLike) -> Iterator[IO[bytes]]:
    """As `atomic_write`. A data file that is written beside the temporary file arrives before the model."""
    try:
        with atomic_write(path) as file:
            yield file
            name = _data_name(_read_entries(file))
            if name and not is_local(path):
                copy_file(Path(file.name).with_name(name), _beside(path, name))
    finally:
        with suppress(Exception):  # What cannot be shown to be unused stays, and the export has its result.
            _remove_unused_data(path)


def _remove_unused_data(path: PathLike) -> None:
    """A copy of an earlier export may still need its data file, whatever the copy is called."""
    names = names_in(folder_of(path))
    unused = {found[0] for found in map(_DATA_NAME.fullmatch, names) if found and found[1] == _name_of(path)}
    for name in names:
        filesystem, inner = locate(_beside(path, name))
        if unused and not _DATA_NAME.fullmatch(name) and filesystem.isfile(inner):
            with suppress(ValueError), filesystem.open(inner, "rb", block_size=2**16) as model:
                unused.discard(_data_name(_read_entries(model)) or "")
    for name in unused:
        discard(_beside(path, name))


def _read_entries(file: IO[bytes]) -> dict[str, str]:
    """The model's metadata. Raises ValueError for a file that is cut short, or is no protobuf."""
    entries = {}
    for number, length in _fields(file):
        if number == _METADATA:
            if length > RECORD_LIMIT:
                raise ValueError("its record is larger than 256 MiB")
            entry = io.BytesIO(file.read(length))
            texts = {field: entry.read(size).decode() for field, size in _fields(entry)}
            entries[texts.get(_ENTRY_KEY, "")] = texts.get(_ENTRY_VALUE, "")
    return entries


def read_onnx_record(local: Path, shown: PathLike) -> Record:
    if local.is_dir():
        raise CheckpointError(f"{shown} is a folder, not an executable. Name a file.")
    try:
        with local.open("rb") as file:
            saved = json.loads(_read_entries(file).get(KEY, "null"))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{shown} is damaged ({error}). Use another copy.") from error
    if saved is None:
        raise CheckpointError(
            f"{shown} is not an executable of lightning_kit. Open another ONNX file with ONNX Runtime."
        )
    return parse_record(saved, shown)


def fetch_and_verify(local: Path, path: PathLike) -> Path:
    """Check every byte of the `local_copy` of a model and of its data file. Returns the model beside that."""
    with local.open("rb") as file:
        sealed = max(local.stat().st_size - len(_seal(xxhash.xxh3_64_hexdigest(b""))), 0)
        seal = _seal(_checksum(file, sealed))
        if file.read() != seal:
            raise _changed(path)
        entries = _read_entries(file)
    name = _data_name(entries)
    if name is None:
        return local
    # One link at a time: in a cache, the pair is two links to files of other names.
    while local.is_symlink() and not local.with_name(name).exists():
        local = local.parent / local.readlink()
    data = local.with_name(name)
    source = data if is_local(path) else _beside(path, name)
    if not exists(source):
        raise CheckpointError(
            f"{path} keeps its weights in {name}, which is missing. Put it beside the file."
        )
    if not is_local(path):
        copy_file(source, data)
    with data.open("rb") as weights:
        if _checksum(weights, data.stat().st_size) != entries.get(_DATA_CHECKSUM):
            raise _changed(source)
    return local


def _changed(path: PathLike) -> CheckpointError:
    return CheckpointError(
        f"{path} fails its checksum: it is damaged, or another tool has changed it. Use another copy, or run "
        "a changed model with ONNX Runtime itself."
    )


def _beside(path: PathLike, name: str) -> str:
    return posixpath.join(folder_of(path), name)


def _data_name(entries: Mapping[str, str]) -> str | None:
    """A file may come from anyone, so it can name nothing outside its folder."""
    name = entries.get(_DATA_FILE, "")
    return name if _DATA_NAME.fullmatch(name) else None


def _checksum(file: IO[bytes], length: int) -> str:
    """Of the first bytes, after which the file is left."""
    digest = xxhash.xxh3_64()
    file.seek(0)
    while chunk := file.read(min(2**24, length - file.tell())):
        digest.update(chunk)
    return digest.hexdigest()


def _seal(checksum: str) -> bytes:
    """How the file ends: with the checksum of all that is before, and the mark of an output."""
    return _encoded({f"{KEY}.checksum": checksum, "made_as": OUTPUT_MARK})


def _encoded(entries: Mapping[str, str]) -> bytes:
    return b"".join(
        _field(_METADATA, _field(_ENTRY_KEY, key.encode()) + _field(_ENTRY_VALUE, value.encode()))
        for key, value in entries.items()
    )


def _field(number: int, content: bytes) -> bytes:
    head = [number << 3 | _BYTES]
    length = len(content)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content


def _fields(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the number and the length of each field that has bytes, with the file at their start."""
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        number, kind = divmod(_read_number(file), 8)
        if not number or kind not in (_NUMBER, _BYTES):
            raise ValueError("it is no ONNX file")
        value = _read_number(file)
        if kind == _BYTES:
            after = file.tell() + value
            if after > end:
                raise ValueError("it is truncated")
            yield number, value
            file.seek(after)


def _read_number(file: IO[bytes]) -> int:
    """Seven bits to a byte, the lowest first. The eighth says that more follow."""
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("it is truncated")
