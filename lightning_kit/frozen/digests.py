"""Digests of state-dict entries. A split entry is gathered only if it has changed since its last digest."""

import functools
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor, distributed

from lightning_kit.core.content import address, digest, is_dense
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import State
from lightning_kit.trainer.backends import Backend

CHUNK = 2**20


class Digests:
    """For each split entry, the digest of the whole and the checksum that this rank's part had then."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Hashable, str]] = {}

    def of(self, state: State, backend: Backend) -> dict[str, str]:
        """Digest each entry, reading tied ones once. With shards this is a collective."""
        split = {clean_key(key): value for key, value in state.items() if backend.layout(value)}
        sums = {key: (value.shape, checksum(backend.local(value))) for key, value in split.items()}
        is_changed = [key not in self._known or self._known[key][0] != sums[key] for key in split]
        if self._known and (device := backend.reduction_device(split.values())):
            is_changed = _on_any_rank(is_changed, device)
        by_address = {
            address(value): self._known[key][1]
            for (key, value), changed in zip(split.items(), is_changed, strict=True)
            if not changed
        }
        for value in state.values():
            if address(value) not in by_address:
                by_address[address(value)] = digest(backend.full_tensor(value))
        self._known.update({key: (sums[key], by_address[address(value)]) for key, value in split.items()})
        return {key: by_address[address(value)] for key, value in state.items()}


def _on_any_rank(verdicts: list[bool], device: torch.device) -> list[bool]:
    def vote(own: list[bool]) -> list[bool]:
        votes = torch.tensor(own, dtype=torch.uint8, device=device)
        distributed.all_reduce(votes, distributed.ReduceOp.MAX)
        return list(map(bool, votes.tolist()))

    return vote(verdicts) if vote([any(verdicts)])[0] else verdicts


def checksum(part: Tensor) -> Hashable:
    """Sums of 16-bit words times their `multipliers`, modulo 2**64. They are the same on every device.

    The multipliers are odd, so a change of one element always changes a sum. They differ in their low 48
    bits, so a swap of two does as well. They are random, so any other change passes once in 2**48 at most.
    """
    if not is_dense(part):
        return digest(part)
    if not part.numel():
        return part.dtype
    flat = part.detach().resolve_conj().resolve_neg().contiguous().as_strided([part.numel()], [1])
    words = flat.view(torch.uint8 if part.element_size() == 1 else torch.int16).view(len(flat), -1)
    factors = multipliers()[: len(flat)].to(part.device)
    sums = [(factors[: len(word)] * word).sum() for chunk in words.split(CHUNK) for word in chunk.unbind(1)]
    return part.dtype, part.shape, *torch.stack(sums).tolist()


@functools.cache
def multipliers() -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(CHUNK).view(np.int64) | 1)
