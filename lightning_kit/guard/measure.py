"""The loss and the gradient norm of a step. They are the same on every rank, and take one wait."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.core.norms import squared_norm
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.scaling import LossScaling

if TYPE_CHECKING:
    import pytorch_lightning as pl


class Reading(NamedTuple):
    loss: float  # Summed over the step's backward passes, and averaged over the ranks.
    norm: float
    has_finite_gradients: bool  # Their norm may overflow even so.
    has_finite_statistics: bool
    scale: float

    def fault(self) -> str | None:
        if not math.isfinite(self.loss):
            return f"its loss is {self.loss}"
        # Above 1, a GradScaler's factor may be to blame. The scaler then skips the step, and lowers it.
        if not self.has_finite_gradients and self.scale <= 1:
            return "its gradients have NaN or inf"
        return None if self.has_finite_statistics else "its normalisation statistics have NaN or inf"


@torch.no_grad()
def measure(
    trainer: "pl.Trainer",
    backend: Backend,
    optimizers: Sequence[Optimizer],
    losses: Sequence[Tensor],
    has_spoiled_statistics: Tensor,
) -> Reading:
    device = trainer.strategy.root_device
    ranks = trainer.world_size
    scaling = LossScaling(trainer, backend)
    gradients = backend.gradients_in(*optimizers)
    if backend.reduction_device(gradients) is None:
        squares = squared_norm(gradients, device) / ranks
    else:  # A part that several ranks hold counts once.
        gradients = [backend.local(each) for each in gradients if backend.owns(each)]
        squares = squared_norm(gradients, device)
    loss = sum((backend.local(each).sum().float().to(device) for each in losses), torch.zeros_like(squares))
    sums = torch.stack([loss / ranks, squares, has_spoiled_statistics.to(squares)])
    if ranks > 1:
        sums = trainer.strategy.reduce(sums, reduce_op="sum")
    mean_loss, total, spoiled, scale = torch.cat([sums, scaling.scale_on(device)[None]]).tolist()
    is_finite = math.isfinite(total)
    if total == math.inf:
        is_finite = not over_ranks(trainer, int(any(each.isinf().any() for each in gradients)), "max")
    norm = math.sqrt(total) / (scale if scaling.is_scaled(optimizers[0]) else 1)
    return Reading(mean_loss, norm, is_finite, not spoiled, scale)
