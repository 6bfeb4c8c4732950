"""The checkpoint pipeline: one object a Trainer, wrapped around its save and its strategy's methods.

Callback hooks cannot do this job. Weights load before a callback's load hook, weights-only saves skip
the save hooks, and those follow list order. Here the phases run in one fixed order, and each callback
fills its own slot. docs/architecture.md has the table.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch import nn

from lightning_kit.checkpoint.hyperparameters.entries import opened_entry
from lightning_kit.checkpoint.sections import (
    Checkpoint,
    is_lightnings,
    sections_of,
)
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import warn
from lightning_kit.core.versions import takes_weights_only, unpickles_checkpoints
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base import Base
from lightning_kit.io.formats import KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.nonfinite.last_finite import LastFinite
from lightning_kit.pipeline import find_last, spawn
from lightning_kit.pipeline.base_uploads import BaseUploads
from lightning_kit.pipeline.exception_saves import ExceptionSaves
from lightning_kit.pipeline.gathering import base_in_place
from lightning_kit.pipeline.load import Loading
from lightning_kit.pipeline.resumable import refuse_forgotten_averages
from lightning_kit.pipeline.save import add_weights, describe
from lightning_kit.pipeline.slots import Slots
from lightning_kit.pipeline.trainer_io import read_checkpoint, write_checkpoint
from lightning_kit.trainer import failures
from lightning_kit.trainer.backends import refuse_unsupported, trainer_backend
from lightning_kit.trainer.lightning import namespace, private
from lightning_kit.trainer.modes import Modes, unmerged
from lightning_kit.trainer.ranks import failing_together, from_each_rank
from lightning_kit.trainer.wrapping import Original, Wrapper, around

SlotsFor = Callable[[pl.LightningModule], Slots]  # A Trainer's callbacks may change between its runs.


class Pipeline:
    """Wraps each method only once the run needs it."""

    def __init__(self, trainer: pl.Trainer, slots_for: SlotsFor) -> None:
        self.trainer = trainer
        self._slots_for = slots_for
        self._loading: Loading | None = None  # from the read until the load
        self._resumed_path: str | None = None
        self._wrappers: dict[tuple[int, str], Wrapper] = {}
        self._exception_saves = ExceptionSaves(trainer, self._wrap)
        self.finite = LastFinite(trainer, self._wrap)
        self._built_in_eval: list[nn.Module] | None = None
        self._uploads = BaseUploads()
        self._wrap(trainer, "save_checkpoint", self._save)
        self._wrap(trainer.strategy, "save_checkpoint", self._write)
        self._wrap(trainer.strategy, "load_checkpoint", self._read)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the Trainer has no wrappers, and gets its own in `setup`.

    @classmethod
    def of(cls, trainer: pl.Trainer, slots_for: SlotsFor) -> "Pipeline":
        """The Trainer's pipeline, made on first use."""
        pipeline: Pipeline | None = vars(trainer.strategy).get("_lightning_kit")
        if pipeline is None or pipeline.trainer is not trainer:
            # A loop over folds may give one strategy object to several Trainers.
            for wrapper in pipeline._wrappers.values() if pipeline else ():
                wrapper.remove()
            pipeline = vars(trainer.strategy)["_lightning_kit"] = cls(trainer, slots_for)
        return pipeline

    def _wrap(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        if (id(owner), name) not in self._wrappers:
            private(owner, name)
            self._wrappers[id(owner), name] = Wrapper(owner, name, function)

    def start_run(self, module: pl.LightningModule, set_up_parent: Callable[[pl.Trainer], None]) -> None:
        failures.start_run()
        self._resumed_path = self._loading = None
        self._exception_saves.start_run()
        self.finite.has_started = False
        self._refuse_another_engines_averages(module)
        if self._built_in_eval is None:
            self._built_in_eval = [part for part, training in Modes(module).flags.items() if not training]
        find_last.guard_fresh_start(self.trainer, self._wrap)
        if spawn.is_spawned(self.trainer):
            launcher = self.trainer.strategy.launcher
            self._wrap(launcher, "get_extra_results", partial(spawn.extra_results, set_up_parent))
        has_state = attached(module, Averages).by_name or attached(module, Base).digests
        if self._slots_for(module).keeps_weights or has_state:
            self._wrap_weight_phases()

    def _refuse_another_engines_averages(self, module: pl.LightningModule) -> None:
        """Only all the ranks of the earlier run could put them together, and this may be one alone."""
        for name, average in attached(module, Averages).updated().items():
            kind = type(average.backend)
            if kind.hides_weights and not isinstance(trainer_backend(self.trainer), kind):
                raise ConfigError(
                    f"The average {name!r} is split over the ranks of an earlier run, and cannot follow the "
                    f"module to {type(self.trainer.strategy).__name__}. Load that run's checkpoint into a "
                    "new module."
                )

    def _wrap_weight_phases(self) -> None:
        """Wrap whatever moves the weights, for a module that has averages or a base, or may get them."""
        trainer, strategy = self.trainer, self.trainer.strategy
        if not trainer_backend(trainer).why_unsupported:
            self._wrap(strategy, "setup", around(self._set_up))
            self._wrap(strategy, "load_model_state_dict", self._load)

    @property
    def _module(self) -> pl.LightningModule:
        return self.trainer.lightning_module

    @property
    def _slots(self) -> Slots:
        return self._slots_for(self._module)

    def _set_up(self, original: Original) -> None:
        """The strategy moves, casts and materialises the module. It is the same module afterwards."""
        self._drop_stale_averages()
        base = attached(self._module, Base)
        with ExitStack() as stack:
            stack.enter_context(attached(self._module, Averages).preserved())
            if self.trainer.precision in ("bf16-true", "16-true", "64-true"):
                stack.enter_context(base.preserved())
            original()
            if self._slots.keeps_weights:  # Only now can it be seen how the module has wrapped its layers.
                refuse_unsupported(self.trainer, "lightning_kit")
        if frozen_filter := self._slots.frozen_filter:
            frozen_filter.check(self._module)
            base.record()

    def _drop_stale_averages(self) -> None:
        """An average that is stale on one rank is stale on all."""
        averages = attached(self._module, Averages)
        averages.drop_stale()
        if averages.by_name:
            own = set(averages.updated())
            for name in own - own.intersection(*from_each_rank(self.trainer, own)):
                averages.drop(name)

    def _save(self, original: Original, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        """Every hook that `Trainer.save_checkpoint` calls finds the evaluated weights in the module."""
        if self._exception_saves.allows_save(filepath):
            self._drop_stale_averages()
            as_stored = unmerged(self._module) if self._slots.unmerges else nullcontext(set[nn.Module]())
            with as_stored as altered, self._slots.using_evaluated(self._module):
                if not altered.isdisjoint(self._built_in_eval or ()):
                    self._built_in_eval = []
                    warn(
                        f"{filepath} holds adapters unmerged, and this module is built in eval mode, where "
                        "Lightning's own load_from_checkpoint would lose them. Load it with lightning_kit's "
                        "loaders or callbacks, or build the module in train mode."
                    )
                with base_in_place(self.trainer) if self._slots.frozen_filter else nullcontext():
                    original(filepath, *args, **kwargs)

    def _write(
        self, original: Original, checkpoint: Checkpoint, filepath: PathLike, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: PathLike) -> None:
            original(checkpoint, path, *args, **kwargs)

        if not is_lightnings(checkpoint) or KEY in checkpoint:
            write(filepath)  # Somebody's own dict, sent through the strategy.
            return
        slots, backend = self._slots, trainer_backend(self.trainer)
        describe(self.trainer, slots, checkpoint)
        on_base = partial(self._uploads.add, self.trainer, wrap=self._wrap)
        with failing_together(self.trainer), backend.parts_as_state(self._module):
            add_weights(self.trainer, backend, slots, checkpoint, filepath, on_base)
        self.finite.write(
            checkpoint,
            filepath,
            partial(write_checkpoint, self.trainer, backend, checkpoint, filepath, write),
        )

    def _read(self, original: Original, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> Any:
        path, trainer = str(checkpoint_path), self.trainer
        weights_only = args[0] if args else kwargs.get("weights_only")
        version = namespace(trainer).__version__
        trusted = unpickles_checkpoints(version, weights_only)
        if path.startswith("http") and not (trusted or args) and takes_weights_only(version):
            kwargs["weights_only"] = True  # For a download, Lightning takes None for False.

        def read(source: PathLike) -> Any:
            return original(source, *args, **kwargs)

        # Any other read is the user's. It must leave the run as it is, and one rank may do it alone.
        is_resume = path == str(trainer.ckpt_path) and path != self._resumed_path
        self._wrap_weight_phases()
        if is_resume:
            self._resumed_path = path
            self._exception_saves.start_load()
        with failing_together(trainer) if is_resume else nullcontext():
            checkpoint = read_checkpoint(trainer, read, path, trusted=trusted)
        if not is_lightnings(checkpoint):
            if is_resume:
                raise CheckpointError(
                    f"{path} is not a checkpoint of Lightning's. Weights alone load with load_weights."
                )
            return opened_entry("contents", checkpoint, path)
        if is_resume:
            self.finite.review(checkpoint, path)
            if trainer.state.fn == "fit":
                refuse_forgotten_averages(sections_of(checkpoint, path), self._slots.averages, path)
        loading = Loading(trainer, self._slots, path, is_resume=is_resume)
        loading.prepare(checkpoint, trusted=trusted)
        if is_resume or not (self._loading and self._loading.is_resume):  # A load hook may read a file too.
            self._loading = loading
        return checkpoint

    def _load(self, original: Original, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
        loading = self._loading or Loading(self.trainer, self._slots, "The checkpoint", is_resume=False)
        self._loading = None
        strict = args[0] if args else kwargs.get("strict", True)
        loading.load(checkpoint, lambda fitted: original(fitted, *args, **kwargs), strict=strict)
