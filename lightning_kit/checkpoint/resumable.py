"""The files from which a fit must not go on."""

from collections.abc import Collection

from torch import nn

from lightning_kit.checkpoint.nonfinite import describe_mark
from lightning_kit.checkpoint.sections import NonfiniteSection, Sections
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import is_metric, named_modules, named_parameters
from lightning_kit.errors import CheckpointError, ConfigError


def refuse_forgotten_averages(sections: Sections, kept: Collection[str], path: str) -> None:
    """The run's next checkpoint, which often replaces this one, would lack them."""
    progress = sections.averages.progress if sections.averages else {}
    if forgotten := [name for name, each in progress.items() if each.num_updates and name not in kept]:
        raise ConfigError(
            f"{path} holds the average {first_names(forgotten)}, which no callback of this Trainer keeps, so "
            "the fit would lose it. Add the EMACallback or PostHocEMACallback that the run had. To drop the "
            "averages on purpose, resume from the file that "
            "export_weights(path, out, weights='training', format='lightning') writes."
        )


def refuse_nonfinite(mark: NonfiniteSection, path: str, last_finite: str | None, module: nn.Module) -> None:
    """A score that the module or a metric keeps beside the weights may be NaN in a healthy run."""
    bookkeepers = {name for name, part in named_modules(module) if not name or is_metric(part)}
    weights = dict(named_parameters(module))
    keys = {key for each in mark.tensors.values() for key in each}
    if all(key.rpartition(".")[0] in bookkeepers and key not in weights for key in keys):
        return
    remedy = f"Resume from {last_finite}, the last good checkpoint"
    raise CheckpointError(
        f"{path} is marked: it has {describe_mark(mark)}. "
        f"{remedy if last_finite else 'No finite checkpoint is known. Resume from an earlier one'}. To go on "
        "from these weights all the same, load them with load_weights and start a new fit."
    )
