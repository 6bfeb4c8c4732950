"""The text that stands in for a value, and the entries that keep other loaders from taking it for one."""

from collections.abc import Collection
from typing import Any

from lightning_kit.checkpoint.sections import Checkpoint, Where
from lightning_kit.core.messages import first_names
from lightning_kit.core.versions import knows_instantiator

HYPERPARAMETERS = {"hyper_parameters": "", "datamodule_hyper_parameters": "datamodule_"}  # key -> prefix
OPTIMIZATION = ("optimizer_states", "lr_schedulers")

STAND_IN = "<not stored by lightning_kit: {}>"  # Every release knows a stand-in by these words.
BLOCKING_KEYS = ("_instantiator", "_load_with_lightning_kit")


def is_stand_in(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(STAND_IN.partition("{")[0])


def dotted(where: Where) -> str:
    return ".".join(map(str, where[1:] if where[0] == "hyper_parameters" else where))


def block_other_loaders(
    checkpoint: Checkpoint, stand_ins: Collection[Where], lightning_version: str
) -> dict[str, Any]:
    """Make other loaders fail on the entries that hold these stand-ins. Return what had to make way."""
    moved: dict[str, Any] = {}
    for key, prefix in HYPERPARAMETERS.items():
        names = [dotted(where) for where in stand_ins if where[0] == key]
        if not names:
            continue
        saved = checkpoint[key]
        sole = checkpoint.get(f"{prefix}hparams_name")
        if sole not in (None, "kwargs"):  # Lightning would pass all entries as this one argument, unread.
            moved[f"{prefix}hparams_name"] = sole
            checkpoint[f"{prefix}hparams_name"] = "kwargs"
            saved = {sole: saved}
        # With no dot inside: an older Lightning tries to import it, and prints it up to the first.
        message = (
            f"This file has stand-ins for {first_names(names).replace('.', '/')}: load it with "
            "lightning_kit's load_from_checkpoint, or train with "
            "TrainableOnlyCheckpoint(pickle_hyperparameters=True)."
        )
        # Lightning refuses an unknown `_instantiator` and prints it; LightningCLI refuses an unknown key.
        blocking = dict.fromkeys(BLOCKING_KEYS, message)
        if "_instantiator" in saved:
            # LightningCLI built the module. Only its links give it objects, and it applies those again.
            moved[key] = saved["_instantiator"]
            blocking = {"_instantiator": message}
        checkpoint[key] = {**saved, **blocking}
        if not knows_instantiator(lightning_version):
            checkpoint[f"{prefix}hparams_type"] = [message]  # Its loader calls this, and fails.
    return moved


def unblocked(checkpoint: Checkpoint, moved: dict[str, Any]) -> Checkpoint:
    """A shallow copy with `block_other_loaders` undone."""
    checkpoint = {**checkpoint, **{key: value for key, value in moved.items() if key not in HYPERPARAMETERS}}
    for key, prefix in HYPERPARAMETERS.items():
        saved = checkpoint.get(key)
        if isinstance(saved, dict) and "lightning_kit" in str(saved.get("_instantiator")):
            saved = {name: value for name, value in saved.items() if name not in BLOCKING_KEYS}
            checkpoint.pop(f"{prefix}hparams_type", None)
            if key in moved:
                saved["_instantiator"] = moved[key]
            checkpoint[key] = saved.get(moved.get(f"{prefix}hparams_name", object()), saved)
    return checkpoint
