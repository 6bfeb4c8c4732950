"""What holds for all commands and loaders, whichever kind of file they are given."""

import math
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch_ema import ExponentialMovingAverage

import lightning_kit as kit
from tests.cli.folders import Scripted, mark_nonfinite, run, run_json, save, scores
from tests.helpers import ROOT, Model, assert_identical, fit, loader, make_trainer, weights

ONE = torch.ones(2)
WRITERS = ["export {} {}", "import {} {}", "average {} --out {}"]


def with_an_average(path, average=2 * ONE):
    with fsspec.open(path, "wb") as file:
        save(file, {"w": ONE}, state_dict_ema={"w": average})
    return path


@pytest.mark.parametrize("command", WRITERS)
def test_no_spelling_of_an_input_or_its_companion_is_written_onto(command):
    paths = [with_an_average(path) for path in ("a.ckpt", "a-EMA.ckpt", "memory://spelling/a.ckpt")]
    before = [fsspec.open(path).open().read() for path in paths]
    for path, out in ("a.ckpt", "./a-EMA.ckpt"), (paths[2], "memory:///spelling/a.ckpt"):
        assert "Choose another path" in run(command.format(path, out), code=2)
    assert [fsspec.open(path).open().read() for path in paths] == before


def test_an_export_goes_neither_onto_the_base_nor_onto_a_folder():
    shutil.copytree(ROOT / "tests/fixtures/format1", "run")
    assert "Choose another path" in run(f"export run/full.ckpt {next(Path('run').glob('base-*'))}", code=2)
    assert "it is a folder" in run("export run/full.ckpt run", code=2)


@pytest.mark.filterwarnings("default::lightning_kit.errors.LightningKitWarning")
def test_no_password_of_a_url_is_printed():
    folder = "memory://user:hunter2,x@host"
    a, b = with_an_average(f"{folder}/a.ckpt"), with_an_average(f"{folder}/b.ckpt")
    fsspec.filesystem("memory").pipe(cut := f"{folder}/cut.ckpt", b"")
    commands = [f"verify {a}", f"ls {folder}", f"diff {a} {b}", f"average {a} {b} --out {folder}/mean.ckpt"]
    commands += [f"{command} --json" for command in commands]
    printed = [*map(run, [*commands, f"export {a} {folder}/out", f"import {a} {folder}/out"])]
    for path in (cut, f"{folder}/missing.ckpt"):
        with pytest.raises((kit.CheckpointError, FileNotFoundError)) as caught:
            kit.load_weights(Model(), path)
        printed += [str(caught.value), run(f"ls {path}/x", code=1)]
    with pytest.warns(kit.LightningKitWarning) as warned:
        kit.average_checkpoints([a, b], "mean.ckpt")
    assert "memory://user:***@host/b.ckpt holds the same" in str(warned[0].message)
    assert [text for text in printed if "hunter2" in text] == []


def test_verify_says_that_a_file_has_no_checksums():
    kit.export_weights(save("new.ckpt", {"w": ONE}), "a.safetensors")
    torch.save({"state_dict": {"w": ONE}}, "old.ckpt", _use_new_zipfile_serialization=False)
    for path in ("a.safetensors", "old.ckpt"):
        assert "whole" not in (text := run(f"verify {path}"))
        assert "no checksums" in text
        assert run_json(f"verify {path}")["checksums"] is False
    for path in ("new.ckpt", ROOT / "tests/fixtures/format1/sharded.ckpt"):
        assert "is whole" in run(f"verify '{path}'")


@pytest.mark.parametrize("source", ["model.pt", "model.safetensors"])
def test_lightning_reads_the_lightning_export_of_weights_alone(source):
    class Hooked(Model):
        def on_load_checkpoint(self, checkpoint):
            self.note = checkpoint["note"]  # No Trainer saved these files, so our loaders call no hook.

    models = [Model(seed) for seed in (1, 2)]
    for number, model in enumerate(models):
        kit.save_model_checkpoint(model, "model.pt")
        kit.export_weights("model.pt", "model.safetensors")
        kit.export_weights(source, f"{number}.ckpt", format="lightning")
    expected = weights(models[1])
    assert_identical(weights(Model.load_from_checkpoint("1.ckpt")), expected)
    make_trainer().validate(loaded := Model(), loader(1), "1.ckpt", False)
    assert_identical(weights(loaded), expected)
    assert_identical(torch.load("1.ckpt")["model"], expected)
    assert_identical(weights(kit.load_from_checkpoint(Hooked, "1.ckpt")), expected)
    kit.average_checkpoints(["0.ckpt", "1.ckpt"], "mean.ckpt")
    mean = (models[0].head[3].weight + models[1].head[3].weight) / 2
    for load in (kit.load_from_checkpoint, lambda cls, path: cls.load_from_checkpoint(path)):
        torch.testing.assert_close(load(Model, "mean.ckpt").head[3].weight, mean)


def test_nan_in_another_librarys_average_stops_its_export_alone():
    average = ExponentialMovingAverage([torch.tensor([1, math.nan])], 0.5)
    save("listed.ckpt", {"w": ONE}, ema=average.state_dict())
    for path in ("listed.ckpt", with_an_average("named.ckpt", torch.tensor([1, math.nan]))):
        assert "in w (weights: ema)" in run(f"export {path} out --weights ema", code=1)
        run(f"export {path} out --weights ema --allow-nonfinite")
        run(f"export {path} out --weights training")
        assert "(weights: ema)" in run(f"verify {path}", code=4)


def test_the_loaders_warn_of_a_marked_file():
    class Module(nn.ParameterDict):
        def __init__(self):
            super().__init__({"w": torch.zeros(2)})

    mark_nonfinite(save("a.ckpt", {"w": math.nan * ONE}))
    for load, target in (kit.load_weights, Module()), (kit.load_from_checkpoint, Module):
        with pytest.warns(
            kit.LightningKitWarning, match="a.ckpt is marked: it has NaN or inf by step 1 in w"
        ):
            load(target, "a.ckpt")


def test_a_copy_with_other_weights_does_not_keep_the_score():
    class Timms(Scripted):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict_ema"] = {key: 2 * value for key, value in self.state_dict().items()}

    fit(Scripted(), kit.EMACallback(0.5), ModelCheckpoint(".", "a-{step}", monitor="loss"), max_epochs=1)
    fit(Timms(), kit.HparamLogger({}), ModelCheckpoint("theirs", "b-{step}", monitor="loss"), max_epochs=1)
    for name in ("ema", "training"):
        run(f"export a-step=4.ckpt {name}.ckpt --format lightning --weights {name}")
    run("import theirs/b-step=4.ckpt imported.ckpt")
    assert {name for name, found in scores().items() if not found} == {"training.ckpt", "imported.ckpt"}
