"""A linear classifier over frozen random features, on the 8x8 digits that scikit-learn bundles."""

from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from shared import unsharded_loader
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from lightning_kit import get_optimizer, get_scheduler

Batch = list[Tensor]  # [images, labels]


class Classifier(pl.LightningModule):
    def __init__(
        self,
        features: int,
        label_smoothing: float,
        optimizer: dict[str, object],
        scheduler: dict[str, object] | None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # HparamLogger logs the whole config.
        self.label_smoothing = label_smoothing
        # This stands in for a pretrained network: large, frozen, and so left out of checkpoints.
        self.base = nn.Sequential(
            nn.Conv2d(1, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(3, stride=2),
            nn.Flatten(),
            nn.Linear(64 * 3 * 3, features),
            nn.ReLU(),
        ).requires_grad_(False)
        for layer in self.base:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
        self.head = nn.Sequential(nn.BatchNorm1d(features, affine=False), nn.Linear(features, 10))
        self.example_input_array = torch.zeros(1, 1, 8, 8)  # For the export, if a resume has no batch left.

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.base(images))
        return logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels, *_ = batch
        loss = nn.functional.cross_entropy(self(images), labels, label_smoothing=self.label_smoothing)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log_dict(self.scores("val", *batch), prog_bar=True, sync_dist=True)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        # train.py tests each set of weights, and logs the scores under its name.
        self.log_dict(self.scores("test", *batch), logger=False, sync_dist=True)

    def scores(self, split: str, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self(images)
        return {
            f"{split}/accuracy": (logits.argmax(1) == labels).float().mean(),
            f"{split}/loss": nn.functional.cross_entropy(logits, labels),
        }

    def configure_optimizers(self) -> tuple[list[Optimizer], list[LRScheduler]]:
        optimizer = get_optimizer(self.head.parameters(), self.hparams["optimizer"])
        scheduler = get_scheduler(optimizer, self.hparams["scheduler"])
        return [optimizer], [scheduler] if scheduler else []


class Sample(NamedTuple):
    image: Tensor
    label: Tensor
    id: int  # DivergenceGuard quotes a field of such a name, to say which sample was bad.


class Corrupted(Dataset[Sample]):
    """From the third epoch on, the first `count` images have a NaN, as if their files had gone bad."""

    def __init__(self, clean: Subset[tuple[Tensor, ...]], count: int, trainer: pl.Trainer) -> None:
        self.clean, self.count, self.trainer = clean, count, trainer

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, index: int) -> Sample:
        image, label = self.clean[index]
        if index < self.count and self.trainer.current_epoch >= 2:
            image = image.clone()
            image[0, 4, 4] = torch.nan
        return Sample(image, label, index)


class Digits(pl.LightningDataModule):
    """1,197 images to train on, 240 to validate and 360 to test. The split does not follow the run's seed."""

    def __init__(self, batch_size: int, corrupt: int = 0) -> None:
        super().__init__()
        self.batch_size, self.corrupt = batch_size, corrupt

    def setup(self, stage: str) -> None:
        pixels, labels = load_digits(return_X_y=True)
        images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
        rest, test = train_test_split(range(len(labels)), test_size=360, stratify=labels, random_state=0)
        train, val = train_test_split(rest, test_size=240, stratify=labels[rest], random_state=0)
        digits = TensorDataset(images, torch.tensor(labels))
        self.train, self.val, self.test = (Subset(digits, part) for part in (train, val, test))

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer
        samples: Dataset[Any] = (
            Corrupted(self.train, self.corrupt, self.trainer) if self.corrupt else self.train
        )
        return DataLoader(samples, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return unsharded_loader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return unsharded_loader(self.test, self.batch_size)
