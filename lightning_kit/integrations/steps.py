"""Which training batches were steps: batches in which any optimizer really stepped.

`global_step` cannot say. It adds up all optimizers, and advances when a GradScaler skips the step.
"""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class StepClock:
    """Watches a Trainer's optimizers. Call `start_batch` before each training batch, and `close` at the end.

    `before_step` is called with each optimizer as its `step` begins, which may be before its closure runs.
    """

    def __init__(self, before_step: Callable[[Optimizer], None] | None = None) -> None:
        self._before_step = before_step
        self._optimizers: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []
        self._stepped = False
        self._global_step: int | None = None

    def start_batch(self, trainer: pl.Trainer) -> None:
        if trainer.optimizers != self._optimizers:
            self.close()
            self._optimizers = list(trainer.optimizers)
            for optimizer in filter(_runs_hooks, self._optimizers):
                self._handles.append(optimizer.register_step_pre_hook(self._before))
                self._handles.append(optimizer.register_step_post_hook(self._after))
        self._stepped = False
        all_hooked = len(self._handles) == 2 * len(self._optimizers)
        self._global_step = None if all_hooked else trainer.global_step

    def stepped(self, trainer: pl.Trainer) -> bool:
        """Whether an optimizer has stepped since `start_batch`."""
        return self._stepped or self._global_step not in (None, trainer.global_step)

    def end_batch(self, trainer: pl.Trainer) -> bool:
        """Whether the batch was a step. Each step is reported once."""
        stepped = self.stepped(trainer)
        self._stepped, self._global_step = False, None
        return stepped

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._optimizers, self._handles = [], []
        self._stepped, self._global_step = False, None

    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        if self._before_step:
            self._before_step(optimizer)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        # A GradScaler calls a fused optimizer even on an overflow, and leaves the skipping to its kernel.
        self._stepped = self._stepped or not getattr(optimizer, "found_inf", False)


def _runs_hooks(optimizer: Optimizer) -> bool:
    """Wrappers such as Lookahead skip `Optimizer.__init__`, which is what makes `step` run its hooks."""
    return hasattr(type(optimizer).step, "hooked") and hasattr(optimizer, "_optimizer_step_post_hooks")
