"""A module's named averages, and which set of weights it holds at the moment."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_kit.core.arguments import suggest
from lightning_kit.core.attached import attached
from lightning_kit.core.content import digest
from lightning_kit.core.internals import versions_preserved
from lightning_kit.core.log import warn
from lightning_kit.core.names import named_tensors
from lightning_kit.core.shards import local
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.schedule import Progress
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.interrupts import uninterrupted

TRAINING = "training"


class Averages:
    """The module holds the weights of the innermost open request, else its `resting` weights.

    Between fits an average is sealed with digests of the training weights that it belongs to.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_name: dict[str, Average] = {}
        self.requests: list[str] = []
        self.resting = TRAINING
        self.seals: dict[str, dict[str, str]] = {}

    def push(self, weights: str) -> None:
        if weights not in (names := [TRAINING, *self.by_name]):
            raise ConfigError(
                f"This {type(self.model).__name__} has no weights called {weights!r}. "
                f"{suggest(weights, names)} "
                "An average belongs to the LightningModule that an EMACallback has run on."
            )
        self.drop_stale()
        with uninterrupted():
            self.requests.append(weights)
            self._hold(weights)

    def unwind(self, depth: int) -> None:
        """Close all requests but the outermost `depth`."""
        with uninterrupted():
            del self.requests[depth:]
            self._hold(self.requests[-1] if self.requests else self.resting)

    def rest_on(self, weights: str) -> None:
        """Make these the weights that the module holds when nothing asks for others."""
        self.drop_stale()
        with self.suspended():
            self.resting = weights

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The module holds its training weights inside the block, free to be loaded, moved or cast."""
        self._hold(TRAINING)
        try:
            yield
        finally:
            self._hold(self.requests[-1] if self.requests else self.resting)

    def _hold(self, weights: str) -> None:
        wanted, applied = self.updated().get(weights), self._applied()
        if applied is not None and applied is not wanted:
            applied.restore()
        if wanted is not None and applied is not wanted:
            # Resting weights are the user's to change, so the average must not live in their memory.
            wanted.apply(lend=weights != self.resting)

    def updated(self) -> dict[str, Average]:
        """Until its first update, an average is the training weights."""
        return {name: average for name, average in self.by_name.items() if average.progress.num_updates}

    def _applied(self) -> Average | None:
        return self.by_name.get(self.held)

    @property
    def held(self) -> str:
        """The name of the weights that are in the module now."""
        return next((name for name, each in self.by_name.items() if each.parked is not None), TRAINING)

    def training_weights(self, average: Average) -> dict[str, Tensor]:
        """This rank's training weights for the tensors of an average, wherever they are now."""
        parked = (applied.parked if (applied := self._applied()) else None) or {}
        return {name: parked.get(name, local(tensor).detach()) for name, tensor in average.live().items()}

    def seal(self, name: str) -> None:
        if (average := self.by_name[name]).has_content:
            self.seals[name] = self._fingerprint(average)

    def _fingerprint(self, average: Average) -> dict[str, str]:
        # Parameters only: a stray forward pass in training mode moves the running statistics.
        live, weights = average.live(), self.training_weights(average)
        parameters = {name: weights[name] for name in live if isinstance(live[name], nn.Parameter)}
        # In one dtype, so that a cast which changes no value changes no digest.
        return {name: digest(t if t.is_complex() else t.float()) for name, t in parameters.items()}

    def drop_stale(self) -> None:
        """Drop each sealed average whose module has been given other weights since."""
        if self.requests or not self.seals:
            return  # The outermost request has looked already.
        if (applied := self._applied()) and _was_overwritten(applied):
            applied.parked, self.resting = None, TRAINING
        self._drop_changed(self.seals)

    def _drop_changed(self, fingerprints: dict[str, dict[str, str]]) -> None:
        for name, before in list(fingerprints.items()):
            now = self._fingerprint(self.by_name[name])
            renamed = set(now.values())
            if any(now[key] != was if key in now else was not in renamed for key, was in before.items()):
                self.drop(name)

    def drop(self, name: str) -> None:
        average = self.by_name[name]
        if average.progress.num_updates:
            warn(
                f"The module was given other weights, so the average {name!r} is no longer theirs and was "
                "dropped. To bring an average along, give the Trainer a ckpt_path= instead."
            )
        # In the middle of a fit, the average starts again within the same run.
        is_mid_fit = self.seals.pop(name, None) is None
        progress = Progress(average.progress.steps, run=average.progress.run) if is_mid_fit else None
        with self.suspended():
            average.reset(progress=progress)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """The block loads weights, which the module keeps. Averages of other weights are dropped."""
        self.drop_stale()
        with self.suspended():
            before = {
                name: self._fingerprint(each) for name, each in self.by_name.items() if each.has_content
            }
            yield
            self.resting = TRAINING
            self._drop_changed(before)

    def clear(self) -> None:
        """Empty every average, for a module that is given other weights."""
        self._hold(TRAINING)
        self.seals = {}
        for average in self.by_name.values():
            average.reset()

    @torch.no_grad()
    def set_training_weights(self, weights: dict[str, Tensor]) -> None:
        """Write this rank's parts into the module, which must hold its training weights."""
        tensors = named_tensors(self.model)
        for name in weights.keys() & tensors.keys():
            local(tensors[name]).copy_(weights[name])

    @contextmanager
    def carried_over(self) -> Iterator[None]:
        """Whatever the block does to the weights, such as a cast, the averages are still theirs."""
        with self.suspended():
            yield
            for name in list(self.seals):
                self.seal(name)


def _was_overwritten(applied: Average) -> bool:
    shadow, present = applied.shadow, {id(tensor) for tensor in applied.model.parameters()}
    return any(
        id(tensor) not in present or digest(local(tensor)) != digest(shadow[name].to(tensor.dtype))
        for name, tensor in applied.live().items()
        if isinstance(tensor, nn.Parameter)
    )


@contextmanager
def use_weights(module: nn.Module, weights: str) -> Iterator[None]:
    """Inside the block the module holds these weights: "training", or the name of an average.

    It nests, and works in any hook and between runs. Around `trainer.test` it decides what is scored.
    """
    averages = attached(module, Averages)
    with versions_preserved([*averages.model.parameters(), *averages.model.buffers()]):
        depth = len(averages.requests)
        try:
            averages.push(weights)
            yield
        finally:
            averages.unwind(depth)
