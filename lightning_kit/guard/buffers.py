"""A copy of what a forward pass may change: normalisation statistics, codebooks, queues."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_kit.core.content import checksums, is_dense
from lightning_kit.core.internals import all_modules, count_of_writes, loaded_entries, registries

VARIANCE = "running_var"
SMALL_BYTES = 2**20
_SPARE_BYTES = 2**28  # in all, since a frozen base may consist of buffers

_Place = tuple[nn.Module, dict[str, Any], str]  # a module, one of its registries, and a name in that


@dataclass(eq=False)
class _Quiet:
    """A large buffer that has not changed so far."""

    place: _Place
    tensor: Tensor
    writes: int
    checksum: int
    spare: Tensor | None  # a copy on the CPU

    @property
    def was_touched(self) -> bool:
        """torch does not count a write through `.data`, and does count one that changes nothing."""
        return _entry(*self.place[1:]) is not self.tensor or count_of_writes(self.tensor) != self.writes


class BufferBackup:
    """Small buffers are copied before each step.

    Large ones and parameters are mostly left alone, and may be a whole pretrained model. So they are copied
    only once they are known to change: a parameter in the first step, a buffer in any.
    """

    def __init__(self, model: nn.Module, local: Callable[[Tensor], Tensor]) -> None:
        self._model, self._local = model, local
        self._changing: list[_Place] = []
        self._checksums: dict[str, list[tuple[_Place, int]]] | None = None  # until they are compared
        self._copies: list[tuple[_Place, Tensor, Tensor]] = []  # with the tensor that was there
        self._quiet: list[_Quiet] = []
        self._large: set[tuple[int, str]] = set()  # the buffers that are quiet or changing
        self._unbuilt: list[Any] = []  # lazy normalisation layers

    @torch.no_grad()
    def take(self) -> None:
        """Call this before a step."""
        modules = all_modules(self._model)
        places = _places(modules, 2)
        buffers = list(self._parts(places))
        self._changed([each for each in self._quiet if each.was_touched])
        self._watch([(place, part) for place, part in buffers if part.nbytes > SMALL_BYTES])
        self._unbuilt = [m for m, registry, name in places if name == VARIANCE and is_lazy(registry[name])]
        wanted = [*_small(buffers), *self._parts(self._changing)]
        if self._checksums is None:
            parameters = _places(modules, 1)
            trained, frozen = (
                [place for place, _ in self._parts(parameters) if place[1][place[2]].requires_grad == flag]
                for flag in (True, False)
            )
            self._checksums = {"trained": self._summed(trained), "frozen": self._summed(frozen)}
            wanted += _small(self._parts(frozen))  # The first step may be a bad one.
        self._copies = [(place, place[1][place[2]], part.clone()) for place, part in wanted]

    def settle(self, *, trained_only: bool = False) -> None:
        """Call this for the trained parameters before an update, and for all before any `restore`."""
        if self._checksums and "frozen" in self._checksums and not trained_only:
            self._copy_spares(self._changed(self._quiet))  # The first step shows writes through `.data` too.
        for kind in ("trained",) if trained_only else ("trained", "frozen"):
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
        self._copy_spares(self._changed([each for each in self._quiet if each.was_touched]))
        # Healthy steps may have written through `.data` as well, so only what is spoiled goes back.
        for each in self._changed(self._quiet):
            if each.spare is not None:
                part = self._local(each.tensor)
                write_back(part, part.where(part.isfinite(), each.spare.to(part)))
        for (module, registry, name), tensor, copy in self._copies:
            now = _entry(registry, name)
            if now is not tensor and _is_rebuilt_cache(module, name, now, tensor):
                continue
            registry[name] = tensor
            write_back(self._local(tensor), copy)
        for module in self._unbuilt:
            if hasattr(module, "reset_running_stats") and not is_lazy(module.running_var):
                module.reset_running_stats()

    def _watch(self, large: list[tuple[_Place, Tensor]]) -> None:
        for place, part in large:
            _, registry, name = place
            if (id(registry), name) not in self._large:
                self._large.add((id(registry), name))
                used = sum(each.spare.nbytes for each in self._quiet if each.spare is not None)
                can_spoil = part.is_floating_point() and part.element_size() > 1
                spare = (
                    part.to("cpu", copy=True) if can_spoil and used + part.nbytes <= _SPARE_BYTES else None
                )
                tensor, (checksum,) = registry[name], checksums([part])
                self._quiet.append(_Quiet(place, tensor, count_of_writes(tensor), checksum, spare))

    def _changed(self, suspects: list[_Quiet]) -> list[_Quiet]:
        """Those that have other values now. From the next step on they are copied like small buffers."""
        sums = checksums([self._local(each.tensor) for each in suspects])
        changed = []
        for each, checksum in zip(suspects, sums, strict=True):
            each.writes = count_of_writes(each.tensor)
            if checksum != each.checksum or _entry(*each.place[1:]) is not each.tensor:
                changed.append(each)
        self._quiet = [each for each in self._quiet if each not in changed]
        self._changing += [each.place for each in changed]
        return changed

    def _copy_spares(self, changed: list[_Quiet]) -> None:
        """For buffers that this step was the first to change."""
        self._copies += [(each.place, each.tensor, each.spare) for each in changed if each.spare is not None]

    def _parts(self, places: list[_Place]) -> Iterator[tuple[_Place, Tensor]]:
        parts = ((place, self._local(_entry(*place[1:]))) for place in places)
        return ((place, part) for place, part in parts if is_dense(part))

    def _summed(self, places: list[_Place]) -> list[tuple[_Place, int]]:
        parts = [torch.atleast_1d(self._local(registry[name])) for _, registry, name in places]
        return list(zip(places, checksums(parts), strict=True))


def write_back(part: Tensor, copy: Tensor) -> None:
    if part.shape == copy.shape and part.is_contiguous():
        with torch.inference_mode():
            part.data.copy_(copy)
    elif not part.equal(copy.to(part.device)):  # It was resized, or is an `expand`, which takes no write.
        part.data = copy.to(part.device, copy=True)


def _small(parts: Iterable[tuple[_Place, Tensor]]) -> list[tuple[_Place, Tensor]]:
    return [(place, part) for place, part in parts if part.nbytes <= SMALL_BYTES]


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
