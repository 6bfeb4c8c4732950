"""Whether `DivergenceGuard` notices dying runs and no healthy ones, what a rollback saves, and its cost.

The jobs are in divergence_jobs.py. They are tiny, and run on the CPU whatever the device.
A dying job is a digits classifier of 1,500 steps, scored on 397 held-out images. A sudden cause comes at step
500. A generation is timed beside a step of only 2 sequences of 128 tokens, so larger batches lower its share.
"""

import logging
import re
import tempfile
import warnings
from functools import partial

import pytorch_lightning as pl
import torch
from common import gpt2, options, seconds, table
from divergence_jobs import CAUSE, DYING, HEALTHY, Module

from lightning_kit import DivergenceError, DivergenceGuard, EMACallback, LightningKitWarning
from lightning_kit.guard.divergence.generation import Generation
from lightning_kit.trainer.backends import trainer_backend

SEEDS = (0, 1, 2)
WINDOW = 128
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def run(job, seed, on_divergence):
    """Return the module, the guard, the steps of its alarms, and whether it stopped the run."""
    torch.manual_seed(seed)
    module = Module(job)
    guard = DivergenceGuard(on_divergence=on_divergence, diagnose=False)
    said = []
    with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("always", LightningKitWarning)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=[guard], default_root_dir=folder, **QUIET
        )
        try:
            trainer.fit(module)
        except DivergenceError as error:
            said.append(str(error))
    text = " ".join([*(str(each.message) for each in caught), *said])
    return module, guard, list(map(int, re.findall(r"stands at \S+ at step (\d+)", text))), bool(said)


def onset(module):
    """A creeping cause has no step of its own. It counts from a lasting fall of 10 points."""
    if module.job.has_sudden_cause:
        return CAUSE
    best = max(module.accuracies.values())
    return max(step for step, accuracy in module.accuracies.items() if accuracy > best - 10)


def span(values, form):
    low, high = (format(each, form) for each in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def dying():
    clean = {}
    rows = []
    for name, (job, clean_job) in DYING.items():
        if clean_job not in clean:
            clean[clean_job] = [run(clean_job, seed, "ignore")[0].accuracy() for seed in SEEDS]
        warned = [run(job, seed, "warn") for seed in SEEDS]
        delays = [alarms[0] - onset(module) for module, _, alarms, _ in warned if alarms]
        saved = [run(job, seed, "rollback") for seed in SEEDS]
        accuracies = [module.accuracy() for module, *_ in saved]
        gaps = [ours - theirs for ours, theirs in zip(accuracies, clean[clean_job], strict=True)]
        stops = sum(has_stopped for *_, has_stopped in saved)
        rows.append(
            (
                name,
                f"{len(delays)} of {len(SEEDS)}",
                span(delays, "d") if delays else "",
                span([module.accuracy() for module, *_ in warned], ".1f"),
                span(accuracies, ".1f"),
                f"{min(gaps):+.1f}",
                span([guard.rollbacks for _, guard, *_ in saved], "d")
                + (f"; {stops} stopped" if stops else ""),
            )
        )
    header = "Named", "Steps after", "Accuracy, warned", "Rolled back", "Worst against clean", "Rollbacks"
    table(("Divergence", *header), rows)


def healthy():
    rows = []
    for name, job in HEALTHY.items():
        rows.append((name, job.steps, sum(len(run(job, seed, "warn")[2]) for seed in SEEDS)))
    table(("Healthy job", "Steps", f"Alarms in {len(SEEDS)} seeds"), rows)


class FineTune(pl.LightningModule):
    """Times a generation beside a step, in turns, once the optimizer and the average have their state."""

    def __init__(self, lora):
        super().__init__()
        self.net = gpt2(lora)

    def training_step(self, batch):
        return self.net(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-5)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        (optimizer,) = self.trainer.optimizers
        new_generation = partial(Generation, self.trainer, trainer_backend(self.trainer))
        generation = new_generation()

        def step():
            optimizer.zero_grad()
            self.training_step(batch).backward()
            optimizer.step()

        jobs = {
            "step": step,
            "take": lambda: generation.take(None),
            "new": lambda: new_generation().take(None),
        }
        self.times = seconds(jobs, rounds=3)
        self.size = sum(each.nbytes for each in generation._memory.values())


def cost(device):
    rows = []
    for name, lora in (("GPT-2, all weights", False), ("GPT-2 with LoRA", True)):
        module = FineTune(lora)
        devices = 1 if device.index is None else [device.index]
        trainer = pl.Trainer(
            accelerator=device.type, devices=devices, max_steps=1, callbacks=[EMACallback()], **QUIET
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.randint(50000, (2, 128)), 2))
        step, take = module.times["step"], module.times["take"]
        shares = (f"{each / (WINDOW * step):.2%}" for each in (take, module.times["new"]))
        rows.append(
            (name, f"{module.size / 1e6:,.0f} MB", f"{take * 1e3:.0f} ms", f"{step * 1e3:.0f} ms", *shares)
        )
    table(("Fine-tune", "One generation", "Its copy", "A step", "Of a window", "Into fresh memory"), rows)


def main():
    device = options(__doc__).device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dying()
    healthy()
    cost(device)


if __name__ == "__main__":
    main()
