"""What a Trainer contributes to the record, and takes from it."""

import socket
from typing import Any

import pytorch_lightning as pl

from lightning_kit.core.messages import warn
from lightning_kit.core.names import class_name
from lightning_kit.core.plain import to_plain
from lightning_kit.core.rng import get_rng_state
from lightning_kit.executable.record import FORMAT, OptimizerSettings, Record, current_versions
from lightning_kit.pipeline.run import request_of
from lightning_kit.trainer.lightning import namespace
from lightning_kit.trainer.options import training_options
from lightning_kit.trainer.ranks import from_each_rank

# Recorded, though most are not compared: people change them on purpose when they resume.
_SCHEDULE = (
    "accumulate_grad_batches",
    "max_epochs",
    "max_steps",
    "limit_train_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
)


def record_of(trainer: pl.Trainer, seed: int) -> Record:
    """Describe the run as it is now. Every rank must call this, except on an exception."""
    options = training_options(trainer) | {name: getattr(trainer, name) for name in _SCHEDULE}
    machine = {
        "host": socket.gethostname(),
        "device_ids": trainer.device_ids,
        "num_nodes": trainer.num_nodes,
        "default_root_dir": trainer.default_root_dir,
    }
    return Record(
        format=FORMAT,
        purpose="training",
        versions=versions(trainer),
        model=class_name(trainer.lightning_module),
        step=trainer.global_step,
        epoch=trainer.current_epoch,
        diverged_at=request_of(trainer).diverged_at,
        options=to_plain(options | {"strategy": type(trainer.strategy).__name__}),
        machine=to_plain(machine),
        optimizers=[
            OptimizerSettings(type=class_name(optimizer), groups=list(map(_settings, optimizer.param_groups)))
            for optimizer in trainer.optimizers
        ],
        seed=seed,
        rng=from_each_rank(trainer, get_rng_state(trainer.strategy.root_device)),
    )


def rng_of_this_rank(trainer: pl.Trainer, record: Record, path: str) -> dict[str, Any] | None:
    if len(record.rng) < trainer.world_size:
        saved_on_exception = len(record.rng) < record.options.get("world_size", 1)
        whose = (
            "was saved on an exception, so it holds the random state of rank zero alone"
            if saved_on_exception
            else f"holds the random state of {len(record.rng)} of the {trainer.world_size} ranks"
        )
        warn(
            f"{path} {whose}. The other ranks keep their present state. "
            "To restore theirs too, resume from a regular checkpoint, on as many ranks."
        )
    return record.rng[trainer.global_rank] if trainer.global_rank < len(record.rng) else None


def versions(trainer: pl.Trainer) -> dict[str, str]:
    return current_versions() | {"lightning": namespace(trainer).__version__}


def _settings(group: dict[str, Any]) -> Any:
    return to_plain({name: value for name, value in group.items() if name not in ("params", "param_names")})
