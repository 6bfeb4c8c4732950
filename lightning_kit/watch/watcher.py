"""One fit under watch: which steps are read, and when the collectors' numbers are sent."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

import pytorch_lightning as pl
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.errors import LightningKitError
from lightning_kit.trainer.lightning import among, logger_step, private
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.steps import StepCounter
from lightning_kit.trainer.wrapping import wrapping
from lightning_kit.watch.activations import Activations
from lightning_kit.watch.charts import send
from lightning_kit.watch.collectors import GradientNorms, ParameterNorms, UpdateRatios, nonfinite_counts
from lightning_kit.watch.handover import Handover
from lightning_kit.watch.nonfinite import NonfiniteCounts
from lightning_kit.watch.omissions import Omissions
from lightning_kit.watch.plots.history import order_key
from lightning_kit.watch.watched import Collector, Kind, WatchedFit, WatchSettings
from lightning_kit.watch.watchlist import Watchlist

COLLECTORS: dict[Kind | None, tuple[type[Collector], ...]] = {
    "activations": (Activations,),
    "gradients": (GradientNorms,),
    "parameters": (ParameterNorms, UpdateRatios),
    "all": (GradientNorms, ParameterNorms, UpdateRatios),
    None: (),
}


@dataclass
class _Batch:
    """What has happened in the present batch."""

    ran_backward: bool = False
    tried_a_step: bool = False
    announced: set[int] = field(default_factory=set)  # the parameters of the optimizers that Lightning showed
    read: list[Optimizer] = field(default_factory=list)


class Watcher(WatchedFit):
    """Follows the batches of one fit. Under sharding, or if it raises, every rank must have one."""

    def __init__(self, trainer: pl.Trainer, watchlist: Watchlist, settings: WatchSettings) -> None:
        super().__init__(trainer, watchlist, settings)
        self.nonfinite = NonfiniteCounts(self)
        self.collectors = {each: each(self) for kind in settings.kinds for each in COLLECTORS[kind]}
        self.collectors[NonfiniteCounts] = self.nonfinite
        # Batches since the last watched step that tried to step. The counter has those that succeeded.
        self._tries = logger_step(trainer) % settings.every
        self._counter = StepCounter(self._tries, self._before_any_step, self._after_any_step)
        self._handover = Handover(self)
        self._wrappers = ExitStack()
        if GradientNorms in self.collectors and any(map(self._handover.may_happen_in, trainer.optimizers)):
            private(trainer.precision_plugin, "_after_closure")  # Refuses if it is gone.
            clipping = wrapping([trainer.precision_plugin], "_after_closure", self._handover.around_clipping)
            self._wrappers.enter_context(clipping)
        # Optimizers that sat out the last watched step, as in a GAN. Each is read when it next steps.
        self._late: list[Optimizer] = []
        self._batch = _Batch()
        self._omissions = Omissions(self)
        self._ordered: set[str] = set()  # The names whose place in the model has been logged.

    def start_batch(self) -> None:
        self._counter.start_batch(self.trainer)
        self.is_due = self._may_be_due() and self._counter.steps() + 1 >= self.settings.every
        if self.is_due:
            for collector in self.collectors.values():
                collector.start_forward()

    def end_forward(self) -> None:
        for collector in self.collectors.values():
            collector.end_forward()

    def before_backward(self, loss: Tensor) -> None:
        if self.trainer.lightning_module.automatic_optimization:
            self.end_forward()
        self._batch.ran_backward = True
        self.scaling.note_loss(loss)

    def before_step(self, optimizer: Optimizer) -> None:
        """Lightning's hook."""
        if self.backend.is_accumulating:
            return
        if self._may_read():
            self._batch.announced.update(map(id, self.backend.parameters_of(optimizer)))
        self._read_optimizer(optimizer)

    def _before_any_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """torch's hook, which also sees an optimizer inside another, and one that steps in backward."""
        if has_closure:  # Its gradients are still to come.
            return
        self._omissions.undriven.add(optimizer)
        if self._handover.has_changed_before(optimizer):
            self._read_gradients_again(optimizer)
        if not (self._may_read() and self._was_announced(optimizer)):
            self._read_optimizer(optimizer)

    def _was_announced(self, optimizer: Optimizer) -> bool:
        return self._batch.announced.issuperset(map(id, self.backend.parameters_of(optimizer)))

    def _after_any_step(self, optimizer: Optimizer) -> None:
        if self._handover.has_changed_after(optimizer):
            self._read_gradients_again(optimizer)

    def _read_gradients_again(self, optimizer: Optimizer) -> None:
        norms = cast(GradientNorms, self.collectors[GradientNorms])
        norms.read_again(self._handover.optimizer or optimizer, self.parameters_in(optimizer))

    def _read_optimizer(self, optimizer: Optimizer) -> None:
        self._batch.tried_a_step = True
        if self._may_read() and not self.saw_gradients:
            self.saw_gradients = self._has_gradients(optimizer)
        wanted = (self.is_due or optimizer in self._late) and optimizer not in self._batch.read
        reads_gradients = wanted and GradientNorms in self.collectors
        # Steps that a scaler skips never make one due, so a run that only overflows is screened too.
        overdue = self._may_be_due() and not (self.nonfinite.has_warned or reads_gradients)
        overflowed = (self.settings.raises or overdue) and self._screen(optimizer)
        if wanted and not overflowed:
            self._collect(optimizer)
        self.scaling.forget_losses()

    def end_batch(self) -> None:
        self.end_forward()
        self._handover.end()
        missed_gradients = self._may_read() and self._batch.ran_backward and not self.saw_gradients
        is_unseen = missed_gradients or not self._batch.tried_a_step
        is_skipped = self._counter.is_skipping
        if is_skipped:
            self.scaling.forget_losses()
        stepped = self._counter.end_batch(self.trainer)
        if stepped and is_unseen:
            self._omissions.warn_of_unseen_step()
        if self._batch.tried_a_step:
            self._tries += 1
        if self.is_due and self._counter.steps() < self.settings.every and not self.nonfinite.counts():
            self._clear()  # It was no step after all: a part that is not watched overflowed.
        if self.is_due and self._batch.read:
            self._finish_step()
        if self._batch.read or self.nonfinite.screened:
            self._late = [optimizer for optimizer in self._late if optimizer not in self._batch.read]
            self._send()
        if stepped or self._batch.tried_a_step or is_skipped:
            for collector in self.collectors.values():
                collector.end_step()
        self._batch = _Batch()
        self.saw_gradients = False
        self._parameters = None

    def close(self) -> None:
        self.end_forward()
        self._counter.close()
        self._wrappers.close()

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        return any(map(self.backend.has_gradient, self.backend.parameters_of(optimizer)))

    def _is_overflow(self) -> bool:
        """Each rank has its own loss, and those that read together must agree."""
        is_excused = self.scaling.explains_overflow()
        return bool(over_ranks(self.trainer, int(is_excused), "min")) if self.settings.sharded else is_excused

    def _may_be_due(self) -> bool:
        """Known without a wait for the device, which alone knows the steps that a scaler skipped."""
        return self._tries + 1 >= self.settings.every

    def _may_read(self) -> bool:
        return self.settings.raises or self._may_be_due() or bool(self._late)

    def _screen(self, optimizer: Optimizer) -> bool:
        overflowed = self.nonfinite.screen(optimizer)
        broken = self.nonfinite.screened
        if broken and self.settings.raises:
            self._send()
            raise LightningKitError(
                f"{self.nonfinite.describe('gradients', broken)} Training stopped before the optimizer used "
                "them. Trainer(detect_anomaly=True) finds the operation that makes a NaN."
            )
        self.nonfinite.warn_of("gradients", broken)
        return overflowed

    def _collect(self, optimizer: Optimizer) -> None:
        parameters = self.parameters_in(optimizer)
        updated = {name: each for name, each in parameters.items() if self.backend.has_gradient(each)}
        wanted = (each.wants_before_step(updated) for each in self.collectors.values())
        found = dict(zip(self.collectors, self.summarize(*wanted), strict=True))
        broken = nonfinite_counts(found.get(GradientNorms, {}))
        if broken and self._is_overflow():
            return
        for kind, collector in self.collectors.items():
            collector.before_step(optimizer, updated, found[kind])
        self._batch.read.append(optimizer)
        if GradientNorms in self.collectors:
            self._handover.begin(optimizer)
        self.nonfinite.warn_of("gradients", broken)
        # A training_step that returns None leaves no gradient at all, and means to.
        if self._has_gradients(optimizer):
            stepped = self.parameters_in(*self._batch.read[:-1])  # Their gradients may be cleared.
            self._omissions.warn_of_unused(parameters, updated.keys() | stepped.keys())

    def _finish_step(self) -> None:
        for collector in self.collectors.values():
            collector.after_step()
        if norms := self.collectors.get(ParameterNorms):
            self.nonfinite.warn_of(norms.kind, nonfinite_counts(norms.summaries))
        self._omissions.warn_of_unoptimized()
        self._late = list(self.trainer.optimizers)
        self._tries = 0
        self._counter.restart()

    def _send(self) -> None:
        collectors = self.collectors.values()
        scalars = {key: value for each in collectors for key, value in each.scalars().items()}
        if scalars and self.trainer.is_global_zero:
            histograms = {
                f"{each.kind}/{name}": summary
                for each in collectors
                for name, summary in each.summaries.items()
                if summary.counts
            }
            send(self.trainer.loggers, logger_step(self.trainer), scalars, histograms, self._order(scalars))
        self._clear()

    def _order(self, scalars: dict[str, float]) -> list[str]:
        """Keys for the places of new names. Every trainable parameter has one, with a gradient or not."""
        if not among(self.trainer.loggers, "CSVLogger"):
            return []
        names = {key.partition("/")[2] for key in scalars if key.startswith("activation_rms/")}
        names |= {name for name, parameter in self.parameters().items() if parameter.requires_grad}
        new = names - self._ordered
        self._ordered |= new
        everything = self.watchlist.names(self.trainer.lightning_module) if new else []
        return [order_key(index, name) for index, name in enumerate(everything) if name in new]

    def _clear(self) -> None:
        for collector in self.collectors.values():
            collector.clear()
        self._batch.read.clear()
