"""What forward passes on an average leave in its layers: an observer's range, a cache, a hidden state.

It belongs to the average, as it would in a deep copy. A layer counts only if a floating-point tensor of it
changed: nothing else can derive from weights.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import is_dense
from lightning_kit.core.internals import loaded_entries, registries
from lightning_kit.core.names import join, named_modules
from lightning_kit.core.nested import tensors_in
from lightning_kit.ema.accumulate import Average

LARGEST_BUFFER = 2**20  # In bytes. A larger one may be a frozen base, which no evaluation should copy.

_ABSENT = object()


def layers_of(average: Average) -> dict[str, nn.Module]:
    """The layers of the networks that are averaged. The module itself and its metrics are the user's."""
    networks = {name.partition(".")[0] for name in average.model_tensors()}
    return {
        name: layer
        for name, layer in named_modules(average.model)
        if name.partition(".")[0] in networks and not _is_metric(layer)
    }


def _is_metric(layer: nn.Module) -> bool:
    return hasattr(type(layer), "add_state")  # torchmetrics is not imported for this.


class SavedBuffers:
    """A layer's buffers that checkpoints hold and the average does not, before and after some passes."""

    def __init__(self, prefix: str, layer: nn.Module, averaged: set[int]) -> None:
        self._prefix, self._layer, self._averaged = prefix, layer, averaged
        self._before = self._copies()
        self._after: dict[str, Tensor] = {}

    def finish(self) -> None:
        self._after = self._copies() if self._before else {}

    @torch.inference_mode(False)
    def take_out(self) -> dict[str, Tensor]:
        """Put the earlier values back, and return the average's. A layer that a hook wrote since stays."""
        before, after = self._before, self._after
        if _shapes(before) != _shapes(after):  # A cache has grown, and plain attributes may describe it.
            return {}
        changed = [name for name in before if not before[name].equal(after[name].to(before[name]))]
        derived = {join(self._prefix, name): after[name] for name in changed if _has_floats(after[name])}
        now = self._copies() if derived else {}
        if _shapes(now) != _shapes(after) or not all(now[name].equal(after[name]) for name in now):
            return {}
        for name in changed:
            with torch.inference_mode():
                getattr(self._layer, name).copy_(before[name])
        return derived

    @torch.inference_mode(False)
    def _copies(self) -> dict[str, Tensor]:
        return {
            name: tensor.detach().clone()
            for name, tensor in loaded_entries(self._layer).items()
            if tensor is not None
            and is_dense(tensor)
            and not isinstance(tensor, nn.Parameter)
            and id(tensor) not in self._averaged
            and tensor.nbytes <= LARGEST_BUFFER
        }


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _has_floats(value: Any) -> bool:
    return any(each.is_floating_point() or each.is_complex() for each in tensors_in(value).values())


class Attributes:
    """A layer's plain attributes and unsaved buffers, before and after some passes."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._before = self._values()
        self._changed: dict[str, Any] = {}

    def finish(self) -> bool:
        """Return whether the passes have left a trace."""
        after = self._values()
        names = [name for name in after if after[name] is not self._before.get(name, _ABSENT)]
        self._changed = {name: after[name] for name in names if name != "training"}
        self._before = {name: self._before[name] for name in self._changed if name in self._before}
        return any(map(_has_floats, self._changed.values()))

    def undo(self) -> None:
        """All or none, as they may describe each other. A layer that somebody has written since stays."""
        now = self._values()
        if any(now.get(name, _ABSENT) is not value for name, value in self._changed.items()):
            return
        for name in self._changed:
            if name in self._before:
                setattr(self._layer, name, self._before[name])
            else:
                delattr(self._layer, name)

    def _values(self) -> dict[str, Any]:
        saved = loaded_entries(self._layer)
        unsaved = {name: each for name, each in registries(self._layer)[2].items() if name not in saved}
        return {**vars(self._layer), **unsaved}


class LeftAttributes:
    """The traces that wait for the next training batch, so that the hooks before it can still read them."""

    def __init__(self, module: nn.Module) -> None:
        self._layers: list[Attributes] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,)  # They are known by identity, which ends with this process.

    def add(self, layers: Iterable[Attributes]) -> None:
        self._layers += layers

    def undo(self) -> None:
        while self._layers:
            self._layers.pop().undo()
