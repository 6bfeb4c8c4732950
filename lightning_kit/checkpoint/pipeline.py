"""The checkpoint pipeline: one object a Trainer, wrapped around its save and its strategy's methods.

Callback hooks cannot do this job. Weights load before a callback's load hook, weights-only saves skip
the save hooks, and those follow list order. Here the phases run in one fixed order, and each callback
fills its own slot. docs/architecture.md has the table.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import pytorch_lightning as pl

from lightning_kit.checkpoint import last, sharded_io, spawn
from lightning_kit.checkpoint.adapters import adapter_keys, describe_adapters
from lightning_kit.checkpoint.base_uploads import BaseUploads
from lightning_kit.checkpoint.exception_guard import ExceptionGuard
from lightning_kit.checkpoint.fitting import fit_together
from lightning_kit.checkpoint.hyperparameters import restore_hyperparameters, store_hyperparameters
from lightning_kit.checkpoint.restore_averages import restore_averages
from lightning_kit.checkpoint.sections import RESERVED, AveragesSection, Checkpoint, is_unmerged, sections_of
from lightning_kit.checkpoint.trainer_io import base_folder_of, default_io, read_checkpoint
from lightning_kit.checkpoint.weight_sets import SavedWeightSets, averages_section, lightnings_own_average
from lightning_kit.core.arguments import invalid
from lightning_kit.core.attached import attached
from lightning_kit.core.names import clean_key
from lightning_kit.core.parallel_keys import parallel_parts
from lightning_kit.core.state import fitted_to, loadable, renamed
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.ema.schedule import Schedule
from lightning_kit.ema.selection import Selection
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base import Base
from lightning_kit.frozen.omit import FrozenFilter
from lightning_kit.frozen.restore import restore_frozen
from lightning_kit.io.formats import FORMAT, KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.callback import Callback
from lightning_kit.trainer.lightning import callbacks_of, private
from lightning_kit.trainer.modes import Modes, reloading, unmerged
from lightning_kit.trainer.ranks import failing_together, from_each_rank, on_rank_zero
from lightning_kit.trainer.wrapping import Original, Wrapper, around

_TUNER_FILES = (".lr_find_", ".scale_batch_size_")
_NOT_LOADING: tuple[str, SavedWeightSets | None] = ("The checkpoint", None)


class PipelineCallback(Callback):
    """A callback with a slot in the pipeline."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:  # Python leaves this check to a __new__.
            raise TypeError(f"{cls.__name__}() takes no arguments")
        last.install(PipelineCallback)  # Lightning resolves ckpt_path="last" before it calls any hook.
        return super().__new__(cls)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        Pipeline.install(trainer, pl_module)


class Averager(PipelineCallback):
    """Keeps named averages, of which the `evaluated` one goes into `state_dict`."""

    evaluated: str | None = None

    @cached_property
    def settings(self) -> dict[str, tuple[Schedule, Selection]]:
        raise NotImplementedError


class FrozenFilterCallback(PipelineCallback):
    """Decides how the file is written: without the base, and loadable with `weights_only=True`."""

    pickle_hyperparameters = False

    @cached_property
    def frozen_filter(self) -> FrozenFilter:
        raise NotImplementedError


class CheckpointSection(PipelineCallback):
    """A callback that keeps a section of its own in every checkpoint, weights-only ones included.

    Set `section` to the section's name, and write `describe` and, if needed, `review`. A subclass that has
    its own `setup` must call `super().setup(...)`.
    """

    __module__ = "lightning_kit"  # Pickles find it there, wherever this file is.

    section: ClassVar[str]

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        name = getattr(self, "section", None)
        if not isinstance(name, str) or name in RESERVED:
            raise invalid(f"{type(self).__name__}.section", name, f"a name other than {', '.join(RESERVED)}")
        for other in callbacks_of(trainer, CheckpointSection):
            is_related = isinstance(other, type(self)) or isinstance(self, type(other))
            if getattr(other, "section", None) == name and not is_related:
                raise ConfigError(
                    f"{type(self).__name__} and {type(other).__name__} both write the section {name!r}, so "
                    "one would be lost. Give each its own name, or remove one."
                )
        super().setup(trainer, pl_module, stage)

    def describe(self, trainer: pl.Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the section, as tensors and primitives. All ranks are asked; rank zero's answer is kept."""
        raise NotImplementedError

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: Checkpoint, path: str) -> None:
        """Look at the section of a file being loaded (None if it has none), before any weight is touched."""


def _evaluated(trainer: pl.Trainer) -> str:
    if averagers := callbacks_of(trainer, Averager):
        return next((each.evaluated for each in averagers if each.evaluated), TRAINING)
    # Nothing is swapped, so what is there is scored.
    return attached(trainer.lightning_module, Averages).default


def evaluated_weights(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Inside the block, the module holds the weights that this Trainer's evaluation scores."""
    averages = attached(trainer.lightning_module, Averages)
    averages.drop_stale()
    return averages.using(name if (name := _evaluated(trainer)) in averages.updated() else TRAINING)


def _is_lightnings(checkpoint: object) -> bool:
    return isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint


def _set_up_parent(trainer: pl.Trainer) -> None:
    """The parent of a spawned fit runs no `setup`, and must yet save the right weights."""
    for callback in (*callbacks_of(trainer, Averager), *callbacks_of(trainer, FrozenFilterCallback)):
        callback.setup(trainer, trainer.lightning_module, "fit")


class Pipeline:
    """Wraps each method only once the run needs it."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self._loading = _NOT_LOADING  # from the read until the load
        self._wrappers: dict[tuple[int, str], Wrapper] = {}
        self._guard = ExceptionGuard(trainer, self._wrap)
        self._uploads = BaseUploads()
        self._wrap(trainer, "save_checkpoint", self._save)
        self._wrap(trainer.strategy, "save_checkpoint", self._write)
        self._wrap(trainer.strategy, "load_checkpoint", self._read)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the Trainer has no wrappers, and gets its own in `setup`.

    @classmethod
    def install(cls, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        pipeline = vars(trainer.strategy).get("_lightning_kit")
        if pipeline is None or pipeline.trainer is not trainer:
            # A loop over folds may give one strategy object to several Trainers.
            for wrapper in pipeline._wrappers.values() if pipeline else ():
                wrapper.remove()
            pipeline = vars(trainer.strategy)["_lightning_kit"] = cls(trainer)
        pipeline._start_run(module)

    def _wrap(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        if (id(owner), name) not in self._wrappers:
            private(owner, name)
            self._wrappers[id(owner), name] = Wrapper(owner, name, function)

    def _start_run(self, module: pl.LightningModule) -> None:
        self._guard.start_run()
        last.guard_fresh_start(self.trainer, self._wrap)
        has_state = attached(module, Averages).by_name or attached(module, Base).digests
        if self._average_names or self._frozen_filter or has_state:
            self._wrap_weight_phases()

    def _wrap_weight_phases(self) -> None:
        """Wrap whatever moves the weights, for a module that has averages or a base, or may get them."""
        trainer, strategy = self.trainer, self.trainer.strategy
        if spawn.is_spawned(trainer):
            self._wrap(strategy.launcher, "get_extra_results", partial(spawn.extra_results, _set_up_parent))
        if not trainer_backend(trainer).hides_weights:
            self._wrap(strategy, "setup", around(self._set_up))
            self._wrap(strategy, "load_model_state_dict", self._load)

    @property
    def _module(self) -> pl.LightningModule:
        return self.trainer.lightning_module

    @property
    def _frozen_filter(self) -> FrozenFilter | None:
        return next((each.frozen_filter for each in callbacks_of(self.trainer, FrozenFilterCallback)), None)

    @property
    def _average_names(self) -> list[str]:
        return sorted(name for each in callbacks_of(self.trainer, Averager) for name in each.settings)

    @property
    def _sections(self) -> list[CheckpointSection]:
        return sorted(callbacks_of(self.trainer, CheckpointSection), key=lambda each: each.section)

    def _set_up(self, original: Original) -> None:
        """The strategy moves, casts and materialises the module. It is the same module afterwards."""
        self._drop_stale_averages()
        base = attached(self._module, Base)
        with ExitStack() as stack:
            stack.enter_context(attached(self._module, Averages).preserved())
            if self.trainer.precision in ("bf16-true", "16-true", "64-true"):
                stack.enter_context(base.preserved())
            original()
        if frozen_filter := self._frozen_filter:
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
        if self._guard.allows_save(filepath):
            self._drop_stale_averages()
            with unmerged(self._module), evaluated_weights(self.trainer):
                original(filepath, *args, **kwargs)

    def _write(
        self, original: Original, checkpoint: Checkpoint, filepath: PathLike, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: PathLike) -> None:
            original(checkpoint, path, *args, **kwargs)

        if not _is_lightnings(checkpoint) or KEY in checkpoint:
            write(filepath)  # Somebody's own dict, sent through the strategy.
            return
        descriptions = {each.section: each.describe(self.trainer, checkpoint) for each in self._sections}
        ours = checkpoint[KEY] = {"format": FORMAT, **descriptions}
        with failing_together(self.trainer):
            if Modes(self._module).layers:
                ours["unmerged"] = True
            if adapters := describe_adapters(self._module):
                ours["adapters"] = adapters
            if parallel := parallel_parts(self._module):
                ours["parallel"] = parallel
            averages = attached(self._module, Averages)
            if names := sorted({*self._average_names, averages.active} - {TRAINING}):
                ours["averages"] = self._averages_section(averages, names, checkpoint).model_dump(
                    by_alias=True
                )
            if frozen_filter := self._frozen_filter:
                self._omit(frozen_filter, checkpoint, filepath)
            if averages.active != TRAINING and not default_io(self.trainer):
                # A plugin of the user's may keep the tensors, whose memory is about to be swapped back.
                checkpoint.update(deepcopy({key: checkpoint.get(key) for key in ("state_dict", KEY)}))
            if trainer_backend(self.trainer).uses_distributed_checkpoint:
                sharded_io.write(self.trainer, checkpoint, filepath, write)
            else:
                write(filepath)

    def _averages_section(
        self, averages: Averages, names: list[str], checkpoint: Checkpoint
    ) -> AveragesSection:
        if "optimizer_states" not in checkpoint:
            return AveragesSection(evaluated=averages.active, progress={}, names={}, weights={})
        return averages_section(
            averages, names, checkpoint.get("state_dict", {}), trainer_backend(self.trainer)
        )

    def _omit(self, frozen_filter: FrozenFilter, checkpoint: Checkpoint, path: PathLike) -> None:
        (callback,) = callbacks_of(self.trainer, FrozenFilterCallback)
        store_hyperparameters(checkpoint, self._module, as_lightning_does=callback.pickle_hyperparameters)
        # The Tuner reloads its file at once and deletes it, which would orphan a base file.
        if "state_dict" not in checkpoint or Path(path).name.startswith(_TUNER_FILES):
            return
        state = checkpoint["state_dict"] = renamed(checkpoint["state_dict"], clean_key)
        folder = base_folder_of(self.trainer, path)
        exported = adapter_keys(*checkpoint[KEY].get("adapters", {}).values())
        omit = partial(frozen_filter.omit, state, self._module, path, folder, exported=exported)
        if trainer_backend(self.trainer).saves_shards:
            section = omit(partial(on_rank_zero, self.trainer))
        elif self.trainer.is_global_zero:
            section = omit()
        else:
            return
        self._uploads.add(self.trainer, section, frozen_filter.folder or folder, self._wrap)
        checkpoint[KEY]["base"] = section.model_dump()

    def _read(self, original: Original, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> Checkpoint:
        path, module, frozen_filter = str(checkpoint_path), self._module, self._frozen_filter
        trusted = (args[0] if args else kwargs.get("weights_only")) is False

        def read(source: PathLike) -> Any:
            if args:
                return original(source, not trusted, *args[1:], **kwargs)
            return original(source, **{**kwargs, "weights_only": not trusted})

        is_for_the_trainer = path == str(self.trainer.ckpt_path)
        self._wrap_weight_phases()
        if is_for_the_trainer:
            self._guard.start_load()
        with failing_together(self.trainer):
            checkpoint = read_checkpoint(self.trainer, read, path, trusted=trusted)
            if not _is_lightnings(checkpoint):
                if not is_for_the_trainer:
                    return checkpoint
                raise CheckpointError(
                    f"{path} is not a checkpoint of Lightning's. Weights alone load with load_weights."
                )
            sections = sections_of(checkpoint, path)
            resuming = self.trainer.state.fn == "fit"
            restore_hyperparameters(checkpoint, sections, path, trusted=trusted, resuming=resuming)
            for each in self._sections:
                each.review(self.trainer, checkpoint.get(KEY, {}).get(each.section), checkpoint, path)
        if trainer_backend(self.trainer).hides_weights:
            return checkpoint

        as_saved = unmerged(module) if is_unmerged(checkpoint) else nullcontext()
        with failing_together(self.trainer), attached(module, Averages).suspended(), as_saved:
            state = renamed(checkpoint.get("state_dict", {}), clean_key)
            averages = sections.averages or self._take_over_lightnings_average(checkpoint)
            state, base, averages = fit_together(
                module, state, sections.base, sections.parallel, averages, self.trainer.strategy.root_device
            )
            on_mismatch = frozen_filter.on_base_mismatch if frozen_filter else "error"
            folder = frozen_filter.folder if frozen_filter else None
            restore_frozen(state, base, path, module, on_mismatch=on_mismatch, extra_folder=folder)
            if frozen_filter or sections.has_base:
                attached(module, Base).adopt(sections.base.digests(), sections.base.file)
            if "state_dict" in checkpoint:
                checkpoint["state_dict"] = fitted_to(module, state)
            self._loading = (
                path,
                SavedWeightSets(averages, state, module) if averages and averages.weights else None,
            )
        return checkpoint

    def _take_over_lightnings_average(self, checkpoint: Checkpoint) -> AveragesSection | None:
        evaluated = _evaluated(self.trainer)
        section = lightnings_own_average(checkpoint, evaluated) if evaluated in self._average_names else None
        if section is None:
            return None
        # Lightning would otherwise ask for the callback that wrote it.
        states = checkpoint.get("callbacks", {})
        checkpoint["callbacks"] = {key: s for key, s in states.items() if set(s) != {"latest_update_step"}}
        return section

    def _load(self, original: Original, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
        (path, saved), self._loading = self._loading, _NOT_LOADING
        strict = args[0] if args else kwargs.get("strict", True)
        module = self._module
        as_saved = reloading(module) if is_unmerged(checkpoint) else nullcontext()
        with failing_together(self.trainer), attached(module, Averages).suspended(), as_saved:
            with failing_together(self.trainer):
                state = loadable(module, checkpoint["state_dict"], path, strict=strict)
            fitted = {**checkpoint, "state_dict": state}
            call = partial(original, fitted, *args, **kwargs)
            trainer_backend(self.trainer).load(self.trainer, call, fitted, strict=strict)
            restore_averages(self.trainer, self._average_names, saved, checkpoint, path)
