"""A Trainer's save, from top to bottom: `save`, then everybody's `on_save_checkpoint`, then `write`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_kit.checkpoint.descriptions.adapters import adapter_keys, describe_adapters
from lightning_kit.checkpoint.descriptions.buffers import describe_buffers
from lightning_kit.checkpoint.descriptions.pretrained import describe_pretrained
from lightning_kit.checkpoint.descriptions.scores import describe_scores
from lightning_kit.checkpoint.hyperparameters.storing import describe_unpicklable, store_hyperparameters
from lightning_kit.checkpoint.run_folder import run_folder_of
from lightning_kit.checkpoint.sections import Checkpoint, is_lightnings
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import warn
from lightning_kit.core.parallel_keys import parallel_parts
from lightning_kit.core.state import canonical
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.io.conventions import FORMAT, KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.pipeline.run import Request, Run, request_of
from lightning_kit.pipeline.save_hooks import runs_users_hooks
from lightning_kit.run_storage import Storage, storage_of
from lightning_kit.trainer.modes import Modes, unmerged
from lightning_kit.trainer.ranks import failing_together, from_each_rank, on_rank_zero
from lightning_kit.trainer.wrapping import Original

_TUNER_FILES = (".lr_find_", ".scale_batch_size_")


def save(run: Run, original: Original, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
    """Around `Trainer.save_checkpoint`, so that every hook finds the evaluated weights in the module."""
    trainer = run.trainer
    if not run.exception_saves.allows_save(filepath):
        return
    drop_stale_averages(trainer)
    request = request_of(trainer)
    with ExitStack() as stack:
        if request.unmerges:
            stack.enter_context(_adapters_unmerged(run, filepath))
        if request.averages and not runs_users_hooks(trainer, request):
            stack.enter_context(attached(trainer.lightning_module, Averages).swap.by_reference())
        stack.enter_context(request.using_evaluated(trainer.lightning_module))
        if request.frozen_filter:
            stack.enter_context(storage_of(trainer).base_in_place())
        original(filepath, *args, **kwargs)


def write(
    run: Run, original: Original, checkpoint: Checkpoint, filepath: PathLike, *args: Any, **kwargs: Any
) -> None:
    """Around the strategy's `save_checkpoint`."""

    def write_as_strategy(path: PathLike) -> None:
        original(checkpoint, path, *args, **kwargs)

    if not is_lightnings(checkpoint) or KEY in checkpoint:  # Somebody's own dict, sent through the strategy.
        write_as_strategy(filepath)
        return
    trainer = run.trainer
    module = trainer.lightning_module
    request = request_of(trainer)
    storage = storage_of(trainer)

    sections = {each.section: each.describe(trainer, checkpoint) for each in request.sections}
    checkpoint[KEY] = {"format": FORMAT, **sections}
    with failing_together(trainer), storage.backend.parts_as_state(module):
        _describe_module(trainer, request, checkpoint, filepath)
        _add_averages(storage, request, checkpoint)
        _omit_base(run, storage, request, checkpoint, filepath)
        _gather_rest(storage, request, checkpoint)
        storage.detach(checkpoint, is_swapped=attached(module, Averages).active != TRAINING)
    verdict = run.last_finite.before_write(storage, checkpoint, filepath)
    if verdict.may_write:
        with failing_together(trainer):
            storage.write(checkpoint, filepath, write_as_strategy)
    run.last_finite.after_write(verdict, checkpoint)


def drop_stale_averages(trainer: pl.Trainer) -> None:
    """An average that is stale on one rank is stale on all."""
    averages = attached(trainer.lightning_module, Averages)
    averages.drop_stale()
    if averages.by_name:
        own = set(averages.updated())
        for name in own - own.intersection(*from_each_rank(trainer, own)):
            averages.drop(name)


@contextmanager
def _adapters_unmerged(run: Run, path: PathLike) -> Iterator[None]:
    with unmerged(run.trainer.lightning_module) as altered:
        if not altered.isdisjoint(run.built_in_eval):
            run.built_in_eval = []
            warn(
                f"{path} holds adapters unmerged, and this module is built in eval mode, where Lightning's "
                "own load_from_checkpoint would lose them. Load it with lightning_kit's loaders or "
                "callbacks, or build the module in train mode."
            )
        yield


def _describe_module(trainer: pl.Trainer, request: Request, checkpoint: Checkpoint, path: PathLike) -> None:
    """What the tools need to know later, when they have only the file."""
    module = trainer.lightning_module
    descriptions = {
        "unmerged": request.unmerges and bool(Modes(module).layers),
        "adapters": describe_adapters(module, trainer.optimizers),
        "pretrained_models": describe_pretrained(module, trainer.optimizers),
        "parallel": parallel_parts(module),
        "checkpoint_scores": describe_scores(trainer, path),
        "unaveraged_buffers": describe_buffers(module),
        "unpicklable_hyperparameters": describe_unpicklable(module, checkpoint),
    }
    checkpoint[KEY].update({name: value for name, value in descriptions.items() if value})


def _add_averages(storage: Storage, request: Request, checkpoint: Checkpoint) -> None:
    averages = attached(storage.trainer.lightning_module, Averages)
    if names := sorted({*request.averages, averages.active} - {TRAINING}):
        section = storage.describe_averages(averages, names, checkpoint)
        checkpoint[KEY]["averages"] = section.model_dump(by_alias=True)


def _omit_base(run: Run, storage: Storage, request: Request, checkpoint: Checkpoint, path: PathLike) -> None:
    """Hyperparameters that hold the base go with it."""
    trainer = run.trainer
    module = trainer.lightning_module
    frozen_filter = request.frozen_filter
    # The Tuner reloads its file at once and deletes it, which would orphan a base file.
    if not frozen_filter or "state_dict" not in checkpoint or Path(path).name.startswith(_TUNER_FILES):
        return
    whole = dict(checkpoint["state_dict"])
    state = checkpoint["state_dict"] = canonical(checkpoint["state_dict"])
    folder = run_folder_of(trainer, path)
    exported = adapter_keys(*checkpoint[KEY].get("adapters", {}).values())
    omit = partial(frozen_filter.omit, state, module, path, folder, storage.base_files, exported=exported)
    if storage.is_split(state):
        base = omit(partial(on_rank_zero, trainer))
    elif trainer.is_global_zero:
        base = omit()
    else:
        return
    run.base_uploads.add(base, frozen_filter.folder or folder)
    checkpoint[KEY]["base"] = base.model_dump()
    if base.tensors and not request.pickle_hyperparameters:
        store_hyperparameters(checkpoint, module, whole, base)


def _gather_rest(storage: Storage, request: Request, checkpoint: Checkpoint) -> None:
    """The entries that `base_in_place` left split, and that the checkpoint keeps after all."""
    state = checkpoint.get("state_dict", {}) if request.frozen_filter else {}
    state.update({key: storage.stored(each) for key, each in state.items() if storage.backend.layout(each)})
