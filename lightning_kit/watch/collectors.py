"""One collector for each kind of number. A new statistic is such a class, and an entry in `COLLECTORS`."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_kit.trainer.backends import Backend
from lightning_kit.watch.statistics import Summary, summarize
from lightning_kit.watch.watched import Collector, Parameters, WatchedFit


class GradientNorms(Collector):
    kind = "gradients"
    _last_read: Collection[str] = ()

    def wants_before_step(self, parameters: Parameters) -> Mapping[str, Tensor]:
        return gradients_of(parameters, self.fit.backend)

    def before_step(self, optimizer: Optimizer, parameters: Parameters, found: dict[str, Summary]) -> None:
        self._last_read = {name for name in found if name not in self.summaries}
        super().before_step(optimizer, parameters, self._unscaled(found, optimizer))

    def read_again(self, optimizer: Optimizer, parameters: Parameters) -> None:
        """The optimizer that was read last has changed the gradients of these parameters."""
        own = {name: each for name, each in parameters.items() if name in self._last_read}
        (found,) = self.fit.summarize(self.wants_before_step(own))
        self.summaries |= self._unscaled(found, optimizer)

    def _unscaled(self, found: dict[str, Summary], optimizer: Optimizer) -> dict[str, Summary]:
        scale = self.fit.scaling.remaining_scale(optimizer) if found else 1
        return found if scale == 1 else {name: summary.divided(scale) for name, summary in found.items()}

    def scalars(self) -> dict[str, float]:
        norms = {f"grad_norm/{name}": summary.norm for name, summary in self.summaries.items()}
        if norms and self.fit.is_due:  # A late optimizer's row has only its share.
            norms["grad_norm/total"] = math.sqrt(sum(norm * norm for norm in norms.values()))
        return norms


class ParameterNorms(Collector):
    kind = "parameters"
    _logged_frozen: frozenset[str] = frozenset()

    def wants_before_step(self, parameters: Parameters) -> Mapping[str, Tensor]:
        return parameters

    def after_step(self) -> None:
        """Read the parameters that this step left alone. A frozen base is read once, not at every step."""
        parameters = self.fit.parameters()
        settled = self._logged_frozen - self.fit.watchlist.frozen_selections(parameters)
        rest = {
            name: parameter
            for name, parameter in parameters.items()
            if name not in self.summaries and (parameter.requires_grad or name not in settled)
        }
        self.summaries = {**self.fit.summarize(rest)[0], **self.summaries}
        self._logged_frozen = frozenset(name for name, p in parameters.items() if not p.requires_grad)

    def scalars(self) -> dict[str, float]:
        return {f"param_norm/{name}": summary.norm for name, summary in self.summaries.items()}


class UpdateRatios(Collector):
    """|after - before| / |before|, for which it needs `ParameterNorms` beside it."""

    def __init__(self, fit: WatchedFit) -> None:
        super().__init__(fit)
        self._before: dict[str, tuple[Tensor, Tensor]] = {}  # each parameter, and a copy of this rank's part

    def before_step(self, optimizer: Optimizer, parameters: Parameters, found: dict[str, Summary]) -> None:
        if new := {name: parameter for name, parameter in parameters.items() if name not in self._before}:
            parts = list(map(self.fit.backend.master, new.values()))
            copies = list(map(torch.empty_like, parts))
            with torch.no_grad():
                torch._foreach_copy_(copies, parts)
            self._before |= zip(new, zip(new.values(), copies, strict=True), strict=True)

    def scalars(self) -> dict[str, float]:
        """This uses up the copies."""
        if not self._before:
            return {}
        backend = self.fit.backend
        parameters, copies = zip(*self._before.values(), strict=True)
        with torch.no_grad():
            torch._foreach_sub_(copies, list(map(backend.master, parameters)))
        updates = summarize(list(map(backend.as_dtensor, copies, parameters)), backend, histograms=False)
        sizes = self.fit.collectors[ParameterNorms].summaries
        return {
            f"update_ratio/{name}": update.norm / sizes[name].norm
            for name, update in zip(self._before, updates, strict=True)
            if sizes[name].norm  # Weights that start at zero have no ratio yet.
        }

    def clear(self) -> None:
        self._before = {}


def gradients_of(parameters: Parameters, backend: Backend) -> dict[str, Tensor]:
    gradients = {name: backend.gradient(parameter) for name, parameter in parameters.items()}
    return {name: each for name, each in gradients.items() if each is not None}


def nonfinite_counts(summaries: Mapping[str, Summary]) -> dict[str, int]:
    return {name: summary.nonfinite for name, summary in summaries.items() if summary.nonfinite}
