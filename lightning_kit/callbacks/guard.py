"""Skip the steps that would ruin a run, and say where they went wrong."""

import copy
import math
from functools import partial
from typing import Any, Literal

import pytorch_lightning as pl

from lightning_kit.core.arguments import checked, choice, flag, number, whole_number
from lightning_kit.core.messages import warn
from lightning_kit.errors import LightningKitError
from lightning_kit.guard.fit import GuardedFit
from lightning_kit.guard.judge import BadStep
from lightning_kit.guard.spikes import Row, SpikeTest
from lightning_kit.pipeline.roles import PipelineCallback
from lightning_kit.pipeline.run import last_finite
from lightning_kit.trainer.backends import refuse_unsupported
from lightning_kit.trainer.callback import PlainPickle
from lightning_kit.trainer.lightning import logger_step, refuse_duplicate

_REPORTS = 3  # for NaN and inf, and as many for spikes
_NEW_STATE = {"skipped": 0, "in_a_row": 0, "windows": {}}


class DivergenceGuard(PlainPickle, PipelineCallback):
    """Skip a step whose loss or gradient is NaN or inf, as if its batch had never come.

    Weights, optimizer state, normalisation statistics and averages stay as they were. Schedulers and
    `global_step` advance, as they do when a GradScaler skips a step.

    Args:
        on_nonfinite: "skip" such a step, or "raise" at the first, with the weights as they were before it.
        spike_sigmas: Also skip a step whose loss or gradient norm stands this many standard deviations above
            the mean of the recent steps.
        window: How many steps are recent.
        max_skips: Stop with an error after so many skipped steps in a row.
        diagnose: For the first few bad steps, save the batch beside the logs and find the first NaN or inf.

    Attributes:
        skipped: The number of skipped steps. It is saved in checkpoints, and logged as `guard/skipped`.
    """

    _returns_state = True  # to the parent of a spawned fit
    _not_pickled = ("_fit",)
    _fit: GuardedFit | None = None

    @checked
    def __init__(
        self,
        *,
        on_nonfinite: Literal["skip", "raise"] = "skip",
        spike_sigmas: float | None = None,
        window: int = 128,
        max_skips: int = 10,
        diagnose: bool = True,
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
        self.load_state_dict(_NEW_STATE)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row, "windows": copy.deepcopy(self._windows)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped: int = state_dict["skipped"]
        self._in_a_row: int = state_dict["in_a_row"]
        self._windows: dict[int, list[Row]] = copy.deepcopy(state_dict["windows"])  # by optimizer

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_unsupported(trainer, type(self).__name__)
            refuse_duplicate(trainer, DivergenceGuard, "Remove the other.")
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._release()
        if trainer.global_step == 0:  # A loop over folds may give one callback to several Trainers.
            self.load_state_dict(_NEW_STATE)
        self._reports = {"nonfinite": 0, "spike": 0}
        find_spike = None
        if self._sigmas is not None:
            find_spike = partial(self._find_spike, SpikeTest(self._sigmas, self._window, self._max_skips))
        self._fit = GuardedFit(trainer, find_spike, keeps_batches=self._diagnoses)
        self._log_count(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.start_batch(batch_idx)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._fit:
            return
        if bad := self._fit.end_batch():
            self.skipped += 1
            self._in_a_row += 1
            self._log_count(trainer)
            self._report(trainer, self._fit, bad, batch_idx)
        elif self._fit.has_judged:
            self._in_a_row = 0

    def _report(self, trainer: pl.Trainer, fit: GuardedFit, bad: BadStep, batch_idx: int) -> None:
        """Stop the run if it must, or else warn of the first few skipped steps."""
        kind = "spike" if bad.is_spike else "nonfinite"
        self._reports[kind] += 1
        is_stuck = self._in_a_row >= self._max_skips
        stops = is_stuck or (self._raises and not bad.is_spike)
        if not (stops or self._reports[kind] <= _REPORTS):
            return
        step = f"step {logger_step(trainer)} (epoch {trainer.current_epoch}, batch {batch_idx})"
        report = f"{step}: {bad.reason}."
        if self._diagnoses:
            report += f" {fit.diagnose(bad)}"
        if stops:
            what = f"after {self._in_a_row} bad steps in a row. The last was" if is_stuck else "at"
            advice = _way_back(trainer, bad.last_good_step)
            raise LightningKitError(f"DivergenceGuard stopped the run {what} {report} {advice}")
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
        self._fit = None

    on_train_end = on_exception = _release


def _way_back(trainer: pl.Trainer, last_good_step: float) -> str:
    if path := last_finite(trainer, last_good_step):
        return f"The last good checkpoint is {path}. Mend the cause, and resume from there."
    if path := last_finite(trainer):
        return f"The last checkpoint, {path}, has the diverged weights, and no earlier one is left."
    return "The run has no checkpoint yet to go back to."
