"""Scoring the weights in a module with the user's Trainer, in the same way each time and without a trace."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_kit.core.internals import registries
from lightning_kit.core.names import unwrap_model
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.rng import CPU, isolated_rng
from lightning_kit.errors import ConfigError
from lightning_kit.pipeline.spawn import is_spawned
from lightning_kit.trainer.backends import Backend, backend_of, trainer_backend
from lightning_kit.trainer.callback import Callback
from lightning_kit.trainer.lightning import METRICS, among, is_a, private
from lightning_kit.trainer.module_state import ModuleState
from lightning_kit.trainer.quiet_logger import QuietLogger, do_nothing
from lightning_kit.trainer.ranks import from_each_rank
from lightning_kit.trainer.replay import OTHER_BATCHES, Replay
from lightning_kit.trainer.wrapping import Original, around, overridden, wrapping

# Like the kit's own, these log no metric, and would write files or fill the screen.
_LEFT_OUT = ("Checkpoint", "ProgressBar")
_SCORE = "lightning_kit/score"
_OUTPUT = "lightning_kit/output/"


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
        self._given = module  # It may be compiled.
        self._module: Any = unwrap_model(module)
        self._data = {"dataloaders": dataloaders, "datamodule": datamodule}
        self.batchnorm = batchnorm
        self._is_spawned = is_spawned(trainer)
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

    @contextmanager
    def set_up(self) -> Iterator[None]:
        """Set the module and the data up once. A `setup` that builds layers would replace each candidate."""
        module = self._module
        if self._is_spawned:  # Nothing that they build comes back, so the module has its layers already.
            module.configure_model()
            yield
            return
        owners = [each for each in (self._data["datamodule"], module) if each is not None]
        fitted_layers = dict(registries(module)[0]) if module.global_step else {}
        with ExitStack() as stack:
            for owner in owners:
                stack.callback(owner.teardown, stage="validate")
                stack.enter_context(overridden(owner, teardown=do_nothing))
            self._validate([], lambda _: [], **self._data)
            registries(module)[0].update(fitted_layers)
            for owner in owners:
                stack.enter_context(overridden(owner, prepare_data=do_nothing, setup=do_nothing))
            stack.enter_context(overridden(module, configure_model=do_nothing))
            yield

    @contextmanager
    def for_another(self, module: pl.LightningModule) -> Iterator["Scorer"]:
        """Within `set_up`: a scorer of a second module, on the same data."""
        other = Scorer(self.trainer, module, self.monitor, **self._data, batchnorm=None)
        try:
            with other.set_up():
                yield other
        finally:
            self.trainer.strategy.connect(self._given)

    def recompute_statistics(self) -> None:
        if self.batchnorm is None:
            return
        if not _with_statistics(self._module):
            raise ConfigError(
                "batchnorm= was given, and the module has no running statistics outside frozen layers. "
                "Leave it out."
            )
        refusal = f"The loader for batchnorm= {OTHER_BATCHES}, such as a list of them in a DataLoader."
        run = partial(self._run, self._statistics, refusal, keeps_statistics=True)
        with overridden(self.trainer, limit_val_batches=1.0):
            self._validate([_Statistics()], run, dataloaders=self.batchnorm)

    def score(self, name: str) -> float:
        return float(self._metrics(name)[_SCORE])

    def fingerprint(self, name: str) -> dict[str, float]:
        """The score, and the size of each layer's outputs: two functions may well have one accuracy."""
        with overridden(self, _given=self._module):  # Compiled layers show no outputs, and round otherwise.
            metrics = self._metrics(name, _Outputs())
        outputs = {key: float(value) for key, value in metrics.items() if key.startswith(_OUTPUT)}
        return {self.monitor: float(metrics[_SCORE]), **outputs}

    def _metrics(self, name: str, *watchers: Callback) -> dict[str, Any]:
        callbacks = private(self.trainer, "callbacks")
        kept = [each for each in callbacks if not (isinstance(each, Callback) or is_a(each, *_LEFT_OUT))]
        scoring = _Scoring(self.monitor, name)
        refusal = f"select_weights validates each candidate, and the loader {OTHER_BATCHES}."
        run = partial(self._run, self._scores, refusal)
        metrics = self._validate([*kept, scoring, *watchers], run, **self._data)
        if _SCORE not in metrics:
            raise ConfigError(
                "select_weights has nothing to validate. It needs a validation_step, a loader with "
                "batches, and a Trainer whose limit_val_batches is not 0."
            )
        return metrics

    def _run(self, replay: Replay, refusal: str, run: Original, *, keeps_statistics: bool = False) -> Any:
        """Each candidate finds the module's metrics, counters and generators as the first did."""
        loop = self.trainer.validate_loop
        undo = ExitStack()

        def start(original: Original) -> None:
            undo.callback(ModuleState(self._module).restore)
            original()

        def end_epoch(original: Original) -> None:
            if not replay.saw_the_same_batches():
                raise ConfigError(refusal)
            original()

        def end(original: Original) -> None:
            original()
            layers = _with_statistics(self._module) if keeps_statistics else []
            buffers = [each for layer in layers for each in layer.buffers(recurse=False)]
            means = [
                self.trainer.strategy.reduce(each.double().clone(), reduce_op="mean") for each in buffers
            ]
            undo.close()
            for buffer, mean in zip(buffers, means, strict=True):
                buffer.copy_(mean)

        with (
            undo,
            replay.following(loop),
            wrapping([loop], "_on_evaluation_start", around(start)),
            wrapping([loop], "_on_evaluation_epoch_end", around(end_epoch)),
            wrapping([loop], "_on_evaluation_end", around(end)),
        ):
            return run()

    def _validate(self, callbacks: list[Any], run: Callable[[Original], Any], **data: Any) -> dict[str, Any]:
        trainer = self.trainer
        metrics: dict[str, Any] = {name: {} for name in METRICS}
        loggers = [QuietLogger(each) for each in trainer.loggers]
        with ExitStack() as stack:
            # A forked process cannot use a GPU that its parent has touched.
            stack.enter_context(isolated_rng(CPU if self._is_spawned else trainer.strategy.root_device))
            stack.enter_context(overridden(trainer, callbacks=callbacks, _loggers=loggers))
            stack.enter_context(overridden(private(trainer, "_logger_connector"), **metrics))
            stack.enter_context(wrapping([trainer.validate_loop], "run", around(run)))
            trainer.validate(self._given, verbose=False, **data)
            if trainer.interrupted:  # Older releases of Lightning swallow a Ctrl-C.
                raise KeyboardInterrupt
            return dict(trainer.callback_metrics)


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


class _Outputs(Callback):
    """Leaves among the metrics the sum of the absolute outputs of each layer that has weights."""

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._hooks = ExitStack()
        for name, layer in pl_module.named_modules():
            if list(layer.parameters(recurse=False)) and not isinstance(layer, torch.jit.ScriptModule):
                self._hooks.enter_context(layer.register_forward_hook(partial(self._add, name)))

    def _add(self, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for tensor in tensors_in(output).values():
            if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested:
                self._sums[name] += float(tensor.detach().abs().sum(dtype=torch.float32))

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._hooks.close()
        for name, total in self._sums.items():
            trainer.callback_metrics[_OUTPUT + name] = torch.tensor(total, dtype=torch.float64)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if hasattr(self, "_hooks"):
            self._hooks.close()


class _Statistics(Callback):
    """Makes a validation recompute the running statistics, as the plain mean over its batches."""

    _has_begun = False

    def on_validation_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        for layer in _with_statistics(pl_module):  # Only now have the start hooks set their modes.
            if not self._has_begun:
                layer.reset_running_stats()
            layer.training = True
            layer.momentum = None
        self._has_begun = True


def _with_statistics(module: nn.Module) -> list[_BatchNorm]:
    """A frozen layer's statistics are part of the base."""
    layers = [each for each in module.modules() if isinstance(each, _BatchNorm)]
    tracking = [each for each in layers if each.track_running_stats]
    return [each for each in tracking if not each.affine or each.weight.requires_grad]
