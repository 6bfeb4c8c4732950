"""Which of a model's tensors are averaged, and a quick way to see that the answer has changed."""

import operator
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_kit.core import arguments
from lightning_kit.core.internals import registries
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import join, matching, named_modules, named_tensors, select, untied
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import backend_of


@dataclass(frozen=True)
class Selection:
    """What to average, and where to keep the average: on `device`, or beside the weights."""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    buffers: tuple[str, ...] | None = None
    device: torch.device | None = None
    own_statistics: bool = False  # those of normalisation layers follow the average's own forward passes

    @classmethod
    def parse(cls, include: Any, exclude: Any, buffers: Any, device: Any) -> Self:
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device={device!r} is not valid: use None, 'cpu' or 'cuda:1'.") from error
        if type(buffers) is int and not buffers:
            raise arguments.invalid("buffers", buffers, "[] for none, or '0' for the layer of that name")
        is_own = buffers == "own"
        buffers = None if is_own else buffers
        return cls(
            arguments.patterns("include", include),
            arguments.patterns("exclude", exclude),
            () if buffers is False or buffers == "none" else arguments.patterns("buffers", buffers),
            device,
            is_own,
        )

    def is_own(self, tensor: Tensor) -> bool:
        """Whether the average keeps this selected tensor as its forward passes leave it."""
        return self.own_statistics and not isinstance(tensor, nn.Parameter)

    def check(self, model: nn.Module) -> None:
        """Refuse a pattern that matches nothing."""
        tensors = named_tensors(model)
        select("include", self.include or (), tensors)
        select("exclude", self.exclude or (), tensors)
        buffers = [name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)]
        select("buffers", self.buffers or (), buffers)

    def candidates(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The selected tensors, frozen ones included. A tied tensor stands under its first name alone."""
        names = {name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        named_buffers = matching(self.buffers or (), tensors.keys() - names)
        if self.buffers is None:
            norms = [prefix for prefix, module in named_modules(model) if is_normalisation(module)]
            leaves = ["running_mean", "running_var", *(["num_batches_tracked"] * self.own_statistics)]
            names |= {join(prefix, leaf) for prefix in norms for leaf in leaves}
        if self.include is not None:
            names = matching(self.include, names)
        chosen = {id(tensors[name]) for name in names | named_buffers if name in tensors}
        chosen -= {id(tensors[name]) for name in matching(self.exclude or (), tensors)}
        return {name: tensor for name, tensor in untied(tensors).items() if id(tensor) in chosen}


def is_normalisation(module: nn.Module) -> bool:
    return any("norm" in base.__name__.lower() for base in type(module).__mro__)


class Scan:
    """The tensors to average as the model stands now: those `already` averaged, and all that train."""

    def __init__(self, model: nn.Module, selection: Selection, already: Collection[str]) -> None:
        self.backend = backend_of(model)
        self.backend.reshard(model)
        tensors = named_tensors(model)
        self.tensors = {name: tensors[name] for name in already if name in tensors}
        self._frozen: list[Tensor] = []
        self._lazy: list[Tensor] = []
        sparse = []
        known = {id(tensor) for tensor in self.tensors.values()}
        for name, tensor in selection.candidates(model, tensors).items():
            is_averaged = tensor.is_floating_point() or tensor.is_complex()
            if id(tensor) in known or not (is_averaged or selection.is_own(tensor)):
                continue
            if nn.parameter.is_lazy(tensor):
                self._lazy.append(tensor)
            elif isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self._frozen.append(tensor)
            elif tensor.layout != torch.strided:
                sparse.append(name)
            elif self.backend.shape(tensor).numel():
                self.tensors[name] = tensor
        if sparse:
            warn(f"Sparse tensors are not averaged: {first_names(sparse)}. Name them in `exclude`.")

        averaged = set(map(id, self.tensors.values()))

        def may_gain_or_lose_one(module: nn.Module) -> bool:
            has_one = not averaged.isdisjoint(id(each) for _, each in registries(module)[2].items())
            return has_one or bool(selection.buffers) or is_normalisation(module)

        self._registries = [
            registry
            for module in model.modules()
            # Other buffers may be replaced at each step, which must not cost a new scan.
            for registry in registries(module, buffers=may_gain_or_lose_one(module))
            if isinstance(registry, dict)  # A scripted module has others, and never changes.
        ]
        self._members = self._current_members()
        self._sharded = any(map(self.backend.layout, self.tensors.values()))
        self._pointers = self._current_pointers()

    def is_current(self) -> bool:
        """False once a layer or tensor was added, removed, replaced, moved, built or unfrozen."""
        members = self._current_members()
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self._current_pointers() == self._pointers
            and not any(tensor.requires_grad for tensor in self._frozen)
            and all(map(nn.parameter.is_lazy, self._lazy))
        )

    def _current_members(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._registries))))

    def _current_pointers(self) -> list[int]:
        tensors = self.tensors.values()
        return list(map(Tensor.data_ptr, map(self.backend.master, tensors) if self._sharded else tensors))
