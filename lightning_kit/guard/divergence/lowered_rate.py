"""A lower learning rate that no scheduler undoes: it stands in the groups only while an optimizer updates."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer

from lightning_kit.trainer.step_hooks import after_each_step, before_each_step


class LoweredRate:
    """Schedulers keep their rates in many ways, and some are code of the user's. None sees the factor."""

    def __init__(self, trainer: pl.Trainer, factor: float) -> None:
        self._trainer = trainer
        self._factor = factor
        self._scheduled: list[tuple[dict[str, Any], Any]] = []  # each lowered group, and its own rate
        self._hooks = ExitStack()
        self._hooks.enter_context(before_each_step(self._before_step))
        self._hooks.enter_context(after_each_step(self._after_step))

    def close(self) -> None:
        self._hooks.close()
        self._put_back()

    def _is_ours(self, optimizer: Optimizer) -> bool:
        """A wrapper's inner optimizer shares its groups."""
        ours = {id(group) for each in self._trainer.optimizers for group in each.param_groups}
        return not ours.isdisjoint(map(id, optimizer.param_groups))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_ours(optimizer):
            return None
        self._lower(optimizer)
        if kwargs.get("closure") is None:  # Lightning passes its closure by name.
            return None
        return args, {**kwargs, "closure": partial(self._run_closure, optimizer, kwargs["closure"])}

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self._put_back()

    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """It runs `training_step` and hooks, which may read the rate or set it."""
        self._put_back()
        result = closure()
        self._lower(optimizer)
        return result

    def _lower(self, optimizer: Optimizer) -> None:
        self._put_back()
        self._scheduled = [
            (each, each["lr"]) for each in optimizer.param_groups if each.get("lr") is not None
        ]
        for group, rate in self._scheduled:
            group["lr"] = rate * self._factor

    def _put_back(self) -> None:
        for group, rate in self._scheduled:
            group["lr"] = rate
        self._scheduled = []
