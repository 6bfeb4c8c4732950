"""An average in fp32 is exported in the model's precision. The casts go to a file, one tensor at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch
from torch import Tensor

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.content import is_inexact
from lightning_kit.io.outputs import scratch_near
from lightning_kit.io.storage import PathLike
from lightning_kit.io.tensor_file import aligned, is_native, load_tensors, stream_tensors


@contextmanager
def cast_on_disk(reader: CheckpointReader, weights: str | None, out: PathLike) -> Iterator[None]:
    """Replace this set's tensors in the reader by mapped ones that `reader.state` need not cast."""
    tensors = reader.averages.weights.get(reader.name_of(weights), {}) if reader.averages else {}
    dtypes = _dtypes_by_name(reader) if weights not in (None, reader.evaluated) else {}
    to_cast = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor) and is_native(tensor) and dtypes.get(name, tensor.dtype) != tensor.dtype
    }
    if not to_cast:
        yield
        return
    with scratch_near(out) as folder:
        with (path := folder / "casts").open("wb") as file:
            _write_casts(file, to_cast, dtypes)
        tensors.update(load_tensors(path, path))
        yield


def _write_casts(file: IO[bytes], tensors: dict[str, Tensor], dtypes: dict[str, torch.dtype]) -> None:
    blanks = aligned(
        {name: torch.empty((), dtype=dtypes[name]).expand(t.shape) for name, t in tensors.items()}
    )
    stream_tensors(file, blanks, {}, (tensors[name].to(dtypes[name]) for name in blanks))


def _dtypes_by_name(reader: CheckpointReader) -> dict[str, torch.dtype]:
    """That of each averaged tensor's entries in the state dict, where they agree."""
    state = reader.stored().state
    entries: dict[str, list[Any]] = defaultdict(list)
    for key, name in reader.averages.names.items() if reader.averages else ():
        entries[name].append(state.get(key))
    return {
        name: first.dtype
        for name, (first, *others) in entries.items()
        if is_inexact(first)
        and is_native(first)
        and all(is_inexact(each) and each.dtype == first.dtype for each in others)
    }
