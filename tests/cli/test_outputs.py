"""What `export`, `average`, `posthoc` and `import` may replace, and what their outputs may be called."""

import os
import shutil
import zipfile
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch

import lightning_kit as kit
from lightning_kit.io.outputs import write_folder
from tests.cli.folders import run, save
from tests.helpers import Model, assert_identical, fit, weights

ARCHIVES = [
    "export a/last.ckpt {} --format lightning",
    "average a/last.ckpt --out {}",
    "posthoc a/posthoc {} --sigma-rel 0.08 --format lightning",
    "import theirs.ckpt {}",
]
TENSOR_FILES = ["export a/last.ckpt {}", "posthoc a/posthoc {} --sigma-rel 0.08"]
CASES = [
    *(
        (command, victim)
        for command in ARCHIVES
        for victim in ("b/last.ckpt", "b/posthoc/*-4.pt", "plain.ckpt")
    ),
    *((command, victim) for command in TENSOR_FILES for victim in ("b/base-*", "pretrained.safetensors")),
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for seed, name in enumerate("ab"):
        posthoc = kit.PostHocEMACallback(snapshot_every_n_steps=1, dirpath=folder / name / "posthoc")
        trainer = fit(Model(seed), kit.TrainableOnlyCheckpoint(), kit.EMACallback(), posthoc)
        trainer.save_checkpoint(folder / name / "last.ckpt")
    fit(Model()).save_checkpoint(folder / "plain.ckpt")
    save(folder / "theirs.ckpt", {"w": torch.ones(2)}, state_dict_ema={"w": torch.zeros(2)})
    safetensors.torch.save_file(weights(Model()), folder / "pretrained.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(autouse=True)
def in_project(project, isolated):
    shutil.copytree(project, ".", dirs_exist_ok=True)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "victim"), CASES)
def test_a_file_of_the_users_is_replaced_only_on_request(command, victim):
    (path,), before = Path().glob(victim), contents()
    assert "--overwrite" in run(command.format(path.as_posix()), code=2)
    assert contents() == before
    run(f"{command.format(path.as_posix())} --overwrite")
    assert path.read_bytes() != before[path]


@pytest.mark.parametrize("folder", [".", "memory://outputs"])
@pytest.mark.parametrize(("commands", "name"), [(ARCHIVES, "out.ckpt"), (TENSOR_FILES, "out.safetensors")])
def test_any_output_replaces_an_empty_file_and_any_earlier_output(commands, name, folder):
    filesystem, path = fsspec.url_to_fs(out := f"{folder}/{name}")
    filesystem.pipe(path, b"")
    for command in (*commands, commands[0]):
        before = filesystem.cat(path)
        run(command.format(out))
        assert filesystem.cat(path) != before


def test_an_export_that_a_trainer_saved_over_is_a_checkpoint():
    kit.export_weights("a/last.ckpt", "out.ckpt", weights="training")
    assert zipfile.ZipFile("out.ckpt").testzip() is None
    fit(Model(), ckpt_path="out.ckpt", max_epochs=3).save_checkpoint("out.ckpt")
    with pytest.raises(kit.ConfigError, match="no earlier export"):
        kit.export_weights("a/last.ckpt", "out.ckpt")


def test_not_even_overwrite_replaces_an_input_or_a_pipe():
    before = contents()
    for out in ("a/last.ckpt", *Path("a").glob("base-*")):
        with pytest.raises(kit.ConfigError, match="would lose its other weights"):
            kit.export_weights("a/last.ckpt", out, overwrite=True)
    assert contents() == before
    if hasattr(os, "mkfifo"):
        os.mkfifo("pipe")
        with pytest.raises(kit.ConfigError, match="it is a pipe"):
            kit.export_weights("a/last.ckpt", "pipe", overwrite=True)


def test_the_suffix_picks_the_format():
    for name in ("out.safetensors", "OUT2.SAFETENSORS", "bare", "out.ckpt"):
        kit.export_weights("a/last.ckpt", name)
    expected = weights(Model.load_from_checkpoint("out.ckpt"))
    for name in ("out.safetensors", "OUT2.SAFETENSORS", "bare"):
        assert_identical(safetensors.torch.load_file(name), expected)
    kit.export_weights("a/last.ckpt", "model-v1.5")
    assert Path("model-v1.5").read_bytes() == Path("bare").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        *(f"export a/last.ckpt model.{suffix}" for suffix in ("pt", "gguf")),
        "export a/last.ckpt model.ckpt --format safetensors",
        "export a/last.ckpt model.onnx --format lightning",
        "export a/last.ckpt model.pt2 --format safetensors",
        "export a/last.ckpt model.safetensors --format peft",
        *(command.format("model.safetensors") for command in ARCHIVES),
    ],
)
def test_a_suffix_that_would_lie_is_refused(command):
    assert "suffix" in run(command, code=2)
    assert not list(Path().glob("model*"))


def test_a_plain_loops_checkpoint_is_not_called_safetensors():
    with pytest.raises(kit.ConfigError, match="suffix"):
        kit.save_model_checkpoint(Model(), "model.safetensors")


def test_a_folder_is_never_left_as_a_mixture_that_loads(monkeypatch):
    def files(text, last=None):
        return {
            "config": lambda file: file.write(text),
            "first": lambda file: file.write(text),
            "second": last or (lambda file: file.write(text)),
        }

    def held():
        return {path.name: path.read_bytes() for path in Path("out").glob("[a-z]*")}

    write_folder("out", files(b"old"), config="config")
    with pytest.raises(ZeroDivisionError):
        write_folder("out", files(b"new", lambda _: 1 / 0), config="config")
    assert held() == {"config": b"old", "first": b"old", "second": b"old"}

    def replace(source, target, replace=os.replace):
        if Path(target).name == "first":
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        write_folder("out", files(b"new"), config="config")
    assert held() == {"first": b"old", "second": b"new"}
