"""The same run twice: twelve bad batches kill it, and with on_divergence="rollback" it recovers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

from lightning_kit import DivergenceGuard

STEPS = 800
BAD_STEPS = range(400, 412)
FOLDER = Path("outputs/rollback")


class Classifier(pl.LightningModule):
    """It keeps its two curves for the picture."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
        )
        pixels, labels = load_digits(return_X_y=True)
        parts = train_test_split(pixels.astype("float32") / 16, labels, test_size=360, random_state=0)
        self.images, self.test_images, self.labels, self.test_labels = map(torch.from_numpy, parts)
        self.losses: list[float] = []
        self.accuracies: list[float] = []

    def train_dataloader(self) -> Iterator[tuple[Tensor, Tensor]]:
        for step in range(STEPS):
            chosen = torch.randint(len(self.images), (32,))
            images, labels = self.images[chosen], self.labels[chosen]
            if step in BAD_STEPS:  # Every number is finite, so no step is skipped.
                images, labels = 40 * images, torch.randint_like(labels, 10)
            yield images, labels

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.losses.append(loss.item())
        return loss

    @torch.no_grad()
    def on_train_batch_end(self, *_: object) -> None:
        is_right = self.net(self.test_images).argmax(1) == self.test_labels
        self.accuracies.append(100 * is_right.float().mean().item())

    def configure_optimizers(self) -> tuple[list[Optimizer], list[Any]]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [{"scheduler": CosineAnnealingLR(optimizer, STEPS), "interval": "step"}]


def train(on_divergence: Literal["warn", "rollback"]) -> Classifier:
    pl.seed_everything(0)
    model = Classifier()
    guard = DivergenceGuard(on_divergence=on_divergence)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[guard],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model)
    print(f"{on_divergence}: accuracy {model.accuracies[-1]:.1f}%, rollbacks {guard.rollbacks}")
    return model


def draw(runs: dict[str, Classifier]) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    loss, accuracy = figure.subplots(2, sharex=True)
    for (name, model), color, width in zip(runs.items(), ("tab:red", "tab:blue"), (2, 1), strict=True):
        loss.plot(model.losses, color=color, lw=width / 2)
        accuracy.plot(model.accuracies, color=color, lw=width * 1.2, label=f'on_divergence="{name}"')
    for axes in (loss, accuracy):
        axes.axvspan(BAD_STEPS.start, BAD_STEPS.stop, color="0.8", label="bad batches")
    loss.set(ylabel="training loss", yscale="log")
    accuracy.set(xlabel="step", ylabel="held-out accuracy, %", ylim=(0, 100))
    accuracy.legend(loc="lower left", bbox_to_anchor=(0.08, 0.1))
    return figure


def main() -> None:
    runs = {"warn": train("warn"), "rollback": train("rollback")}
    FOLDER.mkdir(parents=True, exist_ok=True)
    draw(runs).savefig(FOLDER / "rollback.png", dpi=100)
    print(f"Wrote {FOLDER / 'rollback.png'}")


if __name__ == "__main__":
    main()
