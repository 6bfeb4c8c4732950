"""What all five callbacks at their defaults add to a GPT-2 training step."""

import logging
import tempfile
import time
import warnings

import pytorch_lightning as pl
import torch
from common import gpt2, options, table

import lightning_kit as kit


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = gpt2()

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def on_train_epoch_start(self):
        torch.get_device_module(self.device).synchronize()
        self.start = time.perf_counter()

    def on_train_epoch_end(self):
        torch.get_device_module(self.device).synchronize()
        self.epoch_seconds = time.perf_counter() - self.start

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def step_seconds(device, shape, callbacks):
    """The mean step of the second epoch. Its 100 steps hold one watched step and two logged ones."""
    model, batches = LanguageModel(), [torch.randint(50_000, shape, device=device)] * 100
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            accelerator=device.type,
            devices=1,
            precision="bf16-mixed" if device.type == "cuda" else "32-true",
            max_epochs=2,
            callbacks=callbacks,
            logger=pl.loggers.CSVLogger(folder),
            **dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
        ).fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return model.epoch_seconds / len(batches)


def five():
    return [
        kit.EMACallback(),
        kit.TrainableOnlyCheckpoint(),
        kit.WatchCallback(),
        kit.HparamLogger(),
        kit.ExecutableMetadataCallback(),
    ]


if __name__ == "__main__":
    device = options(__doc__).device
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if device.type == "cpu":
        raise SystemExit("This one needs --device cuda: on two cores its 1,600 steps would take hours.")
    rows = []
    for shape in ((8, 1024), (16, 1024)):
        pairs = [(step_seconds(device, shape, []), step_seconds(device, shape, five())) for _ in range(2)]
        plain, ours = (min(times) for times in zip(*pairs, strict=True))
        rows.append(
            (
                f"{shape[0]} x {shape[1]}",
                f"{plain * 1e3:.2f} ms",
                f"{ours * 1e3:.2f} ms",
                f"{ours / plain - 1:.1%}",
            )
        )
    table(["Tokens in a batch", "No callbacks", "All five", "Added"], rows)
