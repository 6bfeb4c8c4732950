"""The plain attribute `weight` that torch's pruning, `weight_norm` and `spectral_norm` set before a forward.

It is in no state dict, so a swap would leave that of the other set. `ModelPruning` ranks by it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_kit.core.internals import all_modules, forward_pre_hooks, pruned_name


class CachedWeights:
    """Build it once an average is in the model, and call `restore` once the training weights are back."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._replaced: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}  # the earlier one, and ours
        for layer, name, hook in _caches(model):
            earlier = getattr(layer, name)
            self._replaced[layer, name] = earlier, _refresh(layer, name, hook)

    def restore(self) -> None:
        """Leave what the same calls would have left without a swap: only a forward pass refreshes it."""
        for layer, name, hook in _caches(self._model):
            earlier, ours = self._replaced.get((layer, name), (None, None))
            if getattr(layer, name) is ours:
                setattr(layer, name, earlier)
            else:
                _refresh(layer, name, hook)


def _caches(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for layer in all_modules(model):
        for hook in forward_pre_hooks(layer):
            if isinstance(hook, BasePruningMethod):
                yield layer, pruned_name(hook), hook
            elif isinstance(hook, WeightNorm | SpectralNorm):
                yield layer, hook.name, hook


def _refresh(layer: nn.Module, name: str, hook: Any) -> Any:
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(hook, SpectralNorm):  # In train mode, the hook itself would move u and v.
            setattr(layer, name, hook.compute_weight(layer, do_power_iteration=False))
        else:
            hook(layer, None)
    return getattr(layer, name)
