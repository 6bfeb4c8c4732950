"""Time `lightning-kit ls` on 1,000 checkpoints, and measure the memory of `average` for more and more.

The files are in the page cache, so the processor decides.
"""

import logging
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytorch_lightning as pl
import torch
from checkpoint import Holder
from common import options, peak_memory, table
from torch import nn

from lightning_kit import (
    EMACallback,
    HparamLogger,
    TrainableOnlyCheckpoint,
    average_checkpoints,
)

RUNS, STEPS = 100, 10


def train(net, folder, steps, *callbacks):
    class Scored(Holder):
        def training_step(self, batch):
            self.log("loss", loss := super().training_step(batch))
            return loss

    keep_all = pl.callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=-1, every_n_train_steps=1)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=steps, callbacks=[keep_all, *callbacks], **quiet)
    trainer.fit(Scored(net), iter([torch.zeros(1)] * steps))
    return sorted(folder.glob("*.ckpt"))


def list_folder(folder, name, *callbacks):
    """A few runs are trained, and the others are hard links to their files. `ls` reads each all the same."""
    runs = []
    for seed in range(2):
        layers = [nn.Linear(128, 128).requires_grad_(False), *(nn.Linear(4, 4) for _ in range(150))]
        config = {"seed": seed, **{f"group{i}": {f"key{j}": j / 7 for j in range(10)} for i in range(15)}}
        own = [*(each() for each in callbacks), HparamLogger(config)] if callbacks else []
        runs.append(train(nn.Sequential(*layers), folder / f"trained{seed}", STEPS, *own)[0].parent)
    for number in range(RUNS):
        (job := folder / "sweep" / str(number) / "checkpoints").mkdir(parents=True)
        for file in runs[number % 2].iterdir():
            (job / file.name).hardlink_to(file)
    command = [sys.executable, "-c", "from lightning_kit.cli import main; main()", "ls", folder / "sweep"]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    rows = subprocess.run(command, check=True, capture_output=True).stdout.count(b".ckpt")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return name, f"{rows:,}", f"{wall:.1f} s", f"{sum(after[:2]) - sum(before[:2]):.1f} s"


def average(paths, out):
    start = time.process_time()
    peak = peak_memory(lambda: average_checkpoints(paths, out))
    return len(paths), f"{peak / 1e6:.0f} MB", f"{time.process_time() - start:.1f} s"


if __name__ == "__main__":
    options(__doc__)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        rows = [
            list_folder(folder / "plain", "Lightning's: 300 tensors, and Adam's 900"),
            list_folder(
                folder / "kit",
                "The same with EMA, a base and 150 settings",
                EMACallback,
                TrainableOnlyCheckpoint,
            ),
        ]
        table(["`ls` of", "Files", "Time, with imports", "CPU time"], rows)

        paths = train(nn.Sequential(*(nn.Linear(500, 500) for _ in range(40))), folder / "large", 16)
        # A process for each, so that none finds memory that an earlier one freed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            rows = [pool.submit(average, paths[:k], folder / "mean.ckpt").result() for k in (2, 4, 16)]
        table(["`average` of 40 MB of weights, files", "Extra host memory", "CPU time"], rows)
