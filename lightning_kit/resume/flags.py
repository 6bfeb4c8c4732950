"""Which layers a run has thawed, frozen or put in eval mode. No state dict says.

Only what the run changed is saved, so a model that is built with other flags on purpose keeps them.
"""

from typing import Any

from torch import nn

from lightning_kit.core.names import join, named_modules, named_parameters

_OF_MODULES = ("training", "track_running_stats")  # `BaseFinetuning` freezes BatchNorm by the second.


class Flags:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_start: dict[str, bool] = {}
        self._noted: dict[str, bool] = {}
        self._restored: dict[str, bool] = {}

    def start(self) -> None:
        """Take the flags that a resume would start with, too."""
        self._at_start = self._noted = self._read()

    def note(self, *, with_modes: bool = True) -> None:
        """Call it only while the flags are those of training. In a validation the modes are not."""
        modes = {key: flag for key, flag in self._noted.items() if key.rpartition(".")[2] == "training"}
        self._noted = self._read() if with_modes else self._read() | modes

    def changes(self) -> dict[str, bool]:
        return {
            key: flag
            for key, flag in self._noted.items()
            if key in self._restored or flag != self._at_start.get(key, flag)
        }

    def counts(self) -> dict[str, int]:
        """By these a resume sees that the model was built otherwise."""
        if not self._noted:
            return {}
        flags = {(id(owner), name): self._noted.get(key) for key, owner, name in self._owners()}
        found = [(name, flag) for (_, name), flag in flags.items()]
        return {
            "the number of modules in eval mode": found.count(("training", False)),
            "the number of trainable tensors": found.count(("requires_grad", True)),
        }

    def restore(self, changes: dict[str, bool]) -> None:
        self._restored = changes
        wanted = self._read() | changes
        for key, owner, name in self._owners():
            if getattr(owner, name) == wanted[key]:
                continue
            if name == "training":  # A layer may act on the call. Its children come later.
                owner.train(wanted[key])
            setattr(owner, name, wanted[key])
        self.note()

    def _read(self) -> dict[str, bool]:
        return {key: bool(getattr(owner, name)) for key, owner, name in self._owners()}

    def _owners(self) -> list[tuple[str, Any, str]]:
        flags: list[tuple[str, Any, str]] = [
            (join(prefix, name), module, name)
            for prefix, module in named_modules(self._model)
            for name in _OF_MODULES
            if name in vars(module)
        ]
        for prefix, parameter in named_parameters(self._model):
            flags.append((join(prefix, "requires_grad"), parameter, "requires_grad"))
        return flags
