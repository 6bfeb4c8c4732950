"""A small diffusion model of the 8x8 digits, and a picture of what averaging does for it."""

import math
from pathlib import Path

import pytorch_lightning as pl
import torch
from digits import Batch, Digits
from matplotlib.figure import Figure
from shared import ema_callbacks
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_kit import get_optimizer, get_scheduler, select_weights, use_weights

PIXELS, FREQUENCIES, HELD_OUT_LEVELS, GRID = 64, 16, 16, 8


class Diffusion(pl.LightningModule):
    """At angle a, the input is cos(a) * image + sin(a) * noise. The network predicts its derivative by a."""

    def __init__(
        self,
        width: int,
        depth: int,
        dropout: float,
        optimizer: dict[str, object],
        scheduler: dict[str, object] | None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # HparamLogger logs the whole config.
        self.first = nn.Linear(PIXELS + FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.SiLU(),
                nn.Dropout(dropout),
                nn.Linear(width, width),
            )
            for _ in range(depth)
        )
        self.last = nn.Linear(width, PIXELS)

    def forward(self, noisy: Tensor, angles: Tensor) -> Tensor:
        waves = torch.cos(2 * angles * torch.arange(1, FREQUENCIES + 1, device=angles.device))
        hidden = self.first(torch.cat([noisy, waves], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        derivative: Tensor = self.last(hidden)
        return derivative

    def loss(self, images: Tensor, levels: Tensor, noise: Tensor) -> Tensor:
        clean, angles = images.flatten(1) * 2 - 1, levels[:, None] * math.pi / 2
        noisy = angles.cos() * clean + angles.sin() * noise
        return nn.functional.mse_loss(self(noisy, angles), angles.cos() * noise - angles.sin() * clean)

    def held_out_loss(self, images: Tensor, batch_idx: int) -> Tensor:
        """Each image at evenly spaced levels, with the same noise every time, so that scores compare."""
        levels = ((torch.arange(HELD_OUT_LEVELS) + 0.5) / HELD_OUT_LEVELS).repeat_interleave(len(images))
        noise = torch.randn(len(levels), PIXELS, generator=torch.Generator().manual_seed(batch_idx))
        return self.loss(images.repeat(HELD_OUT_LEVELS, 1, 1, 1), levels.to(images), noise.to(images))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, _ = batch
        levels = torch.rand(len(images), device=self.device)
        loss = self.loss(images, levels, torch.randn_like(images.flatten(1)))
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("val/loss", self.held_out_loss(batch[0], batch_idx), prog_bar=True, sync_dist=True)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("test/loss", self.held_out_loss(batch[0], batch_idx), logger=False, sync_dist=True)

    def sample(self, count: int, steps: int = 50) -> Tensor:
        """Denoise deterministically (DDIM), from the same noise every time."""
        noisy = torch.randn(count, PIXELS, generator=torch.Generator().manual_seed(0)).to(self.device)
        turn = math.pi / 2 / steps
        for step in range(steps, 0, -1):
            derivative = self(noisy, noisy.new_full((count, 1), step * turn))
            noisy = math.cos(turn) * noisy - math.sin(turn) * derivative
        return (noisy.view(count, 8, 8).clamp(-1, 1) + 1) / 2

    def configure_optimizers(self) -> tuple[list[Optimizer], list[LRScheduler]]:
        optimizer = get_optimizer(self.parameters(), self.hparams["optimizer"])
        scheduler = get_scheduler(optimizer, self.hparams["scheduler"])
        return [optimizer], [scheduler] if scheduler else []


def report(trainer: pl.Trainer, model: Diffusion, data: Digits) -> dict[str, str | Path]:
    """Select the best weights that the run can give, and draw samples from each set of weights."""
    folder = Path(trainer.default_root_dir)
    averages = [each.name for each in ema_callbacks(trainer) if each.num_updates]
    samples = {}
    for weights in ["training", *averages]:
        with use_weights(model, weights):
            label = "Training weights" if weights == "training" else f"Averaged weights ({weights})"
            samples[label] = sample(model)

    # Only rank zero reports, so the selection has a Trainer of one device, and a module of its own.
    selected = Diffusion(**model.hparams)
    alone = pl.Trainer(accelerator=trainer.accelerator, devices=1, logger=False, enable_checkpointing=False)
    out = folder / "selected.ckpt"
    rows = select_weights(alone, selected, folder, monitor="val/loss", datamodule=data, out=out)
    samples["Selected weights"] = sample(selected)

    draw(samples, {row.name: row.score for row in rows}).savefig(folder / "diffusion.png", dpi=110)
    return {
        "Selected weights": f"{rows[0].name}, validation loss {rows[0].score:.4f}",
        "Their checkpoint": out,
        "Picture": folder / "diffusion.png",
    }


@torch.no_grad()
def sample(model: Diffusion) -> Tensor:
    return model.eval().sample(GRID**2)


def draw(samples: dict[str, Tensor], losses: dict[str, float]) -> Figure:
    figure = Figure(figsize=(3 * len(samples) + 6, 3.6), layout="constrained")
    *panels, chart = figure.subplots(1, len(samples) + 1)
    for panel, (label, images) in zip(panels, samples.items(), strict=True):
        framed = nn.functional.pad(images.cpu(), (1, 1, 1, 1)).unflatten(0, (GRID, GRID))
        panel.imshow(framed.transpose(1, 2).reshape(GRID * 10, -1), cmap="gray_r", vmin=0, vmax=1)
        panel.set_title(label, parse_math=False)
        panel.set_axis_off()
    chart.plot(list(losses.values()), range(len(losses)), "o")
    chart.set_yticks(range(len(losses)), list(losses), fontsize=8, parse_math=False)
    chart.set(title="Held-out loss", ylim=(len(losses) - 0.5, -0.5))
    chart.locator_params(axis="x", nbins=4)
    chart.grid(axis="y", alpha=0.3)
    return figure
