"""What a Trainer's callbacks ask of one save or load. Each fills its own slot, whatever their order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_kit.frozen.omit import FrozenFilter

if TYPE_CHECKING:
    from lightning_kit.checkpoint.pipeline import CheckpointSection


@dataclass(frozen=True)
class Slots:
    sections: list["CheckpointSection"]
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
