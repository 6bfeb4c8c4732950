import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_kit import (
    CheckpointError,
    ConfigError,
    LightningKitWarning,
    export_executable,
    load_executable,
    read_metadata,
)
from lightning_kit.executable.load import read_record
from tests.helpers import ROOT, run_python

FIXTURE = ROOT / "tests/fixtures/format1/model.pt2"
X, IDS = torch.ones(2, 3), torch.zeros(2, dtype=torch.long)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 1234.5))

    def forward(self, x, extra, mode):
        scaled = x * self.weight if mode == "fast" else x
        return scaled + extra["ids"][0][:, None] + torch.zeros(3, device=x.device)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("executable") / "model.pt2"
    export_executable(Net(), path, (X, {"ids": [IDS]}, "fast"))
    return path


@pytest.fixture(scope="module")
def program(path):
    return load_executable(path)


def rewritten(path, change, entry="lightning_kit.json"):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile("changed.pt2", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, json.dumps(change(json.loads(content))) if name.endswith(entry) else content)
    return "changed.pt2"


def test_it_runs_in_a_process_without_lightning_or_the_source(path):
    script = f"""
import sys, torch
from lightning_kit import load_executable
program = load_executable({str(path)!r})
print(program(torch.ones(1, 3), dict(ids=[torch.tensor([2])]), "fast").tolist())
loaded = {{name.partition(".")[0] for name in sys.modules}}
assert not loaded & {{"pytorch_lightning", "lightning", "lightning_fabric", "wandb", "tests"}}
"""
    done = run_python("-c", script)
    assert (done.stdout.strip(), done.stderr) == ("[[1236.5, 1236.5, 1236.5]]", "")


def test_the_first_format_still_opens_and_runs():
    program = load_executable(FIXTURE, on_mismatch="ignore")
    assert program(torch.tensor([[1.0, 1.0], [2.0, 0.0], [0.0, 0.0]])).tolist() == [[5.5], [4.5], [0.5]]
    assert (program.metadata["format"], program.metadata["sizes"]) == (1, {"batch": {"min": 1, "max": None}})


def test_the_record_is_read_without_loading(path, program):
    assert read_metadata(path) == program.metadata
    assert program.metadata["model"] == f"{__name__}.Net"
    assert repr(program).endswith("Net(x: float32[batch, 3], extra: {ids: [int64[batch]]}, mode: 'fast')")
    torch.save({}, "other.pt")
    assert read_record("other.pt", "other.pt") is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X.double()}, r"Input x must be float32\[batch, 3\], but its dtype is float64"),
        ({"x": X[0]}, r"Input x .* of rank 1 instead of 2"),
        ({"x": torch.ones(2, 4)}, r"Input x .* dimension 1 is fixed at 3"),
        ({"x": X.numpy()}, r"Input x .* of type ndarray"),
        ({"x": X[:1]}, r"Input extra.ids.0 must be int64\[batch\].* while batch is 1 in x"),
        ({"extra": [IDS]}, r"Input extra must be \{ids: .* of type list"),
        ({"extra": {"id": [IDS]}}, r"Input extra .* has the keys \['id'\]"),
        ({"extra": {"ids": [IDS, IDS]}}, r"Input extra.ids .* its length is 2"),
        ({"mode": "slow"}, r"Input mode must be 'fast', but it is 'slow'"),
        ({"mask": X}, r"takes \(x: .* mask is unexpected"),
    ],
)
def test_a_wrong_call_names_the_input_and_what_was_expected(program, change, message):
    with pytest.raises(ConfigError, match=message):
        program(**{"x": X, "extra": {"ids": [IDS]}, "mode": "fast", **change})


def test_missing_and_doubled_arguments_are_named(program):
    with pytest.raises(ConfigError, match="x is given twice and extra is missing and mode is missing"):
        program(X, x=X)


def test_other_versions_follow_the_policy(path):
    old = rewritten(path, lambda record: record | {"versions": record["versions"] | {"torch": "1.9.0"}})
    with pytest.warns(LightningKitWarning, match=r"torch +1\.9\.0"):
        load_executable(old)
    with pytest.raises(CheckpointError, match=r"torch +1\.9\.0"):
        load_executable(old, on_mismatch="error")
    assert load_executable(old, on_mismatch="ignore").metadata["versions"]["torch"] == "1.9.0"


def test_device_moves_the_weights_the_inputs_and_what_the_program_creates(path):
    assert load_executable(path, device="meta")(X, {"ids": [IDS]}, "fast").is_meta
    with pytest.raises(ConfigError, match="device='cuda:99'"):
        load_executable(path, device="cuda:99")


def test_damaged_foreign_and_newer_files_are_refused(path):
    def assert_refused(file, message):
        with pytest.raises(CheckpointError, match=message):
            load_executable(file)

    content, weight = path.read_bytes(), torch.tensor(1234.5).numpy().tobytes()
    for damaged, message in [
        (b"", "empty"),
        (content[: len(content) // 2], "truncated"),
        (content.replace(weight, b"\x01" + weight[1:], 1), "checksum"),
    ]:
        Path("damaged.pt2").write_bytes(damaged)
        assert_refused("damaged.pt2", message)
    torch.save({}, "other.pt2")
    assert_refused("other.pt2", "not an executable")
    assert_refused(".", "folder")
    assert_refused(rewritten(path, lambda record: {"format": 2}), "Upgrade lightning_kit")
    assert_refused(rewritten(path, lambda record: []), "damaged")
    assert_refused(rewritten(path, lambda graph: {}, "models/model.json"), "cannot open")
    with pytest.raises(FileNotFoundError):
        load_executable("missing.pt2")
