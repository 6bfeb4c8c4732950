"""What a file holds, but for its tensors' elements. It runs no code, and fetches only the bytes that it uses.

`torch.load` takes a hundred times as long, needs a local file, and refuses one with pickled objects.
"""

import io
import json
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import IO, Any, Self

import torch

from lightning_kit.core.names import dotted_name
from lightning_kit.core.plain import Converter
from lightning_kit.core.versions import record_size
from lightning_kit.errors import CheckpointError
from lightning_kit.io.archive import OLD_FORMAT, is_safetensors
from lightning_kit.io.formats import META_FILE, check_size
from lightning_kit.io.storage import PathLike, kind_of, locate

_BLOCK = 2**16
_DEEPSPEED_FILES = [f"checkpoint/{rank}mp_rank_00_model_states.pt" for rank in ("", "zero_pp_rank_0_")]
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}


class OtherFormat(CheckpointError):
    """A file that does not start as one of torch.save's or safetensors' does."""


class Unread(tuple[Any, ...]):
    """In place of a tensor: what it would have been built from. A tuple is the fastest to make."""

    __slots__ = ()
    storage, offset, shape = (property(itemgetter(index)) for index in range(3))


class Unbuilt(dict[Any, Any]):
    """In place of a pickled object: it only collects what the object would have been built from."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        (self := super().__new__(cls)).arguments = arguments
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> Self:
        return self

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    persistent_load = tuple

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: Unread(arguments)  # A pickle could set attributes on the class itself.
        return type(name, (Unbuilt,), {"__module__": module})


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
        with suppress(RuntimeError):
            self._archive = torch.PyTorchFileReader(file)  # zipfile takes ten times as long.
        if (archive := self._archive) is None or not archive.has_record("data.pkl"):
            if archive and not is_torchs:
                return None  # An executable.
            error = CheckpointError if is_torchs else OtherFormat
            raise error(f"{path} is truncated, or its directory is damaged.")
        check_size(record_size(archive, file, "data.pkl"), path)
        data = archive.get_record("data.pkl")
        # torch writes each record's checksum after it, unless told to write none, and never reads one.
        file.seek(archive.get_record_offset("data.pkl") + len(data))
        if file.read(4) == b"PK\x07\x08" and int.from_bytes(file.read(4), "little") not in (
            0,
            zlib.crc32(data),
        ):
            raise CheckpointError(f"{path} is damaged: the record data.pkl fails its checksum.")
        return _Unpickler(io.BufferedReader(io.BytesIO(data), _BLOCK)).load()  # It is faster with `peek`.

    def number(self, value: Any) -> float | None:
        """Read a tensor of one element."""
        if not isinstance(value, Unread):
            return value if isinstance(value, int | float) else None
        if self._archive is None or (dtype := _DTYPES.get(value.storage[1].__name__)) is None:
            return None
        data = bytearray(self._archive.get_record(f"data/{value.storage[2]}"))
        return float(torch.frombuffer(data, dtype=dtype)[value.offset])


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


def with_zeros(value: Any) -> Any:
    """An outline's contents as something that torch can save in next to no space."""
    if isinstance(value, Unread):
        dtype = _DTYPES.get(value.storage[1].__name__) if value.storage else None
        return torch.zeros((), dtype=dtype).expand(tuple(value.shape))
    if isinstance(value, dict):
        return {key: with_zeros(part) for key, part in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return list(map(with_zeros, value))
    return value if isinstance(value, str | int | float) else None


class OutlineConverter(Converter):
    """Gives the settings that pickled configs, namespaces, partials and paths would hold."""

    def convert(self, value: Any, path: str = "") -> Any:
        if isinstance(value, Unread):
            value = f"<Tensor of shape {list(value.shape)}>"
        return super().convert(_settings_in(value) if isinstance(value, Unbuilt) else value, path)


def _settings_in(value: Unbuilt) -> Any:
    name, state = dotted_name(type(value)), value.state
    if name.startswith("omegaconf.") and isinstance(state, dict):
        inner = state.get("_content", state.get("_val"))
        return _settings_in(inner) if isinstance(inner, Unbuilt) else inner
    if name.startswith("pathlib."):
        return "/".join(value.arguments).replace("\\/", "/", 1).replace("//", "/", 1)
    if name.lower().endswith("partial") and isinstance(state, tuple):
        return {"_target_": state[0], **state[2]}
    return state if name.endswith("Namespace") else dict(value) or f"<{name}>"
