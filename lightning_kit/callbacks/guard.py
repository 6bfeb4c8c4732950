"""Skip the steps that would ruin a run, say where they went wrong, and notice a run that is dying."""

import copy
import math
from functools import cached_property, partial
from typing import Any, Literal

import pytorch_lightning as pl

from lightning_kit.checkpoint.sections import Checkpoint, sections_of
from lightning_kit.core.arguments import checked, choice, flag, number, whole_number
from lightning_kit.core.messages import warn
from lightning_kit.errors import DivergenceError
from lightning_kit.guard.divergence.good_checkpoint import GoodCopy
from lightning_kit.guard.divergence.response import DivergenceResponse, Divergences
from lightning_kit.guard.divergence.rollback import refuse_rollback
from lightning_kit.guard.fit import GuardedFit
from lightning_kit.guard.judge import BadStep
from lightning_kit.guard.spikes import Row, SpikeTest
from lightning_kit.pipeline.roles import CheckpointSection
from lightning_kit.pipeline.run import Request
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.lightning import logger_step, refuse_duplicate

_REPORTS = 3  # for NaN and inf, and as many for spikes
_POLICIES = ("warn", "raise", "rollback", "ignore")
_NEW_STATE = {"skipped": 0, "in_a_row": 0, "windows": {}}


class DivergenceGuard(PlainPickle, CheckpointSection):
    """Skip a step whose loss or gradient is NaN or inf, and notice a loss that rises and stays high.

    Args:
        on_nonfinite: "skip" such a step, or "raise" at the first, with the weights as they were before it.
        spike_sigmas: Also skip a step whose loss or gradient norm stands this many standard deviations above
            the mean of the recent steps. 6 is usual. Leave it off if the loss is high by design in some
            steps.
        window: How many steps are recent, for a spike and for a divergence. The latter takes at least 32.
        max_skips: Stop with a `DivergenceError` after so many skipped steps in a row.
        diagnose: Run the step again to find the cause, and save its batch to `guard/` in the log folder, for
            a fit's first three NaN steps, its first three spikes, and a step that stops it. This keeps the
            step's batches, up to 1 GiB, and the last healthy one in memory.
        on_divergence: "warn", "raise", "ignore", or "rollback" to a copy of the run's state from before the
            rise, which is kept on the host. A rollback also answers NaN weights and `max_skips`.
        max_rollbacks: When more are needed, go back once more, save `rolled-back.ckpt`, and raise a
            `DivergenceError`. That file resumes with the full learning rate and a count of 0.

    Attributes:
        skipped: The number of skipped steps. It is saved in checkpoints, and logged as `guard/skipped`.

    **A step is judged** after its backward pass and before clipping, for all ranks together. That costs one
    read of the gradients and one wait for the device. A step that takes a `running_var` to NaN or inf is bad
    too. A GradScaler's overflow under a finite loss is no alarm until the scale has fallen to 1.

    **A skip puts back** buffers, logged values, torchmetrics, the module's lists and dicts, and its small
    attributes that are no longer finite. A list or dict of over 1,024 members only loses what was added at
    its end. Averages count no step. Random generators, other attributes and the buffers that
    `on_train_batch_end` writes stay as the batch left them. So does a parameter that your own code writes,
    unless the fit's first step wrote to it too. Keep a queue that fills later in a buffer, not in a
    parameter.

    **Other optimizers.** In a GAN, an optimizer that stepped before the bad pass keeps its step. Under manual
    optimization the loss is what `manual_backward` gets, `training_step` runs to its end, and its calls of
    `step` do nothing. A line search is judged by its first evaluation.

    **Copies.** Buffers of up to 1 MiB are copied before each step, and larger ones from their first change
    on. Until then the guard keeps one copy of the larger ones on the CPU, up to 256 MiB in all. What a
    skipped step wrote to a buffer without a copy stays.

    **An exception that a NaN causes,** as in `torch.distributions`, is skipped too. It is raised where going
    on is not safe: between a backward pass and its step, under sharding, and under DDP with a collective
    still to come, such as a `SyncBatchNorm`'s. There, let the NaN reach the loss, as with
    `validate_args=False`. On a GPU, `binary_cross_entropy` ends the process, so use
    `binary_cross_entropy_with_logits`.

    **Spikes** are tested after 16 steps, and stay out of the mean. When 5 of the last 10 steps were spikes,
    the level has changed, and the step is taken.

    **A divergence** is when three quarters of the latest window stand far above the lowest median that a
    window has had. "Far" is twice the loss's interquartile range, or 30% of its fall since the first half
    window if that is more. None is noticed in the first half window, in the last three quarters of one,
    while the fall is small beside the noise, or with several optimizers. A loss that began thousands of times
    too high hides a small rise. A resume keeps the earlier level, and a new fit finds its own. The step at
    which the rise began is logged as `guard/diverged_at`. Checkpoints are marked with `suspect_from` during a
    rise and `diverged_at` after one, and their export warns, which `export_executable` cannot do.
    A fit that ends in a rise warns if 12 of its last 16 steps stand far above. `before-divergence.ckpt` is
    deleted if the rise passes by itself, or if training ends in it with no such warning. A later rise
    replaces it with a later good checkpoint. The messages give the learning rate if it has more than tripled
    since the window before the rise.

    **A rollback** goes to one or two windows before the rise. It puts back what trains, buffers, the
    optimizer's and the scaler's state, and the averages. Frozen parameters and buffers over 1 MiB are copied
    only once they have changed. `global_step`, schedulers, each group's `lr`, `momentum`, `betas` and
    `weight_decay`, random generators and metrics go on, and checkpoints from the bad stretch stay. If the
    next rise begins within two windows, its rollback also divides the learning rate by four, each time. The
    factor is logged as `guard/lr_factor` and kept on a resume. The copies are in no checkpoint, so a resumed
    run goes back no further than its own start, even with `ExactResume`. If it is resumed within a rise that
    proves a divergence, it stops. Rollbacks are refused under `FSDPStrategy` and DeepSpeed, and with several
    optimizers, `ZeroRedundancyOptimizer` or Lightning's own weight averaging.
    """

    section = "divergence"
    _returns_state = True  # to the parent of a spawned fit
    _not_pickled = ("_fit", "_response", "_divergences", "_good_copy")
    _fit: GuardedFit | None = None
    _response: DivergenceResponse | None = None
    _on_divergence = "warn"
    _max_rollbacks = 3
    _pickled_divergences: dict[str, Any] | None = None

    @checked
    def __init__(
        self,
        *,
        on_nonfinite: Literal["skip", "raise"] = "skip",
        spike_sigmas: float | None = None,
        window: int = 128,
        max_skips: int = 10,
        diagnose: bool = True,
        on_divergence: Literal["warn", "raise", "rollback", "ignore"] = "warn",
        max_rollbacks: int = 3,
    ) -> None:
        self._raises = choice("on_nonfinite", on_nonfinite, ("skip", "raise")) == "raise"
        self._sigmas = None
        if spike_sigmas is not None:
            self._sigmas = number(
                "spike_sigmas", spike_sigmas, "above 0, or None", lambda x: 0 < x < math.inf
            )
        self._window = whole_number("window", window, minimum=2)
        self._max_skips = whole_number("max_skips", max_skips, minimum=1)
        self._diagnoses = flag("diagnose", diagnose)
        self._on_divergence = choice("on_divergence", on_divergence, _POLICIES)
        self._max_rollbacks = whole_number("max_rollbacks", max_rollbacks, minimum=0)
        self.load_state_dict(_NEW_STATE)

    @property
    def rollbacks(self) -> int:
        """How often the run has gone back. It is saved in checkpoints, and logged as `guard/rollbacks`."""
        return self._divergences.rollbacks

    @cached_property
    def _divergences(self) -> Divergences:
        return Divergences.model_validate(self._pickled_divergences or {})

    @cached_property
    def _good_copy(self) -> GoodCopy:
        return GoodCopy()

    def __getstate__(self) -> Any:
        return {**super().__getstate__(), "_pickled_divergences": self._divergences.model_dump(mode="json")}

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": self.skipped,
            "in_a_row": self._in_a_row,
            "windows": copy.deepcopy(self._windows),
            "divergences": self._divergences.model_dump(mode="json"),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped: int = state_dict["skipped"]
        self._in_a_row: int = state_dict["in_a_row"]
        self._windows: dict[int, list[Row]] = copy.deepcopy(state_dict["windows"])  # by optimizer
        # In place, as a fit that is under way holds it too.
        vars(self._divergences).update(Divergences.model_validate(state_dict.get("divergences", {})))

    def describe(self, trainer: pl.Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
        if self._divergences.curve.suspect_rise:  # This save may replace the last good one.
            self._good_copy.make(trainer, self._divergences.curve)
        marks = self._divergences.model_dump(include={"diverged_at", "suspect_from"}, exclude_none=True)
        return self._good_copy.link() | marks

    def review(self, trainer: pl.Trainer, saved: Any, checkpoint: Checkpoint, path: str) -> None:
        section = sections_of(checkpoint, path).divergence
        self._divergences.forget_curve()
        self._divergences.diverged_at = section.diverged_at  # Only a fit loads the rest of our state.
        self._divergences.suspect_from = section.suspect_from
        self._good_copy.follow_link(trainer, section, path)

    def _add_to_request(self, request: Request) -> None:
        super()._add_to_request(request)
        request.diverged_at = self._divergences.diverged_at

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_unsupported(trainer, type(self).__name__)
            refuse_duplicate(trainer, DivergenceGuard, "Remove the other.")
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._on_divergence == "rollback":
            refuse_rollback(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._release()
        if trainer.global_step == 0:  # A loop over folds may give one callback to several Trainers.
            self.load_state_dict(_NEW_STATE)
            self._good_copy.forget()
        if trainer.ckpt_path is None:  # A further fit may have other data, with another level.
            self._divergences.forget_curve()
        self._reports = {"nonfinite": 0, "spike": 0}
        find_spike = None
        if self._sigmas is not None:
            find_spike = partial(self._find_spike, SpikeTest(self._sigmas, self._window, self._max_skips))
        self._log_count(trainer)
        self._response = DivergenceResponse(
            trainer,
            self._divergences,
            self._good_copy,
            policy=self._on_divergence,
            window=self._window,
            max_rollbacks=self._max_rollbacks,
        )
        self._fit = GuardedFit(trainer, find_spike, self._response.check_step, keeps_batches=self._diagnoses)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fit and self._response:
            self._response.start_batch(follows_healthy_step=self._fit.is_between_steps and not self._in_a_row)
            self._fit.start_batch(batch_idx)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (self._fit and self._response):
            return
        bad = self._fit.end_batch()
        if bad and not bad.is_divergence:
            self.skipped += 1
            self._in_a_row += 1
            self._log_count(trainer)
            self._report(trainer, self._fit, self._response, bad, batch_idx)
        elif self._fit.has_judged:
            self._in_a_row = 0
        self._response.end_batch()

    def _report(
        self, trainer: pl.Trainer, fit: GuardedFit, response: DivergenceResponse, bad: BadStep, batch_idx: int
    ) -> None:
        """Stop the run or take it back if it must, or else warn of the first few skipped steps."""
        kind = "spike" if bad.is_spike else "nonfinite"
        self._reports[kind] += 1
        in_a_row = self._in_a_row
        is_stuck = in_a_row >= self._max_skips
        raises = self._raises and not bad.is_spike
        goes_back = not raises and response.can_answer_skips(is_stuck=is_stuck)
        if not (goes_back or is_stuck or raises or self._reports[kind] <= _REPORTS):
            return
        step = f"step {logger_step(trainer)} (epoch {trainer.current_epoch}, batch {batch_idx})"
        report = f"{step}: {bad.reason}."
        if self._diagnoses:
            report += f" {fit.diagnose(bad)}"
        if goes_back or is_stuck or raises:
            report += self._divergences.rates.remark()
        if goes_back:
            self._in_a_row = 0
            what = (
                f"{in_a_row} steps in a row were bad. The last was" if is_stuck else "its weights have NaN at"
            )
            response.answer_skips(f"{what} {report}", in_a_row)
            return
        if is_stuck or raises:
            what = f"after {in_a_row} bad steps in a row. The last was" if is_stuck else "at"
            curve = self._divergences.curve
            faint_until = curve.suspect_since and int(min(bad.last_good_step, curve.suspect_since))
            last_good_step = min(bad.last_good_step, curve.last_good_step)
            advice = self._good_copy.way_back(trainer, last_good_step, faint_until)
            raise DivergenceError(f"DivergenceGuard stopped the run {what} {report} {advice}")
        if self._reports[kind] == _REPORTS:
            report += " Further ones are only counted, in guard/skipped."
        warn(f"DivergenceGuard skipped {report}")

    def _find_spike(self, test: SpikeTest, optimizer: int, loss: float, norm: float) -> str | None:
        return test.judge(self._windows.setdefault(optimizer, []), loss, norm)

    def _log_count(self, trainer: pl.Trainer) -> None:
        for logger in trainer.loggers:
            logger.log_metrics({"guard/skipped": self.skipped}, step=logger_step(trainer))

    def _release(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.close()
        if self._response:
            self._response.close()
        self._fit = None
        self._response = None

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        response = self._response
        self._release()
        if response:
            response.end_training()
        self._good_copy.end_training(trainer)

    on_exception = _release
