"""Making a file's entries and a module comparable, before the base is looked for in the module."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn

from lightning_kit.checkpoint.sections import AveragesSection
from lightning_kit.core.parallel_keys import parallel_parts, respelling
from lightning_kit.core.quantized import quantize_as_saved
from lightning_kit.core.state import State, renamed
from lightning_kit.frozen.base import BaseSection


def fit_together(
    module: nn.Module,
    state: State,
    base: BaseSection,
    parallel: Collection[str],
    averages: AveragesSection | None = None,
    device: torch.device | None = None,
) -> tuple[State, BaseSection, AveragesSection | None]:
    """Respell the keys for the module's DataParallel parts, and quantise what the file has quantised."""
    respell = respelling([*state, *base.tensors], parallel, parallel_parts(module))
    state, base = renamed(state, respell), base.model_copy(update={"tensors": renamed(base.tensors, respell)})
    quantize_as_saved(module, [*state, *base.tensors], device)
    return state, base, averages and with_keys(averages, respell)


def with_keys(averages: AveragesSection, rename: Callable[[str], str | None]) -> AveragesSection:
    """The section for a state dict whose keys were renamed. A tensor that has no key left is dropped."""
    names = renamed(averages.names, rename)
    keys = {name: key for key, name in names.items()}
    dropped = set(averages.names.values()) - keys.keys()
    weights = {
        which: {
            name: keys.get(name, entry) if isinstance(entry, str) else entry
            for name, entry in each.items()
            if name not in dropped
        }
        for which, each in averages.weights.items()
    }
    return averages.model_copy(update={"names": names, "weights": weights})


def beneath(prefix: str, key: str) -> str | None:
    # A submodule's own version stands under its name without the dot.
    return key[len(prefix) :] if f"{key}.".startswith(prefix) else None


def for_submodule(averages: AveragesSection, prefix: str) -> AveragesSection:
    """The section for a submodule. A tensor that is tied to one outside it is named by its key."""
    averages = with_keys(averages, partial(beneath, prefix))
    names = {name: key for key, name in reversed(averages.names.items())}

    def rename(name: str) -> str | None:
        return beneath(prefix, name) or names.get(name)

    weights = {which: renamed(each, rename) for which, each in averages.weights.items()}
    keys = {key: rename(name) for key, name in averages.names.items()}
    return averages.model_copy(update={"names": keys, "weights": weights})
