"""A safetensors writer that holds one tensor at a time. The library's own wants them all in host memory."""

import io
import json
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch

from lightning_kit.core.content import content_size, is_dense_or_dtensor, is_dtensor, raw_bytes
from lightning_kit.core.messages import progress

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def is_native(value: Any) -> bool:
    """Whether safetensors can hold the value as it is."""
    return is_dense_or_dtensor(value) and value.dtype in DTYPE_CODES


def write_tensors(
    file: IO[bytes],
    values: Mapping[str, Any],
    metadata: Mapping[str, str],
    full_tensors: Iterator[Any] | None = None,
) -> None:
    """Write the values in their order. One that is not native becomes the bytes of its `torch.save`.

    Sharded values only describe the tensors, which `full_tensors` then supplies one by one.
    """
    full_tensors = full_tensors or iter(values.values())
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, value in values.items():
        size = content_size(value) if is_native(value) else len(_packed(value))
        code, shape = (DTYPE_CODES[value.dtype], list(value.shape)) if is_native(value) else ("U8", [size])
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for value in progress(values.values(), "Writing tensors"):
        file.write(raw_bytes(next(full_tensors)) if is_native(value) else _packed(next(full_tensors)))


def _packed(value: Any) -> memoryview:
    """For a sharded value, a blank of the right length."""
    buffer = io.BytesIO()
    torch.save(torch.empty(value.shape, dtype=value.dtype) if is_dtensor(value) else value, buffer)
    return buffer.getbuffer()


def unpacked(stored: torch.Tensor) -> Any:
    """Undo the packing of a value that was not native."""
    return torch.load(io.BytesIO(raw_bytes(stored)), map_location="cpu", weights_only=True)
