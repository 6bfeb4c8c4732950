"""What a GradScaler does to gradients and to the count of steps."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.integrations.lightning import private
from lightning_kit.integrations.steps import StepClock


class LossScaling:
    """The Trainer's GradScaler, if it has one, and the losses behind the gradients at hand."""

    def __init__(self, trainer: pl.Trainer) -> None:
        scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._losses: list[Tensor] = []

    def note_loss(self, loss: Tensor) -> None:
        if self._scaler is not None:
            self._losses.append(loss.detach())

    def forget_losses(self) -> None:
        self._losses.clear()

    def remaining_scale(self, optimizer: Optimizer) -> float:
        """The factor that is still in this optimizer's gradients. A fused one removes it within its step."""
        if self._scaler is None:
            return 1.0
        state = private(self._scaler, "_per_optimizer_states").get(id(optimizer))
        return 1.0 if state and state["stage"].name == "UNSCALED" else float(self._scaler.get_scale())

    def explains_overflow(self) -> bool:
        """Whether the scale may be to blame: it magnifies the gradients, and the losses were finite."""
        if self._scaler is None:
            return False
        return self._scaler.get_scale() > 1 and all(loss.isfinite().all() for loss in self._losses)


class StepCounter(StepClock):
    """Counts steps, but asks the device whether a fused optimizer skipped one only when `steps` is called."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._overflows: list[Tensor] = []
        self.restart(start)

    def restart(self, start: int = 0) -> None:
        self._sure = start
        self._unsure: list[list[Tensor]] = []

    def count_batch(self, trainer: pl.Trainer) -> bool:
        """End a batch, and return whether it may have been a step."""
        overflows, self._overflows = self._overflows, []
        if self.end_batch(trainer):
            self._sure += 1
            return True
        if overflows:
            self._unsure.append(overflows)
        return bool(overflows)

    def steps(self) -> int:
        if self._unsure:
            skipped = torch.stack([torch.stack(overflows).all() for overflows in self._unsure])
            self.restart(self._sure + int((~skipped).sum()))
        return self._sure

    def _after(self, optimizer: Optimizer, *arguments: Any) -> None:
        overflow = getattr(optimizer, "found_inf", None)
        if isinstance(overflow, Tensor):
            self._overflows.append(overflow)
        else:
            super()._after(optimizer, *arguments)
