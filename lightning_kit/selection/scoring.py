"""Scoring the weights in a module with the user's Trainer, in the same way each time and without a trace."""

import statistics
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_kit.core.names import unwrap_model
from lightning_kit.core.rng import CPU, isolated_rng
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import Backend, backend_of, trainer_backend
from lightning_kit.trainer.callback import Callback
from lightning_kit.trainer.lightning import among, is_a, private
from lightning_kit.trainer.module_state import ModuleState
from lightning_kit.trainer.quiet_logger import QuietLogger
from lightning_kit.trainer.ranks import from_each_rank
from lightning_kit.trainer.replay import OTHER_BATCHES, Replay
from lightning_kit.trainer.wrapping import Original, around, overridden, wrapping

# Like the kit's own, these log no metric, and would write files or fill the screen.
_LEFT_OUT = ("Checkpoint", "ProgressBar")
_SCORE = "lightning_kit/score"


class Scorer:
    def __init__(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        monitor: str,
        dataloaders: Any,
        datamodule: pl.LightningDataModule | None,
        batchnorm: Any,
    ) -> None:
        self.trainer = trainer
        self.monitor = monitor
        self._module = module
        self._data = {"dataloaders": dataloaders, "datamodule": datamodule}
        self.batchnorm = batchnorm
        self._is_spawned = is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")
        self._scores = Replay(trainer)
        self._statistics = Replay(trainer)
        self._refuse_what_cannot_work()

    def _refuse_what_cannot_work(self) -> None:
        trainer = self.trainer
        if type(trainer_backend(trainer)) is not Backend or type(backend_of(self._module)) is not Backend:
            raise ConfigError(
                "select_weights needs whole weights, and this Trainer or module splits them. Select in one "
                "process, with Trainer(devices=1) and a new module that is not sharded. It reads the run's "
                "checkpoints as they are."
            )
        if rivals := among(private(trainer, "callbacks"), "WeightAveraging"):
            raise ConfigError(
                f"{type(rivals[0]).__name__} would put its own average in place of each candidate. Give "
                "select_weights a Trainer without it: that average is found in the checkpoints."
            )
        if self.batchnorm is not None and self._is_spawned:
            raise ConfigError(
                "batchnorm= needs the statistics back, and spawned processes keep them. Use strategy='ddp', "
                "or Trainer(devices=1)."
            )
        if self.batchnorm is not None and not _with_statistics(self._module):
            raise ConfigError(
                "batchnorm= was given, and the module has no running statistics outside frozen layers. "
                "Leave it out."
            )

    def recompute_statistics(self) -> None:
        if self.batchnorm is not None:
            with overridden(self.trainer, limit_val_batches=1.0):
                self._validate(self._statistics, [_Statistics()], dataloaders=self.batchnorm)

    def score(self, name: str) -> float:
        callbacks = private(self.trainer, "callbacks")
        kept = [each for each in callbacks if not (isinstance(each, Callback) or is_a(each, *_LEFT_OUT))]
        scoring = _Scoring(self.monitor, name)
        metrics = self._validate(self._scores, [_NoTrace(), *kept, scoring], **self._data)
        if _SCORE not in metrics:
            raise ConfigError(
                "select_weights has nothing to validate. It needs a validation_step, a loader with "
                "batches, and a Trainer whose limit_val_batches is not 0."
            )
        return float(metrics[_SCORE])

    def _validate(self, replay: Replay, callbacks: list[Any], **data: Any) -> dict[str, Any]:
        trainer = self.trainer
        loop = trainer.validate_loop

        def run(original: Original) -> Any:
            with replay.following(loop), wrapping([loop], "_on_evaluation_epoch_end", around(end_epoch)):
                return original()

        def end_epoch(original: Original) -> None:
            if not replay.saw_the_same_batches():
                raise ConfigError(f"select_weights validates each candidate, and {OTHER_BATCHES}.")
            original()

        metrics = {name: {} for name in ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")}
        loggers = [QuietLogger(each) for each in trainer.loggers]
        with ExitStack() as stack:
            # A forked process cannot use a GPU that its parent has touched.
            stack.enter_context(isolated_rng(CPU if self._is_spawned else trainer.strategy.root_device))
            stack.enter_context(overridden(trainer, callbacks=callbacks, _loggers=loggers))
            stack.enter_context(overridden(private(trainer, "_logger_connector"), **metrics))
            stack.enter_context(wrapping([loop], "run", around(run)))
            trainer.validate(self._module, verbose=False, **data)
            if trainer.interrupted:  # Older releases of Lightning swallow a Ctrl-C.
                raise KeyboardInterrupt
            return dict(trainer.callback_metrics)


class _NoTrace(Callback):
    """Each candidate finds the module's metrics, counters and generators as the first did."""

    _state: ModuleState | None = None

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._state = ModuleState(pl_module)

    def on_validation_end(self, *_: Any) -> None:
        if self._state:
            self._state.restore()
            self._state = None

    on_exception = on_validation_end


class _Scoring(Callback):
    """Leaves the score of all ranks among the metrics, which are all that a spawned run gives back."""

    def __init__(self, monitor: str, candidate: str) -> None:
        self._monitor = monitor
        self._candidate = candidate

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        metrics = trainer.callback_metrics
        own = float(metrics[self._monitor]) if self._monitor in metrics else None
        candidates, scores = zip(*from_each_rank(trainer, (self._candidate, own)), strict=True)
        if len(set(candidates)) > 1:
            raise ConfigError(
                f"The ranks came to score different weights: {', '.join(sorted(set(candidates)))}. Give "
                "select_weights a folder that all of them see alike."
            )
        logged = [each for each in scores if each is not None]
        if not logged:
            raise ConfigError(
                f"The validation logged no {self._monitor!r}. Choose a monitor from what it logged: "
                f"{', '.join(metrics) or 'nothing'}."
            )
        # Without `sync_dist`, each rank has scored a share of the data.
        metrics[_SCORE] = torch.tensor(statistics.mean(logged), dtype=torch.float64)


class _Statistics(_NoTrace):
    """Makes a validation recompute the running statistics, as the plain mean over its batches."""

    _has_begun = False

    def on_validation_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        for layer in _with_statistics(pl_module):  # Only now have the start hooks set their modes.
            if not self._has_begun:
                layer.reset_running_stats()
            layer.training = True
            layer.momentum = None
        self._has_begun = True

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:  # type: ignore[override]
        buffers = [each for layer in _with_statistics(pl_module) for each in layer.buffers(recurse=False)]
        values = [trainer.strategy.reduce(each.double().clone(), reduce_op="mean") for each in buffers]
        super().on_validation_end()
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _with_statistics(module: nn.Module) -> list[_BatchNorm]:
    """A frozen layer's statistics are part of the base."""
    layers = [each for each in unwrap_model(module).modules() if isinstance(each, _BatchNorm)]
    tracking = [each for each in layers if each.track_running_stats]
    return [each for each in tracking if not each.affine or each.weight.requires_grad]
