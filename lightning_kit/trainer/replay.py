"""Giving several passes of a validation the same random numbers, and checking that they get the same data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Generator, Tensor

from lightning_kit.core.loaders import digest_of_batch, generators_of
from lightning_kit.core.nested import leaves
from lightning_kit.core.rng import get_rng_state, set_rng_state
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.ranks import over_ranks
from lightning_kit.trainer.wrapping import Original, around, innermost, wrapping

if TYPE_CHECKING:
    import pytorch_lightning as pl

# Those in which the callbacks come before the module, up to the last in which it can log.
HOOKS = tuple(
    f"on_validation_{name}" for name in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end")
)
OTHER_BATCHES = (
    "gave other batches when it was read again. It can be read only once, or has random numbers of its own, "
    "as persistent workers do. Pass one that gives the same batches each time"
)


class Replay:
    """The first pass is only watched. Each later one is set to its random numbers wherever it may stray.

    One seed at the start would not do: callbacks draw too, and other weights may draw more or fewer numbers.
    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._states: list[dict[str, Any]] = []
        self._position = 0
        self._generators: dict[Generator, Tensor] = {}
        self._first_batches: list[str] | None = None
        self._batches: list[str] = []

    @contextmanager
    def following(self, loop: Any) -> Iterator[None]:
        """The block runs one pass of this evaluation loop."""
        self._position = 0
        self._batches = []
        if self._first_batches is None:
            self._first_batches = self._batches
        last_callback = private(self._trainer, "callbacks")[-1:]
        with ExitStack() as stack:
            owner, name = innermost(loop, "reset")  # ExactResume seeds the loaders around it.
            stack.enter_context(wrapping([owner], name, around(self._open_loaders)))
            stack.enter_context(wrapping([loop], "_evaluation_step", self._run_batch))
            for hook in HOOKS:
                stack.enter_context(wrapping(last_callback, hook, around(self._run_callback)))
            yield

    def saw_the_same_batches(self) -> bool:
        """Whether the latest pass did on every rank. All must ask."""
        return bool(over_ranks(self._trainer, int(self._batches == self._first_batches), "min"))

    def _open_loaders(self, original: Original) -> None:
        loaders = [loader for _, loader in leaves(self._trainer.val_dataloaders)]
        for generator in generators_of(*loaders):
            generator.set_state(self._generators.setdefault(generator, generator.get_state()))
        self._meet()
        original()

    def _run_batch(self, original: Original, batch: Any, *args: Any, **kwargs: Any) -> None:
        self._batches.append(digest_of_batch(batch))
        original(batch, *args, **kwargs)
        self._meet()

    def _run_callback(self, original: Original) -> None:
        original()
        self._meet()

    def _meet(self) -> None:
        device = self._trainer.strategy.root_device
        if self._position < len(self._states):
            set_rng_state(self._states[self._position], device)
        else:
            # Most generators stand still, and their states are then kept once.
            previous = self._states[-1] if self._states else {}
            now = get_rng_state(device)
            self._states.append({k: previous[k] if previous.get(k) == now[k] else now[k] for k in now})
        self._position += 1
