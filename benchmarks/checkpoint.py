"""Time saves, loads and `inspect` beside what Lightning and torch do alone, and measure their memory.

A save is made in the middle of a fit with Adam, once the base file is written. Where the row has an average,
stock has `EMAWeightAveraging`. With small tensors the kit pays for each one's finite check and description.
torch's time to load depends on how quickly the system hands out fresh memory.
"""

import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytorch_lightning as pl
import torch
from common import gpt2, options, peak_memory, peak_own_memory, seconds, small_tensors, table
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback
from pytorch_lightning.plugins import AsyncCheckpointIO

from lightning_kit import EMACallback, TrainableOnlyCheckpoint, load_weights
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages


class Holder(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return sum((p - 1).square().sum() for p in self.parameters() if p.requires_grad)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad])


def many_tensors(count):
    # In blocks: torch's own load takes quadratic time in the children of one module.
    return torch.nn.Sequential(*(small_tensors(100) for _ in range(count // 100)))


def within_fits(job, device, *runs, **options):
    """Call `job(*trainers)` at the second step of a fit of each run, which is a network and its callbacks."""
    results = []

    def fit(trainers):
        def at_step(trainer, *_):
            if trainer.global_step == 2:
                fit([*trainers, trainer])

        if len(trainers) == len(runs):
            results.append(job(*trainers))
            return
        net, *callbacks = runs[len(trainers)]
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        pl.Trainer(
            accelerator=device.type,
            devices=1,
            max_steps=2,
            callbacks=[*callbacks, LambdaCallback(on_train_batch_end=at_step)],
            **dict.fromkeys(quiet, False),
            **{name: make() for name, make in options.items()},
        ).fit(Holder(net), iter([torch.zeros(1)] * 2))

    fit([])
    return results[0]


def both(build, *, ema):
    stock, ours = ([EMAWeightAveraging()], [EMACallback()]) if ema else ([], [])
    return (build(), *stock), (build(), TrainableOnlyCheckpoint(), *ours)


def milliseconds(*times):
    return [f"{each * 1e3:,.0f} ms" for each in times]


def megabytes(*sizes):
    return " / ".join(f"{size / 1e6:,.1f}" for size in sizes)


def saves(folder, rounds, stock, ours):
    def stock_and_sync():
        stock.save_checkpoint(folder / "stock.ckpt")
        with open(folder / "stock.ckpt", "rb") as file:
            os.fsync(file.fileno())

    jobs = {"stock": stock_and_sync, "kit": lambda: ours.save_checkpoint(folder / "kit.ckpt")}
    times = seconds(jobs, rounds)
    return (
        *milliseconds(*times.values()),
        f"{times['stock'] / times['kit']:.2f}x",
        megabytes(*((folder / f"{job}.ckpt").stat().st_size for job in jobs)),
        megabytes(*map(peak_memory, jobs.values())),
    )


def loads(build, device, folder, rounds, *, same_file):
    """Into a new module. Without its base, torch cannot load the kit's file."""
    module, path = Holder(build()).to(device), folder / "kit.ckpt"

    def stock():
        saved = torch.load(path if same_file else folder / "stock.ckpt", weights_only=True)
        module.load_state_dict(saved["state_dict"])

    jobs = {"stock": stock, "kit": lambda: load_weights(module, path)}
    times = seconds(jobs, rounds)
    return (
        *milliseconds(*times.values()),
        f"{times['kit'] / times['stock']:.2f}x",
        megabytes(*map(peak_own_memory, jobs.values())),
    )


def inspection(path):
    def command(*arguments):
        return lambda: subprocess.run(arguments, check=True, capture_output=True)

    jobs = {
        "torch": command(sys.executable, "-c", "import torch"),
        "kit": command(Path(sys.executable).with_name("lightning-kit"), "inspect", path),
    }
    return milliseconds(*seconds(jobs, 3).values())


def asynchronous(folder, stock, ours):
    """How long training waits, and how much of that is not Lightning's copy of the state.

    The writer's thread finishes between the timed jobs.
    """
    jobs = {}
    besides = {"stock": [], "kit": []}
    for name, trainer in {"stock": stock, "kit": ours}.items():
        jobs[name] = partial(save_noting_the_rest, trainer, folder / f"{name}.ckpt", besides[name])
        jobs[f"{name} finishes"] = partial(finish, trainer)
    times = seconds(jobs, 7)
    return (
        "GPT-2, all trained, with an average",
        *milliseconds(times["stock"], times["kit"]),
        f"{times['kit'] / times['stock']:.2f}x",
        " / ".join(milliseconds(*map(statistics.median, besides.values()))),
    )


def save_noting_the_rest(trainer, path, besides):
    plugin = trainer.strategy.checkpoint_io
    hand_over = plugin.save_checkpoint
    copying = 0

    def timed(*args, **kwargs):
        nonlocal copying
        start = time.perf_counter()
        hand_over(*args, **kwargs)
        copying = time.perf_counter() - start

    with mock.patch.object(plugin, "save_checkpoint", timed):
        start = time.perf_counter()
        trainer.save_checkpoint(path)
        besides.append(time.perf_counter() - start - copying)


def finish(trainer):
    """Wait for the writer, and update the average: a save in a real run is the first read since a step."""
    trainer.strategy.checkpoint_io.teardown()
    os.sync()
    for average in attached(trainer.lightning_module, Averages).by_name.values():
        average.step()
    # A virtual machine returns idle memory to its host, and the next copy would mostly time its way back.
    torch.ones(3 * 2**30, dtype=torch.uint8)


def main():
    device = options(__doc__).device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    cases = {  # the model, whether there is an average, and the rounds
        "GPT-2 with LoRA and an average": (lambda: gpt2(lora=True), True, 5),
        "GPT-2, all trained": (gpt2, False, 5),
        "2,000 tensors with an average": (lambda: many_tensors(2_000), True, 7),
    }
    saved, loaded, inspected = [], [], []
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch)
        for name, (build, ema, rounds) in cases.items():
            saved.append((name, *within_fits(partial(saves, folder, rounds), device, *both(build, ema=ema))))
            gc.collect()
            loaded.append((name, *loads(build, device, folder, rounds, same_file="LoRA" not in name)))
            inspected.append((name, *inspection(folder / "kit.ckpt")))
        waited = within_fits(
            partial(asynchronous, folder), device, *both(gpt2, ema=True), plugins=AsyncCheckpointIO
        )
    memory = "Extra host MB, stock / kit"
    table(["Save", "Stock and fsync", "Kit", "Faster by", "File MB, stock / kit", memory], saved)
    table(
        ["Save with `AsyncCheckpointIO`", "Stock", "Kit", "Of stock's wait", "Besides the copy, stock / kit"],
        [waited],
    )
    table(["Load", "`torch.load` and `load_state_dict`", "`load_weights`", "Of stock's time", memory], loaded)
    table(["From the shell", "`import torch`", "`lightning-kit inspect`"], inspected)


if __name__ == "__main__":
    main()
