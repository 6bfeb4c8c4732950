"""Statistics of gradients, parameters and activations, for every logger."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kit.core.arguments import (
    checked,
    choice,
    flag,
    invalid,
    one_or_several,
    patterns,
    whole_number,
)
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import warn
from lightning_kit.ema.averages import Averages
from lightning_kit.pipeline.roles import check_resume_without_pipeline
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import Callback, PlainPickle
from lightning_kit.trainer.lightning import among
from lightning_kit.watch.charts import WITH_GRAPH, WITH_HISTOGRAMS, send_graph
from lightning_kit.watch.graph import GraphRecorder
from lightning_kit.watch.watched import Kind, WatchSettings
from lightning_kit.watch.watcher import COLLECTORS, Watcher
from lightning_kit.watch.watchlist import Modules, Watchlist, parse_modules


class WatchCallback(PlainPickle, Callback):
    """Log the gradients that the optimizer uses, the parameters, their updates, and modules' outputs.

    Args:
        log: "gradients", "parameters" (with the update ratios), "activations", or a list of these. "all" is
            the first two, and None is none.
        log_freq: Watch every so many steps. Rows share the x-axis of `self.log`, so the first is at 99.
        modules: Name patterns for parts of the model, or a mapping from names to networks, which may be kept
            outside it. None watches the whole model.
        criterion: A loss module to add to the graph.
        log_graph: Put the watched modules that ran in the first batch in W&B's summary, as `graph_0`.
        histograms: Send histograms to W&B and TensorBoard, beside the scalars that every logger gets.
        on_nonfinite: "warn" names the first NaN or inf on a watched step. "raise" checks the watched
            gradients in every step, and stops before the optimizer uses bad ones. That costs a wait for the
            device.

    | Key | Value |
    |---|---|
    | `gradients/<name>`, `parameters/<name>` | Histograms. Parameters are read before the update. |
    | `grad_norm/<name>`, `param_norm/<name>` | L2 norms |
    | `grad_norm/total` | The L2 norm of all the gradients in that row |
    | `update_ratio/<name>` | The update's norm over the parameter's, unless that is zero |
    | `activation_rms/<name>` | The root mean square of the module's output |
    | `activation_max/<name>` | Its largest magnitude |
    | `activation_zeros/<name>` | The share of its elements that are exactly zero |
    | `nonfinite/<name>` | The count of NaN and inf in the gradient, or else in the parameter |

    **Gradients** are read before `on_before_optimizer_step` and the Trainer's clipping. What `training_step`
    does to them shows, and so does what an optimizer such as Opacus's does within its `step`. Activations
    carry none of its privacy noise. Each optimizer's gradients are read as it first steps. One that sits out
    a watched step is read at its next, in a row without `grad_norm/total`. With optimizers that step in
    backward, some may have stepped before "raise" stops the run. A GradScaler's overflow is no alarm, unless
    the loss is not finite or the scale has fallen to 1. Trainable parameters without a gradient or an
    optimizer are named once.

    **Frozen parameters** are logged on the first watched step only, unless nothing trains in their entry of
    `modules`, as in a teacher. A tied parameter is logged under its first name. Of quantised weights, only
    those of bitsandbytes are read.

    **Histograms** have 64 bins. Past 65,536 elements they come from a sample, so a lone outlier may show only
    in the range. From about 4,000 histograms on, W&B gets fewer bins. Norms always cover every element.

    **Activations** cover a module's calls in `training_step`, over all the batches of a step. Of a tuple, a
    dict or a dataclass, the first floating-point tensor that is no scalar is read. Nothing inside compiled
    code or `torch.vmap` is seen, nor inside a `TransformerEncoderLayer` that takes its fused path. A compiled
    function may be compiled again if a module in it has a hook of yours, or if it has a graph break.

    **Several ranks.** Only rank zero logs. Gradients and parameters describe the whole tensor, and
    activations its own batch and shard.

    **Cost.** An unwatched step does not wait for the device. Update ratios take a copy of the trained
    parameters during a watched step. `CSVLogger` rewrites its file for each new key and gives every row a
    cell for every key, so narrow `modules` if there are thousands of tensors.
    """

    _not_pickled = ("_watchlist", "_watcher", "_recorder")
    _watcher: Watcher | None = None
    _recorder: GraphRecorder | None = None

    @checked
    def __init__(
        self,
        log: Kind | Sequence[Kind] | None = "gradients",
        log_freq: int = 100,
        *,
        modules: Modules = None,
        criterion: nn.Module | None = None,
        log_graph: bool = False,
        histograms: bool = True,
        on_nonfinite: Literal["warn", "raise"] = "warn",
    ) -> None:
        # Not `self.log`: Lightning puts the module's method of that name on every callback.
        self._kinds = tuple(choice("log", kind, COLLECTORS) for kind in one_or_several(log))
        self._log_freq = whole_number("log_freq", log_freq, minimum=1)
        self._watched = parse_modules(modules)
        self._unwatched: list[str] = []
        self._log_graph = flag("log_graph", log_graph)
        self._histograms = flag("histograms", histograms)
        self._raises = choice("on_nonfinite", on_nonfinite, ("warn", "raise")) == "raise"
        if not isinstance(criterion, nn.Module | None):
            raise invalid("criterion", criterion, "a module, as nn.MSELoss() is")
        if criterion is not None and not self._log_graph:
            warn("criterion only adds to the graph, so it has no effect without log_graph=True.")
        self._criterion = criterion
        self._stopped = False
        self._warned_of_no_logger = False
        self._graph_is_due = False

    @cached_property
    def _watchlist(self) -> Watchlist:
        return Watchlist(self._watched, self._unwatched)

    def unwatch(self, modules: str | Iterable[str] | None = None) -> None:
        """Stop watching some parts, or everything. Call it on every rank.

        Args:
            modules: Name patterns for the parts. None stops all watching.
        """
        dropped = patterns("modules", modules)
        if self._stopped:
            warn("unwatch() changes nothing: nothing is being watched any more.")
        elif dropped is None:
            self._stopped = True
        else:
            self._watchlist.drop(dropped)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_unsupported(trainer, type(self).__name__)
            attached(pl_module, Averages).hold_training_weights()

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        check_resume_without_pipeline(trainer, checkpoint)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._stopped:
            return
        kinds = tuple(filter(None, one_or_several(self._kinds)))  # An older pickle holds a single one.
        self._watchlist.start(pl_module, with_modules="activations" in kinds)
        shows_graph = bool(among(trainer.loggers, WITH_GRAPH))
        self._warn_of_missing_loggers(trainer, shows_graph, bool(kinds))
        self._graph_is_due = self._log_graph and trainer.is_global_zero and shows_graph
        # Some scripts give loggers to rank zero alone, and all ranks must enter the same collectives.
        has_logger, draws = trainer.strategy.broadcast(
            (bool(trainer.loggers), bool(among(trainer.loggers, *WITH_HISTOGRAMS)))
        )
        settings = WatchSettings(
            every=self._log_freq,
            kinds=kinds if has_logger else (),
            histograms=draws and self._histograms,
            raises=self._raises,
            sharded=self._watchlist.is_sharded(pl_module),
        )
        if settings.raises or (has_logger and (trainer.is_global_zero or settings.sharded)):
            self._watcher = Watcher(trainer, self._watchlist, settings)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if self._stopped:
            self._release()
        if self._watcher:
            self._watcher.start_batch()
        if self._graph_is_due and not self._recorder:
            self._recorder = GraphRecorder(self._watchlist.modules(pl_module), self._criterion)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._watcher:
            self._watcher.before_backward(loss)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._watcher and not self._stopped:
            self._watcher.before_step(optimizer)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if self._recorder:
            nodes = self._recorder.stop()
            self._recorder = None
            self._graph_is_due = False
            if nodes:
                send_graph(trainer.loggers, nodes)
            else:
                warn(
                    "log_graph=True saw no watched module run. It cannot see inside torch.compile. "
                    "Record the graph in a run without it, whose first batch calls those modules."
                )
        if self._watcher and not self._stopped:
            self._watcher.end_batch()

    def _warn_of_missing_loggers(self, trainer: pl.Trainer, shows_graph: bool, logs: bool) -> None:
        if trainer.loggers:
            if self._log_graph and not shows_graph:
                warn("log_graph=True has no effect: only W&B shows the graph. Add a WandbLogger.")
        elif (logs or self._log_graph or not self._raises) and not self._warned_of_no_logger:
            self._warned_of_no_logger = True
            effect = "only checks for NaN and inf" if self._raises else "does nothing"
            warn(f"The Trainer has no logger, so WatchCallback {effect}. Pass one, such as CSVLogger.")

    def _stop_recording(self, *_: Any, **__: Any) -> None:
        if self._recorder:
            self._recorder.stop()
        self._recorder = None
        if self._watcher:
            self._watcher.end_forward()

    def _release(self, *_: Any, **__: Any) -> None:
        self._stop_recording()
        if self._watcher:
            self._watcher.close()
        self._watcher = None
        self._graph_is_due = False

    on_train_epoch_end = _stop_recording  # A module can cancel a batch that has started, and its epoch too.
    on_train_end = on_exception = _release
