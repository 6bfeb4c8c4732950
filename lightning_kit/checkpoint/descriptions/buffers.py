"""The entries of a state dict that are no weights, and so have no mean."""

import re

from torch import nn

from lightning_kit.core.internals import all_modules, loaded_entries, registries
from lightning_kit.core.names import clean_key, is_metric, join

# Normalisation's statistics, and the weights that a module's own EMA keeps in buffers.
_AVERAGED = re.compile(r"\brunning_(mean|var)$|(\b|_)ema(\b|_)")


def describe_buffers(module: nn.Module) -> list[str]:
    """The section: the floating-point state that is no weight, and that an EMA leaves alone as well."""
    names_by_layer = {id(layer): _state_of(layer) for layer in all_modules(module)}
    if not any(names_by_layer.values()):
        return []
    keys = [
        clean_key(join(prefix, name))
        for prefix, layer in module.named_modules(remove_duplicate=False)
        for name in names_by_layer.get(id(layer), ())
    ]
    return [key for key in keys if not _AVERAGED.search(key)]


def _state_of(layer: nn.Module) -> list[str]:
    """Its saved floating-point buffers, and the saved state of a torchmetrics metric."""
    buffers = dict(registries(layer)[-1].items())  # A scripted layer has no dict.
    saved = loaded_entries(layer) if buffers else {}
    names = [name for name in buffers if name in saved and buffers[name].is_floating_point()]
    if is_metric(layer):
        names += [name for name, is_saved in vars(layer).get("_persistent", {}).items() if is_saved]
    return names
