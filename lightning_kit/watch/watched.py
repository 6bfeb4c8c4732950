"""What the collectors see of a watched fit, and what the watcher asks of each collector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_kit.trainer.scaling import LossScaling
from lightning_kit.watch.statistics import Summary, summarize
from lightning_kit.watch.watchlist import Watchlist

Kind = Literal["gradients", "parameters", "activations", "all"]
Parameters = Mapping[str, nn.Parameter]


@dataclass(frozen=True)
class WatchSettings:
    every: int
    kinds: tuple[Kind | None, ...]
    histograms: bool
    raises: bool
    sharded: bool


class WatchedFit:
    def __init__(self, trainer: pl.Trainer, watchlist: Watchlist, settings: WatchSettings) -> None:
        self.trainer = trainer
        self.watchlist = watchlist
        self.settings = settings
        self.backend = watchlist.backend(trainer.lightning_module)
        self.scaling = LossScaling(trainer, self.backend)
        self.collectors: dict[type[Collector], Collector] = {}
        self.is_due = False
        self.saw_gradients = False
        self._parameters: dict[str, nn.Parameter] | None = None

    def parameters(self) -> dict[str, nn.Parameter]:
        """The watched parameters, looked up once in a batch."""
        if self._parameters is None:
            if self.settings.sharded:
                self.backend.reshard(self.trainer.lightning_module)
            self._parameters = self.watchlist.parameters(self.trainer.lightning_module, self.backend)
        return self._parameters

    def parameters_in(self, *optimizers: Optimizer) -> dict[str, nn.Parameter]:
        watched = self.parameters()
        optimized = set(map(id, self.backend.parameters_of(*optimizers)))
        return {name: parameter for name, parameter in watched.items() if id(parameter) in optimized}

    def summarize(self, *groups: Mapping[str, Tensor]) -> list[dict[str, Summary]]:
        tensors = [tensor for group in groups for tensor in group.values()]
        summaries = iter(summarize(tensors, self.backend, histograms=self.settings.histograms))
        return [{name: next(summaries) for name in group} for group in groups]


class Collector:
    """Gathers one kind of number over a watched batch, in which each optimizer has its turn.

    A collector names the tensors that it wants summarized, so that all of them take one transfer.
    """

    kind = ""  # what the summaries are of: it names their histograms, and stands in messages

    def __init__(self, fit: WatchedFit) -> None:
        self.fit = fit
        self.summaries: dict[str, Summary] = {}

    def start_forward(self) -> None:
        """A batch of a watched step begins."""

    def end_forward(self) -> None:
        """The batch has run its modules, or has failed. This may come several times."""

    def wants_before_step(self, parameters: Parameters) -> Mapping[str, Tensor]:
        """`parameters` are those that an optimizer is about to update."""
        return {}

    def before_step(self, optimizer: Optimizer, parameters: Parameters, found: dict[str, Summary]) -> None:
        """Take the summaries. Of two optimizers that share a tensor, the first counts."""
        for name, summary in found.items():
            self.summaries.setdefault(name, summary)

    def after_step(self) -> None:
        """The batch's optimizers have stepped."""

    def scalars(self) -> dict[str, float]:
        raise NotImplementedError

    def clear(self) -> None:
        """The batch's numbers are sent, or not wanted."""
        self.summaries = {}

    def end_step(self) -> None:
        """No later batch adds to these gradients, whether or not an optimizer took them."""
