"""Which training batches were steps: batches in which any optimizer really stepped.

`global_step` cannot say. It adds up all optimizers, advances when a GradScaler skips the step, and misses
those that the Trainer does not drive: one inside another, or one for each parameter that steps in backward.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kit.core.attached import attached
from lightning_kit.core.content import checksums, is_dense
from lightning_kit.trainer.backends import Backend, backend_of
from lightning_kit.trainer.step_hooks import after_each_step, before_each_step

if TYPE_CHECKING:
    import pytorch_lightning as pl


BeforeStep = Callable[[Optimizer, bool], object]


class Skipping:
    """Attached to a module. While it is set, a call of `step` or a rise of `global_step` is no step."""

    def __init__(self, module: nn.Module) -> None:
        self.is_set = False


class StepCounter:
    """Watches every optimizer of a Trainer's module. Call `start_batch` before each training batch.

    `before_step` is called as a `step` begins, with the optimizer and whether it has a closure still to run.
    `after_step` is called with the optimizer as a `step` ends.
    Only `stepped` and `steps` wait for the device, which alone knows if a fused optimizer skipped a step.
    """

    def __init__(
        self,
        start: int = 0,
        before_step: BeforeStep | None = None,
        after_step: Callable[[Optimizer], object] | None = None,
    ) -> None:
        self._before_step = before_step
        self._after_step = after_step
        self._hooks: ExitStack | None = None
        self._optimizers: list[Optimizer] = []
        self._module: nn.Module | None = None  # during a batch
        self._parameter_ids: Callable[[], set[int]] = set  # looked up at most once in a batch
        self._skips: list[Tensor | bool] = []  # for each call of a `step`, whether it was skipped
        self._global_step: int | None = None
        self._has_seen_a_call = False
        self._probe: _WeightProbe | None = None
        self._backend = Backend()
        self._engine_steps: int | None = None  # as the batch began
        self.restart(start)

    def restart(self, start: int = 0) -> None:
        self._counted = start
        self._overflow_flags: list[list[Tensor]] = []

    def start_batch(self, trainer: "pl.Trainer") -> None:
        module = trainer.lightning_module
        if self._hooks is None:
            self._backend = backend_of(module)
            self._hooks = ExitStack()
            self._hooks.enter_context(before_each_step(self._before))
            self._hooks.enter_context(after_each_step(self._after))
        self._end()
        self._optimizers = list(trainer.optimizers)
        self._module = module
        self._parameter_ids = cache(partial(_ids_of_parameters, module, self._optimizers, self._backend))
        self._engine_steps = self._backend.steps_taken()
        if self._engine_steps is not None:
            return
        if not all(map(_runs_hooks, self._optimizers)):
            self._global_step = trainer.global_step
        if not (self._has_seen_a_call or module.automatic_optimization):
            self._probe = _WeightProbe(module)

    @property
    def reads_weights(self) -> bool:
        """Until some `step` is called, manual optimization is judged by whether the weights changed."""
        return self._probe is not None

    @property
    def is_skipping(self) -> bool:
        """Whether DivergenceGuard has found this batch bad."""
        return self._module is not None and attached(self._module, Skipping).is_set

    @property
    def may_step_unannounced(self) -> bool:
        """Whether `before_step` may not be called for this batch, or at a time when weights are hidden."""
        return self.reads_weights or self._backend.hides_weights

    def stepped(self, trainer: "pl.Trainer") -> bool:
        """Whether an optimizer has stepped since `start_batch`."""
        if self._engine_steps is not None:
            return self._backend.steps_taken() != self._engine_steps
        if not all(self._skips) or (self._has_advanced(trainer) and not self.is_skipping):
            return True
        return self._probe is not None and self._probe.changed()

    def overflowed(self, trainer: "pl.Trainer") -> Tensor | None:
        """Where only the device knows: whether all the steps since `start_batch` were skipped."""
        flags = [skip for skip in self._skips if isinstance(skip, Tensor)]
        is_known = not flags or self._has_advanced(trainer) or any(skip is False for skip in self._skips)
        return None if is_known else torch.stack([flag.to(flags[0].device) for flag in flags]).all()

    def end_batch(self, trainer: "pl.Trainer") -> bool:
        """Count the batch, and return whether it may have been a step."""
        overflows = [skip for skip in self._skips if isinstance(skip, Tensor)]
        self._skips = [skip for skip in self._skips if not isinstance(skip, Tensor)]
        if stepped := self.stepped(trainer):
            self._counted += 1
        elif overflows:
            self._overflow_flags.append(overflows)
        self._end()
        return stepped or bool(overflows)

    def steps(self) -> int:
        """The count, over the batches that have ended."""
        if self._overflow_flags:
            skipped = torch.stack([torch.stack(overflows).all() for overflows in self._overflow_flags])
            self.restart(self._counted + int((~skipped).sum()))
        return self._counted

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._optimizers = []
        self._hooks = None
        self._has_seen_a_call = False
        self._backend = Backend()
        self._end()

    def _end(self) -> None:
        self._skips = []
        self._global_step = None
        self._engine_steps = None
        self._module = self._probe = None
        self._parameter_ids = set

    def _has_advanced(self, trainer: "pl.Trainer") -> bool:
        # Opacus gathers a large batch from small ones, in calls of `step` that update nothing.
        is_gathering = any(getattr(each, "_is_last_step_skipped", False) for each in self._optimizers)
        return self._global_step not in (None, trainer.global_step) and not is_gathering

    def _is_ours(self, optimizer: Optimizer) -> bool:
        """Other threads ask too, and the batch may end between any two lines."""
        if optimizer in self._optimizers:
            return True
        ids = self._parameter_ids()
        return bool(ids) and not ids.isdisjoint(map(id, self._backend.parameters_of(optimizer)))

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._before_step and self._is_ours(optimizer):
            self._before_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self._has_seen_a_call = True
            self._probe = None
            # A GradScaler calls a fused optimizer even on an overflow, and leaves the skipping to its kernel.
            self._skips.append(self.is_skipping or getattr(optimizer, "found_inf", False))
            if self._after_step:
                self._after_step(optimizer)


class _WeightProbe:
    """For updates that no `step` makes, as in a two-pass optimizer's own methods or in `training_step`."""

    def __init__(self, module: nn.Module) -> None:
        backend = backend_of(module)
        trained = (backend.local(each) for each in module.parameters() if each.requires_grad)
        self._parts = list(filter(is_dense, trained))
        self._before = checksums(self._parts)

    def changed(self) -> bool:
        return checksums(self._parts) != self._before


def _ids_of_parameters(module: nn.Module, optimizers: list[Optimizer], backend: Backend) -> set[int]:
    return set(map(id, (*module.parameters(), *backend.parameters_of(*optimizers))))


def _runs_hooks(optimizer: Optimizer) -> bool:
    """Wrappers such as Lookahead skip `Optimizer.__init__`, which is what makes `step` run its hooks."""
    return hasattr(type(optimizer).step, "hooked") and hasattr(optimizer, "_optimizer_step_post_hooks")
