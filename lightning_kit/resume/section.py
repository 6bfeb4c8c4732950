"""The "resume" section of a checkpoint, and the reasons why a resume from it cannot be exact."""

from dataclasses import asdict
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch import nn

from lightning_kit.core.attached import attached
from lightning_kit.core.content import checksums_by_name, is_dense
from lightning_kit.core.internals import loaded_entries
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import join, named_modules
from lightning_kit.ema.averages import Averages
from lightning_kit.resume.first_seeding import FirstSeeding
from lightning_kit.resume.fit import ResumableFit
from lightning_kit.resume.position import Position
from lightning_kit.resume.seeding import Seeding
from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.options import training_options
from lightning_kit.trainer.ranks import from_each_rank

log = KitLogger(__name__)


def section_of(fit: ResumableFit) -> dict[str, Any]:
    trainer = fit.trainer
    ranks = from_each_rank(trainer, fit.rank_state())
    return {
        "seed": fit.seeding.seed,
        "seeding": fit.seeding.version,
        "position": asdict(fit.current_position()),
        "flaw": fit.why_inexact() or _lost_buffers(trainer),
        "settings": training_options(trainer),
        "modes": fit.flags.counts(),
        "data": fit.data.layout(),
        "first_batches": fit.data.first_batches(),
        "ranks": ranks,
    }


def _lost_buffers(trainer: pl.Trainer) -> str | None:
    """Sharded ranks keep running statistics of their own, and their checkpoint has those of one."""
    module = trainer.lightning_module
    storage = storage_of(trainer)
    if not storage.needs_all_ranks:
        return None
    averages = attached(module, Averages).by_name.values() if storage.has_rank_files else ()
    kept = {name for average in averages for name in average.shadow}  # in each rank's own file
    buffers = {
        join(prefix, leaf): each.reshape(-1)
        for prefix, submodule in named_modules(module)
        for leaf, each in loaded_entries(submodule).items()
        if each is not None and is_dense(each) and not isinstance(each, nn.Parameter)
        if join(prefix, leaf) not in kept
    }
    ranks = from_each_rank(trainer, checksums_by_name(buffers))
    if lost := [name for name in buffers if len({own.get(name) for own in ranks}) > 1]:
        return f"the ranks differed in {first_names(lost)}, and it has the values of one rank"
    return None


def resume(fit: ResumableFit, saved: Any, path: str, seed: int | None) -> None:
    """Send the fit to the saved position. A `seed` overrules the saved one."""
    trainer = fit.trainer
    if not saved:
        _warn_inexact(path, ["it was saved without ExactResume"])
        return
    kind = FirstSeeding if saved.get("seeding", 1) == FirstSeeding.version else Seeding
    seeding = kind(trainer, saved["seed"] if seed is None else seed)
    reasons = _faults_of_the_file(trainer, seeding, saved)
    _warn_inexact(path, reasons)
    if trainer.world_size > 2 and trainer_backend(trainer).sums_gradients_in_buckets:
        log.info("DDP may add up the first resumed step's gradients in another order.")
    # One cause, one warning: another seed or world size changes the data too.
    check = tuple if reasons else partial(_check_epoch, fit, saved, path)
    own_state = dict(saved["ranks"][trainer.global_rank % len(saved["ranks"])])
    if len(saved["ranks"]) != trainer.world_size:  # With another rank's seeds, this would load its samples.
        own_state.pop("generators", None)
        own_state.pop("seeds", None)
    if "seeds" in own_state:
        seeding.load(own_state["seeds"])
    fit.resume_from(Position(**saved["position"]), seeding, own_state, check)


def _faults_of_the_file(trainer: pl.Trainer, seeding: Seeding, saved: dict[str, Any]) -> list[str]:
    reasons = [saved["flaw"]] if saved["flaw"] else []
    reasons += _changes({"the seed": saved["seed"]}, {"the seed": seeding.seed})
    if saved.get("seeding", 1) != seeding.version:
        reasons.append("a later version of lightning_kit began it, with other rules for its seeds")
    reasons += _changes(saved["settings"], training_options(trainer))
    first = saved["ranks"][0]
    has_sums = any(metric["options"]["on_epoch"] for metric in first["epoch_metrics"].values())
    is_gathered = len(saved["ranks"]) == saved["settings"]["world_size"]
    has_places = (
        first["loaders"] or any(first.get("streams", [])) or first.get("generators", {}).get("training")
    )
    if not is_gathered and (has_sums or first["torchmetrics"] or has_places):
        reasons.append("it was saved on an exception, with only rank zero's epoch metrics and loaders")
    return reasons


def _check_epoch(fit: ResumableFit, saved: dict[str, Any], path: str) -> None:
    """Compare the resumed epoch, whose data is open, with the saved one."""
    data = fit.data
    position = Position(**saved["position"])
    reasons = [] if data.is_in_order() else ["a loader has in_order=False"]
    # Loaders that are built anew may differ from those of the epoch before by intent.
    if position.within_epoch or not private(fit.trainer, "reload_dataloaders_every_n_epochs"):
        reasons += _changes(saved["data"], data.layout())
    if position.within_epoch and not position.is_last_batch:
        digests = zip(saved["first_batches"], data.first_batches(), strict=False)
        if not reasons and any(then and now and then != now for then, now in digests):
            reasons.append(
                "the epoch began with another batch when it was replayed. The data has changed, or it "
                "depends on a random generator or other state of its own"
            )
        if changes := _changes(saved["modes"], fit.flags.counts()):
            reasons.append(
                f"{' and '.join(changes)}. Set them in the model's constructor or in on_train_start as "
                "they were"
            )
    _warn_inexact(path, reasons)


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {saved[name]} and is {now}"
        for name, now in current.items()
        if saved.get(name, now) != now
    ]


def _warn_inexact(path: str, reasons: list[str]) -> None:
    if reasons:
        warn(
            f"The run continues from {path}, but not exactly as it would have: {'; '.join(reasons)}. "
            "For a bit-identical run, undo the change or resume from another file."
        )
