"""Which training batches were steps: batches in which any optimizer really stepped.

`global_step` cannot say. It adds up all optimizers, and advances when a GradScaler skips the step.
"""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class StepClock:
    """Watches a Trainer's optimizers. Call `start_batch` before each training batch, and `close` at the end.

    `before_step` is called as each optimizer's `step` begins, which may be before its closure runs.
    """

    def __init__(self, before_step: Callable[[], object] = tuple) -> None:
        self._before_step = before_step
        self._optimizers: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []
        self._skips: list[Tensor | bool] = []  # for each call of a `step`, whether it was skipped
        self._global_step: int | None = None

    def start_batch(self, trainer: pl.Trainer) -> None:
        if trainer.optimizers != self._optimizers:
            self.close()
            self._optimizers = list(trainer.optimizers)
            for optimizer in filter(_runs_hooks, self._optimizers):
                self._handles.append(optimizer.register_step_pre_hook(self._before))
                self._handles.append(optimizer.register_step_post_hook(self._after))
        all_hooked = len(self._handles) == 2 * len(self._optimizers)
        self._global_step = None if all_hooked else trainer.global_step
        self._skips = []

    def stepped(self, trainer: pl.Trainer) -> bool:
        """Whether an optimizer has stepped since `start_batch`."""
        return not all(self._skips) or self._global_step not in (None, trainer.global_step)

    def end_batch(self, trainer: pl.Trainer) -> bool:
        """Whether the batch was a step. Each step is reported once."""
        stepped = self.stepped(trainer)
        self._skips, self._global_step = [], None
        return stepped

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


class StepCounter(StepClock):
    """Counts steps, but asks the device whether a fused optimizer skipped one only when `steps` is called."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.restart(start)

    def restart(self, start: int = 0) -> None:
        self._sure = start
        self._unsure: list[list[Tensor]] = []

    def count_batch(self, trainer: pl.Trainer) -> bool:
        """End a batch, and return whether it may have been a step."""
        overflows = [skip for skip in self._skips if isinstance(skip, Tensor)]
        self._skips = [skip for skip in self._skips if not isinstance(skip, Tensor)]
        if self.end_batch(trainer):
            self._sure += 1
            return True
        if overflows:
            self._unsure.append(overflows)
        return bool(overflows)

    def steps(self) -> int:
        if self._unsure:
            skipped = torch.stack([torch.stack(overflows).all() for overflows in self._unsure])
            self.restart(self._sure + int((~skipped).sum()))
        return self._sure
