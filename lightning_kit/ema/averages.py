"""A module's named averages, and which set of weights it holds at the moment."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from lightning_kit.core.arguments import suggest
from lightning_kit.core.attached import ByValue, attached
from lightning_kit.core.content import is_rounded_from
from lightning_kit.core.internals import versions_preserved
from lightning_kit.core.messages import warn
from lightning_kit.core.names import named_tensors
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.fingerprint import Fingerprint, differs, fingerprint
from lightning_kit.ema.schedule import Progress
from lightning_kit.ema.swap import Swap
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import backend_of
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.modes import Modes, unmerged

TRAINING = "training"


class Averages:
    """The module holds the weights of the innermost open request, else its `default` weights.

    Between fits an average has a fingerprint: digests of the training weights that it belongs to.
    """

    is_comparing = False  # A validation's second pass is running, and all that it writes will be undone.

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_name: dict[str, Average] = {}
        self.swap = Swap()
        self._copies: dict[str, Average] = {}
        self.requests: list[str] = []
        self.default = TRAINING
        self.is_default_chosen = False  # by the user, and not merely left by a run
        self.fingerprints: dict[str, Fingerprint] = {}
        self.around_swaps: Callable[[], AbstractContextManager[None]] = nullcontext  # An evaluation sets it.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "fingerprints": ByValue(self.fingerprints)}

    def push(self, weights: str) -> None:
        """Call `drop_stale` first."""
        names = [TRAINING, *self.by_name]
        if weights not in names:
            raise ConfigError(
                f"This {type(self.model).__name__} has no weights called {weights!r}. "
                f"{suggest(weights, names)} "
                "An average belongs to the LightningModule that an EMACallback has run on. "
                "Fit or load first, and pass that module itself."
            )
        with uninterrupted():
            self.requests.append(weights)
            self._activate(weights)

    def unwind(self, depth: int) -> None:
        """Close all requests but the outermost `depth`."""
        with uninterrupted():
            del self.requests[depth:]
            self._activate(self.requests[-1] if self.requests else self.default)

    @contextmanager
    def using(self, weights: str) -> Iterator[None]:
        with self.around_swaps(), versions_preserved([*self.model.parameters(), *self.model.buffers()]):
            depth = len(self.requests)
            try:
                self.push(weights)
                yield
            finally:
                self.unwind(depth)

    @contextmanager
    def discarding_writes(self, name: str) -> Iterator[None]:
        """An average with no update yet is the training weights. In the block it is a copy of them."""
        average = self.by_name.get(name)
        if average is None or average.progress.num_updates or name in self._copies:
            yield
            return
        self._copies[name] = Average(self.model, average.schedule, average.selection)
        if average.selection.own_statistics and average.has_started:  # These are shared, and so kept.
            tensors, shadow = average.read()
            self._copies[name].reset(
                {k: shadow[k] for k, t in tensors.items() if average.selection.is_own(t)}
            )
        try:
            yield
        finally:
            del self._copies[name]
            self.unwind(len(self.requests))  # An outer request for this name had got the copy too.

    def refuse_training(self) -> None:
        if self.swap.average:
            self.swap.average.refuse_if_active()

    def set_default(self, weights: str, *, is_chosen: bool = False) -> None:
        """Make these the weights that the module holds when nothing asks for others."""
        self.drop_stale()
        with self.suspended():
            self.default = weights
            self.is_default_chosen = is_chosen

    def hold_training_weights(self) -> None:
        """A fit goes on from these, whatever an earlier run has left in the module."""
        if self.default != TRAINING:
            self.set_default(TRAINING)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The module holds its training weights inside the block, free to be loaded, moved or cast."""
        with self.around_swaps():
            self._activate(TRAINING)
            try:
                yield
            finally:
                self._activate(self.requests[-1] if self.requests else self.default)

    def _activate(self, weights: str) -> None:
        wanted = self.updated().get(weights) or self._copies.get(weights)
        if wanted is not self.swap.average:
            self.swap.restore()
            if wanted is not None:
                # Default weights are the user's to change, so the average must not share their memory.
                self.swap.apply(wanted, in_place=weights != self.default)

    def updated(self) -> dict[str, Average]:
        """Until its first update, an average is the training weights."""
        return {name: average for name, average in self.by_name.items() if average.progress.num_updates}

    @property
    def active(self) -> str:
        """The name of the weights that are in the module now."""
        return next((name for name, each in self.by_name.items() if each.is_active), TRAINING)

    def training_weights(self, average: Average) -> dict[str, Tensor]:
        """This rank's training weights for the tensors of an average, wherever they are now."""
        tensors = average.model_tensors()
        backup = self.swap.backup
        return {name: backup.get(name, average.backend.local(t).detach()) for name, t in tensors.items()}

    def record_fingerprint(self, name: str) -> None:
        average = self.by_name[name]
        if average.has_content:
            self.fingerprints[name] = self._fingerprint(average)

    def renew_fingerprints(self) -> None:
        """The training weights have changed, and the averages are still theirs."""
        for name in list(self.fingerprints):
            self.record_fingerprint(name)

    def _fingerprint(self, average: Average) -> Fingerprint:
        with unmerged(self.model):
            return self._of_parameters(self.training_weights(average).__getitem__, average)

    def _of_parameters(self, weight: Callable[[str], Tensor], average: Average) -> Fingerprint:
        # Parameters only: a stray forward pass in training mode moves the running statistics.
        names = [name for name, tensor in average.model_tensors().items() if isinstance(tensor, nn.Parameter)]
        return fingerprint(
            ((name, weight(name)) for name in names), with_samples=bool(Modes(self.model).layers)
        )

    def _was_overwritten(self, active: Average) -> bool:
        with unmerged(self.model):
            tensors, shadow = active.read()
            present = set(map(id, self.model.parameters()))
            if any(isinstance(each, nn.Parameter) and id(each) not in present for each in tensors.values()):
                return True
            parts = {name: active.backend.local(tensor).detach() for name, tensor in tensors.items()}
            edited = {name for name in parts if not is_rounded_from(parts[name], shadow[name])}
            if not any(isinstance(tensors[name], nn.Parameter) for name in edited):
                return False
            now = self._of_parameters(parts.__getitem__, active)
            as_placed = {**parts, **{name: shadow[name] for name in edited}}
            placed = self._of_parameters(lambda name: as_placed[name].to(parts[name].dtype), active)
        return differs(placed, now, self.model)

    def drop_stale(self) -> None:
        """Drop each average whose module has been given other weights since its fingerprint was taken."""
        if self.requests or not self.fingerprints:
            return  # The outermost request has looked already.
        active = self.swap.average
        if active and active.backend.on_any_rank(self._was_overwritten(active)):
            self.adopt_module()
        self._drop_changed(self.fingerprints)

    def adopt_module(self) -> None:
        """Somebody has written over the average in the module. What it holds are now the training weights."""
        self.swap.discard()
        self.default = TRAINING
        self.requests.clear()

    def _drop_changed(self, fingerprints: dict[str, Fingerprint]) -> None:
        for name, before in list(fingerprints.items()):
            now = self._fingerprint(self.by_name[name])
            if self.by_name[name].backend.on_any_rank(differs(before, now, self.model)):
                self.drop(name)
            else:
                fingerprints[name] = now  # A layer that was unfrozen since has just joined.

    def drop(self, name: str) -> None:
        average = self.by_name[name]
        if average.progress.num_updates:
            warn(
                f"The module was given other weights, so the average {name!r} is no longer theirs and was "
                "dropped. To bring an average along, pass averages=True to load_weights, or give the "
                "Trainer a ckpt_path=."
            )
        # In the middle of a fit, the average starts again within the same run.
        is_mid_fit = self.fingerprints.pop(name, None) is None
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
            self.default = TRAINING
            self._drop_changed(before)

    def clear(self) -> None:
        """Empty every average, for a module that is given other weights."""
        self._activate(TRAINING)
        self.fingerprints = {}
        for average in self.by_name.values():
            average.reset()

    def set_training_weights(self, weights: dict[str, Tensor]) -> None:
        """Write this rank's parts into the module, which must hold its training weights."""
        tensors = named_tensors(self.model)
        backend = backend_of(self.model)
        written = {name: tensor for name, tensor in tensors.items() if name in weights}
        for name, tensor in written.items():
            backend.write(tensor, weights[name])
        backend.publish(self.model, written.values())

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Whatever the block does to the weights, such as a cast, the averages are still theirs."""
        with self.suspended():
            with ExitStack() as stack:
                for average in self.by_name.values():
                    stack.enter_context(average.following())
                yield
            self.renew_fingerprints()


@contextmanager
def use_weights(module: nn.Module, weights: str) -> Iterator[None]:
    """Let the module hold one set of its weights inside a `with` block.

    Args:
        module: A module that was trained with an average, or loaded with `averages=True`.
        weights: "training", or the name of an average.

    It nests, and works in any hook and between runs. Around `trainer.test` it decides what is scored. A write
    to an averaged parameter inside the block changes that set. While the average has had no update yet, such
    a write is discarded. Do not backpropagate a graph from inside the block after it has ended.
    """
    averages = attached(module, Averages)
    averages.drop_stale()
    with averages.discarding_writes(weights), averages.using(weights):
        yield
