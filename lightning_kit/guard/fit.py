"""One fit under guard: where Lightning's loop calls the judge, and how a bad step is called off.

A step runs from a `training_step` to the end of the batch in which an optimizer is called:

1. Before its first `training_step`, the `StepBackup` copies what a forward pass may change.
2. After its last backward pass, and before any hook or optimizer sees the gradients, the `Judge` reads them.
3. If the step is bad, the optimizer is left before it has changed anything, and the backup is put back.
4. `end_batch` gives the verdict to the callback, which may `diagnose` it.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.core.messages import warn
from lightning_kit.guard.backup import StepBackup
from lightning_kit.guard.diagnosis.batches import KeptCalls
from lightning_kit.guard.diagnosis.rerun import Diagnosis
from lightning_kit.guard.judge import BadStep, CheckStep, FindSpike, Judge
from lightning_kit.guard.raised import NanCatcher, Raised
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.scaling import LossScaling
from lightning_kit.trainer.steps import StepCounter
from lightning_kit.trainer.wrapping import Original, overridden, wrapping


class _Skip(Exception):
    """Leaves an optimizer's `step` from within its closure, with the closure's result."""


class GuardedFit:
    """Wraps the Trainer's methods until `close`."""

    def __init__(
        self, trainer: pl.Trainer, find_spike: FindSpike | None, check_step: CheckStep, *, keeps_batches: bool
    ) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._backend = trainer_backend(trainer)
        self._backup = StepBackup(trainer, self._backend)
        self._judge = Judge(trainer, self._backend, self._backup.buffers, find_spike, check_step)
        self._catcher = NanCatcher(trainer, self._backend)
        self._kept = KeptCalls(trainer, is_wanted=keeps_batches)
        self._counter = StepCounter(before_step=self._before_any_step)
        self._counter.start_batch(trainer)  # Now, so that its hook comes before those of other callbacks.

        self._step_has_ended = True  # with the latest batch
        self._has_raised = False  # in the latest `training_step`
        self._is_in_judged_step = False  # of an optimizer that Lightning drives
        self._skip_awaits_hooks = False  # from `end_batch` until all `on_train_batch_end` hooks have run
        self._has_warned = False

        epoch_loop = private(trainer, "fit_loop.epoch_loop")
        logger_connector = private(trainer, "_logger_connector")
        self._wrappers = ExitStack()
        for owner, name, function in (
            (trainer.strategy, "training_step", self._training_step),
            (trainer.strategy, "backward", self._backward),
            (trainer.precision_plugin, "optimizer_step", self._optimizer_step),
            (logger_connector, "on_batch_end", self._after_batch_hooks),
            (epoch_loop, "update_lr_schedulers", self._update_schedulers),
            (epoch_loop.val_loop, "on_run_start", self._before_scoring),
            (logger_connector, "epoch_end_reached", self._before_scoring),
            (trainer, "save_checkpoint", self._before_saving),
        ):
            self._wrappers.enter_context(wrapping([owner], name, function))

    # What the callback calls.

    @property
    def has_judged(self) -> bool:
        """Whether the latest batch had a verdict."""
        return self._judge.has_judged

    @property
    def is_between_steps(self) -> bool:
        """Whether no accumulated batch awaits its step."""
        return self._step_has_ended

    def start_batch(self, batch_idx: int) -> None:
        if self._step_has_ended:
            self._judge.forget_losses()
            self._kept.start_step()
        self._judge.start_batch()
        self._kept.start_batch(batch_idx)
        self._catcher.is_updating = False
        self._counter.start_batch(self._trainer)

    def end_batch(self) -> BadStep | None:
        """Return the verdict, if this batch ended a bad step."""
        has_stepped = self._counter.end_batch(self._trainer)
        self._counter.restart()
        self._step_has_ended = has_stepped or self.has_judged
        if self.has_judged:
            self._end_step()
            if not self._judge.bad:
                self._kept.note_healthy()
        elif has_stepped:
            self._backup.abandon()
            self._warn_of_unseen_update()
        elif self._module.automatic_optimization and not self._judge.has_losses:
            # No gradient is pending, as when StochasticWeightAveraging renews the statistics for an epoch.
            self._backup.restore_if_spoiled(self._judge.has_bad_loss)
            self._end_step()
        bad = self._judge.bad
        self._judge.bad = None  # A learning rate finder may run before our next batch.
        self._skip_awaits_hooks = bad is not None
        return bad

    def diagnose(self, bad: BadStep) -> str:
        """Say what caused this batch's bad step, and save the batch. All ranks must call it."""
        diagnosis = Diagnosis(self._trainer, self._backend, self._backup.undo)
        self._counter.start_batch(self._trainer)  # Or an optimizer of the module's own would step.
        self._catcher.is_updating = False
        with overridden(self._judge, bad=bad):  # While the verdict stands, nothing steps or is noted.
            text = diagnosis.report(self._kept, is_spike=bad.is_spike)
        if diagnosis.has_diverged and self._kept.healthy:
            bad.last_good_step = self._kept.healthy.global_step
        return text

    def close(self) -> None:
        self._wrappers.close()
        self._counter.close()
        self._judge.close()
        with suppress(RuntimeError):  # The fit may be ending because the device has failed.
            self._backup.restore_if_spoiled(self._judge.has_bad_loss)
            self._finish_skip()

    # The forward and the backward pass.

    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        training_step = partial(original, *args, **kwargs)
        if self._judge.bad:  # The diagnosis runs it again.
            return self._catching_nan(training_step)
        self._backup.before_forward()
        self._kept.keep(args)
        output = self._catching_nan(training_step)
        if self._judge.bad and not self._module.automatic_optimization:
            self._end_step()  # Before the hooks that may read or save the module.
        return output

    def _catching_nan(self, training_step: Callable[[], Any]) -> Any:
        """A step that a NaN has ended goes on as one whose loss is NaN, with no backward pass."""
        self._has_raised = False
        output = self._catcher.run(training_step)
        if not isinstance(output, Raised):
            return output
        self._has_raised = True
        self._judge.note_exception(output.reason)
        loss = torch.tensor(math.nan if output.is_here else 0.0, device=self._trainer.strategy.root_device)
        if not self._module.automatic_optimization:  # Its own calls of `manual_backward` and `step` are lost.
            self._trainer.strategy.backward(loss, None)
            self._judge.is_bad(self._trainer.optimizers[0])
            LossScaling(self._trainer, self._backend).forget_step()
        return loss

    def _backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._note_loss(loss)
        return loss if self._has_raised else original(loss, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_loss(self, loss: Tensor) -> None:
        if not self._judge.bad:
            self._catcher.is_updating = True
            self._judge.note_loss(loss.detach())
            self._kept.note_loss(loss.detach())

    # The update.

    def _optimizer_step(
        self, original: Original, optimizer: Optimizer, *args: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Lightning's way to a step. Its closure runs the forward and the backward pass, or nothing."""
        judged_closure = partial(self._run_and_judge, closure, optimizer)
        try:
            result = original(optimizer, *args, closure=judged_closure, **kwargs)
        except _Skip as skip:
            (result,) = skip.args
            self._call_step_off()
        except BaseException:
            if not self._module.automatic_optimization:  # The run may go on, with this still timed.
                with suppress(ValueError):
                    private(self._trainer, "profiler").stop("optimizer_step")
            raise
        finally:
            self._is_in_judged_step = False
        self._catcher.is_updating = False
        return result

    def _run_and_judge(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        result = closure()
        # Later calls belong to a line search, which has moved the weights and must be left to finish.
        if self._is_in_judged_step or self._backend.is_accumulating:
            return result
        self._is_in_judged_step = True
        if self._judge.is_bad(optimizer):
            raise _Skip(result)
        return result

    def _call_step_off(self) -> None:
        LossScaling(self._trainer, self._backend).forget_step()
        self._backend.drop_gradients(ends_step=True)
        if self._module.automatic_optimization:  # A manual `training_step` first runs to its end.
            self._end_step()

    def _before_any_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """torch's hook, for a step behind Lightning's back. Optimizers pass over what has no gradient."""
        if self._is_in_judged_step or has_closure:
            return
        if self._judge.is_bad(optimizer):
            for parameter in self._backend.parameters_of(optimizer):
                parameter.grad = None

    def _end_step(self) -> None:
        self._backup.end_step(undo=self._judge.bad is not None)

    def _warn_of_unseen_update(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                "DivergenceGuard cannot check or skip this run's updates. It acts in an optimizer's `step`. "
                "For one with a closure, use what self.optimizers() returns."
            )

    # What follows a skipped step.

    def _after_batch_hooks(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._finish_skip()
        return original(*args, **kwargs)

    def _finish_skip(self) -> None:
        """`on_train_batch_end` may have logged or counted the batch's outputs."""
        if self._skip_awaits_hooks:
            self._skip_awaits_hooks = False
            self._backup.restore_tallies()

    def _update_schedulers(self, original: Original, interval: str, *args: Any, **kwargs: Any) -> None:
        """A skipped step has no value for ReduceLROnPlateau to judge."""
        is_plateau_step = interval == "step" and kwargs.get("update_plateau_schedulers")
        if not (is_plateau_step and self._judge.is_skipping):
            original(interval, *args, **kwargs)

    # What may come within an accumulated step, before its verdict.

    def _before_scoring(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._backup.before_scoring(self._judge.has_bad_loss)
        return original(*args, **kwargs)

    def _before_saving(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._backup.restore_if_spoiled(self._judge.has_bad_loss)
        return original(*args, **kwargs)
