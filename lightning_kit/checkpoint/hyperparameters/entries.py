"""Which of a checkpoint's entries a reader cannot do without, when some hold objects that stay unopened."""

from collections.abc import Collection

from lightning_kit.checkpoint.hyperparameters.plain_values import opened
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.messages import first_names
from lightning_kit.errors import CheckpointError
from lightning_kit.io.formats import IF_TRUSTED
from lightning_kit.io.storage import PathLike


def opened_entries(entries: Checkpoint, path: PathLike, *, needed: Collection[str]) -> Checkpoint:
    """The entries with their plain values built. A `needed` one must hold nothing else."""
    result = {}
    for key, value in entries.items():
        result[key], lacking = opened(value)
        if lacking and key in needed:
            raise CheckpointError(
                f"{path} holds pickled objects ({first_names(sorted(set(lacking)))}) in its {key}, which can "
                f"run code as they load. {IF_TRUSTED}"
            )
    return result
