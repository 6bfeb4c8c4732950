"""What a Trainer's callbacks ask of one save or load. Each fills its own slot, whatever their order."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pytorch_lightning as pl

from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.frozen.omit import FrozenFilter


class Section(Protocol):
    """All that a save and a load need of a `CheckpointSection`."""

    section: ClassVar[str]

    def describe(self, trainer: pl.Trainer, checkpoint: Checkpoint) -> dict[str, Any]: ...

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: Checkpoint, path: str) -> None: ...


@dataclass(frozen=True)
class Slots:
    sections: Sequence[Section]
    averages: list[str]
    evaluated: str  # the weights that evaluation scores
    frozen_filter: FrozenFilter | None
    pickle_hyperparameters: bool
    is_exported: bool

    @property
    def keeps_weights(self) -> bool:
        """With sections alone, the weights are stored as Lightning stores them."""
        return bool(self.averages or self.frozen_filter)

    @property
    def unmerges(self) -> bool:
        """Whether adapters are saved unmerged. A file does not say otherwise whether they were merged."""
        return self.keeps_weights or self.is_exported

    def using_evaluated(self, module: pl.LightningModule) -> AbstractContextManager[None]:
        averages = attached(module, Averages)
        return averages.using(self.evaluated if self.evaluated in averages.updated() else TRAINING)
