"""The checkpoint pipeline: one object a Trainer, wrapped around the strategy's methods."""

from functools import partial
from typing import Any, ClassVar

import pytorch_lightning as pl

from lightning_kit.integrations.lightning import Callback


class PipelineCallback(Callback):
    """A callback with a slot in the pipeline."""

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        Pipeline.install(trainer)


class Describer(PipelineCallback):
    """Keeps one descriptive section in every checkpoint, weights-only ones included."""

    section: ClassVar[str]

    def describe(self, trainer: pl.Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the section, as tensors and primitives. Every rank is asked; rank zero's answer is stored."""
        raise NotImplementedError

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: dict[str, Any], path: str) -> None:
        """Look at the section of a file being loaded (None if it has none), before any weight is touched."""


class Pipeline:
    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        strategy = trainer.strategy
        self.stock = {}
        for name in ("save_checkpoint", "load_checkpoint"):
            self.stock[name] = partial(getattr(type(strategy), name), strategy)
            setattr(strategy, name, getattr(self, name))

    @classmethod
    def install(cls, trainer: pl.Trainer) -> None:
        if "save_checkpoint" not in vars(trainer.strategy):
            cls(trainer)

    def describers(self) -> list[Describer]:
        return [c for c in self.trainer.callbacks if isinstance(c, Describer)]  # type: ignore[attr-defined]

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        sections = {c.section: c.describe(self.trainer, checkpoint) for c in self.describers()}
        checkpoint["lightning_kit"] = {"format": 1, **sections}
        self.stock["save_checkpoint"](checkpoint, filepath, storage_options=storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        checkpoint = self.stock["load_checkpoint"](checkpoint_path, weights_only=weights_only)
        for c in self.describers():
            saved = checkpoint.get("lightning_kit", {}).get(c.section)
            c.review(self.trainer, saved, checkpoint, str(checkpoint_path))
        return checkpoint
