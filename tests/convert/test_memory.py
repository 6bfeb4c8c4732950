"""An export leaves a checkpoint's tensors on disk. What torch allocates meanwhile is counted."""

import itertools
import os
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn
from torch.profiler import ProfilerActivity, profile

import lightning_kit as kit
from lightning_kit.cli import main
from lightning_kit.convert import export
from tests.helpers import Model, assert_identical, fit

LARGEST = 256 * 256 * 4
LAYERS = 24


class Deep(Model):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(*(nn.Linear(256, 256) for _ in range(LAYERS)), nn.Linear(256, 2))
        self.tied = self.head

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters())


def train(**options):
    other = kit.EMACallback(0.5, name="other", evaluate=False)
    posthoc = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=1, dirpath="posthoc")
    callbacks = kit.EMACallback(), other, posthoc, kit.TrainableOnlyCheckpoint()
    fit(model := Deep(), *callbacks, max_epochs=1, **options).save_checkpoint("last.ckpt")
    return model


def most_allocated(command):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    # A mapped file is reported too, and is larger than any tensor.
    return max(itertools.accumulate(size for size in changes if abs(size) <= LARGEST))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_an_export_holds_a_few_tensors(precision):
    model = train(precision=precision)
    for name in ("ema", "training", "other"):
        for out in ("out.ckpt", "out.safetensors"):
            assert most_allocated(f"export last.ckpt {out} --weights {name}") <= 3 * LARGEST
        with kit.use_weights(model, name):
            expected = dict(model.state_dict())
            assert_identical(dict(torch.load("out.ckpt")["state_dict"]), expected)
            assert_identical(safetensors.torch.load_file("out.safetensors"), dict(sorted(expected.items())))
    assert not list(Path().glob(".*"))


def test_verify_holds_a_few_tensors():
    train()
    assert most_allocated("verify last.ckpt") <= 3 * LARGEST


@pytest.mark.parametrize("checkpoint", ["", "--checkpoint last.ckpt"])
def test_posthoc_holds_one_average(checkpoint):
    train()
    taken = most_allocated(f"posthoc posthoc out.safetensors --sigma-rel 0.1 {checkpoint}")
    assert LAYERS * LARGEST <= taken <= (LAYERS + 3) * LARGEST


@pytest.mark.parametrize("out", ["out.ckpt", "out.safetensors"])
def test_a_checkpoint_may_be_replaced_during_an_export_but_not_written_to(out, monkeypatch):
    def meanwhile(change):
        def check_then_change(*args, **kwargs):
            notes = check_export(*args, **kwargs)
            change()
            return notes

        monkeypatch.setattr(export, "check_export", check_then_change)

    def write_in_place():
        with open("last.ckpt", "r+b") as file:
            file.seek(os.path.getsize("last.ckpt") // 8)
            file.write(bytes(1024))

    check_export = export.check_export
    train()
    kit.export_weights("last.ckpt", out)
    before = Path(out).read_bytes()
    shutil.copy("last.ckpt", "next.ckpt")
    os.utime("next.ckpt", (0, 0))
    meanwhile(lambda: os.replace("next.ckpt", "last.ckpt"))
    kit.export_weights("last.ckpt", out)
    meanwhile(write_in_place)
    with pytest.raises(kit.CheckpointError, match="was written to while it was read"):
        kit.export_weights("last.ckpt", out)
    assert Path(out).read_bytes() == before


@pytest.mark.parametrize("settings", [None, Fraction(1, 3)], ids=["plain", "with objects"])
def test_a_save_while_the_file_is_opened_does_not_mix_the_two_files(settings, monkeypatch):
    def save(path, value):
        state = {"weight": torch.full((256,), float(value))}
        torch.save({"state_dict": state, "best": "x" * 64 * value, "settings": settings}, path)

    def replace_then_map(*args):
        os.replace("next.ckpt", "last.ckpt")
        return from_file(*args)

    save("last.ckpt", 1)
    save("next.ckpt", 2)
    from_file = torch.UntypedStorage.from_file
    monkeypatch.setattr(torch.UntypedStorage, "from_file", replace_then_map)
    kit.export_weights("last.ckpt", "out.ckpt")
    exported = torch.load("out.ckpt", weights_only=False)["state_dict"]
    assert torch.equal(exported["weight"], torch.full((256,), 2.0))
