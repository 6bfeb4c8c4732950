"""What a GradScaler, or an engine's own scaler, does to gradients."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.lightning import private

if TYPE_CHECKING:
    import pytorch_lightning as pl


class LossScaling:
    """The Trainer's GradScaler, if it has one, and the losses behind the gradients at hand."""

    def __init__(self, trainer: "pl.Trainer", backend: Backend) -> None:
        self._backend = backend
        scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._losses: list[Tensor] = []

    def note_loss(self, loss: Tensor) -> None:
        if self._scaler is not None or self._backend.loss_scale > 1:
            self._losses.append(loss.detach())

    def forget_losses(self) -> None:
        self._losses.clear()

    def remaining_scale(self, optimizer: Optimizer) -> float:
        """The factor that is still in this optimizer's gradients. A fused one removes it within its step."""
        return float(self._scaler.get_scale()) if self.is_scaled(optimizer) else 1.0

    def is_scaled(self, optimizer: Optimizer) -> bool:
        if self._scaler is None:
            return False
        state = private(self._scaler, "_per_optimizer_states").get(id(optimizer))
        return not (state and state["stage"].name == "UNSCALED")

    def scale_on(self, device: torch.device) -> Tensor:
        """The scale, without a wait for the device."""
        one = torch.ones((), dtype=torch.float32, device=device)
        return one * self._backend.loss_scale if self._scaler is None else self._scaler.scale(one)

    def forget_step(self) -> None:
        """The step is called off, so that the scale stays as it is, and `unscale_` may be called again."""
        if self._scaler is not None:
            private(self._scaler, "_per_optimizer_states").clear()

    def explains_overflow(self) -> bool:
        """Whether the scale may be to blame: it magnifies the gradients, and the losses were finite."""
        scale = self._backend.loss_scale if self._scaler is None else self._scaler.get_scale()
        return scale > 1 and all(loss.isfinite().all() for loss in self._losses)
