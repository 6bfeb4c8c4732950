"""Swapping weights under layers that act on `train()` and `eval()`, such as one that merges an adapter.

Both swaps happen in train mode. The way there and back rounds the frozen weights, so the swap out undoes what
the swap in did, and the training weights return bit for bit.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from lightning_kit.trainer.modes import Modes, reloading


class SwapModes:
    """What the changes of mode around one swap in did to a model."""

    def __init__(self, model: nn.Module, *, is_lasting: bool) -> None:
        """A lasting swap stays between runs, where the user may move the model or load other weights."""
        self._model = model
        self._is_lasting = is_lasting
        self._modes = Modes(model)

    @contextmanager
    def swapping_in(self) -> Iterator[None]:
        self._to_train = self._modes.unmerge()
        try:
            yield
        finally:
            self._back = self._modes.back()
        self._left = self._present_values() if self._is_lasting else None

    @contextmanager
    def swapping_out(self) -> Iterator[None]:
        if not self._can_be_undone():
            with reloading(self._model):
                yield
            return
        with self._modes.as_flagged() if self._is_lasting else nullcontext():
            now = Modes(self._model)
            now.to_train()
            self._back.undo()
            yield
            back = now.back()
            if all(self._modes.flags.get(layer, flag) == flag for layer, flag in now.flags.items()):
                back.undo_tensors()  # Not its attributes: it may have emptied a cache of the average's.
                self._back.undo_attributes()
                self._to_train.undo()

    def _can_be_undone(self) -> bool:
        if not self._modes.layers:
            return False
        return not self._is_lasting or self._left == self._present_values()

    def _present_values(self) -> list[Any]:
        return [*self._to_train.present_values(), *self._back.present_values()]
