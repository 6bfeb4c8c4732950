"""What needs no ONNX package: describing and verifying a released file, and asking for the extra."""

import shutil
import sys
from pathlib import Path

import fsspec
import pytest

import lightning_kit as kit
from lightning_kit.executable.metadata import verify
from tests.cli.folders import rows, run, run_json
from tests.helpers import ROOT
from tests.versions import needs


@pytest.fixture(autouse=True)
def without_the_extra(monkeypatch, isolated):
    shutil.copytree(ROOT / "tests/fixtures/onnx1", ".", dirs_exist_ok=True)
    for name in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, None)


def test_a_released_file_is_described_and_verified():
    record = kit.read_metadata("model.onnx")
    assert (record["format"], record["inputs"]["input"]["shape"]) == (1, ["batch", 64])
    assert run_json("inspect model.onnx")["outputs"] == {"type": "tensor", "dtype": "float32"}
    assert "model.onnx is whole" in run("verify model.onnx")
    assert rows() == {}


def test_a_pair_at_a_url_is_verified():
    filesystem = fsspec.filesystem("memory")
    for file in Path().iterdir():
        filesystem.pipe(f"released/{file.name}", file.read_bytes())
    assert "is whole" in run("verify memory://released/model.onnx")
    filesystem.rm("released/*.data")
    assert "which is missing" in run("verify memory://released/model.onnx", code=1)


@pytest.mark.skipif(sys.platform == "win32", reason="Links take a privilege.")
def test_links_lead_to_the_data_file():
    """As in a cache, where each file of the pair is a link to one of another name."""
    files = [*Path().glob("model.onnx*")]
    Path("v1").mkdir()
    for index, file in enumerate(files):
        Path("v1", file.name).symlink_to(f"../{file.rename(f'blob{index}')}")
    Path("latest.onnx").symlink_to("v1/model.onnx")
    assert "is whole" in run("verify v1/model.onnx")
    assert "is whole" in run("verify latest.onnx")


@pytest.mark.parametrize("pattern", ["*.onnx", "*.data"])
def test_a_changed_bit_and_a_cut_are_noticed_in_either_file(pattern):
    (path,) = Path().glob(pattern)
    whole = path.read_bytes()
    for at in {*range(0, len(whole), len(whole) // 20), *range(16), *range(len(whole) - 90, len(whole))}:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(kit.CheckpointError):
                verify("model.onnx", trusted=False)


def test_what_is_no_export_of_ours_is_called_so():
    Path("other.onnx").write_bytes(b"\x08\x0a\x12\x05other")
    assert "not an executable of lightning_kit" in run("inspect other.onnx", code=1)
    Path("folder.onnx").mkdir()
    assert "folder" in run("inspect folder.onnx", code=1)


@needs("torch", "2.9")
def test_without_the_extra_a_run_is_refused_before_it_starts():
    with pytest.raises(kit.ConfigError, match="`onnx` extra: pip install onnxscript onnxruntime"):
        kit.ExecutableMetadataCallback(export_path="new.onnx")
    with pytest.raises(kit.ConfigError, match="`onnx` extra: pip install onnxruntime"):
        kit.load_executable("model.onnx")
    assert "pip install" in run("export last.ckpt new.onnx --model a:B", code=2)
