"""The files from which a fit must not go on."""

from collections.abc import Collection

from lightning_kit.checkpoint.sections import Sections
from lightning_kit.core.messages import first_names
from lightning_kit.errors import ConfigError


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
