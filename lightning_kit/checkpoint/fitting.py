"""Making a file's entries and a module comparable, before the base is looked for in the module."""

from collections.abc import Collection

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
    if averages:
        weights = {
            which: {name: respell(entry) if isinstance(entry, str) else entry for name, entry in each.items()}
            for which, each in averages.weights.items()
        }
        averages = averages.model_copy(update={"names": renamed(averages.names, respell), "weights": weights})
    quantize_as_saved(module, [*state, *base.tensors], device)
    return state, base, averages
