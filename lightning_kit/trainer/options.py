"""The options of a Trainer on which its results depend."""

from typing import TYPE_CHECKING, Any

import torch

from lightning_kit.core.plain import to_plain
from lightning_kit.core.versions import uses_tf32
from lightning_kit.trainer.lightning import among, private

if TYPE_CHECKING:
    import pytorch_lightning as pl


def training_options(trainer: "pl.Trainer") -> dict[str, Any]:
    """The options that change the course of a fit, as far as they are known when a checkpoint is read."""
    clips = bool(trainer.gradient_clip_val)
    algorithm = trainer.gradient_clip_algorithm
    options = {
        "precision": trainer.precision,
        "accelerator": trainer.strategy.root_device.type,
        "world_size": trainer.world_size,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val if clips else None,
        "gradient_clip_algorithm": getattr(algorithm, "value", "norm") if clips else None,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "tf32": uses_tf32(),
    }
    if among(private(trainer, "callbacks"), "GradientAccumulationScheduler"):
        del options["accumulate_grad_batches"]  # The scheduler has yet to set it.
    return dict(to_plain(options))


def options_to_compare(trainer: "pl.Trainer") -> dict[str, Any]:
    """The options that change the results of what the Trainer is about to do."""
    options = training_options(trainer)
    return options if trainer.state.fn == "fit" else {"precision": options["precision"]}
