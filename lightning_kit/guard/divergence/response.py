"""What one fit does about a divergence: it warns, stops or goes back. Every rank decides alike."""

import pytorch_lightning as pl
from pydantic import BaseModel
from torch.optim import Optimizer

from lightning_kit.core.messages import first_names, warn
from lightning_kit.errors import DivergenceError
from lightning_kit.guard.divergence.good_checkpoint import (
    MEND_AND_RESUME,
    GoodCopy,
    forget_later_files,
    save_rolled_back,
)
from lightning_kit.guard.divergence.loss_curve import SHORTEST_WINDOW, LossCurve, Rise
from lightning_kit.guard.divergence.lowered_rate import LoweredRate
from lightning_kit.guard.divergence.rates import Rates
from lightning_kit.guard.divergence.rollback import Rollback, cannot_roll_back
from lightning_kit.trainer.lightning import logger_step
from lightning_kit.trainer.log import KitLogger

log = KitLogger(__name__)

_SOON = 2  # in windows after a rollback
_LOWERING = 0.25


class Divergences(BaseModel):
    """What a run knows of them. Checkpoints hold it."""

    curve: LossCurve = LossCurve()
    rates: Rates = Rates()
    rollbacks: int = 0
    last_rollback: int | None = None  # its step
    lr_factor: float = 1.0
    diverged_at: int | None = None  # where the divergence began that the weights have not recovered from
    suspect_from: int | None = None  # where the suspect rise began that they are from

    def forget_curve(self) -> None:
        self.curve = LossCurve()
        self.rates = Rates()
        self.suspect_from = None


class DivergenceResponse:
    """The judge calls `check_step`. A step that ends the run or takes it back is called off first.

    So no average takes that step in, whatever the callbacks' order, and a save in its batch is a good one.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        state: Divergences,
        good_copy: GoodCopy,
        *,
        policy: str,
        window: int,
        max_rollbacks: int,
    ) -> None:
        self._trainer = trainer
        self._state = state
        self._good_copy = good_copy
        self._policy = policy
        self._window = max(window, SHORTEST_WINDOW)
        self._max_rollbacks = max_rollbacks
        self._rollback: Rollback | None = None
        if policy == "rollback":
            is_normal = state.curve.normal is not None and not state.curve.rise
            self._rollback = Rollback(trainer, self._window, starts_normal=is_normal)
        self._judges = policy != "ignore"
        self._is_in_batch = False  # A learning rate finder runs steps of its own between our batches.
        self._has_news = False  # whether this batch has shown a divergence
        self._has_warned = False
        self._steps_without_loss = 0
        self._lowered: LoweredRate | None = None
        if len(trainer.optimizers) > 1:
            self._stop_judging("it has several optimizers")
        if policy == "ignore":  # Nothing would end a rise that a checkpoint has brought along.
            state.forget_curve()
            good_copy.forget()  # Nor would anything tell whether its copy is needed.
        if state.lr_factor != 1:
            log.info(
                f"DivergenceGuard keeps the learning rate at {state.lr_factor:g} times the scheduled one, as "
                "the run's earlier rollbacks have left it."
            )
        self._apply_lr_factor()

    def close(self) -> None:
        if self._lowered:
            self._lowered.close()

    def start_batch(self, *, follows_healthy_step: bool) -> None:
        self._is_in_batch = True
        self._has_news = False
        if self._rollback and follows_healthy_step and not self._state.curve.rise:
            self._rollback.take_if_due()

    def check_step(self, optimizer: Optimizer, loss: float | None) -> bool:
        """Note a finite step before its update. Return whether it must be called off."""
        if not self._is_in_batch:
            return False
        if optimizer not in self._trainer.optimizers:
            cause = f"its {type(optimizer).__name__} is not the optimizer that the Trainer has"
            if self._rollback:
                raise cannot_roll_back(cause, "Return it from configure_optimizers")
            self._stop_judging(cause)
        if self._judges:
            self._add_loss(loss)
            self._state.rates.add(optimizer, self._window, is_rising=bool(self._state.curve.rise))
        if self._rollback:
            self._rollback.before_update(loss, is_normal=not self._state.curve.rise)
        return self._has_news and self._policy != "warn"

    def end_batch(self) -> None:
        self._is_in_batch = False
        curve = self._state.curve
        if not (curve.rise and curve.normal):
            self._good_copy.end_rise(self._trainer)
        elif self._has_news:
            self._answer(curve.rise, self._describe(curve.rise, curve.normal.median, curve.latest_level()))

    def end_training(self) -> None:
        """No step is left to show whether a rise is a divergence, so one that stands high is reported."""
        curve = self._state.curve
        level = curve.final_level(logger_step(self._trainer))
        if curve.rise and curve.normal and level is not None:
            facts = self._describe(curve.rise, curve.normal.median, level)
            advice = self._keep_way_back(curve.rise)
            warn(f"DivergenceGuard finds that the run may have been diverging as it ended: {facts} {advice}")

    def can_answer_skips(self, *, is_stuck: bool) -> bool:
        """After a skipped step: whether more skips cannot save the run, and a rollback may."""
        if not (self._rollback and self._rollback.is_possible):
            return False
        return is_stuck or self._rollback.has_nonfinite_weights()

    def answer_skips(self, facts: str, in_a_row: int) -> None:
        trainer = self._trainer
        # The weights may be to blame, and so the last step that was taken counts as bad too.
        first = Rise(max(logger_step(trainer) - in_a_row, 0), trainer.global_step - in_a_row - 1)
        self._answer(self._state.curve.rise or first, facts)

    def _add_loss(self, loss: float | None) -> None:
        if loss is None:
            self._steps_without_loss += 1
            if self._steps_without_loss == self._window and not self._state.curve.recent:
                self._stop_judging("its losses go to no manual_backward")
            return
        curve = self._state.curve
        had_diverged = curve.has_diverged
        now = Rise(logger_step(self._trainer), self._trainer.global_step)
        if curve.add(loss, now, self._window):
            self._has_news |= not (had_diverged and self._policy == "warn")
        elif had_diverged:  # Only a return to the normal level ends such a rise.
            self._state.diverged_at = None
        self._state.suspect_from = curve.suspect_rise.step if curve.suspect_rise else None

    def _stop_judging(self, cause: str) -> None:
        if self._judges and self._policy != "warn":  # The default asks for nothing.
            warn(
                f"DivergenceGuard cannot notice a divergence in this run: {cause}. "
                "It needs one optimizer, from configure_optimizers, and in manual optimization "
                "a loss that goes to manual_backward."
            )
        self._judges = False

    def _describe(self, rise: Rise, normal: float, level: float) -> str:
        return (
            f"its loss began to rise at step {rise.step}, from {normal:.4g}, and stands at {level:.4g} at "
            f"step {logger_step(self._trainer)}. If it rises by design, pass on_divergence='ignore'."
            f"{self._state.rates.remark()}"
        )

    def _keep_way_back(self, rise: Rise) -> str:
        """Keep the last good checkpoint, and return the advice that names it."""
        self._good_copy.make(self._trainer, self._state.curve)
        self._good_copy.keep()
        advice = self._good_copy.way_back(self._trainer, rise.global_step, self._state.curve.suspect_since)
        if self._good_copy.step == rise.global_step:
            advice += (
                " Its weights gave the first high loss, so unless data was to blame, take an earlier one."
            )
        return advice

    def _answer(self, rise: Rise, facts: str) -> None:
        self._log({"guard/diverged_at": rise.step})
        if self._rollback and self._rollback.is_possible:
            self._good_copy.keep()  # The checkpoints from within the rise name it.
            self._go_back(self._rollback, rise, facts)
            return
        if self._state.diverged_at is None:
            self._state.diverged_at = rise.step
        advice = self._keep_way_back(rise)
        if self._policy == "warn":
            if not self._has_warned:
                warn(f"DivergenceGuard finds that the run has diverged: {facts} {advice}")
            self._has_warned = True
            return
        if self._rollback:
            facts += " It has had no normal step since its resume, and so has nothing to roll back to."
        raise DivergenceError(f"DivergenceGuard stopped the run, which has diverged: {facts} {advice}")

    def _go_back(self, rollback: Rollback, rise: Rise, facts: str) -> None:
        trainer = self._trainer
        state = self._state
        generation, left = rollback.go_back()
        is_soon = state.last_rollback is not None and rise.step - state.last_rollback < _SOON * self._window
        factor = state.lr_factor * (_LOWERING if is_soon else 1)
        steps_to_catch_up = round((rise.step - generation.step) / factor)
        state.curve.go_back(generation.losses, logger_step(trainer) + steps_to_catch_up)
        state.suspect_from = None
        state.rates = Rates()
        self._good_copy.end_rise(trainer)
        forget_later_files(trainer, max(rise.global_step, generation.global_step))
        if left:
            facts += f" {first_names(left)} changed outside the optimizer, had no copy, and did not go back."
        if state.rollbacks >= self._max_rollbacks:
            raise DivergenceError(
                f"DivergenceGuard stopped the run after {state.rollbacks} rollbacks: {facts} The weights of "
                f"step {generation.step} are in the module, and in {self._save_for_a_fresh_start()}. "
                f"{MEND_AND_RESUME}"
            )
        message = (
            f"DivergenceGuard rolled the run back to the weights of step {generation.step}: {facts} "
            "Look for the cause in the data and the optimizer's settings at that time."
        )
        if is_soon:
            state.lr_factor = factor
            self._apply_lr_factor()
            message += (
                f" That is soon after the last rollback, so from here on the learning rate is "
                f"{state.lr_factor:g} times the scheduled one."
            )
        state.rollbacks += 1
        state.last_rollback = logger_step(trainer)
        self._log({"guard/rollbacks": state.rollbacks})
        warn(f"{message} This was rollback {state.rollbacks} of {self._max_rollbacks} at most.")

    def _save_for_a_fresh_start(self) -> str:
        """Who resumes from that file has mended the cause, and needs the full rate and every rollback."""
        state = self._state
        before = dict(vars(state))
        state.rollbacks, state.last_rollback, state.lr_factor = 0, None, 1.0
        try:
            return save_rolled_back(self._trainer)
        finally:
            vars(state).update(before)

    def _apply_lr_factor(self) -> None:
        if self._state.lr_factor != 1:
            self.close()
            self._lowered = LoweredRate(self._trainer, self._state.lr_factor)
            self._log({"guard/lr_factor": self._state.lr_factor})

    def _log(self, metrics: dict[str, float]) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=logger_step(self._trainer))
