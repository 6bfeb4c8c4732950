"""Warnings of gradients that are missing from the log. Each is given once."""

from collections.abc import Collection
from weakref import WeakSet

from torch.optim import Optimizer

from lightning_kit.core.messages import first_names, warn
from lightning_kit.trainer.lightning import logger_step
from lightning_kit.watch.watched import Parameters, WatchedFit


class Omissions:
    def __init__(self, fit: WatchedFit) -> None:
        self._fit = fit
        self.undriven: WeakSet[Optimizer] = WeakSet()  # Those that step behind the Trainer's back.
        self._named: set[str] = set()
        self._warned_of_unseen = False

    def warn_of_unseen_step(self) -> None:
        if not self._warned_of_unseen:
            self._warned_of_unseen = True
            warn(
                "WatchCallback cannot see this run's gradients, so it neither logs nor checks them. It reads "
                "them in an optimizer's `step`. For one with a closure, use what self.optimizers() returns."
            )

    def warn_of_unused(self, parameters: Parameters, used: Collection[str]) -> None:
        self._name_others(parameters, used, "got no gradient", "Use them in the loss, or freeze them.")

    def warn_of_unoptimized(self) -> None:
        optimized = self._fit.parameters_in(*self._fit.trainer.optimizers, *self.undriven)
        finding = "were in none of the Trainer's optimizers"
        remedy = "Their gradients are not logged. Return them from configure_optimizers, or freeze them."
        self._name_others(self._fit.parameters(), optimized, finding, remedy)

    def _name_others(self, parameters: Parameters, fine: Collection[str], finding: str, remedy: str) -> None:
        trainable = (name for name, parameter in parameters.items() if parameter.requires_grad)
        if new := [name for name in trainable if name not in fine and name not in self._named]:
            self._named.update(new)
            step = logger_step(self._fit.trainer)
            warn(f"Trainable parameters {finding} at step {step}: {first_names(new, 10)}. {remedy}")
