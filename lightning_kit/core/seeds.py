"""Seeds derived from a place in a run, so that the place decides the random numbers and history does not."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch

from lightning_kit.core.rng import get_rng_state, set_rng_state

Place: TypeAlias = tuple[int | str, ...]


def derive_seeds(place: Place) -> tuple[int, ...]:
    """Four unrelated seeds: NumPy and torch would draw the same bits from equal ones."""
    return struct.unpack("<QIQQ", hashlib.blake2b(repr(place).encode(), digest_size=28).digest())


def reseed(place: Place, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, and that of the current accelerator if given."""
    for_python, for_numpy, for_cpu, for_accelerator = derive_seeds(place)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_cpu)  # `torch.manual_seed` would visit every kind of device.
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(for_accelerator)


@contextmanager
def seeded(place: Place, device: torch.device) -> Iterator[None]:
    """Reseed for a block, and then put the generators back as they were."""
    state = get_rng_state(device)
    reseed(place, device)
    try:
        yield
    finally:
        set_rng_state(state, device)
