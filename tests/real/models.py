"""Two pretrained models with default arguments, beside Lightning alone: `nox -s real`. It downloads them."""

import signal
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import lightning_kit as kit
from tests.distributed.launch import run_together
from tests.helpers import assert_identical, make_trainer
from tests.real import job

WALL_CLOCK = 600  # seconds for one process, several times what it takes on two cores


def run(name, strategy, stage):
    start = time.monotonic()
    (code,), output = run_together([["-m", "tests.real.job", name, strategy, stage]], Path.cwd(), WALL_CLOCK)
    assert code == (-signal.SIGKILL if stage == "killed" else 0), output[-6000:]
    print(f"{name}, {strategy}, {stage}: {time.monotonic() - start:.0f} s")


@pytest.mark.parametrize("strategy", ["auto", "ddp", "ddp_spawn", "ddp_fork"])
@pytest.mark.parametrize("name", job.MODELS)
def test_a_fit_a_kill_a_resume_a_test_and_an_export(name, strategy):
    for stage in ("alone", "killed", "resumed"):
        run(name, strategy, stage)
    alone, ours = torch.load("alone.pt"), torch.load("resumed.pt")
    average = ours["after fit"]
    assert_identical(ours["training"], alone["after fit"])
    assert_identical(ours["after test"], average)
    oracle = {key: each.float() for key, each in torch.load("oracle.pt").items()}
    torch.testing.assert_close(average, oracle)
    print(f"test loss: {ours['test']['loss']:.4f}, alone {alone['test']['loss']:.4f}")
    assert ours["test"]["loss"] < 1.05 * alone["test"]["loss"]

    model, (_, held_out, batch_size) = job.MODELS[name].build().eval(), job.MODELS[name].data()
    kit.load_weights(model, "kit/last.ckpt")
    assert_identical(job.changing(model), average)
    (score,) = make_trainer().test(model, DataLoader(held_out, batch_size), verbose=False)
    assert score["loss"] == pytest.approx(ours["test"]["loss"], rel=1e-5)

    inputs, _ = next(iter(DataLoader(held_out, 3)))
    with torch.no_grad():
        torch.testing.assert_close(kit.load_executable("model.pt2")(inputs), model(inputs))
    kit.export_weights("kit/last.ckpt", "model.safetensors")
    assert_identical(safetensors.torch.load_file("model.safetensors"), dict(model.state_dict()))
    if name == "lora":
        assert Path("kit/last.ckpt").stat().st_size < Path("alone/last.ckpt").stat().st_size / 50
    else:  # Nothing is frozen, so Lightning's own loader takes the file, with the captured network.
        assert_identical(
            job.changing(job.ResNet.load_from_checkpoint("kit/last.ckpt", weights_only=False)), average
        )
