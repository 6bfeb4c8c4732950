"""A copy of what a forward pass may change: normalisation statistics, codebooks, queues."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import checksums, is_dense
from lightning_kit.core.internals import all_modules, loaded_entries, registries

_SMALL_BYTES = 2**20

_Place = tuple[nn.Module, dict[str, Any], str]  # a module, one of its registries, and a name in that


class BufferBackup:
    """Small buffers are copied before each step.

    Large ones and frozen parameters are mostly constants, and may be a whole pretrained model. So they are
    checksummed around the first step, and copied from then on only if that changed them.
    """

    def __init__(self, model: nn.Module, local: Callable[[Tensor], Tensor]) -> None:
        self._model, self._local = model, local
        self._changing: list[_Place] | None = None
        self._checksums: list[tuple[_Place, int]] = []
        self._copies: list[tuple[_Place, Tensor, Tensor]] = []  # with the tensor that was there

    @torch.no_grad()
    def take(self) -> None:
        """Call this before a step."""
        modules = all_modules(self._model)
        buffers = [
            (m, registry, name) for m in modules if (registry := registries(m)[2]) for name in registry
        ]
        wanted = self._small(buffers)
        if self._changing is None:
            frozen = [
                (module, registries(module)[1], name)
                for module in modules
                for name, parameter in registries(module)[1].items()
                if parameter is not None and not parameter.requires_grad
            ]
            large = [(place, part) for place, part in self._parts(buffers) if part.nbytes > _SMALL_BYTES]
            probed = [*large, *self._parts(frozen)]
            sums = checksums([part for _, part in probed])
            self._checksums = [(place, each) for (place, _), each in zip(probed, sums, strict=True)]
            wanted += self._small(frozen)  # The first step may be a bad one.
        else:
            wanted += self._parts(self._changing)
        self._copies = [(place, place[1][place[2]], part.clone()) for place, part in wanted]

    def settle(self) -> None:
        """Call this after a step, before any `restore`."""
        if self._changing is None:
            now = checksums([self._local(registry[name]) for (_, registry, name), _ in self._checksums])
            pairs = zip(self._checksums, now, strict=True)
            self._changing = [place for (place, before), after in pairs if before != after]

    @torch.no_grad()
    def restore(self) -> None:
        for (module, registry, name), tensor, copy in self._copies:
            now = registry.get(name)
            if now is not tensor and _is_rebuilt_cache(module, name, now, tensor):
                continue
            registry[name] = tensor
            if (part := self._local(tensor)).shape == copy.shape and part.is_contiguous():
                part.data.copy_(copy)
            elif not torch.equal(part, copy):  # It was resized, or is an `expand`, which takes no write.
                part.data = copy.clone()

    def _parts(self, places: list[_Place]) -> Iterator[tuple[_Place, Tensor]]:
        parts = ((place, self._local(place[1].get(place[2]))) for place in places)  # type: ignore[arg-type]
        return ((place, part) for place, part in parts if is_dense(part))

    def _small(self, places: list[_Place]) -> list[tuple[_Place, Tensor]]:
        return [(place, part) for place, part in self._parts(places) if part.nbytes <= _SMALL_BYTES]


def _is_rebuilt_cache(module: nn.Module, name: str, now: Tensor | None, before: Tensor) -> bool:
    """As a rotary embedding's table, grown for a longer input. Plain attributes describe the new one."""
    if now is None:
        return True
    return (now.shape != before.shape or name not in loaded_entries(module)) and bool(now.isfinite().all())
