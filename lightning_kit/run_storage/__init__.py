"""How a Trainer's checkpoints are written, read and copied. Only this package knows files from folders."""

import pytorch_lightning as pl

from lightning_kit.run_storage.distributed import GatheredFiles, ShardedFolders
from lightning_kit.run_storage.engines import FSDPFiles, FSDPFolders, ZeroFolders
from lightning_kit.run_storage.files import LeftToStrategy, Storage
from lightning_kit.trainer.backends import trainer_backend

__all__ = ["Storage", "storage_of"]

# By `Backend.saves_as`.
STORAGES: dict[str, type[Storage]] = {
    "file": Storage,
    "gathered file": GatheredFiles,
    "sharded folder": ShardedFolders,
    "FSDP file": FSDPFiles,
    "FSDP folder": FSDPFolders,
    "ZeRO folder": ZeroFolders,
}


def storage_of(trainer: pl.Trainer) -> Storage:
    """Keep it for one save or load: its backend knows the module as it is now, and a run rewraps that."""
    backend = trainer_backend(trainer)
    kind = LeftToStrategy if backend.why_unsupported else STORAGES[backend.saves_as]
    return kind(trainer, backend)
