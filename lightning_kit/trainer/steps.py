"""Which training batches were steps: batches in which any optimizer really stepped.

`global_step` cannot say. It adds up all optimizers, and advances when a GradScaler skips the step.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING:
    import pytorch_lightning as pl


class StepCounter:
    """Watches a Trainer's optimizers. Call `start_batch` before each training batch, and `close` at the end.

    `before_step` is called as each optimizer's `step` begins, which may be before its closure runs. Only
    `stepped` and `steps` wait for the device, which alone knows whether a fused optimizer skipped a step.
    """

    def __init__(self, start: int = 0, before_step: Callable[[], object] = tuple) -> None:
        self._before_step = before_step
        self._optimizers: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []
        self._skips: list[Tensor | bool] = []  # for each call of a `step`, whether it was skipped
        self._global_step: int | None = None
        self.restart(start)

    def restart(self, start: int = 0) -> None:
        self._counted = start
        self._overflow_flags: list[list[Tensor]] = []

    def start_batch(self, trainer: "pl.Trainer") -> None:
        if trainer.optimizers != self._optimizers:
            self.close()
            self._optimizers = list(trainer.optimizers)
            for optimizer in filter(_runs_hooks, self._optimizers):
                self._handles.append(optimizer.register_step_pre_hook(self._before))
                self._handles.append(optimizer.register_step_post_hook(self._after))
        all_hooked = len(self._handles) == 2 * len(self._optimizers)
        self._global_step = None if all_hooked else trainer.global_step
        self._skips = []

    def stepped(self, trainer: "pl.Trainer") -> bool:
        """Whether an optimizer has stepped since `start_batch`."""
        return not all(self._skips) or self._global_step not in (None, trainer.global_step)

    def end_batch(self, trainer: "pl.Trainer") -> bool:
        """Count the batch, and return whether it may have been a step."""
        overflows = [skip for skip in self._skips if isinstance(skip, Tensor)]
        self._skips = [skip for skip in self._skips if not isinstance(skip, Tensor)]
        if stepped := self.stepped(trainer):
            self._counted += 1
        elif overflows:
            self._overflow_flags.append(overflows)
        self._skips, self._global_step = [], None
        return stepped or bool(overflows)

    def steps(self) -> int:
        """The count, over the batches that have ended."""
        if self._overflow_flags:
            skipped = torch.stack([torch.stack(overflows).all() for overflows in self._overflow_flags])
            self.restart(self._counted + int((~skipped).sum()))
        return self._counted

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._optimizers, self._handles = [], []
        self._skips, self._global_step = [], None

    def _before(self, *_: Any) -> None:
        self._before_step()

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        # A GradScaler calls a fused optimizer even on an overflow, and leaves the skipping to its kernel.
        self._skips.append(getattr(optimizer, "found_inf", False))


def _runs_hooks(optimizer: Optimizer) -> bool:
    """Wrappers such as Lookahead skip `Optimizer.__init__`, which is what makes `step` run its hooks."""
    return hasattr(type(optimizer).step, "hooked") and hasattr(optimizer, "_optimizer_step_post_hooks")


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]
