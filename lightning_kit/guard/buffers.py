"""A copy of what a forward pass may change: normalisation statistics, codebooks, queues."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.content import checksums, is_dense
from lightning_kit.core.internals import all_modules, loaded_entries, registries

VARIANCE = "running_var"
_SMALL_BYTES = 2**20

_Place = tuple[nn.Module, dict[str, Any], str]  # a module, one of its registries, and a name in that


class BufferBackup:
    """Small buffers are copied before each step.

    Large ones and parameters are mostly left alone, and may be a whole pretrained model. So they are
    checksummed around the first step, and copied from then on only if that changed them.
    """

    def __init__(self, model: nn.Module, local: Callable[[Tensor], Tensor]) -> None:
        self._model, self._local = model, local
        self._changing: list[_Place] = []
        self._checksums: dict[str, list[tuple[_Place, int]]] | None = None  # until they are compared
        self._copies: list[tuple[_Place, Tensor, Tensor]] = []  # with the tensor that was there

    @torch.no_grad()
    def take(self) -> None:
        """Call this before a step."""
        modules = all_modules(self._model)
        buffers = _places(modules, 2)
        wanted = [*self._small(buffers), *self._parts(self._changing)]
        if self._checksums is None:
            parameters = _places(modules, 1)
            trained, frozen = (
                [place for place, _ in self._parts(parameters) if place[1][place[2]].requires_grad == flag]
                for flag in (True, False)
            )
            large = [place for place, part in self._parts(buffers) if part.nbytes > _SMALL_BYTES]
            self._checksums = {"trained": self._summed(trained), "others": self._summed(large + frozen)}
            wanted += self._small(frozen)  # The first step may be a bad one.
        self._copies = [(place, place[1][place[2]], part.clone()) for place, part in wanted]

    def settle(self, *, trained_only: bool = False) -> None:
        """Call this for the trained parameters before an update, and for all before any `restore`."""
        for kind in ("trained",) if trained_only else ("trained", "others"):
            if self._checksums and (before := self._checksums.pop(kind, None)):
                now = self._summed([place for place, _ in before])
                self._changing += [old[0] for old, new in zip(before, now, strict=True) if old[1] != new[1]]

    def has_spoiled_statistics(self, device: torch.device) -> Tensor:
        """Whether a running variance is no longer finite. A huge input does that, under a finite loss."""
        pairs = [
            (copy.flatten().to(device), now.flatten().to(device))
            for (_, registry, name), _, copy in self._copies
            if name == VARIANCE
            and is_dense(now := self._local(_entry(registry, name)))
            and now.shape == copy.shape
        ]
        if not pairs:
            return torch.zeros((), dtype=torch.bool, device=device)
        was_finite, is_finite = (torch.cat(each).isfinite() for each in zip(*pairs, strict=True))
        return (was_finite & ~is_finite).any()

    @torch.no_grad()
    def restore(self) -> None:
        for (module, registry, name), tensor, copy in self._copies:
            now = _entry(registry, name)
            if now is not tensor and _is_rebuilt_cache(module, name, now, tensor):
                continue
            registry[name] = tensor
            if (part := self._local(tensor)).shape == copy.shape and part.is_contiguous():
                part.data.copy_(copy)
            elif not torch.equal(part, copy):  # It was resized, or is an `expand`, which takes no write.
                part.data = copy.clone()

    def _parts(self, places: list[_Place]) -> Iterator[tuple[_Place, Tensor]]:
        parts = ((place, self._local(_entry(*place[1:]))) for place in places)
        return ((place, part) for place, part in parts if is_dense(part))

    def _summed(self, places: list[_Place]) -> list[tuple[_Place, int]]:
        parts = [torch.atleast_1d(self._local(registry[name])) for _, registry, name in places]
        return list(zip(places, checksums(parts), strict=True))

    def _small(self, places: list[_Place]) -> list[tuple[_Place, Tensor]]:
        return [(place, part) for place, part in self._parts(places) if part.nbytes <= _SMALL_BYTES]


def _places(modules: list[nn.Module], kind: int) -> list[_Place]:
    return [
        (m, registry, name)
        for m in modules
        if (registry := registries(m)[kind])
        for name, _ in registry.items()
    ]


def _entry(registry: dict[str, Any], name: str) -> Any:
    return registry[name] if name in registry else None  # noqa: SIM401  TorchScript's registries have no `get`.


def _is_rebuilt_cache(module: nn.Module, name: str, now: Tensor | None, before: Tensor) -> bool:
    """As a rotary embedding's table, grown for a longer input. Plain attributes describe the new one."""
    if now is None:
        return True
    return (now.shape != before.shape or name not in loaded_entries(module)) and bool(now.isfinite().all())
