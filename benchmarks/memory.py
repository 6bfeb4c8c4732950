"""What grows with the model or the number of snapshots: loads, post-hoc averages, `verify`, `export`."""

import contextlib
import io
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytorch_lightning as pl
import torch
import xxhash
from common import options, peak_own_memory, seconds, small_tensors, table
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import lightning_kit as kit
from lightning_kit.cli import main as command_line
from lightning_kit.core.content import checksums
from lightning_kit.ema.schedule import Progress
from lightning_kit.ema.snapshots import write_snapshot

FEW = 50
MANY = 500
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
# A command's process has these before it is measured.
IMPORTS = [
    "lightning_kit.convert.posthoc",
    "lightning_kit.executable.metadata",
    "peft",
    "pytorch_lightning",
    "transformers.models.gpt2.modeling_gpt2",
]


class Language(pl.LightningModule):
    """A GPT-2 with 7 MB of weights in each layer."""

    def __init__(self, layers=16, lora=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        shape = {"vocab_size": 4096, "n_positions": 64, "n_embd": 384, "n_head": 6, "n_layer": layers}
        self.net = GPT2LMHeadModel(GPT2Config(**shape, use_cache=False, bos_token_id=0, eos_token_id=0))
        if lora:
            self.net = get_peft_model(self.net, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))

    def training_step(self, batch):
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad])


class Tiny(pl.LightningModule):
    """So small that only a snapshot's overhead is left."""

    def __init__(self):
        super().__init__()
        self.net = small_tensors(2)

    def training_step(self, batch):
        return self.net(batch.float()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(module, *callbacks, steps=2, ckpt_path=None, **arguments):
    trainer = pl.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=list(callbacks), logger=False, **QUIET, **arguments
    )
    trainer.fit(module, DataLoader(torch.arange(16).repeat(steps, 1)), ckpt_path=ckpt_path)
    return trainer


def sizes(module):
    return [each.nbytes for each in module.parameters()]


def in_own_process(job):
    """The job's own memory. This process would reuse what it has freed before."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        process.submit(torch.set_num_threads, 1)  # Nothing is timed.
        return process.submit(peak_own_memory, job).result()


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        command_line([*map(str, arguments)], standalone_mode=False)


def digested(job):
    """The bytes that go into digests of tensors."""
    counts = []

    class Counting:
        def __init__(self):
            self.hasher = real()
            self.hexdigest = self.hasher.hexdigest

        def update(self, data):
            counts.append(len(data))
            self.hasher.update(data)

    real = xxhash.xxh3_128
    with mock.patch("xxhash.xxh3_128", Counting):
        job()
    return sum(counts)


def loads(folder):
    def train(**arguments):
        return fit(Language(4, lora=True), kit.EMACallback(), kit.TrainableOnlyCheckpoint(), **arguments)

    path = folder / "lora.ckpt"
    trainer = train()
    trainer.save_checkpoint(path)
    base = sum(each.nbytes for each in trainer.model.parameters() if not each.requires_grad)
    jobs = {
        "A Trainer's resume": lambda: train(steps=3, ckpt_path=path),
        "`load_weights`": lambda: kit.load_weights(Language(4, lora=True), path, averages=True),
        "`load_from_checkpoint`": lambda: kit.load_from_checkpoint(Language, path, averages=True),
    }
    rows = [(name, f"{digested(job) / base:.1f}x") for name, job in jobs.items()]
    table(["Bytes digested in a load with averages and an omitted base", "Of the base"], rows)


def snapshot_costs(folder):
    writing = {FEW: [], MANY: []}
    for turn in range(5):
        for count, times in writing.items():
            callback = kit.PostHocEMACallback(snapshot_every_n_steps=1, dirpath=folder / f"{count}-{turn}")
            start = time.perf_counter()
            fit(Tiny(), callback, steps=count)
            times.append(time.perf_counter() - start)
    folders = {count: folder / f"{count}-0" for count in writing}
    jobs = {count: partial(kit.reconstruct_ema, each, 0.075) for count, each in folders.items()}
    costs = {
        "The time of a run that writes one in each step": {n: statistics.median(writing[n]) for n in writing},
        "The time of `reconstruct_ema`": seconds(jobs, rounds=3),
        "Disk": {n: sum(file.stat().st_size for file in each.iterdir()) for n, each in folders.items()},
    }
    rows = [(name, f"{cost[MANY] / cost[FEW]:.1f}x") for name, cost in costs.items()]
    table([f"{MANY} snapshots of a tiny model", f"Against {FEW}"], rows)


def repeated(snapshot, count, folder):
    """A folder of `count` snapshots. All but the last are links to this one, which saves gigabytes."""
    run = snapshot.name.partition("-")[0]
    names = tuple(f"{run}-{step:05}-step-{step}.pt" for step in range(1, count))
    folder.mkdir()
    for name in names:
        os.link(snapshot, folder / name)
    averages = torch.load(snapshot)["lightning_kit"]["snapshot"]["averages"]
    write_snapshot(folder, Progress(averaged_steps=count, run=run, snapshots=names), averages)
    return folder


def posthoc_memory(folder):
    module = Language(1)
    path = folder / "last.ckpt"
    callback = kit.PostHocEMACallback(0.1, snapshot_every_n_steps=2, dirpath=folder / "posthoc")
    fit(module, callback).save_checkpoint(path)
    (snapshot,) = (folder / "posthoc").iterdir()
    rows = {}
    for count in (FEW, MANY):
        snapshots = repeated(snapshot, count, folder / str(count))
        posthoc = partial(command, "posthoc", snapshots, "--sigma-rel", 0.1)
        jobs = {
            "`reconstruct_ema`": partial(kit.reconstruct_ema, snapshots, 0.1),
            "`posthoc`": partial(posthoc, folder / "average.safetensors"),
            "`posthoc`, with a checkpoint": partial(posthoc, folder / "average.ckpt", "--checkpoint", path),
        }
        for name, job in jobs.items():
            rows.setdefault(name, [name]).append(f"{in_own_process(job) / sum(sizes(module)):.2f}x")
    table(["Own memory, of the model", f"{FEW} snapshots", f"{MANY} snapshots"], list(rows.values()))


def command_memory(folder):
    def measure(kind, module, *callbacks, formats, weights=(), **arguments):
        path = folder / "last.ckpt"
        fit(module, kit.EMACallback(), *callbacks, **arguments).save_checkpoint(path)
        jobs = {"`verify`": partial(command, "verify", path)}
        for each in formats:
            out = folder / f"{len(rows)}-{each}"
            job = partial(command, "export", path, out, "--format", each, *weights)
            jobs[f"`export --format {each}`"] = job
        for name, job in jobs.items():
            taken = in_own_process(job)
            ratios = f"{taken / max(sizes(module)):.1f}x", f"{taken / sum(sizes(module)):.2f}x"
            rows.append((f"{name}, {kind}", *ratios))

    rows = []
    files = ("safetensors", "lightning", "pretrained")
    measure("with Adam and an average", Language(), formats=files)
    other = kit.EMACallback(0.9, name="other", evaluate=False)
    cast = {"weights": ("--weights", "other"), "precision": "bf16-true"}
    measure("bf16 with a second average, which an export casts", Language(), other, formats=files, **cast)
    omit = kit.TrainableOnlyCheckpoint()
    measure("LoRA with an omitted base", Language(lora=True), omit, formats=(*files, "peft"))
    table(["Own memory", "Of the largest tensor", "Of the model"], rows)


def change_check():
    """The checksums that tell whether a hook or a forward pass has written a tensor."""
    weights = [each.detach() for each in Language().bfloat16().parameters()]
    size = sum(each.nbytes for each in weights)
    job = partial(checksums, weights)
    memory = peak_own_memory(job)
    times = seconds({"check": job, "read": lambda: [each.view(torch.float32).sum() for each in weights]})
    row = "bf16 weights", f"{memory / size:.2f}x", f"{times['check'] / times['read']:.1f}x"
    table(["A check for changes", "Own memory, of the tensors'", "Time, of one read"], [row])


def main():
    options(__doc__)
    os.environ["TQDM_DISABLE"] = "1"  # for transformers, in the commands' processes
    multiprocessing.set_forkserver_preload(IMPORTS)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    change_check()
    for part in (loads, snapshot_costs, posthoc_memory, command_memory):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))


if __name__ == "__main__":
    main()
