"""The entries of a state dict that are no weights, and so have no mean."""

import re

from torch import nn

from lightning_kit.core.internals import all_modules, loaded_entries, registries
from lightning_kit.core.names import clean_key, is_metric, join

# Normalisation's statistics, and the weights that a module's own EMA keeps in buffers.
_AVERAGED = re.compile(r"\brunning_(mean|var)$|(\b|_)ema(\b|_)")


def describe_buffers(module: nn.Module) -> list[str]:
    """The section: the floating-point state that is no weight, and that an EMA leaves alone as well."""
    found = {id(part): names for part in all_modules(module) if (names := _state_of(part))}
    parts = module.named_modules(remove_duplicate=False) if found else ()
    keys = (clean_key(join(prefix, name)) for prefix, part in parts for name in found.get(id(part), ()))
    return [key for key in keys if not _AVERAGED.search(key)]


def _state_of(part: nn.Module) -> list[str]:
    """Its saved buffers, and the saved state of a torchmetrics metric."""
    buffers = registries(part)[-1].items()
    floats = [n for n, b in buffers if b is not None and b.is_floating_point() and not _AVERAGED.search(n)]
    floats = [name for name in floats if name in loaded_entries(part)]
    metric = vars(part).get("_persistent") if is_metric(part) else None
    return [*floats, *filter(metric.get, metric)] if metric else floats
