"""The phases of a Trainer's save, between the hooks and the write."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytorch_lightning as pl

from lightning_kit.checkpoint.descriptions.adapters import adapter_keys, describe_adapters
from lightning_kit.checkpoint.descriptions.buffers import describe_buffers
from lightning_kit.checkpoint.descriptions.pretrained import describe_pretrained
from lightning_kit.checkpoint.descriptions.scores import describe_scores
from lightning_kit.checkpoint.hyperparameters.storing import describe_unpicklable, store_hyperparameters
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.checkpoint.weight_sets import averages_section, label_of
from lightning_kit.core.attached import attached
from lightning_kit.core.names import clean_key
from lightning_kit.core.parallel_keys import parallel_parts
from lightning_kit.core.state import renamed
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.frozen.base import BaseSection
from lightning_kit.frozen.omit import FrozenFilter
from lightning_kit.io.formats import FORMAT, KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.pipeline.engine_io import parts_section
from lightning_kit.pipeline.gathering import gather_rest
from lightning_kit.pipeline.slots import Slots
from lightning_kit.pipeline.trainer_io import base_files_of, default_io, writes_live_tensors_later
from lightning_kit.trainer.backends import Backend
from lightning_kit.trainer.modes import Modes
from lightning_kit.trainer.ranks import on_rank_zero

OnBase = Callable[[BaseSection, str], None]  # It gets the section, and the base's folder.

_TUNER_FILES = (".lr_find_", ".scale_batch_size_")


def describe(trainer: pl.Trainer, slots: Slots, checkpoint: Checkpoint) -> None:
    descriptions = {each.section: each.describe(trainer, checkpoint) for each in slots.sections}
    checkpoint[KEY] = {"format": FORMAT, **descriptions}


def add_weights(
    trainer: pl.Trainer,
    backend: Backend,
    slots: Slots,
    checkpoint: Checkpoint,
    path: PathLike,
    on_base: OnBase,
) -> None:
    """Add the other sets of weights, and omit the base."""
    module, ours = trainer.lightning_module, checkpoint[KEY]
    layout = {
        "unmerged": slots.unmerges and bool(Modes(module).layers),
        "adapters": describe_adapters(module, trainer.optimizers),
        "pretrained_models": describe_pretrained(module, trainer.optimizers),
        "parallel": parallel_parts(module),
        "checkpoint_scores": describe_scores(trainer, path),
        "unaveraged_buffers": describe_buffers(module),
        "unpicklable_hyperparameters": describe_unpicklable(module, checkpoint),
    }
    ours.update({name: value for name, value in layout.items() if value})
    averages = attached(module, Averages)
    if names := sorted({*slots.averages, averages.active} - {TRAINING}):
        if backend.has_own_folders:  # DeepSpeed's are the same with and without `weights_only`.
            section = parts_section(averages, names, checkpoint.get("state_dict", {}))
        elif "optimizer_states" in checkpoint:
            section = averages_section(averages, names, checkpoint.get("state_dict", {}), backend)
        else:
            section = label_of(averages.active)
        ours["averages"] = section.model_dump(by_alias=True)
    if slots.frozen_filter:
        whole = dict(checkpoint.get("state_dict", {}))
        base = _omit(trainer, backend, slots.frozen_filter, checkpoint, path, on_base)
        if base and base.tensors and not slots.pickle_hyperparameters:
            store_hyperparameters(checkpoint, module, whole, base)
        gather_rest(checkpoint.get("state_dict", {}), backend)
    # A plugin of the user's may keep the tensors, whose memory is about to be swapped back.
    may_keep = averages.active != TRAINING and not default_io(trainer)
    if (may_keep or writes_live_tensors_later(trainer)) and not backend.has_own_folders:
        checkpoint.update(deepcopy({key: checkpoint.get(key) for key in ("state_dict", KEY)}))


def _omit(
    trainer: pl.Trainer,
    backend: Backend,
    frozen_filter: FrozenFilter,
    checkpoint: Checkpoint,
    path: PathLike,
    on_base: OnBase,
) -> BaseSection | None:
    # The Tuner reloads its file at once and deletes it, which would orphan a base file.
    if "state_dict" not in checkpoint or Path(path).name.startswith(_TUNER_FILES):
        return None
    state = checkpoint["state_dict"] = renamed(checkpoint["state_dict"], clean_key)
    folder = run_folder_of(trainer, path)
    exported = adapter_keys(*checkpoint[KEY].get("adapters", {}).values())
    module, files = trainer.lightning_module, base_files_of(trainer)
    omit = partial(frozen_filter.omit, state, module, path, folder, files, exported=exported)
    if backend.saves_shards or any(map(backend.layout, state.values())):
        section = omit(partial(on_rank_zero, trainer))
    elif trainer.is_global_zero:
        section = omit()
    else:
        return None
    on_base(section, frozen_filter.folder or folder)
    checkpoint[KEY]["base"] = section.model_dump()
    return section
