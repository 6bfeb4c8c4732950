"""Our safetensors files against the library's."""

import json
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_kit import ConfigError, TrainableOnlyCheckpoint, export_weights, load_weights
from tests.helpers import Model, fit

DTYPES = [
    getattr(torch, name)
    for name in (
        *("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "complex64"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn_x2", "bfloat16", "float16", "float64", "complex128"),
    )
    if hasattr(torch, name)
]


def library_takes(dtype):
    try:
        return bool(safetensors.torch.save({"x": torch.empty(2, dtype=dtype)}))
    except (KeyError, safetensors.SafetensorError):
        return False


def with_tables(dtypes, seed=0):
    """Each is large enough to be left out, and of an odd length, which would misalign the next."""
    model, generator = Model(seed), torch.Generator().manual_seed(seed)
    for number, dtype in enumerate(dtypes):
        data = torch.randint(64, [65_537 * dtype.itemsize], dtype=torch.uint8, generator=generator)
        model.register_buffer(f"table{number}", data.view(dtype))
    return model


def save(model):
    model._apply = lambda *_: model  # Torch can move few of these dtypes.
    fit(model, TrainableOnlyCheckpoint(), max_epochs=1).save_checkpoint("one.ckpt")


def test_the_export_is_the_librarys_file():
    save(model := with_tables(filter(library_takes, DTYPES)))
    export_weights("one.ckpt", "all.safetensors")
    # The library writes the metadata in a random order.
    metadata = {"format": "pt", "made_as": "lightning-kit output"}
    theirs = (safetensors.torch.save(model.state_dict(), metadata) for _ in range(64))
    assert Path("all.safetensors").read_bytes() in theirs
    assert Path("all.safetensors").stat().st_mode == Path("one.ckpt").stat().st_mode
    assert not list(Path().glob(".*"))


def test_the_base_file_is_aligned_and_holds_any_dtype():
    save(model := with_tables(DTYPES))
    (path,) = Path().glob("base-*")
    data, stored = path.read_bytes(), safetensors.torch.load_file(path)
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    assert not [key for key, t in stored.items() if (length + header[key]["data_offsets"][0]) % t.itemsize]
    assert {t.dtype for t in stored.values()} >= {*filter(library_takes, DTYPES)} - {
        getattr(torch, "float4_e2m1fn_x2", None)
    }
    load_weights(other := with_tables(DTYPES, seed=1), "one.ckpt")
    for ours, theirs in zip(other.buffers(recurse=False), model.buffers(recurse=False), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    with pytest.raises(ConfigError, match="safetensors cannot hold"):
        export_weights("one.ckpt", "all.safetensors")
