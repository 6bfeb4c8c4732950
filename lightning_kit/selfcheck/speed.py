"""What the kit costs, as ratios of times that take turns, so that a busy moment costs both sides alike."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_kit as kit
from lightning_kit.core.rng import reseed
from lightning_kit.selfcheck.job import trainer_on
from lightning_kit.selfcheck.networks import WIDTH, Recurrent, next_token_loss, transformer
from lightning_kit.selfcheck.outcomes import Outcome, skipping_on_error


class Size(NamedTuple):
    vocabulary: int
    width: int
    layers: int


_GPT2 = Size(50304, 768, 12)
_UPDATED_ON_CPU = Size(8192, 512, 4)  # too large for the cache
_STEPPED_ON_CPU = Size(2048, 128, 2)
_WARM_UP_STEPS = 10
_TIMED_STEPS = 100  # At the defaults, they hold one watched step and two logged ones.
_MOST_ROUNDS = 5
_SECONDS_FOR_ROUNDS = {"cuda": 60, "cpu": 15}  # No round begins after that.


def _network(device: torch.device, on_cpu: Size) -> nn.Module:
    with device:
        return transformer(*(on_cpu if device.type == "cpu" else _GPT2))


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def _median_seconds(device: torch.device, *sides: Callable[[], object]) -> list[float]:
    """Of one call among ten, which a GPU queues as it does in training."""

    def seconds(side: Callable[[], object]) -> float:
        start = _now(device)
        for _ in range(10):
            side()
        return (_now(device) - start) / 10

    rounds = [list(map(seconds, sides)) for _ in range(15)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def update_cost(device: torch.device) -> Outcome:
    with skipping_on_error("The model does not fit"):
        network = _network(device, _UPDATED_ON_CPU)
        size = sum(each.numel() for each in network.parameters())
        average, weights = torch.randn(2, size, device=device)
    ours, limit = _median_seconds(device, kit.EMA(network).update, lambda: average.lerp_(weights, 0.001))
    details = f"{ours / limit:.2f}x one flat `lerp_`: {ours * 1e3:.2f} ms for {size / 1e6:.1f}M parameters"
    return Outcome("measured", details)


def reseeding_cost(device: torch.device) -> Outcome:
    """`ExactResume` seeds each step, after which cuDNN builds a recurrent layer's dropout state anew."""
    layer = Recurrent(WIDTH).to(device)
    sequences = torch.ones(4, 16, WIDTH, device=device)

    def seeded() -> None:
        reseed((0,), device)
        layer(sequences)

    with_seeds, without = _median_seconds(device, seeded, lambda: layer(sequences))
    return Outcome("measured", f"{(with_seeds - without) * 1e3:+.2f} ms a step, for an LSTM with dropout")


class _Timed(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.net = network
        self.times: list[float] = []

    def forward(self, tokens: Tensor) -> Any:
        return self.net(tokens)

    def training_step(self, tokens: Tensor) -> Tensor:
        return next_token_loss(self(tokens), tokens)

    def on_train_batch_start(self, batch: Tensor, batch_idx: int) -> None:
        if batch_idx in (_WARM_UP_STEPS, _WARM_UP_STEPS + _TIMED_STEPS):
            self.times.append(_now(self.device))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def _step_seconds(tokens: Tensor, precision: str, *callbacks: pl.Callback) -> float:
    gc.collect()  # The last Trainer and its module hold each other, and much of the device's memory.
    module = _Timed(_network(tokens.device, _STEPPED_ON_CPU))
    trainer = trainer_on(
        tokens.device,
        precision=precision,
        callbacks=list(callbacks),
        logger=CSVLogger("logs"),
        enable_checkpointing=False,
        max_epochs=1,
    )
    batches: Any = [tokens] * (_WARM_UP_STEPS + _TIMED_STEPS + 1)
    trainer.fit(module, DataLoader(batches, batch_size=None))
    start, end = module.times
    return (end - start) / _TIMED_STEPS


def step_cost(device: torch.device) -> Outcome:
    shape, precision = (4, 64), "32-true"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        shape = (8 if gpu.total_memory > 20e9 else 1, 1024)  # A small GPU is slow, too.
        precision = "bf16-mixed" if gpu.major >= 8 else "16-mixed"
    tokens = torch.randint(_STEPPED_ON_CPU.vocabulary, shape, device=device)
    kinds = kit.EMACallback, kit.TrainableOnlyCheckpoint, kit.WatchCallback, kit.HparamLogger
    deadline = _now(device) + _SECONDS_FOR_ROUNDS[device.type]
    alone: list[float] = []
    added: list[float] = []
    while len(added) < _MOST_ROUNDS and _now(device) < deadline:
        with skipping_on_error("Lightning alone cannot run it"):
            alone.append(_step_seconds(tokens, precision))
        callbacks = *(kind() for kind in kinds), kit.ExecutableMetadataCallback()
        added.append(_step_seconds(tokens, precision, *callbacks) / alone[-1] - 1)
    return Outcome(
        "measured",
        f"{statistics.median(added):+.1%} on a step of {statistics.median(alone) * 1e3:.1f} ms "
        f"({shape[0]} x {shape[1]} tokens, {precision}; "
        f"{len(added)} rounds, from {min(added):+.1%} to {max(added):+.1%})",
    )
