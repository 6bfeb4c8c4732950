"""Kill the example at random moments, and resume it each time. It takes minutes: run this file by name.

`SOAK_SEED` repeats an earlier choice of moments, and `-s` prints them.
"""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_kit import load_executable, read_metadata, reconstruct_ema
from lightning_kit.executable.metadata import verify
from tests.examples.script import EXAMPLES, assert_same_end

STEPS, PATIENCE = 60 * 18, 300
COMMAND = [
    sys.executable,
    EXAMPLES / "train.py",
    "trainer.max_epochs=60",
    "lightning_kit/callbacks=[all,posthoc_ema]",
    "callbacks.posthoc_ema.snapshot_every_n_steps=50",
    "callbacks.last.every_n_train_steps=5",
]
RUN = Path("outputs/soak")
LAST = RUN / "checkpoints/last.ckpt"


@contextmanager
def attempt(name="soak", cwd="."):
    with Path(cwd, "console.txt").open("w") as console:
        process = subprocess.Popen(
            [*COMMAND, f"run_name={name}"],
            cwd=cwd,
            stdout=console,
            stderr=console,
            # A shell's background job ignores Ctrl-C, and hands that down.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
    assert "LightningKitWarning" not in printed(cwd)
    assert "not exactly" not in printed(cwd)


def printed(cwd="."):
    return Path(cwd, "console.txt").read_text(errors="replace")


def wait_until(condition, process, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, printed()
        assert time.monotonic() < deadline, printed()
        time.sleep(pause)


def saved_step():
    return read_metadata(LAST)["step"] if LAST.exists() else 0


def wait_for_step(step, process):
    """Wait until this attempt has saved, at `step` or later."""
    step = max(step, saved_step() + 1)
    seen = None

    def is_there():
        nonlocal seen
        before, seen = seen, LAST.exists() and LAST.stat().st_mtime_ns
        return seen != before and saved_step() >= step

    wait_until(is_there, process)


def half_written(folder=RUN / "checkpoints"):
    return set(folder.glob(".*.kit-tmp"))


def read_every_file():
    for path in RUN.rglob("*.ckpt"):
        verify(path, trusted=False)
        torch.load(path, weights_only=True)
    for path in RUN.rglob("*.safetensors"):
        load_file(path)
    for path in RUN.glob("checkpoints/posthoc/*.pt"):
        torch.load(path, weights_only=True)
    for path in RUN.glob("*.pt2"):
        load_executable(path)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with attempt("whole", folder) as process:
        assert process.wait(PATIENCE) == 0, printed(folder)
    return folder / "outputs/whole"


def finish_like(uninterrupted):
    with attempt() as process:
        assert process.wait(PATIENCE) == 0, printed()
    read_every_file()
    assert saved_step() == STEPS
    assert_same_end(RUN, uninterrupted)
    images = torch.rand(8, 1, 8, 8)
    ours, theirs = (
        [reconstruct_ema(run / "checkpoints/posthoc", 0.08), load_executable(run / "model.pt2")(images)]
        for run in (RUN, uninterrupted)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert {path.name for path in RUN.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{(RUN / 'run_id.txt').read_text()}.wandb"
    }


def test_twenty_kills_end_in_the_uninterrupted_runs_weights(uninterrupted):
    seed = int(os.environ.get("SOAK_SEED", random.randrange(10**6)))
    print(f"\nSOAK_SEED={seed}")
    chance = random.Random(seed)
    middle = chance.sample(["starting"] * 2 + ["training"] * 8 + ["saving"] * 8, 18)
    steps = [0, *sorted(chance.sample(range(1, STEPS - 200), 18)), STEPS]
    torn = 0
    for moment, step in zip(["saving", *middle, "exporting"], steps, strict=True):
        leftovers = half_written()
        with attempt() as process:
            if moment == "starting":  # Between Hydra's start and the first steps.
                wait_until(lambda: "GPU available" in printed(), process)
                time.sleep(chance.uniform(0, 1))
            elif step:
                wait_for_step(step, process)
            if moment == "training":
                time.sleep(chance.uniform(0, 0.2))
            elif moment == "saving":
                wait_until(half_written, process, pause=0.0002)
                time.sleep(chance.uniform(0, 0.002))
            elif moment == "exporting":
                wait_until(lambda: half_written(RUN), process, pause=0.001)
        assert process.returncode == -signal.SIGKILL, printed()
        is_torn = bool(half_written() - leftovers or (moment == "exporting" and half_written(RUN)))
        torn += is_torn
        print(f"Killed while {moment}; last.ckpt holds step {saved_step()}; in mid-write: {is_torn}")
        read_every_file()
    assert torn >= 3, "Too few kills struck during a write to show anything."
    finish_like(uninterrupted)


def test_sigterm_and_ctrl_c_from_outside_save_first(uninterrupted):
    for number, step, status in ((signal.SIGTERM, 200, 0), (signal.SIGINT, 600, 1)):
        with attempt() as process:
            wait_for_step(step, process)
            process.send_signal(number)
            assert process.wait(PATIENCE) == status, printed()
        assert f"Saved step {saved_step()} to" in printed()
    finish_like(uninterrupted)
