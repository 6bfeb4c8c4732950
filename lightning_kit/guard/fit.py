"""One fit under guard: each step is judged before any hook or optimizer sees its gradients."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_kit.core.attached import attached
from lightning_kit.core.content import content_size
from lightning_kit.core.messages import warn
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.rng import get_rng_state
from lightning_kit.guard.buffers import BufferBackup
from lightning_kit.guard.diagnosis.batches import Call
from lightning_kit.guard.diagnosis.rerun import Diagnosis
from lightning_kit.guard.logged import LoggedValues
from lightning_kit.guard.measure import measure
from lightning_kit.guard.raised import NanCatcher, Raised
from lightning_kit.guard.tallies import TallyBackup
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.scaling import LossScaling
from lightning_kit.trainer.steps import Skipping, StepCounter
from lightning_kit.trainer.wrapping import Original, overridden, wrapping

_KEPT_BYTES = 2**30  # of a step's batches; the latest one is kept in any case

# It gets the optimizer's index, the loss and the gradient norm, and says why they are a spike.
FindSpike = Callable[[int, float, float], str | None]


@dataclass
class BadStep:
    reason: str
    is_spike: bool
    last_good_step: float = math.inf  # The diagnosis lowers it if the weights are to blame.


class _Skip(Exception):
    """Leaves an optimizer's `step` from within its closure, before it has changed anything."""


class GuardedFit:
    """A step runs from a `training_step` to the end of the batch in which an optimizer is called."""

    def __init__(self, trainer: pl.Trainer, find_spike: FindSpike | None, *, keeps_batches: bool) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._find_spike = find_spike
        self._backend = trainer_backend(trainer)
        self._backup = BufferBackup(self._module, self._backend.held)
        self._tallies = TallyBackup(self._module)
        self._logged: LoggedValues | None = None  # from when the tallies were copied
        self._catcher = NanCatcher(trainer, self._backend)
        self._raised: Raised | None = None  # since the last verdict
        self._has_raised = False  # in the latest `training_step`
        self._was_skipped = False  # until Lightning has ended the batch
        self._skipping = attached(self._module, Skipping)
        self.bad: BadStep | None = None  # until the end of its batch
        self.has_judged = False  # in this batch
        self._keeps_batches = keeps_batches
        self._is_open = self._is_over = self._is_stepping = self._warned_of_unseen = False
        self._losses: list[Tensor] = []  # since the last verdict
        self._covers_gradients = False  # Lightning has run no backward pass since the last verdict.
        self._versions = WeakIdKeyDictionary()  # of the other optimizers' gradients, at that verdict
        self._has_unchecked_buffers = False  # A batch has run since `_check_buffers`.
        self._calls: list[Call] = []
        self._healthy: Call | None = None
        self._call: Call | None = None  # this batch's
        self._batch_idx, self._kept_bytes = 0, 0
        self._counter = StepCounter(before_step=self._before_any_step)
        self._counter.start_batch(trainer)  # Now, so that its hook comes before those of other callbacks.
        self._wrappers = ExitStack()
        for owner, name, function in (
            (trainer.strategy, "training_step", self._training_step),
            (trainer.strategy, "backward", self._backward),
            (trainer.precision_plugin, "optimizer_step", self._optimizer_step),
            (private(trainer, "fit_loop.epoch_loop.val_loop"), "on_run_start", self._pause),
            (private(trainer, "_logger_connector"), "epoch_end_reached", self._pause),
            (private(trainer, "_logger_connector"), "on_batch_end", self._after_hooks),
            (private(trainer, "fit_loop.epoch_loop"), "update_lr_schedulers", self._update_schedulers),
            (trainer, "save_checkpoint", self._with_finite_buffers),
        ):
            self._wrappers.enter_context(wrapping([owner], name, function))

    def close(self) -> None:
        self._wrappers.close()
        self._counter.close()
        self._skipping.is_set = False
        with suppress(RuntimeError):  # The fit may be ending because the device has failed.
            self._check_buffers()
            self._forget_skipped_batch()

    def start_batch(self, batch_idx: int) -> None:
        if self._is_over:
            self._calls = []
            self._losses = []
            self._kept_bytes = 0
        self.bad = None
        self._call = None
        self._batch_idx = batch_idx
        self.has_judged = self._covers_gradients = self._skipping.is_set = False
        self._catcher.is_updating = False
        self._counter.start_batch(self._trainer)

    def end_batch(self) -> BadStep | None:
        self._is_over = self._counter.end_batch(self._trainer) or self.has_judged
        if self._is_over and not (self.has_judged or self._warned_of_unseen):
            self._warned_of_unseen = True
            warn(
                "DivergenceGuard cannot check or skip this run's updates. It acts in an optimizer's `step`. "
                "For one with a closure, use what self.optimizers() returns."
            )
        self._counter.restart()
        if self.has_judged:
            self._end_step()
            self._healthy = self._healthy if self.bad else self._call
        elif self._is_over:  # An update that we did not see.
            self._is_open = False
        elif self._module.automatic_optimization and not self._losses:
            # No gradient is pending, as when StochasticWeightAveraging renews the statistics for an epoch.
            self._check_buffers()
            self._end_step()
        bad, self.bad = self.bad, None  # A learning rate finder may run before our next batch.
        self._was_skipped = bad is not None
        return bad

    def diagnose(self, bad: BadStep) -> str:
        """Say what caused this batch's bad step, and save the batch. All ranks must call it."""
        if "dataloader_iter" in inspect.signature(self._module.training_step).parameters:
            return "Its batches came from `dataloader_iter`, and cannot be examined."
        calls = self._calls[-over_ranks(self._trainer, len(self._calls), "min") :]
        diagnosis = Diagnosis(self._trainer, self._backend, self._undo)
        self._counter.start_batch(self._trainer)  # Or an optimizer of the module's own would step.
        self._catcher.is_updating = False
        with overridden(self, bad=bad):
            text = diagnosis.save_worst(calls) if bad.is_spike else diagnosis.explain(calls, self._healthy)
        if diagnosis.has_diverged and self._healthy:
            bad.last_good_step = self._healthy.global_step
        return text

    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.bad:  # The diagnosis runs it again.
            return self._run(partial(original, *args, **kwargs))
        if not self._is_open:
            self._is_open, self._logged = True, None
            self._backup.take()
        if self._logged is None:
            self._logged = LoggedValues(self._trainer)
            self._tallies.take(private(self._trainer, "callbacks"))
        if self._keeps_batches and self._call is None:
            self._keep(args)
        self._has_unchecked_buffers = True
        output = self._run(partial(original, *args, **kwargs))
        if self.bad and not self._module.automatic_optimization:
            self._end_step()  # Before the hooks that may read or save the module.
        return output

    def _run(self, training_step: Callable[[], Any]) -> Any:
        """A step that a NaN has ended goes on as one whose loss is NaN, with no backward pass."""
        self._has_raised = False
        output = self._catcher.run(training_step)
        if not isinstance(output, Raised):
            return output
        self._has_raised = True
        if not self.bad:
            self._raised = self._raised or output
        strategy = self._trainer.strategy
        loss = torch.tensor(math.nan if output.is_here else 0.0, device=strategy.root_device)
        if not self._module.automatic_optimization:
            strategy.backward(loss, None)
            self._is_bad(self._trainer.optimizers[0])
            LossScaling(self._trainer, self._backend).forget_step()
        return loss

    def _keep(self, arguments: tuple[Any, ...]) -> None:
        if self._calls:
            self._kept_bytes += sum(map(content_size, tensors_in(self._calls[-1].arguments).values()))
            if self._kept_bytes > _KEPT_BYTES:
                del self._calls[0]
        rng = get_rng_state(self._trainer.strategy.root_device)
        self._call = Call(arguments, rng, self._batch_idx, self._trainer.global_step)
        self._call.arguments = self._call.fresh_arguments()
        self._calls.append(self._call)

    def _backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._note_loss(loss)
        return loss if self._has_raised else original(loss, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_loss(self, loss: Tensor) -> None:
        self._covers_gradients = False
        if not self.bad:
            self._catcher.is_updating = True
            self._losses.append(loss.detach())
            if self._call:
                self._call.losses.append(loss.detach())

    def _optimizer_step(
        self, original: Original, optimizer: Optimizer, *args: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Lightning's way to a step. Its closure runs the forward and the backward pass, or nothing."""
        try:
            judged = partial(self._closure, optimizer, closure)
            result = original(optimizer, *args, closure=judged, **kwargs)
            self._catcher.is_updating = False
            return result
        except _Skip as skip:
            self._catcher.is_updating = False
            LossScaling(self._trainer, self._backend).forget_step()
            self._backend.drop_gradients(ends_step=True)
            if self._module.automatic_optimization:
                self._end_step()
            return skip.args[0]
        except BaseException:
            if not self._module.automatic_optimization:  # The run may go on, with this still timed.
                with suppress(ValueError):
                    private(self._trainer, "profiler").stop("optimizer_step")
            raise
        finally:
            self._is_stepping = False

    def _closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        result = closure()
        # Later calls belong to a line search, which has moved the weights and must be left to finish.
        if not (self._is_stepping or self._backend.is_accumulating):
            self._is_stepping = True
            if self._is_bad(optimizer):
                raise _Skip(result)
        return result

    def _before_any_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """torch's hook, for a step behind Lightning's back. Optimizers pass over what has no gradient."""
        if not (self._is_stepping or has_closure) and self._is_bad(optimizer):
            for parameter in self._backend.parameters_of(optimizer):
                parameter.grad = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _is_bad(self, optimizer: Optimizer) -> bool:
        optimizers, losses = self._trainer.optimizers, self._losses
        index = optimizers.index(optimizer) if optimizer in optimizers else -1
        is_covered = self._covers_gradients and index >= 0
        if self.bad or (is_covered and self._is_as_judged(optimizer)):
            return self.bad is not None
        self._backup.settle(trained_only=True)
        # One backward pass may serve several optimizers, and none of them may step if it was bad.
        others = (
            [each for each in optimizers if each is not optimizer] if index >= 0 and not is_covered else []
        )
        spoiled = self._backup.has_spoiled_statistics(self._trainer.strategy.root_device)
        reading = measure(self._trainer, self._backend, [optimizer, *others], losses, spoiled)
        self._versions.update({each: each._version for each in self._backend.gradients_in(*others)})
        self.has_judged, self._losses = True, []
        self._covers_gradients = is_covered or (bool(losses) and index >= 0)
        is_new = losses or (index >= 0 and reading.norm and not is_covered)
        if fault := reading.fault():
            self.bad = BadStep(self._raised.reason if self._raised else fault, is_spike=False)
        elif self._find_spike and reading.has_finite_gradients and is_new:
            reason = self._find_spike(index, reading.loss, reading.norm)
            self.bad = BadStep(reason, is_spike=True) if reason else None
        self._raised, self._skipping.is_set = None, self.bad is not None
        return self.bad is not None

    def _is_as_judged(self, optimizer: Optimizer) -> bool:
        """A plain `backward` may have come since. Ranks might disagree on that, so they measure again."""
        return self._trainer.world_size == 1 and all(
            self._versions.get(each) == each._version for each in self._backend.gradients_in(optimizer)
        )

    def _with_finite_buffers(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._check_buffers()
        return original(*args, **kwargs)

    def _pause(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Within a step, a validation or an epoch's end reads the tallies. A later skip must not undo it."""
        if self._is_open and self._logged:
            self._check_buffers()
            if over_ranks(self._trainer, int(self._has_bad_loss()), "max"):
                self._restore_tallies(for_hooks=False)
            self._logged = None
        return original(*args, **kwargs)

    def _after_hooks(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._forget_skipped_batch()
        return original(*args, **kwargs)

    def _forget_skipped_batch(self) -> None:
        """Again, as `on_train_batch_end` may have logged or counted the batch's outputs."""
        if self._was_skipped:
            self._was_skipped = False
            self._restore_tallies(for_hooks=False)

    def _restore_tallies(self, *, for_hooks: bool) -> None:
        if self._logged:
            self._logged.restore(for_hooks=for_hooks)
            self._tallies.restore()
            if not for_hooks:
                self._tallies.restore_containers()

    def _update_schedulers(self, original: Original, interval: str, *args: Any, **kwargs: Any) -> None:
        """A skipped step has no value for ReduceLROnPlateau to judge."""
        is_plateau = kwargs.get("update_plateau_schedulers")
        if not (self._skipping.is_set and interval == "step" and is_plateau):
            original(interval, *args, **kwargs)

    def _has_bad_loss(self) -> bool:
        return not all(self._backend.local(each).isfinite().all() for each in self._losses)

    def _check_buffers(self) -> None:
        """Within an accumulated step, a bad batch's statistics must not be scored or saved."""
        is_due, self._has_unchecked_buffers = self._is_open and self._has_unchecked_buffers, False
        device = self._trainer.strategy.root_device
        if is_due and (self._backup.has_spoiled_statistics(device) or self._has_bad_loss()):
            self._backup.settle()
            self._backup.restore()
            self._tallies.restore()

    def _end_step(self) -> None:
        if self._is_open:
            self._is_open, self._raised = False, None
            self._backup.settle()
            if self.bad:
                self._undo()

    def _undo(self) -> None:
        self._backup.restore()
        self._restore_tallies(for_hooks=True)
        for parameter in (
            *self._module.parameters(),
            *self._backend.parameters_of(*self._trainer.optimizers),
        ):
            parameter.grad = None
