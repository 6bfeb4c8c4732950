"""What is no tensor is refused past a limit, before it is read."""

import os
import pickle
import shutil
import struct
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import lightning_kit as kit
from lightning_kit.io import conventions
from tests.helpers import ROOT, Model, assert_identical, fit, weights

HUGE = 3 * 2**30
TOO_LARGE = r"3\.0 GiB that is no tensor, and the limit is 1 GiB"


@contextmanager
def refused(match):
    tracemalloc.start()
    try:
        with pytest.raises(kit.CheckpointError, match=match):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def archive_with(name, *, size=HUGE, data=b"", compression=zipfile.ZIP_DEFLATED):
    """A zip whose directory gives its one record this size."""
    with zipfile.ZipFile("small.ckpt", "w", compression) as archive:
        archive.writestr(f"archive/{name}", data)
        archive.infolist()[0].file_size = size
    return "small.ckpt"


@pytest.mark.parametrize("name", ["data.pkl", "version", ".data/serialization_id"])
@pytest.mark.parametrize(
    "read",
    [
        kit.read_metadata,
        kit.load_executable,
        lambda path: kit.load_weights(Model(), path),
        lambda path: fit(Model(), kit.EMACallback(), ckpt_path=path),
    ],
)
def test_a_record_that_unpacks_to_too_much(name, read):
    with refused(TOO_LARGE):
        read(archive_with(name))


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_record_that_unpacks_to_more_than_it_claims(compression):
    path = archive_with("extra/lightning_kit.json", size=9, data=bytes(2**25), compression=compression)
    with refused("damaged"):
        kit.read_metadata(path)


def test_a_zip_directory_that_is_too_large():
    with open("sparse.ckpt", "wb") as file:
        file.write(b"PK")
        file.seek(HUGE)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, HUGE, 0, 0))
    for read in (kit.read_metadata, lambda path: kit.load_weights(Model(), path)):
        with refused("directory"):
            read("sparse.ckpt")


@pytest.fixture
def folder():
    return Path(shutil.copytree(ROOT / "tests/fixtures/format1/sharded.ckpt", "sharded.ckpt"))


def test_a_sharded_index_that_is_too_large(folder):
    os.truncate(folder / ".metadata", HUGE)
    with refused(TOO_LARGE):
        kit.read_metadata(folder)


def test_a_sharded_entry_that_is_too_large(folder):
    index = pickle.loads((folder / ".metadata").read_bytes())
    next(piece for where, piece in index.storage_data.items() if where.offset is None).length = HUGE
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with refused(TOO_LARGE):
        kit.read_metadata(folder)


def test_a_base_file_whose_header_is_too_large():
    fit(Model(), kit.TrainableOnlyCheckpoint(), max_steps=1).save_checkpoint("a.ckpt")
    (base,) = Path().glob("base-*")
    base.write_bytes(struct.pack("<Q", HUGE))
    os.truncate(base, HUGE + 8)
    with refused("which is damaged"):
        kit.load_weights(Model(seed=1), "a.ckpt")


def test_tensors_do_not_count_and_trust_lifts_the_limit(monkeypatch):
    monkeypatch.setattr(conventions, "NON_TENSOR_LIMIT", 50_000)
    model = Model(seed=1)
    torch.save({"model": model.state_dict()}, "tensors.pt")
    torch.save({"model": model.state_dict(), "text": "x" * 50_000}, "text.pt")
    with refused("trusted=True"):
        kit.load_weights(Model(), "text.pt")
    for path, trusted in (("tensors.pt", False), ("text.pt", True)):
        kit.load_weights(loaded := Model(), path, trusted=trusted)
        assert_identical(weights(loaded), weights(model))
