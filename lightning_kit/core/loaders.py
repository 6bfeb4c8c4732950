"""What can be told about a data loader and its batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from torch import Generator

from lightning_kit.core.content import is_dense
from lightning_kit.core.nested import leaves


def with_samplers(owner: object) -> Iterator[object]:
    yield owner
    wrapped = getattr(getattr(owner, "dataset", None), "_sampler", None)  # By DistributedSamplerWrapper.
    for sampler in (getattr(owner, "sampler", None), getattr(owner, "batch_sampler", None), wrapped):
        if sampler is not None:
            yield from with_samplers(sampler)


def generators_of(*loaders: object) -> list[Generator]:
    found = (getattr(owner, "generator", None) for loader in loaders for owner in with_samplers(loader))
    return list(dict.fromkeys(each for each in found if isinstance(each, Generator)))


def digest_of_batch(batch: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr([_sample(leaf) for _, leaf in leaves(batch)]).encode())


def _sample(value: Any) -> Any:
    """A few hundred numbers from an array. Objects of unknown kinds count for nothing."""
    if is_dense(value) or (isinstance(value, np.ndarray | np.number) and value.dtype != object):
        flat = value.reshape(-1)
        return flat[:: len(flat) // 256 + 1].tolist()
    return value if isinstance(value, str | int | float) else None
