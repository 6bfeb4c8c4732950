"""Finding NaN and infinities in state-dict entries, with one read of each and one wait for each device."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_kit.core.content import address, dense_parts
from lightning_kit.core.norms import SMALL, reading, stacks

K = TypeVar("K")


def nonfinite_values(entries: Mapping[K, Any]) -> dict[K, set[str]]:
    """Which of "nan", "inf" and "-inf" each entry holds, if any. A NaN hides the infinities beside it."""
    return nonfinite_among(extremes_of(entries))


def nonfinite_among(extremes: Mapping[K, list[float]]) -> dict[K, set[str]]:
    found = {key: set(map(str, filterfalse(math.isfinite, numbers))) for key, numbers in extremes.items()}
    return {key: values for key, values in found.items() if values}


@reading()
def extremes_of(entries: Mapping[K, Any]) -> dict[K, list[float]]:
    """The least and the greatest value in each floating-point part of each entry."""
    places = {key: address(value) for key, value in entries.items() if isinstance(value, Tensor)}
    small: list[tuple[Hashable, Tensor]] = []
    by_device: dict[torch.device, list[tuple[list[Hashable], Tensor]]] = defaultdict(list)
    # Unlike a sum or a norm, the extremes never overflow.
    for place, key in {place: key for key, place in places.items()}.items():
        with suppress(NotImplementedError):  # A dtype of packed codes, which torch cannot compute with.
            for part in _real_parts(entries[key]):
                if part.numel() <= SMALL:
                    small.append((place, part))
                else:
                    by_device[part.device].append(([place], torch.stack(torch.aminmax(part))[None]))
    for owners, matrix in stacks(small):
        by_device[matrix.device].append((owners, torch.stack([matrix.amin(1), matrix.amax(1)], 1)))
    found: dict[Hashable, list[float]] = defaultdict(list)
    for pairs in by_device.values():
        rows = torch.cat([extremes for _, extremes in pairs]).tolist()
        for place, row in zip((place for owners, _ in pairs for place in owners), rows, strict=True):
            found[place] += row
    return {key: found[place] for key, place in places.items() if place in found}


def _real_parts(value: Tensor) -> Iterator[Tensor]:
    for part in dense_parts(value):
        if part.is_complex():
            part = torch.view_as_real(part.resolve_conj())
        if part.is_floating_point() and part.numel():
            yield part.bfloat16() if part.element_size() == 1 else part  # fp8 has no reductions.
