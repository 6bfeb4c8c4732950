"""Taking a loaded checkpoint's weights apart: training weights into the module, averages beside it."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from lightning_kit.checkpoint.foreign.layouts import find_averages
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.checkpoint.weight_sets import SavedWeightSets
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.ema.schedule import Progress, Schedule
from lightning_kit.ema.selection import Selection
from lightning_kit.errors import CheckpointError

if TYPE_CHECKING:
    import pytorch_lightning as pl


def restore_averages(
    trainer: "pl.Trainer",
    wanted: Collection[str],
    saved: SavedWeightSets | None,
    checkpoint: Checkpoint,
    path: str,
) -> None:
    """Call once the module holds the file's evaluated weights. `wanted` names this Trainer's averages."""
    averages, is_fitting = attached(trainer.lightning_module, Averages), trainer.state.fn == "fit"
    averages.clear()

    restored: Collection[str] = ()
    # To evaluate a file whose scored average this Trainer does not keep, the module is right as it is.
    if saved and (is_fitting or saved.section.evaluated in (TRAINING, *wanted)):
        restored = _split_weight_sets(averages, wanted, saved, path, is_fitting=is_fitting)
    if not (saved and averages.default == saved.section.evaluated):
        averages.default = TRAINING
    if not is_fitting:
        return
    steps = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    for name in wanted:
        if name not in restored:
            found = () if saved else find_averages(checkpoint, "state_dict").values()
            hint = next((f" To keep its {f.layout} average, use `lightning-kit import`." for f in found), "")
            warn(f"{path} holds no average called {name!r}, so a new one starts here.{hint}")
            averages.by_name[name].reset(progress=Progress(steps.get("_batches_that_stepped", 0)))


def bring_averages(saved: SavedWeightSets, path: str) -> None:
    """As `restore_averages`, without a Trainer. A callback of the same name gives each its settings later."""
    averages = attached(saved.module, Averages)
    averages.clear()
    averages.default = TRAINING
    for name in saved.section.progress:
        averages.by_name.setdefault(name, Average(saved.module, Schedule(0.0, "none"), Selection()))
    _split_weight_sets(averages, saved.section.progress, saved, path, is_fitting=True)


def _split_weight_sets(
    averages: Averages, wanted: Collection[str], saved: SavedWeightSets, path: str, *, is_fitting: bool
) -> list[str]:
    arrived, altered = saved.locate()
    if altered:
        cause = (
            f"The module's load hooks changed {first_names(altered)} from {path}. The file holds training "
            "and averaged copies of these, and the hooks saw only the evaluated one."
        )
        if is_fitting:
            raise CheckpointError(
                f"{cause} Resume from a file with one copy instead, which "
                "export_weights(path, out, weights='training', format='lightning') writes."
            )
        warn(f"{cause} The module keeps that one, and has no average.")
        return []

    restored = [name for name in wanted if name in saved.section.progress]
    for name in restored:
        # Copied first: an entry that was omitted with the base shares the module's memory.
        shadow = {key: tensor.detach().clone() for key, tensor in saved.take(name, arrived).items()}
        averages.by_name[name].reset(shadow, saved.section.progress[name])
    averages.set_training_weights(saved.take(TRAINING, arrived))
    for name in restored:
        averages.record_fingerprint(name)
    return restored
