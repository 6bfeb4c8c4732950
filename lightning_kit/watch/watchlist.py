"""Which parameters and modules are watched, and under which names."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

import torch
from torch import nn

from lightning_kit.core.arguments import patterns
from lightning_kit.core.content import is_dense
from lightning_kit.core.messages import warn
from lightning_kit.core.names import join, matching, named_modules, named_parameters, select, untied
from lightning_kit.core.quantized import bitsandbytes_layers, is_quantized
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import Backend, backend_of
from lightning_kit.watch.statistics import QuantizedWeight

Modules: TypeAlias = str | Iterable[str] | Mapping[str, nn.Module] | None


def parse_modules(modules: Modules) -> Modules:
    """Check the `modules` argument, and return it as a dict of networks, a tuple of patterns, or None."""
    networks = dict(modules) if isinstance(modules, Mapping) else {}
    if isinstance(modules, nn.Module) or not all(
        isinstance(name, str) and isinstance(network, nn.Module) for name, network in networks.items()
    ):
        raise ConfigError(
            "modules must be a name pattern, a list of them, or a mapping from names to networks, "
            "such as {'teacher': teacher}."
        )
    names = patterns("modules", modules)
    if names == ():
        raise ConfigError("modules is empty, so nothing would be watched. Pass None to watch everything.")
    return networks or names


class Watchlist:
    """Parts of a model, or networks outside it. Looked up afresh each time, as layers come and thaw late.

    The list of `dropped` patterns is the caller's, and is kept up to date.
    """

    def __init__(self, modules: Modules, dropped: list[str]) -> None:
        self._networks = modules if isinstance(modules, Mapping) else {}
        self._patterns = patterns("modules", modules)
        self._dropped = dropped
        self._names: set[str] | None = None  # Not known before a fit.

    def start(self, model: nn.Module, *, with_modules: bool) -> None:
        """Refuse a pattern that matches nothing in this model, and settle what was dropped before now."""
        names = self.names(model) if with_modules else [name for name, _ in self._all_parameters(model)]
        self._names = set(names) if self._patterns is None else select("modules", self._patterns, names)
        dropped = list(self._dropped)
        self._dropped.clear()
        self.drop(dropped)

    def drop(self, dropped: Iterable[str]) -> None:
        for pattern in dropped:
            if self._names is None or matching([pattern], self._watched(self._names)):
                self._dropped.append(pattern)
            else:
                warn(
                    f"unwatch({pattern!r}) changes nothing: nothing of that name is being watched. "
                    "Check the name."
                )

    def parameters(self, model: nn.Module, backend: Backend) -> dict[str, nn.Parameter]:
        """Each watched parameter once, under the first of its watched names."""
        everything = dict(self._all_parameters(model))
        watched = untied({name: everything[name] for name in self._watched(everything)})
        layers = (layer for _, root in self.roots(model) for _, layer in bitsandbytes_layers(root))
        quantized = {
            id(each.weight): QuantizedWeight.of(each) for each in layers if is_quantized(each.weight)
        }
        watched = {name: quantized.get(id(parameter), parameter) for name, parameter in watched.items()}
        return {name: parameter for name, parameter in watched.items() if _has_values(parameter, backend)}

    def backend(self, model: nn.Module) -> Backend:
        return backend_of(model, *self._networks.values())

    def is_sharded(self, model: nn.Module) -> bool:
        """Whether reading takes every rank."""
        backend = self.backend(model)
        backend.reshard(model)
        return any(backend.layout(parameter) for _, parameter in self._all_parameters(model))

    def frozen_selections(self, parameters: dict[str, nn.Parameter]) -> set[str]:
        """The names within parts that were asked for although nothing in them trains, such as a teacher."""
        frozen: set[str] = set()
        for pattern in self._patterns or ():
            names = matching([pattern], parameters)
            if not any(parameters[name].requires_grad for name in names):
                frozen |= names
        return frozen

    def modules(self, model: nn.Module) -> dict[str, nn.Module]:
        everything = self._all_modules(model)
        return {name: everything[name] for name in self._watched(everything) if name}

    def names(self, model: nn.Module) -> list[str]:
        """Of all modules and parameters, watched or not, in the model's order."""
        names = []
        for prefix, module in self._all_modules(model).items():
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            names += [prefix, *(join(prefix, leaf) for leaf, _ in own)]
        return list(filter(None, names))

    def roots(self, model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
        return self._networks.items() or [("", model)]

    def _all_modules(self, model: nn.Module) -> dict[str, nn.Module]:
        return {
            join(prefix, name).rstrip("."): module
            for prefix, root in self.roots(model)
            for name, module in named_modules(root)
        }

    def _all_parameters(self, model: nn.Module) -> Iterable[tuple[str, nn.Parameter]]:
        for prefix, root in self.roots(model):
            for name, parameter in named_parameters(root):
                yield join(prefix, name), parameter

    def _watched(self, names: Collection[str]) -> list[str]:
        chosen = set(names) if self._patterns is None else matching(self._patterns, names)
        chosen -= matching(self._dropped, names)
        return [name for name in names if name in chosen]


def _has_values(parameter: nn.Parameter, backend: Backend) -> bool:
    """A lazy layer has none yet, and a frozen base in a quantized format has none to compute with."""
    if nn.parameter.is_lazy(parameter):
        return False
    return parameter.requires_grad or parameter.layout != torch.strided or is_dense(backend.local(parameter))
