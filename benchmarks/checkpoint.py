"""Time `trainer.save_checkpoint` beside a stock save, and measure the memory that it takes."""

import logging
import os
import tempfile
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from common import gpt2, options, peak_memory, seconds, small_tensors, table

from lightning_kit import EMACallback, TrainableOnlyCheckpoint, load_weights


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


def trained(net, device, *callbacks):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(accelerator=device.type, devices=1, max_steps=2, callbacks=list(callbacks), **quiet)
    trainer.fit(Holder(net), iter([torch.zeros(1)] * 2))
    trainer.lightning_module.to(device)  # as during a fit
    return trainer


def measure(name, build, device, folder, *, ema):
    stock = trained(build(), device)
    ours = trained(build(), device, TrainableOnlyCheckpoint(), *([EMACallback()] if ema else []))

    def stock_and_sync():
        stock.save_checkpoint(folder / "synced.ckpt")
        with open(folder / "synced.ckpt", "rb") as file:
            os.fsync(file.fileno())

    jobs = {
        "stock": lambda: stock.save_checkpoint(folder / "stock.ckpt"),
        "sync": os.sync,  # or the next job would pay for the stock save's write
        "synced": stock_and_sync,
        "kit": lambda: ours.save_checkpoint(folder / "kit.ckpt"),
    }
    times = seconds(jobs, rounds=1 if name.startswith("20,000") else 7)
    start = time.perf_counter()
    load_weights(ours.lightning_module, folder / "kit.ckpt", weights="training")
    times["load"] = time.perf_counter() - start
    return (
        name,
        *(f"{times[job] * 1e3:.0f} ms" for job in ("stock", "synced", "kit")),
        f"{times['stock'] / times['kit']:.1f}x",
        " / ".join(f"{(folder / f'{job}.ckpt').stat().st_size / 1e6:.1f}" for job in ("stock", "kit")),
        " / ".join(f"{peak_memory(jobs[job]) / 1e6:.0f}" for job in ("stock", "kit")),
        f"{times['load'] * 1e3:.0f} ms",
    )


if __name__ == "__main__":
    device = options(__doc__).device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    cases = {
        "GPT-2 with LoRA and EMA": (lambda: gpt2(lora=True), True),
        "GPT-2, all trained": (gpt2, False),
        "2,000 tensors with EMA": (lambda: many_tensors(2_000), True),
        "20,000 tensors with EMA": (lambda: many_tensors(20_000), True),
    }
    with tempfile.TemporaryDirectory(dir=".") as folder:
        rows = [measure(name, build, device, Path(folder), ema=ema) for name, (build, ema) in cases.items()]
    header = [
        "Model",
        "Stock",
        "Stock and fsync",
        "Kit",
        "Faster",
        "File MB, stock / kit",
        "Extra host MB",
        "Kit load",
    ]
    table(header, rows)
