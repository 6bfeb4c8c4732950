"""One fit under watch: which steps are read, and what is said about them."""

from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.shards import is_sharded, reshard
from lightning_kit.errors import LightningKitError
from lightning_kit.trainer.lightning import logger_step
from lightning_kit.trainer.ranks import from_each_rank, over_ranks
from lightning_kit.trainer.scaling import LossScaling
from lightning_kit.trainer.steps import StepCounter
from lightning_kit.watch.charts import send
from lightning_kit.watch.collectors import Reading, nonfinite_counts
from lightning_kit.watch.statistics import Summary, may_be_nonfinite, summarize
from lightning_kit.watch.watchlist import Watchlist


@dataclass(frozen=True)
class Plan:
    every: int
    gradients: bool
    parameters: bool
    histograms: bool
    raises: bool
    sharded: bool


class Watcher:
    """Follows the batches of one fit. Under sharding, or if it raises, every rank must have one."""

    def __init__(self, trainer: pl.Trainer, watchlist: Watchlist, plan: Plan) -> None:
        self._trainer, self._watchlist, self._plan = trainer, watchlist, plan
        self.scaling = LossScaling(trainer)
        # Batches since the last watched step that tried to step. The counter has those that succeeded.
        self._tries = logger_step(trainer) % plan.every
        self._counter = StepCounter(self._tries)
        # Optimizers that sat out the last watched step, as in a GAN. Each is read when it next steps.
        self._pending: list[Optimizer] = []
        self._read: list[Optimizer] = []
        self._reading = Reading()
        self._named: dict[str, nn.Parameter] | None = None
        self._due = self._tried = False
        self._said: set[str] = set()
        self._logged_frozen: set[str] = set()

    def start_batch(self) -> None:
        self._counter.start_batch(self._trainer)
        self._due = self._is_near() and self._counter.steps() + 1 >= self._plan.every

    def before_step(self, optimizer: Optimizer) -> None:
        self._tried = True
        wanted = (self._due or optimizer in self._pending) and optimizer not in self._read
        # Steps that a scaler skips never make one due, so a run that only overflows is screened too.
        overdue = self._is_near() and "nonfinite" not in self._said and not (wanted and self._plan.gradients)
        overflowed = (self._plan.raises or overdue) and self._screen(optimizer)
        if wanted and not overflowed:
            self._take(optimizer)
        self.scaling.forget_losses()

    def end_batch(self) -> None:
        if self._counter.end_batch(self._trainer) and not self._tried:
            self._say_once(
                "unseen",
                "WatchCallback cannot see an optimizer that steps behind Lightning's back. "
                "Step the ones that self.optimizers() returns, without use_pl_optimizer=False.",
            )
        self._tries += self._tried
        if self._due and not self._reading.nonfinite and self._counter.steps() < self._plan.every:
            self._forget()  # It was no step after all: a part that is not watched overflowed.
        if self._due and self._read:
            self._take_the_rest()
            self._pending = list(self._trainer.optimizers)
            self._tries = 0
            self._counter.restart()
        if self._read or self._reading.nonfinite:
            self._pending = [optimizer for optimizer in self._pending if optimizer not in self._read]
            self._send()
        self._tried, self._named = False, None

    def close(self) -> None:
        self._counter.close()

    def _is_near(self) -> bool:
        return self._tries + 1 >= self._plan.every

    def _parameters(self) -> dict[str, nn.Parameter]:
        if self._named is None:
            if self._plan.sharded:  # Optimizers hold the shards, not the gathered copies.
                reshard(self._trainer.lightning_module)
            self._named = self._watchlist.parameters(self._trainer.lightning_module)
        return self._named

    def _held_by(self, *optimizers: Optimizer) -> dict[str, nn.Parameter]:
        held = {id(parameter) for optimizer in optimizers for parameter in _parameters_of(optimizer)}
        return {name: parameter for name, parameter in self._parameters().items() if id(parameter) in held}

    def _take(self, optimizer: Optimizer) -> None:
        """Read an optimizer's gradients, and its parameters before it changes them."""
        held = self._held_by(optimizer)
        gradients = _gradients(held)
        updated = {name: held[name] for name in gradients} if self._plan.parameters else {}
        of_gradients, of_parameters = self._summarize(gradients if self._plan.gradients else {}, updated)
        broken = nonfinite_counts(of_gradients)
        if broken and self.scaling.explains_overflow():
            return
        if of_gradients and (scale := self.scaling.remaining_scale(optimizer)) != 1:
            of_gradients = {name: summary.divided(scale) for name, summary in of_gradients.items()}
        self._reading.add(of_gradients, of_parameters)
        self._reading.remember(updated)
        self._read.append(optimizer)
        self._warn_of_nonfinite("gradients", broken)
        # A training_step that returns None leaves no gradient at all, and means to.
        if any(parameter.grad is not None for parameter in _parameters_of(optimizer)):
            unused = [name for name, p in held.items() if p.requires_grad and p.grad is None]
            self._name_once(unused, "got no gradient", "Use them in the loss, or freeze them.")

    def _take_the_rest(self) -> None:
        """Read the parameters that this step left alone. A frozen base is read once, not at every step."""
        parameters, held = self._parameters(), self._held_by(*self._trainer.optimizers)
        if self._plan.parameters:
            settled = self._logged_frozen - self._watchlist.frozen_parts(parameters)
            rest = {
                name: parameter
                for name, parameter in parameters.items()
                if name not in self._reading.parameters and (parameter.requires_grad or name not in settled)
            }
            self._reading.add(*self._summarize({}, rest))
            self._logged_frozen = {name for name, p in parameters.items() if not p.requires_grad}
            self._warn_of_nonfinite("parameters", nonfinite_counts(self._reading.parameters))
        strays = [name for name, p in parameters.items() if p.requires_grad and name not in held]
        remedy = "Their gradients are not logged. Return them from configure_optimizers, or freeze them."
        self._name_once(strays, "were in none of the Trainer's optimizers", remedy)

    def _summarize(self, *groups: dict[str, Any]) -> list[dict[str, Summary]]:
        tensors = [tensor for group in groups for tensor in group.values()]
        summaries = iter(summarize(tensors, histograms=self._plan.histograms))
        return [{name: next(summaries) for name in group} for group in groups]

    def _screen(self, optimizer: Optimizer) -> bool:
        """Look for NaN and inf at the cost of one norm. Return whether a scaler's overflow explains them."""
        together = self._plan.raises or self._plan.sharded
        suspect = int(may_be_nonfinite(p.grad for p in _parameters_of(optimizer) if p.grad is not None))
        if together:
            suspect = over_ranks(self._trainer, suspect, "max")
        if not suspect:
            return False
        gradients = _gradients(self._held_by(optimizer))
        broken: dict[str, int] = {}
        for sharded in (True, False):  # Beside shards, a plain tensor would be read from rank zero alone.
            group = {name: tensor for name, tensor in gradients.items() if is_sharded(tensor) == sharded}
            broken |= nonfinite_counts(*self._summarize(group))
        ordinary = self.scaling.explains_overflow()
        if together:  # A network outside the module has other gradients on each rank, and so has the loss.
            findings = from_each_rank(self._trainer, (broken, ordinary))
            broken = {name: count for counts, _ in findings for name, count in counts.items()}
            ordinary = all(excuse for _, excuse in findings)
        if ordinary or not broken:
            return ordinary
        self._reading.nonfinite |= broken
        if self._plan.raises:
            self._send()
            raise LightningKitError(
                f"{self._describe('gradients', broken)} Training stopped before the optimizer used them. "
                "Trainer(detect_anomaly=True) finds the operation that makes a NaN."
            )
        self._warn_of_nonfinite("gradients", broken)
        return False

    def _send(self) -> None:
        scalars = self._reading.scalars(total=self._due)
        if scalars and self._trainer.is_global_zero:
            send(self._trainer.loggers, logger_step(self._trainer), scalars, self._reading.histograms())
        self._forget()

    def _forget(self) -> None:
        self._reading.clear()
        self._read.clear()

    def _describe(self, kind: str, counts: dict[str, int]) -> str:
        return f"NaN or inf at step {logger_step(self._trainer)}, in the {kind} of {first_names(counts)}."

    def _warn_of_nonfinite(self, kind: str, counts: dict[str, int]) -> None:
        if counts:
            advice = "The nonfinite/ keys count them. on_nonfinite='raise' stops at the first bad gradient."
            self._say_once("nonfinite", f"{self._describe(kind, counts)} {advice}")

    def _name_once(self, names: list[str], finding: str, remedy: str) -> None:
        if new := [name for name in names if f"parameter {name}" not in self._said]:
            self._said.update(f"parameter {name}" for name in new)
            step = logger_step(self._trainer)
            warn(f"Trainable parameters {finding} at step {step}: {first_names(new, 10)}. {remedy}")

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients(parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    return {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
