"""What forward passes on an average leave in its layers: an observer's range, a cache, a hidden state.

It belongs to the average, as it would in a deep copy. A layer counts only if a floating-point tensor of it
changed: nothing else can derive from weights.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_kit.core.attached import attached
from lightning_kit.core.content import is_dense
from lightning_kit.core.internals import loaded_entries, registries
from lightning_kit.core.names import is_metric, join, named_modules
from lightning_kit.core.nested import tensors_in
from lightning_kit.ema.accumulate import Average
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.selection import is_normalisation
from lightning_kit.trainer.module_state import LARGEST_BUFFER

_ABSENT = object()


def layers_of(average: Average) -> dict[str, nn.Module]:
    """The layers of the networks that are averaged. The module itself and its metrics are the user's."""
    networks = {name.partition(".")[0] for name in average.model_tensors()}
    return {
        name: layer
        for name, layer in named_modules(average.model)
        if name.partition(".")[0] in networks and not is_metric(layer)
    }


class DerivedBuffers:
    """Finds the saved buffers that an evaluation's forward passes write, of those that are not averaged."""

    def __init__(self, average: Average) -> None:
        averaged = set(map(id, average.model_tensors().values()))
        layers = (_Buffers(name, layer, averaged) for name, layer in layers_of(average).items())
        self._layers = {each.layer: each for each in layers if each.training}
        self._averages = attached(average.model, Averages)
        self._hook: RemovableHandle | None = None

    def start_steps(self) -> None:
        for each in self._layers.values():
            each.start_steps()

    def end_steps(self) -> None:
        for each in self._layers.values():
            each.end_steps()
        if any(each.derived for each in self._layers.values()):
            # A hook may run these layers once more. torch's global hook leaves nothing in a copy of them.
            self._hook = nn.modules.module.register_module_forward_hook(self._after_forward)

    def _after_forward(self, layer: nn.Module, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or self._averages.is_comparing) and layer in self._layers:
            for part in self._layers.keys() & set(layer.modules()):
                self._layers[part].note_forward()

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def take_out(self) -> dict[str, Tensor]:
        """Give training its own values back, and return the average's."""
        return {name: value for each in self._layers.values() for name, value in each.take_out().items()}


class _Buffers:
    """Those of one layer."""

    def __init__(self, prefix: str, layer: nn.Module, averaged: set[int]) -> None:
        self.layer = layer
        self._prefix = prefix
        self._averaged = averaged
        self.training = self._copies()
        self.derived: dict[str, Tensor] = {}  # as the latest forward pass left them
        self._before_steps = self.training

    def start_steps(self) -> None:
        self._before_steps = self._copies()

    def end_steps(self) -> None:
        now = self._copies()
        if _derived(self._before_steps, now):
            self.derived = _derived(self.training, now)  # A hook may have run the layer before the steps.

    def note_forward(self) -> None:
        if self.derived:
            self.derived = _derived(self.training, self._copies())

    def take_out(self) -> dict[str, Tensor]:
        is_statistics = is_normalisation(self.layer)  # Whoever writes these does it by forward passes.
        now = self._copies() if is_statistics or self.derived else {}
        derived = _derived(self.training, now) if is_statistics else self.derived
        if not derived or _shapes(now) != _shapes(self.training):
            return {}
        if not all(now[name].equal(value) for name, value in derived.items()):
            return {}  # A hook has written them since, as to reset a state.
        with torch.inference_mode():
            for name in derived:
                getattr(self.layer, name).copy_(self.training[name])
        return {join(self._prefix, name): value for name, value in derived.items()}

    @torch.inference_mode(False)
    def _copies(self) -> dict[str, Tensor]:
        return {
            name: tensor.detach().clone()
            for name, tensor in loaded_entries(self.layer).items()
            if tensor is not None
            and is_dense(tensor)
            and not isinstance(tensor, nn.Parameter)
            and id(tensor) not in self._averaged
            and tensor.nbytes <= LARGEST_BUFFER
        }


def _derived(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, Tensor]:
    if _shapes(before) != _shapes(after):  # A cache has grown, and plain attributes may describe it.
        return {}
    changed = {name: each for name, each in after.items() if not each.equal(before[name].to(each))}
    return changed if _has_floats(changed) else {}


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
