"""Which parameters training has moved, so that the export of a part leaves none behind unnoticed."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_kit.core.names import join, named_parameters
from lightning_kit.io.conventions import KEY


class Trained:
    """The names of a module's parameters that train or once did, in any of its runs."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._names: set[str] = set()

    def note(self, optimizers: Iterable[Optimizer]) -> list[str]:
        """Add those that train now or have an optimizer's state, and return all in the module's order."""
        stepped = {id(parameter) for each in optimizers for parameter in getattr(each, "state", ())}
        parameters = dict(named_parameters(self._module))
        self._names.update(name for name, p in parameters.items() if p.requires_grad or id(p) in stepped)
        return [name for name in parameters if name in self._names]

    def adopt(self, checkpoint: Mapping[str, Any]) -> None:
        """Add those that a checkpoint's adapters name, as its weights are loaded."""
        for prefix, adapters in checkpoint.get(KEY, {}).get("adapters", {}).items():
            for adapter in filter(None, adapters.values()):
                self._names.update(join(prefix, name) for name in adapter["left_out"])
                self._names.update(adapter.get("trained_outside", ()))


def outside(submodule: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(join(submodule, ""))]
