"""ExactResume: the time to resume at batch 10,000, and what the callback adds to each step.

Most of that is seeding. A cheaper way would give other random numbers, so runs under way would not resume
exactly.
"""

import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from common import options, seconds, table
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_kit import ExactResume

RESUME_AT, BATCH_SIZE, TIMED_STEPS = 10_000, 8, 500


class Samples(Dataset):
    """Counts its loads. Each is a small random crop, far cheaper than decoding a real image."""

    def __init__(self) -> None:
        self.loads = 0

    def __len__(self) -> int:
        return 2 * RESUME_AT * BATCH_SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        self.loads += 1
        return torch.rand(32, 32)[index % 32]


class Stream(IterableDataset):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Tiny(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(32, 1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(device: torch.device, exact: bool, loader: DataLoader, steps: int, path: Path | None = None):
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1,
        max_steps=steps,
        callbacks=[ExactResume(0)] if exact else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Tiny(), loader, ckpt_path=path)
    return trainer


def main() -> None:
    device = options(__doc__).device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    shuffled = partial(DataLoader, batch_size=BATCH_SIZE, shuffle=True)
    cases = {
        "ExactResume, map-style": (True, shuffled),
        "ExactResume, iterable": (True, lambda samples: DataLoader(Stream(samples), BATCH_SIZE)),
        "StatefulDataLoader alone": (False, partial(StatefulDataLoader, batch_size=BATCH_SIZE, shuffle=True)),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stopped.ckpt")
        for name, (exact, make_loader) in cases.items():
            start = time.perf_counter()
            fit(device, exact, make_loader(Samples()), RESUME_AT).save_checkpoint(path, weights_only=False)
            training, samples = time.perf_counter() - start, Samples()
            start = time.perf_counter()
            fit(device, exact, make_loader(samples), RESUME_AT + 1, path)
            resuming = time.perf_counter() - start
            rows.append((name, f"{resuming:.2f} s", f"{resuming / training:.1%}", f"{samples.loads:,}"))
    table(
        (f"Resume at batch {RESUME_AT:,}, and one step", "Time", "Of training so far", "Samples loaded"), rows
    )

    jobs = {"Lightning alone": False, "ExactResume": True}
    times = seconds(
        {name: partial(fit, device, exact, shuffled(Samples()), TIMED_STEPS) for name, exact in jobs.items()},
        5,
    )
    rows = [
        (name, f"{time / TIMED_STEPS * 1e3:.2f} ms", f"{time / times['Lightning alone']:.2f}x")
        for name, time in times.items()
    ]
    table(("Step of a 33-parameter model", "Time", "Ratio"), rows)


if __name__ == "__main__":
    main()
