"""An exponential moving average of the weights, on which evaluation runs."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_kit.callbacks.averaging import AveragingCallback
from lightning_kit.core.arguments import checked, flag, invalid
from lightning_kit.core.attached import attached
from lightning_kit.core.names import unwrap_model
from lightning_kit.core.state import loadable
from lightning_kit.ema.averages import TRAINING, Averages, use_weights
from lightning_kit.ema.evaluation.comparison import Comparison
from lightning_kit.ema.evaluation.run import Evaluation
from lightning_kit.ema.evaluation.traces import LeftAttributes
from lightning_kit.ema.evaluation.weight_writes import ForwardWrites
from lightning_kit.ema.schedule import Schedule, Warmup
from lightning_kit.ema.selection import Selection
from lightning_kit.errors import ConfigError, LightningKitError
from lightning_kit.trainer.backends import backend_of
from lightning_kit.trainer.lightning import has_own_hook, is_last_evaluation_batch, logger_step
from lightning_kit.trainer.modes import reloading, unmerged
from lightning_kit.trainer.wrapping import Original, Wrapper, around


class EMACallback(AveragingCallback):
    """Average the trainable weights after each optimizer step. Validation, test and predict use the average.

    Args:
        decay: The most that a step keeps of the average, from 0 up to but excluding 1. The average then spans
            about 1 / (1 - decay) steps. By default 0.999, and no cap on a function given as `warmup`.
        warmup: How the decay rises at first: "ratio", "debias", "none", "inverse_power", "ema_pytorch", or a
            function from the step's number (1, 2, ...) to its decay.
        inv_gamma: The time scale of "inverse_power" and "ema_pytorch".
        power: Their exponent.
        start_step: Steps to wait before averaging. Until then, evaluation sees the training weights.
        every_n_steps: Update every n steps with the decay raised to the power n: less cost, the same horizon.
        include: Name patterns for the tensors to average. By default, all that train.
        exclude: Name patterns for tensors to leave out.
        buffers: Name patterns for the buffers to average, or `[]` for none. They replace the default, which
            is `running_mean` and `running_var` of normalisation layers: add "*.running_*" to keep those. With
            "own" the average has statistics of its own, as a teacher does, which only forward passes in train
            mode inside `use_weights` move. Integer buffers are never averaged.
        device: Where to keep the average, such as "cpu". By default, beside the weights.
        evaluate: Whether evaluation, and so a checkpoint's `state_dict`, uses this average. Of several
            averages, only one may be evaluated.
        apply_on_fit_end: Leave the evaluated average in the module after `fit`, `validate`, `test` and
            `predict`. False leaves the training weights. In either case, full checkpoints and later fits
            still get the training weights.
        compare: Run each validation on the other set of weights too: the training weights or, with
            `evaluate=False`, this average. Its metrics get that set's name as a suffix: "val/loss_training".
        name: The average's name in `use_weights`, in checkpoints and in logs. Each average needs its own.

    **Logs.** Each logger gets `ema/decay`, and `ema/distance`, which is |average - weights| / |weights|.

    **The decay.** With d for `decay`, the n-th step after `start_step` takes the smaller of d and:

    - "ratio": (1 + n) / (10 + n).
    - "debias": `d (1 - d**(n - 1)) / (1 - d**n)`, as in Adam. The initial weights have no share.
    - "none": d, starting from the weights before the first averaged step.
    - "inverse_power": `1 - (1 + n / inv_gamma) ** -power`.
    - "ema_pytorch": the same, counted as that library does. Updates come at the run's steps 1, k + 1, ... for
      `every_n_steps=k`. Their decay is not raised to the power k, and up to `start_step` they copy.

    **What is averaged.** A parameter joins when it first trains, and stays in if it is frozen later. Sparse
    ones are left out. The average is at least fp32, and is the only extra memory during a run. One more copy
    holds the training weights between runs, and during an evaluation if the average has another dtype or
    device. Under manual optimization that calls no `step` at all, a step is a batch that changed the weights,
    which costs three reads of them.

    **Which weights the module holds.** It has the training weights through `on_train_end`, and after a fit
    that failed. It has the evaluated average from `on_validation_start` through its own `on_validation_end`,
    inside `on_save_checkpoint`, and from its `on_fit_end` on. A weights-only checkpoint has the average
    alone, so the training weights cannot be had from it. The average belongs to the module object. If you
    change an averaged parameter between runs, the module's weights become the training weights, and the
    average is dropped. To edit the training weights instead, do it inside `use_weights(module, "training")`.
    Running statistics that you reset between runs change in both sets. Within a fit, `load_weights` starts
    the average afresh, but after a bare `load_state_dict` the old average goes on.

    **What evaluation writes.** What a forward pass derives from the average stays with the average, as in a
    deep copy: recomputed statistics, an observer's range, a cached `weight`. Only a buffer over 1 MiB, or one
    that changes shape, is shared with training. Training sees what a hook writes to a buffer or an attribute.
    A hook that changes an averaged parameter is refused in a fit. Between the first and the last validation
    batch, a write through `.data` or to a sharded weight is not noticed: it changes only the average. Pruning
    inside a validation, as by `ModelPruning(prune_on_train_epoch_end=False)`, ranks the average's weights.

    **With `compare`,** the loader must give the same batches twice. With several loaders, a metric's name is
    as in `val_loss_training/dataloader_idx_0`. In the second pass `logger.experiment` and `save_checkpoint`
    do nothing, and no trace is left. That pass keeps torchmetrics and numbers of its own, such as a best
    score, but a `MetricTracker`'s past entries are the first pass's. The passes do share arrays over 1 MiB
    outside metrics, and objects that hold more than plain data: reset those in `on_validation_epoch_start`. A
    checkpoint's `state_dict` is the evaluated set, whichever metric chose the file.

    **Layers that merge in `eval()`,** as loralib's do, are taken to train mode around each swap, and saved
    unmerged. Lightning calls no `train()` after a validation, so call it in `on_validation_model_train`. Each
    merge rounds the frozen weight, which then stays in every checkpoint, and an earlier checkpoint needs its
    base file. loralib's `merge_weights=False` avoids that.

    **Resuming.** The stored average goes on, also under another `decay` or `warmup`, and so does that of
    Lightning's `WeightAveraging`. A file with an average that this Trainer does not keep is refused. A
    Trainer with none of the kit's callbacks cannot know, and trains on from the averaged weights.
    `StochasticWeightAveraging`, `WeightAveraging` and schedule-free optimizers are refused beside this
    callback.
    """

    _not_pickled = (*AveragingCallback._not_pickled, "_evaluation", "_comparison", "_end_hook")
    _evaluation: Evaluation | None = None
    _comparison: Comparison | None = None
    _end_hook: Wrapper | None = None
    _compare = False
    _syncs_buffers_next = True
    _is_first_batch = False

    @checked
    def __init__(
        self,
        decay: float | None = None,
        *,
        warmup: Warmup = "ratio",
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        start_step: int = 0,
        every_n_steps: int = 1,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        buffers: str | Iterable[str] | None = None,
        device: str | torch.device | None = None,
        evaluate: bool = True,
        apply_on_fit_end: bool = True,
        compare: bool = False,
        name: str = "ema",
    ) -> None:
        super().__init__()
        if not isinstance(name, str) or name in ("", TRAINING):
            raise invalid("name", name, f"text other than '' and {TRAINING!r}")
        self._schedule = vars(Schedule.parse(decay, warmup, start_step, every_n_steps, inv_gamma, power))
        self._selection = vars(Selection.parse(include, exclude, buffers, device))
        self.evaluated = name if flag("evaluate", evaluate) else None
        self.name = name
        self._apply_on_fit_end = flag("apply_on_fit_end", apply_on_fit_end)
        self._compare = flag("compare", compare)

    @cached_property
    def settings(self) -> dict[str, tuple[Schedule, Selection]]:
        return {self.name: (Schedule(**self._schedule), Selection(**self._selection))}

    @property
    def stays_in_module(self) -> bool:
        return self._apply_on_fit_end and self.evaluated is not None

    @property
    def num_updates(self) -> int:
        """How often the average of the latest module has been updated."""
        return sum(average.progress.num_updates for average in self._averages())

    def copy_to(self, module: nn.Module) -> None:
        """Give a module the averaged model's state: the average, and all that is not averaged.

        Args:
            module: The trained module, which keeps its training weights aside for later saves and fits, or
                another of the same architecture.
        """
        if self._module is None or not self._averages():
            raise LightningKitError(
                "There is no average yet. Call copy_to after a fit or a checkpoint's load."
            )
        averages = attached(self._module, Averages)
        module = unwrap_model(module)
        if module is self._module:
            averages.set_default(self.name, is_chosen=True)
            return
        trained = {id(parameter) for parameter in self._module.parameters() if parameter.requires_grad}
        if any(id(parameter) in trained for parameter in module.parameters()):
            raise ConfigError(
                "copy_to got a module that shares parameters with the trained one. "
                "Pass a copy.deepcopy of it."
            )
        with unmerged(self._module), use_weights(self._module, self.name), reloading(module):
            backend = backend_of(self._module)
            state = backend.sharded_state(self._module, backend.state_dict(self._module))
            module.load_state_dict(loadable(module, state, f"The average {self.name!r}", strict=True))

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "validate":
            self._start_comparing(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._start_comparing(trainer)  # Not in `setup`, where ExactResume may have yet to wrap the loop.

    def _start_comparing(self, trainer: pl.Trainer) -> None:
        self._stop_comparing()
        if self._compare:
            self._comparison = Comparison(trainer, self, TRAINING if self.evaluated else self.name)

    def _stop_comparing(self) -> None:
        if self._comparison:
            self._comparison.close()
            self._comparison = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self._comparison:
            self._comparison.refuse_iterators()
        self._is_first_batch = True
        (average,) = self._averages()
        if average.selection.own_statistics:
            average.prepare()  # Before the first batch moves the module's statistics.

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        attached(pl_module, LeftAttributes).undo()
        super().on_train_batch_start(trainer, pl_module)
        if self.evaluated and self._is_first_batch:
            attached(pl_module, ForwardWrites).before_forward()
        self._is_first_batch = False

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        attached(pl_module, ForwardWrites).after_forward()

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        attached(pl_module, ForwardWrites).forget_pass()  # The batch had no backward.
        super().on_train_batch_end(trainer, pl_module)

    def after_step(self, trainer: pl.Trainer) -> None:
        step, (average,) = logger_step(trainer), self._averages()
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not (interval and (step + 1) % interval == 0) or average.last_decay is None:
            return
        if not (trainer.loggers or average.is_split):  # Another rank may have a logger, and need this part.
            return
        metrics = {f"{self.name}/decay": average.last_decay, f"{self.name}/distance": average.distance()}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=step)

    def _begin_evaluation(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        averages = attached(pl_module, Averages)
        if self.evaluated and not averages.requests:  # A use_weights block around the run has the last word.
            self._evaluation = Evaluation(averages, self.evaluated, is_in_fit=trainer.state.fn == "fit")
            model = trainer.strategy.model
            if isinstance(model, DistributedDataParallel):
                self._syncs_buffers_next = model.require_forward_param_sync

    def _begin_batch(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self._evaluation:
            self._evaluation.start_steps()

    def _end_batch(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        # Not only at the epoch's end, where the callbacks before this one have had their turn.
        if self._evaluation and is_last_evaluation_batch(trainer):
            self._evaluation.end_steps()

    def _end_steps(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._evaluation:
            self._evaluation.end_steps()

    def _end_evaluation(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._evaluation is None:
            return
        self._evaluation.end()
        self._evaluation = None
        model = trainer.strategy.model
        if trainer.state.fn != "fit":
            self._hand_over(pl_module)  # For the module's own hook, which comes next.
        elif isinstance(model, DistributedDataParallel):
            # DDP's broadcast of the buffers went to the average, so training must still get its own.
            model.require_forward_param_sync = self._syncs_buffers_next

    def _end_around_module(self, trainer: pl.Trainer, pl_module: pl.LightningModule, hook: str) -> None:
        """The average leaves for the checkpoint callbacks, and returns for the module's own hook.

        That one may undo what its start hook made of the weights, such as a merged adapter.
        """
        is_handed_over = trainer.state.fn != "fit" and self.stays_in_module
        must_return = self._evaluation is not None and not is_handed_over and has_own_hook(pl_module, hook)
        self._end_evaluation(trainer, pl_module)
        if not must_return:
            return

        def on_average(original: Original) -> None:
            self._unwrap_end_hook()
            self._begin_evaluation(trainer, pl_module)
            original()
            self._end_evaluation(trainer, pl_module)

        self._end_hook = Wrapper(pl_module, hook, around(on_average))

    def _unwrap_end_hook(self) -> None:
        if self._end_hook:
            self._end_hook.remove()
            self._end_hook = None

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_around_module(trainer, pl_module, "on_validation_end")

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_around_module(trainer, pl_module, "on_test_end")

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_around_module(trainer, pl_module, "on_predict_end")

    # Not the epoch hooks: a callback's runs before the module's, which must still see the average.
    on_validation_start = on_test_start = on_predict_start = _begin_evaluation
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_steps

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: Any) -> None:
        self._stop_comparing()
        self._unwrap_end_hook()
        if self._evaluation:
            self._evaluation.abandon()
            self._evaluation = None
        super().on_exception(trainer, pl_module, exception)
        if trainer.state.fn != "fit" and trainer.world_size == 1:  # Other ranks may have gone on.
            self._hand_over(pl_module)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._hand_over(pl_module)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._stop_comparing()
        super().teardown(trainer, pl_module, stage)
        if stage != "fit":  # Once more, so that both sets follow the module off its device.
            self._hand_over(pl_module)

    def _hand_over(self, pl_module: pl.LightningModule) -> None:
        if self.stays_in_module:
            attached(pl_module, Averages).set_default(self.name)
