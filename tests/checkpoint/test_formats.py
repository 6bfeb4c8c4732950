"""What every container format must do. A new one adds a sample here."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch

import lightning_kit as kit
from lightning_kit.checkpoint import formats
from lightning_kit.checkpoint.formats import open_checkpoint, read_outline
from lightning_kit.checkpoint.formats.container import FileContainer
from lightning_kit.checkpoint.formats.outline import Outline, Unread
from tests.averaging import assert_close
from tests.cli.folders import rows, run, run_json
from tests.fixtures.engine_folders import Tiny
from tests.helpers import ROOT, assert_identical, run_python

ENGINES = ROOT / "tests/fixtures/engines1"


def random_weights():
    return {key: tensor.clone() for key, tensor in Tiny().state_dict().items()}


def torch_file(path, **options):
    state = random_weights()
    torch.save({"state_dict": state, "global_step": 6}, path, **options)
    return state, 6


def safetensors_file(path):
    state = random_weights()
    safetensors.torch.save_file(state, path)
    return state, None


def released_folder(name, path):
    shutil.copytree(ENGINES / f"{name}.ckpt", path)
    return safetensors.torch.load_file(ENGINES / f"{name}-ema.safetensors"), 6


# Each writes a checkpoint of `Tiny`, and returns its weights and its step.
SAMPLES = {
    "SafetensorsFile": safetensors_file,
    "TorchZip": torch_file,
    "TorchLegacyFile": lambda path: torch_file(path, _use_new_zipfile_serialization=False),
    "ZeroFolder": lambda path: released_folder("zero1", path),
    "DcpFolder": lambda path: released_folder("fsdp-sharded", path),
}
FILES = [name for name in SAMPLES if not name.endswith("Folder")]


def test_each_format_has_a_sample():
    assert [name.partition(":")[2] for name in formats.FORMATS] == list(SAMPLES)


@pytest.mark.parametrize("place", ["runs", "memory://formats/runs"])
@pytest.mark.parametrize("name", SAMPLES)
def test_it_is_recognised_outlined_and_read(name, place):
    Path("runs").mkdir()
    expected, step = SAMPLES[name]("runs/sample")
    if place != "runs":
        place = f"{place}-{name}"
        fsspec.filesystem("memory").put("runs", place, recursive=True)
    path = f"{place}/sample"

    with open_checkpoint(path, trusted=False) as container:
        assert type(container).__name__ == name
    with read_outline(path) as outline:
        assert outline.contents.get("global_step") == step
    assert {name: row["step"] for name, row in rows(place).items()} == {"sample": step}
    assert run_json(f"inspect {path}")["step"] == step
    has_checksums = name not in ("SafetensorsFile", "TorchLegacyFile")
    assert run_json(f"verify {path}").get("checksums", True) == has_checksums
    kit.load_weights(model := Tiny(), path)
    for key, tensor in expected.items():
        assert_close(model.state_dict()[key], tensor)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_refused(name):
    SAMPLES[name]("whole")
    data = Path("whole").read_bytes()
    for size in (0, 1, 20, len(data) // 2, len(data) - 1):
        Path("cut").write_bytes(data[:size])
        with pytest.raises(kit.CheckpointError, match="cut is"):
            kit.load_weights(Tiny(), "cut")


def test_a_damaged_name_in_a_file_without_checksums_is_refused():
    SAMPLES["TorchLegacyFile"]("sample")
    Path("sample").write_bytes(Path("sample").read_bytes().replace(b"state_dict", b"\xfftate_dict"))
    with pytest.raises(kit.CheckpointError, match="is damaged"):
        kit.load_weights(Tiny(), "sample")


def test_files_are_outlined_without_torch():
    steps = [SAMPLES[name](name)[1] for name in FILES]
    script = f"""
import sys
sys.modules["torch"] = None
from lightning_kit.checkpoint.formats import read_outline
for name in {FILES}:
    with read_outline(name) as outline:
        print(outline.contents.get("global_step"))
"""
    assert run_python("-c", script).stdout.split() == list(map(str, steps))


def test_a_folder_whose_latest_names_another_save_is_not_read():
    SAMPLES["ZeroFolder"]("sample")
    Path("sample/latest").write_text("global_step9")
    with pytest.raises(kit.CheckpointError, match="is incomplete"):
        kit.load_weights(Tiny(), "sample")
    Path("sample/checkpoint").rename("sample/global_step9")
    assert "is whole" in run("verify sample")


def test_torchs_switch_against_all_objects_is_named_as_the_cause(monkeypatch):
    SAMPLES["ZeroFolder"]("with_objects")
    expected, _ = SAMPLES["TorchZip"]("without")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(kit.CheckpointError, match="Unset that variable"):
        kit.load_weights(Tiny(), "with_objects")
    kit.load_weights(model := Tiny(), "without")
    assert_identical(dict(model.state_dict()), expected)


class JsonFile(FileContainer):
    has_only_weights = True

    @staticmethod
    def recognises(start):
        return start.startswith(b'{"weights"')

    @staticmethod
    def outline(file, shown):
        state = {key: Unread((None, 0, [len(values)])) for key, values in json.load(file)["weights"].items()}
        return Outline({"model": state})

    def read(self, **_):
        weights = json.loads(self.path.read_text())["weights"]
        return {"model": {key: torch.tensor(values) for key, values in weights.items()}}


def test_one_class_and_one_line_teach_every_reader_a_format(monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, f"{__name__}:JsonFile"))
    for name, value in (("a", 1.0), ("b", 3.0)):
        Path(name).write_text(json.dumps({"weights": {"weight": [value] * 2, "bias": [0.0] * 2}}))
    assert {name: row["base"] for name, row in rows().items()} == {"a": None, "b": None}
    assert run_json("inspect a")["sizes"] == {"model": 16}
    assert run_json("diff a b")["unchanged"] == 1
    kit.average_checkpoints(["a", "b"], "mean.ckpt")
    kit.load_weights(norm := torch.nn.LayerNorm(2), "mean.ckpt")
    assert_identical(norm.weight.data, torch.full([2], 2.0))
