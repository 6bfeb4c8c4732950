"""A small fit that records what the oracles need. One batch has a NaN loss, and in fp16 another overflows."""

import math
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger, Logger, WandbLogger
from pytorch_lightning.plugins import AsyncCheckpointIO, MixedPrecision
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_kit.selfcheck.networks import VOCABULARY, next_token_loss, small_network
from lightning_kit.trainer.loggers import close_loggers

EPOCHS = 2
BATCHES = 4
_NAN_STEP = 1
_OVERFLOW_STEP = 5
_FIRST_SCALE = 256.0  # so low that no other step overflows

TOKENS = torch.randint(VOCABULARY, (4 * BATCHES, 16), generator=torch.Generator().manual_seed(0))

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Job:
    precision: str = "32-true"
    is_fused: bool = False
    is_compiled: bool = False
    is_recurrent: bool = False
    saves_in_background: bool = False
    logs_to_wandb: bool = False
    average_on: str | None = None
    executable: str | None = None  # the name of the file to export

    @property
    def has_scaler(self) -> bool:
        return self.precision == "16-mixed"

    @property
    def real_steps(self) -> int:
        return EPOCHS * BATCHES - (2 if self.has_scaler else 1)


def weights_of(module: nn.Module) -> Weights:
    state = module.state_dict()
    return {name.replace("_orig_mod.", ""): tensor.to("cpu", copy=True) for name, tensor in state.items()}


class Recorded(pl.LightningModule):
    def __init__(self, job: Job, *, has_guard: bool, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        network = small_network(job.is_recurrent)
        self.net: Any = torch.compile(network) if job.is_compiled else network
        self.job = job
        self.has_guard = has_guard
        self.history: list[Weights] = []  # at the start, and after each step that changed a parameter
        self.validated: Weights = {}
        self.gradient_norms: list[float] = []

    def forward(self, tokens: Tensor) -> Any:
        return self.net(tokens)

    def training_step(self, tokens: Tensor) -> Tensor | None:
        buffers = [each.clone() for each in self.buffers()]
        loss = next_token_loss(self(tokens), tokens)
        if self.global_step == _OVERFLOW_STEP and self.job.has_scaler:
            return loss * 1e12
        if self.global_step != _NAN_STEP:
            return loss
        if self.has_guard:
            return loss * math.nan
        for buffer, before in zip(self.buffers(), buffers, strict=True):  # By hand, what the guard is to do.
            buffer.copy_(before)
        return None

    def validation_step(self, tokens: Tensor) -> None:
        self.log("loss", next_token_loss(self(tokens), tokens), batch_size=len(tokens))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, lr=0.01, fused=self.job.is_fused or None)

    def on_train_start(self) -> None:
        self.history.append(weights_of(self))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [each.grad.cpu().double() for each in self.parameters() if each.grad is not None]
        norm = math.hypot(*(float(each.norm()) for each in gradients))
        if self.job.has_scaler and self.job.is_fused:  # It unscales within its step.
            plugin: Any = self.trainer.precision_plugin
            norm /= plugin.scaler.get_scale()
        if 0 < norm < math.inf:
            self.gradient_norms.append(norm)

    def on_train_batch_end(self, *_: Any) -> None:
        weights = weights_of(self)
        if any(not weights[name].equal(self.history[-1][name]) for name in weights if "weight" in name):
            self.history.append(weights)

    def on_validation_epoch_end(self) -> None:
        self.validated = weights_of(self)


def trainer_on(device: torch.device, **options: Any) -> pl.Trainer:
    return pl.Trainer(
        accelerator=device.type,
        devices=1 if device.type == "cpu" else [device.index],
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(
    module: Recorded, device: torch.device, folder: str, *callbacks: pl.Callback, ckpt_path: str | None = None
) -> Recorded:
    job = module.job
    plugins: list[Any] = [AsyncCheckpointIO()] if job.saves_in_background else []
    if job.has_scaler:  # On a CPU, Lightning's own "16-mixed" would be bf16.
        plugins.append(MixedPrecision("16-mixed", device.type, torch.GradScaler(device.type, _FIRST_SCALE)))
    loggers: list[Logger] = [CSVLogger(folder, name="", version="")]
    if job.logs_to_wandb and callbacks:
        loggers.append(WandbLogger(save_dir=folder, offline=True))
    trainer = trainer_on(
        device,
        precision=None if job.has_scaler else job.precision,
        plugins=plugins,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=loggers,
        log_every_n_steps=2,
        max_epochs=EPOCHS,
        deterministic=True,
    )
    tokens: Any = TOKENS
    training = DataLoader(tokens, 4, shuffle=True, pin_memory=device.type == "cuda")
    try:
        trainer.fit(module, training, DataLoader(tokens, len(tokens)), ckpt_path=ckpt_path)
    finally:
        torch.use_deterministic_algorithms(False)
        close_loggers(loggers)
    return module
