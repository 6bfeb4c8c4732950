"""One fit under guard: each step is judged before any hook or optimizer sees its gradients."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.core.attached import attached
from lightning_kit.core.content import content_size
from lightning_kit.core.messages import warn
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.rng import get_rng_state
from lightning_kit.guard.batches import Call
from lightning_kit.guard.buffers import BufferBackup
from lightning_kit.guard.diagnosis import Diagnosis
from lightning_kit.guard.measure import measure
from lightning_kit.trainer.backends import trainer_backend
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.scaling import LossScaling
from lightning_kit.trainer.steps import Skipping, StepCounter, parameters_of
from lightning_kit.trainer.wrapping import Original, wrapping

_KEPT_BYTES = 2**30  # of a step's batches; the latest one is kept in any case

# It gets the optimizer's index, the loss and the gradient norm, and says why they are a spike.
FindSpike = Callable[[int, float, float], str | None]


@dataclass
class BadStep:
    reason: str
    is_spike: bool


class _Skip(Exception):
    """Leaves an optimizer's `step` from within its closure, before it has changed anything."""


class GuardedFit:
    """A step runs from a `training_step` to the end of the batch in which an optimizer is called."""

    def __init__(self, trainer: pl.Trainer, find_spike: FindSpike | None) -> None:
        self._trainer, self._module, self._find_spike = trainer, trainer.lightning_module, find_spike
        self._backend = trainer_backend(trainer)
        self._backup = BufferBackup(self._module, self._backend.local)
        self._skipping = attached(self._module, Skipping)
        self.bad: BadStep | None = None
        self.has_judged = False  # in this batch
        self._is_open = self._is_stepping = self._keeps_batches = self._warned_of_unseen = False
        self._losses: list[Tensor] = []  # since the last verdict
        self._covers_gradients = False  # No backward pass came after the last verdict.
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
        ):
            self._wrappers.enter_context(wrapping([owner], name, function))

    def close(self) -> None:
        self._wrappers.close()
        self._counter.close()
        self._skipping.is_set = False

    def start_batch(self, batch_idx: int, *, keeps_batches: bool) -> None:
        if self.has_judged:
            self._healthy = self._healthy if self.bad or not self._calls else self._calls[-1]
            self._calls, self._losses, self._kept_bytes, self._is_open = [], [], 0, False
        if not keeps_batches:
            self._healthy = None
        self.bad, self._call, self._batch_idx, self._keeps_batches = None, None, batch_idx, keeps_batches
        self.has_judged = self._covers_gradients = self._skipping.is_set = False
        self._counter.start_batch(self._trainer)

    def end_batch(self) -> None:
        if self._counter.end_batch(self._trainer) and not (self.has_judged or self._warned_of_unseen):
            self._warned_of_unseen = True
            warn(
                "DivergenceGuard cannot check or skip this run's updates. It acts in an optimizer's `step`. "
                "For one with a closure, use what self.optimizers() returns."
            )
        self._counter.restart()
        if self.has_judged:
            self._end_step()

    def diagnose(self) -> str:
        """Say what caused this batch's bad step, and save the batch. All ranks must call it."""
        assert self.bad
        if "dataloader_iter" in inspect.signature(self._module.training_step).parameters:
            return "Its batches came from `dataloader_iter`, and cannot be examined."
        calls = self._calls[-over_ranks(self._trainer, len(self._calls), "min") :]
        diagnosis = Diagnosis(self._trainer, self._backend, self._undo)
        return diagnosis.save_worst(calls) if self.bad.is_spike else diagnosis.explain(calls, self._healthy)

    def _training_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.bad:  # The diagnosis runs it again.
            return original(*args, **kwargs)
        if not self._is_open:
            self._is_open = True
            self._backup.take()
        if self._keeps_batches and self._call is None:
            self._keep(args)
        output = original(*args, **kwargs)
        if self.bad and not self._module.automatic_optimization:
            self._end_step()  # Before the hooks that may read or save the module.
        return output

    def _keep(self, arguments: tuple[Any, ...]) -> None:
        if self._calls:
            self._kept_bytes += sum(map(content_size, tensors_in(self._calls[-1].arguments).values()))
            if self._kept_bytes > _KEPT_BYTES:
                del self._calls[0]
        self._call = Call(arguments, get_rng_state(self._trainer.strategy.root_device), self._batch_idx)
        self._call.arguments = self._call.fresh_arguments()
        self._calls.append(self._call)

    def _backward(self, original: Original, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._note_loss(loss)
        return original(loss, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_loss(self, loss: Tensor) -> None:
        self._covers_gradients = False
        if not self.bad:
            self._losses.append(loss.detach())
            if self._call:
                self._call.losses.append(loss.detach())

    def _optimizer_step(
        self, original: Original, optimizer: Optimizer, *args: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Lightning's way to a step. Its closure runs the forward and the backward pass, or nothing."""
        try:
            judged = partial(self._closure, optimizer, closure)
            return original(optimizer, *args, closure=judged, **kwargs)
        except _Skip as skip:
            LossScaling(self._trainer).forget_step()
            if self._module.automatic_optimization:
                self._end_step()
            return skip.args[0]
        finally:
            self._is_stepping = False

    def _closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        result = closure()
        # Later calls belong to a line search, which has moved the weights and must be left to finish.
        if not self._is_stepping:
            self._is_stepping = True
            if self._is_bad(optimizer):
                raise _Skip(result)
        return result

    def _before_any_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """torch's hook, for a step behind Lightning's back. Optimizers pass over what has no gradient."""
        if not (self._is_stepping or has_closure) and self._is_bad(optimizer):
            for parameter in parameters_of(optimizer):
                parameter.grad = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _is_bad(self, optimizer: Optimizer) -> bool:
        optimizers, losses = self._trainer.optimizers, self._losses
        index = optimizers.index(optimizer) if optimizer in optimizers else -1
        if self.bad or (self._covers_gradients and index >= 0):
            return self.bad is not None
        # One backward pass may serve several optimizers, and none of them may step if it was bad.
        others = [each for each in optimizers if each is not optimizer] if index >= 0 else []
        reading = measure(self._trainer, self._backend, [optimizer, *others], losses)
        self.has_judged, self._losses, self._covers_gradients = True, [], bool(losses) and index >= 0
        if not (reading.is_finite or reading.is_overflow):
            self.bad = BadStep(reading.describe(), is_spike=False)
        elif self._find_spike and reading.is_finite and (losses or (index >= 0 and reading.norm)):
            reason = self._find_spike(index, reading.loss, reading.norm)
            self.bad = BadStep(reason, is_spike=True) if reason else None
        self._skipping.is_set = self.bad is not None
        return self.bad is not None

    def _end_step(self) -> None:
        if self._is_open:
            self._is_open = False
            self._backup.settle()
            if self.bad:
                self._undo()

    def _undo(self) -> None:
        self._backup.restore()
        for parameter in (*self._module.parameters(), *parameters_of(*self._trainer.optimizers)):
            parameter.grad = None
