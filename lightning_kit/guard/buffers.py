"""A copy of what a forward pass may change: normalisation statistics, codebooks, queues."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_kit.core.content import checksums, is_dense
from lightning_kit.core.internals import all_modules, count_of_writes, loaded_entries, registries

VARIANCE = "running_var"
SMALL_BYTES = 2**20
_SPARE_BYTES = 2**28  # in all, since a frozen base may consist of buffers
_PARAMETERS, _BUFFERS = 1, 2  # among a module's `registries`


class Slot(NamedTuple):
    """Where a module keeps a tensor. A forward pass may put another one there."""

    module: Any
    registry: dict[str, Any]
    name: str

    def get(self) -> Any:
        # TorchScript's registries have no `get`.
        return self.registry[self.name] if self.name in self.registry else None  # noqa: SIM401


class _Copy(NamedTuple):
    slot: Slot
    tensor: Tensor  # the one that was there
    values: Tensor


@dataclass(eq=False)
class _Quiet:
    """A large buffer that has not changed so far."""

    slot: Slot
    tensor: Tensor
    writes: int
    checksum: int
    spare: Tensor | None  # a copy on the CPU

    @property
    def was_touched(self) -> bool:
        """torch does not count a write through `.data`, and does count one that changes nothing."""
        return self.slot.get() is not self.tensor or count_of_writes(self.tensor) != self.writes


class BufferBackup:
    """Small buffers are copied before each step.

    Large ones and parameters are mostly left alone, and may be a whole pretrained model. So they are copied
    only once they are known to change: a parameter in the first step, a buffer in any.
    """

    def __init__(self, model: nn.Module, local: Callable[[Tensor], Tensor]) -> None:
        self._model = model
        self._local = local
        self._copies: list[_Copy] = []
        self._changing: list[Slot] = []  # parameters and large buffers
        self._quiet: list[_Quiet] = []
        self._large: set[tuple[int, str]] = set()  # the buffers that are quiet or changing
        self._unbuilt: list[Any] = []  # lazy normalisation layers
        self._has_begun = False
        self._is_first_step = True
        # The parameters' checksums from before the first step, until they are compared.
        self._trained: list[tuple[Slot, int]] = []
        self._frozen: list[tuple[Slot, int]] = []

    @torch.no_grad()
    def take(self) -> None:
        modules = all_modules(self._model)
        slots = buffer_slots(modules)
        buffers = self._dense(slots)
        self._wake(self._touched())
        for slot, values in buffers:
            if values.nbytes > SMALL_BYTES:
                self._watch(slot, values)
        self._unbuilt = [slot.module for slot in slots if slot.name == VARIANCE and is_lazy(slot.get())]
        wanted = _small(buffers) + self._dense(self._changing)
        if not self._has_begun:
            self._has_begun = True
            parameters = [slot for slot, _ in self._dense(_slots(modules, _PARAMETERS))]
            frozen = [slot for slot in parameters if not slot.get().requires_grad]
            self._trained = self._with_checksums([slot for slot in parameters if slot.get().requires_grad])
            self._frozen = self._with_checksums(frozen)
            wanted += _small(self._dense(frozen))  # The first step may be a bad one.
        self._copies = [_Copy(slot, slot.get(), values.clone()) for slot, values in wanted]

    def before_update(self) -> None:
        """Find the trained parameters that the forward pass wrote, while no optimizer has."""
        self._note_changes(self._trained)
        self._trained = []

    def after_step(self) -> None:
        """Find all else that the first step wrote, also through `.data`. Call this before `restore`."""
        if self._is_first_step:
            self._is_first_step = False
            self._copy_spares(self._wake(self._quiet))
            self._note_changes(self._trained + self._frozen)
            self._trained = []
            self._frozen = []

    def has_spoiled_statistics(self, device: torch.device) -> Tensor:
        """Whether a running variance is no longer finite. A huge input does that, under a finite loss."""
        before, after = [], []
        for slot, _, earlier in self._copies:
            if slot.name == VARIANCE:
                now = self._local(slot.get())
                if is_dense(now) and now.shape == earlier.shape:
                    before.append(earlier.flatten().to(device))
                    after.append(now.flatten().to(device))
        if not before:
            return torch.zeros((), dtype=torch.bool, device=device)
        return (torch.cat(before).isfinite() & ~torch.cat(after).isfinite()).any()

    @torch.no_grad()
    def restore(self) -> None:
        self._copy_spares(self._wake(self._touched()))
        # Healthy steps may have written through `.data` as well, so only what is spoiled goes back.
        for each in self._wake(self._quiet):
            if each.spare is not None:
                now = self._local(each.tensor)
                write_back(now, now.where(now.isfinite(), each.spare.to(now)))
        for slot, tensor, values in self._copies:
            put_back(slot, tensor, values, self._local)
        for module in self._unbuilt:
            if hasattr(module, "reset_running_stats") and not is_lazy(module.running_var):
                module.reset_running_stats()

    def _watch(self, slot: Slot, values: Tensor) -> None:
        if (id(slot.registry), slot.name) in self._large:
            return
        self._large.add((id(slot.registry), slot.name))
        used = sum(each.spare.nbytes for each in self._quiet if each.spare is not None)
        can_spoil = values.is_floating_point() and values.element_size() > 1
        spare = values.to("cpu", copy=True) if can_spoil and used + values.nbytes <= _SPARE_BYTES else None
        (checksum,) = checksums([values])
        self._quiet.append(_Quiet(slot, slot.get(), count_of_writes(slot.get()), checksum, spare))

    def _touched(self) -> list[_Quiet]:
        return [each for each in self._quiet if each.was_touched]

    def _wake(self, suspects: list[_Quiet]) -> list[_Quiet]:
        """Return those that have other values now. From the next step on they are copied like small ones."""
        sums = checksums([self._local(each.tensor) for each in suspects])
        changed = []
        for each, checksum in zip(suspects, sums, strict=True):
            each.writes = count_of_writes(each.tensor)
            if checksum != each.checksum or each.slot.get() is not each.tensor:
                changed.append(each)
        self._quiet = [each for each in self._quiet if each not in changed]
        self._changing += [each.slot for each in changed]
        return changed

    def _copy_spares(self, changed: list[_Quiet]) -> None:
        """For buffers that this step was the first to change."""
        for each in changed:
            if each.spare is not None:
                self._copies.append(_Copy(each.slot, each.tensor, each.spare))

    def _note_changes(self, before: list[tuple[Slot, int]]) -> None:
        now = self._with_checksums([slot for slot, _ in before])
        self._changing += [slot for (slot, old), (_, new) in zip(before, now, strict=True) if old != new]

    def _dense(self, slots: list[Slot]) -> list[tuple[Slot, Tensor]]:
        """The slots that hold plain tensors, with this rank's values."""
        found = ((slot, self._local(slot.get())) for slot in slots)
        return [(slot, values) for slot, values in found if is_dense(values)]

    def _with_checksums(self, slots: list[Slot]) -> list[tuple[Slot, int]]:
        values = [self._local(slot.get()) for slot in slots]
        return list(zip(slots, checksums(values), strict=True))


def put_back(slot: Slot, tensor: Tensor, values: Tensor, local: Callable[[Tensor], Tensor]) -> None:
    """Give the slot the tensor that it had, with the values that it had."""
    if not _is_rebuilt_cache(slot, tensor):
        slot.registry[slot.name] = tensor
        write_back(local(tensor), values)


def write_back(target: Tensor, copy: Tensor) -> None:
    if target.shape == copy.shape and target.is_contiguous():
        with torch.inference_mode():
            target.data.copy_(copy)
    elif not target.equal(copy.to(target.device)):  # It was resized, or is an `expand`, which takes no write.
        target.data = copy.to(target.device, copy=True)


def _small(found: Iterable[tuple[Slot, Tensor]]) -> list[tuple[Slot, Tensor]]:
    return [(slot, values) for slot, values in found if values.nbytes <= SMALL_BYTES]


def buffer_slots(modules: list[nn.Module]) -> list[Slot]:
    return _slots(modules, _BUFFERS)


def _slots(modules: list[nn.Module], kind: int) -> list[Slot]:
    owners = ((module, registries(module)[kind]) for module in modules)
    return [Slot(module, registry, name) for module, registry in owners for name, _ in registry.items()]


def _is_rebuilt_cache(slot: Slot, before: Tensor) -> bool:
    """As a rotary embedding's table, grown for a longer input. Plain attributes describe the new one."""
    now = slot.get()
    if now is before:
        return False
    if now is None:
        return True
    is_cache = now.shape != before.shape or slot.name not in loaded_entries(slot.module)
    return is_cache and bool(now.isfinite().all())
