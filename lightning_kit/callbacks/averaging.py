"""What every callback that keeps averages does: count steps, update, and keep the averages fresh."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar

import pytorch_lightning as pl
from torch.optim import Optimizer

from lightning_kit.core.attached import attached
from lightning_kit.core.messages import warn
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import ConfigError
from lightning_kit.io.conventions import KEY
from lightning_kit.pipeline.roles import Averager
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.lightning import among, callbacks_of, private
from lightning_kit.trainer.steps import StepCounter


class AveragingCallback(PlainPickle, Averager):
    """The averages live with the module. The callback holds only their settings."""

    _not_pickled: ClassVar[tuple[str, ...]] = ("settings", "_step_counter", "_module")
    _module: pl.LightningModule | None = None
    _is_prepared = False

    def __init__(self) -> None:
        self._first_batch = 0
        self._has_stepped = False

    @cached_property
    def _step_counter(self) -> StepCounter:
        return StepCounter(before_step=self._before_step)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(averages=list(self.settings))

    def state_dict(self) -> dict[str, Any]:
        # Not empty, so that a Trainer without the kit warns that the file needs this callback.
        return {KEY: list(self.settings)}

    def _averages(self) -> list[Average]:
        by_name = {} if self._module is None else attached(self._module, Averages).by_name
        return [by_name[name] for name in self.settings if name in by_name]

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        refuse_unsupported(trainer, type(self).__name__)
        _refuse_conflicts(trainer)
        super().setup(trainer, pl_module, stage)
        self._module = pl_module
        averages = attached(pl_module, Averages)
        for name, settings in self.settings.items():
            averages.by_name.setdefault(name, Average(pl_module, *settings))
        stays = any(each.stays_in_module for each in callbacks_of(trainer, Averager))
        # Take back what an earlier run has left, so that Lightning's eval() meets what it would without us.
        if stays or not averages.is_default_chosen:
            averages.hold_training_weights()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        wrapped = [getattr(each, "optimizer", None) for each in trainer.optimizers]  # As DeepSpeed's has.
        for optimizer in (*trainer.optimizers, *wrapped):
            if callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None)):
                raise ConfigError(
                    f"{type(optimizer).__name__} is schedule-free: it averages and swaps the weights for "
                    f"evaluation itself, and two swaps would corrupt them. Remove {type(self).__name__}."
                )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        attached(pl_module, Averages).drop_stale()
        for average, settings in zip(self._averages(), self.settings.values(), strict=True):
            average.configure(*settings)
        self._forget_fingerprints(pl_module)
        self._first_batch = trainer.fit_loop.total_batch_idx
        self._has_stepped = False

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Taken before the module's own hook, which may well load the best weights.
        for name in self.settings:
            attached(pl_module, Averages).record_fingerprint(name)
        if not self._has_stepped and trainer.fit_loop.total_batch_idx > self._first_batch + 1:
            warn(
                f"{type(self).__name__} averaged nothing in this fit: no optimizer took a step on the "
                "module's parameters. Step one in training_step, "
                "or return the one that changes them from configure_optimizers."
            )

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self._forget_fingerprints(pl_module)  # The Tuner may have restored a checkpoint since training began.
        self._step_counter.start_batch(trainer)
        self._is_prepared = False
        if self._step_counter.may_step_unannounced:
            self._before_step()
            self._is_prepared = False

    def _forget_fingerprints(self, pl_module: pl.LightningModule) -> None:
        averages = attached(pl_module, Averages)
        for name in self.settings:
            averages.fingerprints.pop(name, None)
            if averages.by_name[name].ahead.pending:
                averages.by_name[name].step()

    def _before_step(self, optimizer: Optimizer | None = None, has_closure: bool = False) -> None:
        # Pickles of format 1 look this method up by its name.
        assert self._module is not None
        attached(self._module, Averages).refuse_training()
        # There may be an optimizer for each parameter, and each look at the model takes a while.
        if not self._is_prepared or optimizer in self._module.trainer.optimizers:
            self._is_prepared = True
            for average in self._averages():
                average.prepare()

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        with attached(pl_module, Averages).suspended() if self._step_counter.reads_weights else nullcontext():
            self._note_pending_step(trainer)

    def _note_pending_step(self, trainer: pl.Trainer) -> None:
        """The optimizer has stepped but the batch has not ended: whoever goes on owes the update."""
        if self._step_counter.stepped(trainer):
            for average in self._averages():
                average.progress.pending = True

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        with uninterrupted():  # Or a save on Ctrl-C could find the step neither taken in nor owed.
            overflowed = self._step_counter.overflowed(trainer)
            if overflowed is None:
                self._note_pending_step(trainer)
            may_have_stepped = self._step_counter.end_batch(trainer)
            self._step_counter.restart()  # The averages keep the count.
            for average in self._averages() if may_have_stepped else ():
                if overflowed is None:
                    average.step()
                else:
                    average.step_unless(overflowed)
        if may_have_stepped:
            self._has_stepped = True
            self.after_step(trainer)

    def after_step(self, trainer: pl.Trainer) -> None:
        """Called once the averages have taken a step in, or one that the device may have skipped."""

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: Any) -> None:
        self._note_pending_step(trainer)
        self._end_run(pl_module)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end_run(pl_module)

    def _end_run(self, pl_module: pl.LightningModule) -> None:
        self._step_counter.close()
        averages = attached(pl_module, Averages)
        for name in self.settings.keys() & averages.by_name.keys():
            if name not in averages.fingerprints:
                averages.record_fingerprint(name)
            else:
                averages.by_name[name].model_tensors()  # Follow the module off its device.


def _refuse_conflicts(trainer: pl.Trainer) -> None:
    if rivals := among(private(trainer, "callbacks"), "StochasticWeightAveraging", "WeightAveraging"):
        raise ConfigError(
            f"{type(rivals[0]).__name__} also averages and swaps the weights, and the two would overwrite "
            "each other. Remove it: EMACallback takes over a WeightAveraging checkpoint."
        )
    averagers = callbacks_of(trainer, Averager)
    names = [name for each in averagers for name in each.settings]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ConfigError(f"Two averages are called {repeated.pop()!r}. Give each EMACallback its own name=.")
    evaluated = [each.evaluated for each in averagers if each.evaluated]
    if len(evaluated) > 1:
        raise ConfigError(
            f"The averages {' and '.join(map(repr, evaluated))} both have evaluate=True, and evaluation can "
            "score only one. Set evaluate=False on the others, and score them with use_weights."
        )
