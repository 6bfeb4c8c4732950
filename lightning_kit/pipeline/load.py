"""A Trainer's load, from top to bottom: `read`, then the module's `on_load_checkpoint`, then `load`."""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import pytorch_lightning as pl

from lightning_kit.checkpoint.foreign.section import lightnings_own_average
from lightning_kit.checkpoint.hyperparameters.entries import opened_entries, opened_entry
from lightning_kit.checkpoint.hyperparameters.restored_values import RestoredValues
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS, OPTIMIZATION
from lightning_kit.checkpoint.load_plan import LoadPlan
from lightning_kit.checkpoint.sections import (
    AveragesSection,
    Checkpoint,
    Sections,
    is_lightnings,
    sections_of,
)
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names
from lightning_kit.core.versions import takes_weights_only, unpickles_checkpoints
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.restore import BaseOptions
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.nonfinite.last_finite import named_by
from lightning_kit.nonfinite.mark import refuse_nonfinite
from lightning_kit.pipeline.run import PendingLoad, Request, Run, request_of
from lightning_kit.run_storage import Storage, storage_of
from lightning_kit.trainer.lightning import namespace, private
from lightning_kit.trainer.ranks import failing_together
from lightning_kit.trainer.wrapping import Original


def read(run: Run, original: Original, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> Any:
    """Around the strategy's `load_checkpoint`. It returns the checkpoint whole."""
    trainer = run.trainer
    path = str(checkpoint_path)
    request = request_of(trainer)
    storage = storage_of(trainer)
    trusted = _decide_trust(trainer, path, args, kwargs)
    # Any other read is the user's. It must leave the run as it is, and one rank may do it alone.
    is_resume = path == str(trainer.ckpt_path) and path != run.resumed
    together = partial(failing_together, trainer) if is_resume else nullcontext

    if is_resume:
        run.start_resume(path)
    with together():
        checkpoint = storage.read(path, lambda source: original(source, *args, **kwargs), trusted=trusted)
    if not is_lightnings(checkpoint):
        if is_resume:
            raise CheckpointError(
                f"{path} is not a checkpoint of Lightning's. Weights alone load with load_weights."
            )
        return opened_entry("contents", checkpoint, path)
    sections = sections_of(checkpoint, path)
    if is_resume:
        refuse_to_go_on(trainer, sections, request.averages, path)
        run.last_finite.review(checkpoint, sections, path)
    with together():
        _open_entries(trainer, checkpoint, sections, path, trusted=trusted)
        if is_resume:
            for each in request.sections:
                each.review(trainer, checkpoint.get(KEY, {}).get(each.section), checkpoint, path)
    plan = LoadPlan(trainer.lightning_module, path)
    with together():
        if storage.is_loaded_by_engine(checkpoint):
            _leave_to_engine(trainer, plan, checkpoint, sections)
        else:
            _make_whole(storage, request, plan, checkpoint, sections)
    if is_resume or not (run.pending_load and run.pending_load.is_resume):  # A load hook may read a file too.
        run.pending_load = PendingLoad(plan, is_resume)
    return checkpoint


def load(run: Run, original: Original, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
    """Around the strategy's `load_model_state_dict`: load the evaluated weights, and take the sets apart."""
    trainer = run.trainer
    module = trainer.lightning_module
    storage = storage_of(trainer)
    plan = run.pending_load.plan if run.pending_load else LoadPlan(module, "The checkpoint")
    run.pending_load = None
    strict = args[0] if args else kwargs.get("strict", True)

    with failing_together(trainer), attached(module, Averages).suspended(), plan.loading(checkpoint):
        if storage.is_loaded_by_engine(checkpoint):
            original(checkpoint, *args, **kwargs)
        else:
            with failing_together(trainer):
                state = storage.backend.loadable(module, checkpoint["state_dict"], plan.path, strict=strict)
            checked = {**checkpoint, "state_dict": state}
            storage.backend.load(trainer, partial(original, checked, *args, **kwargs), checked, strict=strict)
        plan.restore_averages(checkpoint, request_of(trainer).averages, is_fitting=trainer.state.fn == "fit")


def _decide_trust(trainer: pl.Trainer, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the file's code may run. If not, the arguments of a download are made to say so."""
    version = namespace(trainer).__version__
    trusted = unpickles_checkpoints(version, args[0] if args else kwargs.get("weights_only"))
    if path.startswith("http") and not (trusted or args) and takes_weights_only(version):
        kwargs["weights_only"] = True  # For a download, Lightning takes None for False.
    return trusted


def refuse_to_go_on(trainer: pl.Trainer, sections: Sections, kept: Collection[str], path: str) -> None:
    """A fit goes on from no marked file, and from none with an average that its next save would lack."""
    if trainer.state.fn != "fit":
        return
    if mark := sections.nonfinite:
        refuse_nonfinite(mark, path, named_by(mark, path), trainer.lightning_module)
    progress = sections.averages.progress if sections.averages else {}
    if forgotten := [name for name, each in progress.items() if each.num_updates and name not in kept]:
        raise ConfigError(
            f"{path} holds the average {first_names(forgotten)}, which no callback of this Trainer keeps, so "
            "the fit would lose it. Add the EMACallback or PostHocEMACallback that the run had. To drop the "
            "averages on purpose, resume from the file that "
            "export_weights(path, out, weights='training', format='lightning') writes."
        )


def _open_entries(
    trainer: pl.Trainer, checkpoint: Checkpoint, sections: Sections, path: str, *, trusted: bool
) -> None:
    """Put back the values that stand-ins replaced, and those that the read went around."""
    values = RestoredValues(checkpoint, sections, path, trusted=trusted)
    checkpoint.update(values.hyperparameters())
    if trainer.state.fn == "fit":
        checkpoint.update(values.optimization())
    checkpoint.update(opened_entries(checkpoint, path, needed=_needed_entries(trainer, checkpoint)))


def _needed_entries(trainer: pl.Trainer, checkpoint: Checkpoint) -> set[str]:
    """Those in which no object may stay unopened. A fit can do without none that it restores."""
    if trainer.state.fn != "fit":
        return {"state_dict"}
    stock = namespace(trainer).LightningModule.on_load_checkpoint
    if type(trainer.lightning_module).on_load_checkpoint is not stock:
        return checkpoint.keys() - HYPERPARAMETERS.keys()
    owners = private(trainer, "datamodule"), trainer.precision_plugin
    return {"state_dict", "loops", "callbacks", KEY, *OPTIMIZATION, *(type(o).__qualname__ for o in owners)}


def _leave_to_engine(trainer: pl.Trainer, plan: LoadPlan, checkpoint: Checkpoint, sections: Sections) -> None:
    """An engine's folder has each rank's parts of every set. Of a file, it would load `state_dict` alone."""
    averages = sections.averages if sections.averages and sections.averages.weights else None
    if "state_dict" not in checkpoint:
        if averages:
            plan.expect_parts(averages)
    elif sections.base.tensors or (averages and trainer.state.fn == "fit"):
        raise CheckpointError(
            f"{type(trainer.strategy).__name__} loads only the state_dict of {plan.path}, which lacks the "
            "base or the training weights. Load it with load_weights before the Trainer runs."
        )


def _make_whole(
    storage: Storage, request: Request, plan: LoadPlan, checkpoint: Checkpoint, sections: Sections
) -> None:
    """Give `state_dict` its base, and the module's keys."""
    trainer = storage.trainer
    files = storage.base_files
    options = request.frozen_filter.load_options(files) if request.frozen_filter else BaseOptions(files=files)
    with attached(trainer.lightning_module, Averages).suspended():
        averages = sections.averages or _take_over_lightnings_average(request, checkpoint)
        stored = StoredWeights.of(checkpoint, "state_dict", sections, averages, plan.path)
        state = plan.prepare(stored, options, trainer.strategy.root_device)
    if "state_dict" in checkpoint:
        checkpoint["state_dict"] = state


def _take_over_lightnings_average(request: Request, checkpoint: Checkpoint) -> AveragesSection | None:
    name = request.evaluated
    section = lightnings_own_average(checkpoint, name) if name in request.averages else None
    if section is not None:  # Lightning would otherwise ask for the callback that wrote it.
        states = checkpoint.get("callbacks", {})
        checkpoint["callbacks"] = {key: s for key, s in states.items() if set(s) != {"latest_update_step"}}
    return section
