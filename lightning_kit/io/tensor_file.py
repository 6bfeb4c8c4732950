"""Safetensors files: read by the library, and written one tensor at a time, which it cannot do."""

import functools
import io
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch

from lightning_kit.core.content import content_size, is_dense_or_dtensor, is_dtensor, raw_bytes
from lightning_kit.core.messages import progress
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import USE_ANOTHER
from lightning_kit.io.zips import verify_archive


@functools.cache
def _description(dtype: torch.dtype) -> dict[str, Any] | None:
    """The header entry that the installed library writes for one element, or None if it refuses the dtype."""
    try:
        data = safetensors.torch.save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, safetensors.SafetensorError):
        return None
    entry: dict[str, Any] = json.loads(data[8 : -dtype.itemsize])["x"]
    return entry


def is_native(value: Any) -> bool:
    """Whether safetensors can hold the value as it is."""
    return is_dense_or_dtensor(value) and _description(value.dtype) is not None


def load_tensors(local_path: Path, path: object) -> dict[str, torch.Tensor]:
    """Map a file, so that no tensor is read until it is used."""
    try:
        return safetensors.torch.load_file(local_path)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged: {error}. {USE_ANOTHER}") from error


def save_tensors(file: IO[bytes], tensors: Mapping[str, torch.Tensor], **metadata: str) -> None:
    """Write native tensors from host memory, tied ones under each name, as the library would."""
    # It would copy all that are tied or not contiguous at once. So it lays out one element of each.
    elements = {name: torch.empty(1, dtype=each.dtype, device="cpu") for name, each in tensors.items()}
    sample = safetensors.torch.save(elements)
    entries = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])
    offset = 0
    for name, entry in entries.items():
        (values_per_element,) = entry["shape"]  # two for 4-bit floats
        shape = list(tensors[name].shape)
        entry["shape"] = shape[:-1] + [size * values_per_element for size in shape[-1:]]
        entry["data_offsets"] = [offset, offset + tensors[name].nbytes]
        offset += tensors[name].nbytes
    _write_header(file, {"__metadata__": {"format": "pt", **metadata}, **entries})
    for name in progress(entries, "Writing tensors"):
        file.write(raw_bytes(tensors[name]))


def _write_header(file: IO[bytes], header: dict[str, Any]) -> None:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)


def _code(value: Any) -> str | None:
    """None also where the format counts elements in another way than torch, as for pairs of 4-bit floats."""
    entry = _description(value.dtype) if is_dense_or_dtensor(value) else None
    return entry["dtype"] if entry and entry["shape"] == [1] else None


def aligned(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values with the widest elements first, so that each starts at a multiple of its element's size."""
    return dict(sorted(values.items(), key=lambda item: -item[1].element_size() if _code(item[1]) else 0))


def stream_tensors(
    file: IO[bytes], values: Mapping[str, Any], metadata: Mapping[str, str], full_tensors: Iterator[Any]
) -> None:
    """Write `aligned` values, of which only one need be in host memory: `full_tensors` supplies them in turn.

    One that is not native becomes the bytes of its `torch.save`.
    """
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, value in values.items():
        code = _code(value)
        size = content_size(value) if code else len(_packed(value))
        shape = list(value.shape) if code else [size]
        header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    _write_header(file, header)
    for value in progress(values.values(), "Writing tensors"):
        file.write(raw_bytes(next(full_tensors)) if _code(value) else _packed(next(full_tensors)))


def _packed(value: Any) -> memoryview:
    """For a sharded value, a blank of the right length."""
    buffer = io.BytesIO()
    torch.save(torch.empty(value.shape, dtype=value.dtype) if is_dtensor(value) else value, buffer)
    return buffer.getbuffer()


def unpacked(stored: torch.Tensor) -> Any:
    """Undo the packing of a value that was not native."""
    data = io.BytesIO(raw_bytes(stored))
    verify_archive(data, "A packed entry", contents=False)
    data.seek(0)
    return torch.load(data, map_location="cpu", weights_only=True)
