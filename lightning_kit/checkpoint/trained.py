"""Which tensors training has moved, so that the export of a part leaves none behind unnoticed."""

from collections.abc import Collection, Iterable

from torch import nn
from torch.optim import Optimizer

from lightning_kit.core.messages import first_names
from lightning_kit.core.names import join, named_parameters, named_tensors
from lightning_kit.errors import ConfigError

_STATISTICS = (".running_mean", ".running_var")


def trained_names(module: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, None]:
    """Parameters that train or did, and running statistics, which move in a frozen layer too."""
    stepped = {id(parameter) for each in optimizers for parameter in getattr(each, "state", ())}
    parameters = [name for name, p in named_parameters(module) if p.requires_grad or id(p) in stepped]
    statistics = [name for name in named_tensors(module) if name.endswith(_STATISTICS)]
    return dict.fromkeys([*parameters, *statistics])


def outside(part: str, trained: Collection[str]) -> list[str]:
    """The trained parameters that are not beneath a part."""
    return [name for name in trained if not (name.startswith(join(part, "")) or name.endswith(_STATISTICS))]


def refuse_trained_outside(part: str, names: Collection[str]) -> None:
    if names:
        raise ConfigError(
            f"The folder can hold only {part}, and {first_names(names)} trained outside it. Export to a "
            f".safetensors file, which has every weight, or pass submodule={part!r} for that part alone."
        )
