"""Snapshots from which an average of any width can be made after training."""

import os
import posixpath
import uuid
from collections import deque
from collections.abc import Iterable
from functools import cached_property, partial

import pytorch_lightning as pl

from lightning_kit.callbacks.averaging import AveragingCallback
from lightning_kit.checkpoint.sections import describe_mark
from lightning_kit.core.arguments import checked, invalid, one_or_several, whole_number
from lightning_kit.core.messages import warn
from lightning_kit.ema.posthoc import exponent_of, power_decay
from lightning_kit.ema.schedule import Schedule
from lightning_kit.ema.selection import Selection
from lightning_kit.ema.snapshots import (
    hide_other_branches,
    other_runs,
    step_of,
    write_gathered,
    write_snapshot,
)
from lightning_kit.errors import ConfigError
from lightning_kit.io.outputs import check_writable
from lightning_kit.io.storage import absolute, ways_to
from lightning_kit.nonfinite.check import check_finite
from lightning_kit.pipeline.snapshot_folder import checkpoint_folder, snapshot_folder
from lightning_kit.run_storage import storage_of
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.log import KitLogger
from lightning_kit.trainer.ranks import on_rank_zero

log = KitLogger(__name__)


class PostHocEMACallback(AveragingCallback):
    """Keep power-function averages and write snapshots of them, for `reconstruct_ema`.

    Args:
        sigma_rels: The widths of the averages to keep, relative to the length of the run. Each costs one fp32
            copy of the trainable tensors: in memory, in each checkpoint and in each snapshot.
        snapshot_every_n_steps: How often to write a snapshot. One more is written when training ends.
        dirpath: The snapshots' folder. By default, "posthoc" in the folder of the run's checkpoints, or
            without any in the logger's. A resumed run stays in its first folder. Snapshots are plain files,
            so this is required beside a `CheckpointIO` that writes in its own way.

    No snapshot is overwritten. After a resume from an earlier checkpoint, the abandoned ones stay on disk and
    are ignored. Averages that are not finite get no snapshot.
    """

    _not_pickled = (*AveragingCallback._not_pickled, "_folder")
    _folder = ""
    _has_warned = False

    @checked
    def __init__(
        self,
        sigma_rels: float | Iterable[float] = (0.05, 0.10),
        *,
        snapshot_every_n_steps: int,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        widths = one_or_several(sigma_rels)
        if not widths:
            raise invalid("sigma_rels", sigma_rels, "one width or several")
        self._exponents = {exponent_of("sigma_rels", each): f"posthoc-{float(each):g}" for each in widths}
        self._interval = whole_number("snapshot_every_n_steps", snapshot_every_n_steps, 1)
        self._dirpath = absolute(dirpath) if dirpath else None

    @cached_property
    def settings(self) -> dict[str, tuple[Schedule, Selection]]:
        return {
            name: (Schedule(1.0, partial(power_decay, exponent)), Selection())
            for exponent, name in self._exponents.items()
        }

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if private(trainer, "fast_dev_run"):  # It must leave the folder to the real run.
            return
        runs = {average.progress.run for average in self._averages()}
        if len(runs) > 1:
            raise ConfigError(
                "sigma_rels has changed since this run began. Resume with the widths it had. "
                "reconstruct_ema makes any other width afterwards."
            )
        run = runs.pop() or trainer.strategy.broadcast(uuid.uuid4().hex[:8])
        for average in self._averages():
            average.progress.run = run
        self._folder = self._dirpath or self._default_folder(trainer)
        on_rank_zero(trainer, partial(self._check_folder, run))

    def _default_folder(self, trainer: pl.Trainer) -> str:
        if plugin := storage_of(trainer).own_writer:
            raise ConfigError(
                f"Snapshots are plain files, and would lie beside those that {type(plugin).__name__} writes "
                "in its own way. Say where they may go with PostHocEMACallback(dirpath=...)."
            )
        checkpoints = checkpoint_folder(trainer)
        progress = self._averages()[0].progress
        folder = on_rank_zero(trainer, partial(snapshot_folder, trainer, checkpoints, progress))
        for average in self._averages():
            average.progress.folders = tuple(ways_to(folder, checkpoints))
        return folder

    def _check_folder(self, run: str) -> None:
        check_writable(posixpath.join(self._folder, f"{run}.pt"))
        if other_runs(self._folder, run):  # Such as one that left no checkpoint.
            log.info(
                f"{self._folder} keeps its snapshots of other runs. Those of this run are called {run}-*.pt."
            )

    def after_step(self, trainer: pl.Trainer) -> None:
        first = self._averages()[0]
        may_be_due = first.ahead.averaged_steps % self._interval == 0  # `progress` waits for the device.
        if may_be_due and first.progress.averaged_steps % self._interval == 0:
            self._snapshot(trainer)

    def after_rollback(self, trainer: pl.Trainer) -> None:
        """The newest snapshot decides which belong to the run, so those that it has left must go now."""
        if self._folder:
            on_rank_zero(trainer, partial(hide_other_branches, self._folder, self._averages()[0].progress))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._snapshot(trainer)

    def _snapshot(self, trainer: pl.Trainer) -> None:
        if private(trainer, "fast_dev_run"):
            return
        kept = self._averages()
        folder = self._folder
        progress = kept[0].progress
        if progress.averaged_steps == (step_of(progress.snapshots[-1]) if progress.snapshots else 0):
            return
        tensors = {}
        for exponent, average in zip(self._exponents, kept, strict=True):
            model_tensors, shadow = average.read()
            backend = average.backend
            tensors[exponent] = {n: backend.as_dtensor(part, model_tensors[n]) for n, part in shadow.items()}
        entries = {(self._exponents[e], name): t for e in tensors for name, t in tensors[e].items()}
        own = {entry: t for entry, t in entries.items() if trainer.is_global_zero or backend.layout(t)}
        if mark := check_finite(trainer, own):
            # Every reconstruction mixes all of a run's snapshots, so one with NaN would spoil the others.
            if not self._has_warned:
                self._has_warned = True
                warn(f"No more snapshots go to {folder}: {describe_mark(mark)}. Earlier ones stay usable.")
            return
        self._has_warned = False
        if kept[0].is_split:
            full_tensors = map(backend.gathered, entries.values())
            write = partial(write_gathered, folder, progress, tensors, full_tensors)
            # Every rank goes through every gather, even if the writer's disk is full.
            lineage = on_rank_zero(trainer, write, lambda: deque(full_tensors, maxlen=0))
        else:
            lineage = on_rank_zero(trainer, lambda: write_snapshot(folder, progress, tensors))
        for average in kept:
            average.progress.snapshots = lineage
