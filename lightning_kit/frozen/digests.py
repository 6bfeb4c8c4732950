"""Digests of state-dict entries. A split entry is gathered only if it has changed since its last digest."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from lightning_kit.core.content import address, checksums, digest, is_dense
from lightning_kit.core.state import State
from lightning_kit.trainer.backends import Backend


class _Known(NamedTuple):
    digest: str  # of the whole entry
    sign: Hashable  # of this rank's part at that time


class Digests:
    """Remembers the digests of split entries, by their canonical keys."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    def of(self, state: State, backend: Backend) -> dict[str, str]:
        """Digest each entry, reading tied ones once. With shards this is a collective."""
        split = {key: value for key, value in state.items() if backend.layout(value)}
        signs = {key: (value.shape, _sign(backend.local(value))) for key, value in split.items()}
        unchanged = self._unchanged(signs, backend.reduction_device(split.values()))
        by_address = {address(split[key]): self._known[key].digest for key in unchanged}
        for value in state.values():
            if address(value) not in by_address:
                by_address[address(value)] = digest(backend.full_tensor(value))
        digests = {key: by_address[address(value)] for key, value in state.items()}
        self._known.update({key: _Known(digests[key], sign) for key, sign in signs.items()})
        return digests

    def _unchanged(self, signs: dict[str, Any], device: torch.device | None) -> list[str]:
        """The keys of the entries of which no rank's part has changed."""
        is_changed = [key not in self._known or self._known[key].sign != signs[key] for key in signs]
        # One vote settles the usual case, in which nothing has.
        if self._known and device and _on_any_rank([any(is_changed)], device)[0]:
            is_changed = _on_any_rank(is_changed, device)
        return [key for key, changed in zip(signs, is_changed, strict=True) if not changed]


def _sign(part: Tensor) -> Hashable:
    return (part.dtype, part.shape, *checksums([part])) if is_dense(part) else digest(part)


def _on_any_rank(verdicts: list[bool], device: torch.device) -> list[bool]:
    votes = torch.tensor(verdicts, dtype=torch.uint8, device=device)
    distributed.all_reduce(votes, distributed.ReduceOp.MAX)
    return list(map(bool, votes.tolist()))
