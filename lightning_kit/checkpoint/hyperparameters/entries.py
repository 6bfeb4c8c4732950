"""Which of a checkpoint's entries a reader cannot do without, when some hold objects that stay unopened."""

from collections.abc import Collection
from typing import Any

from lightning_kit.checkpoint.hyperparameters.plain_values import opened
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.messages import first_names
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import IF_TRUSTED
from lightning_kit.io.storage import PathLike


def opened_entry(key: str, value: Any, path: PathLike) -> Any:
    """An entry with its plain values built. It must hold nothing else."""
    value, lacking = opened(value)
    if lacking:
        raise CheckpointError(
            f"{path} holds pickled objects ({first_names(sorted(set(lacking)))}) in its {key}, which can "
            f"run code as they load. {IF_TRUSTED}"
        )
    return value


def opened_entries(entries: Checkpoint, path: PathLike, *, needed: Collection[str]) -> Checkpoint:
    """The entries with their plain values built. Only one that is not `needed` may hold anything else."""
    return {
        key: opened_entry(key, value, path) if key in needed else opened(value)[0]
        for key, value in entries.items()
    }
