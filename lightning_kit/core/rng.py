"""The global random generators of Python, NumPy, torch and one accelerator, as plain data or from seeds.

A seed is derived from a key that names a moment of a run, so that history does not decide the random numbers.
"""

import base64
import hashlib
import random
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

SeedKey: TypeAlias = tuple[int | str, ...]  # such as (seed, rank, epoch, batch, "step")

CPU = torch.device("cpu")


def get_rng_state(device: torch.device) -> dict[str, Any]:
    """Return the generators' states in a form that JSON and `weights_only=True` both accept."""
    version, words, next_gaussian = random.getstate()
    state = {
        "python": [version, _pack(np.array(words, dtype=np.uint32)), next_gaussian],
        "numpy": _pack(np.random.get_state(legacy=False)),
        "torch": _pack(torch.get_rng_state().numpy()),
    }
    if device.type != "cpu":
        state[device.type] = _pack(torch.get_device_module(device).get_rng_state(device).numpy())
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Put back what `get_rng_state` gave. The state of another kind of accelerator is left unused."""
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(_unpack(words).tolist()), next_gaussian))
    np.random.set_state(_unpack(state["numpy"]))
    torch.set_rng_state(torch.from_numpy(_unpack(state["torch"])))
    if device.type in state:
        accelerator = torch.get_device_module(device)
        wanted = torch.from_numpy(_unpack(state[device.type]))
        # Setting even the same state makes cuDNN's recurrent layers draw a new dropout state.
        if not wanted.equal(accelerator.get_rng_state(device)):
            accelerator.set_rng_state(wanted, device)


@contextmanager
def isolated_rng(device: torch.device = CPU, key: SeedKey | None = None) -> Iterator[None]:
    """Put the generators back after a block. With a `key`, the block draws what that decides."""
    state = get_rng_state(device)
    if key is not None:
        reseed(key, device)
    try:
        yield
    finally:
        set_rng_state(state, device)


def derive_seeds(key: SeedKey) -> tuple[int, ...]:
    """Four unrelated seeds: NumPy and torch would draw the same bits from equal ones."""
    return struct.unpack("<QIQQ", hashlib.blake2b(repr(key).encode(), digest_size=28).digest())


def reseed(key: SeedKey, device: torch.device = CPU) -> None:
    """Seed the global generators of Python, NumPy and torch, and that of the device."""
    _seed_all(derive_seeds(key), device)


def reseed_each(keys: Sequence[SeedKey], device: torch.device = CPU) -> None:
    """As `reseed`, with a key for each of the four generators."""
    _seed_all([derive_seeds(key)[index] for index, key in enumerate(keys)], device)


def fingerprints(device: torch.device = CPU) -> list[str]:
    """A digest of each of the four generators' states. Without an accelerator, the last is a constant."""
    state = get_rng_state(device)
    states = (state.get(name) for name in ("python", "numpy", "torch", device.type))
    return [hashlib.blake2b(repr(each).encode(), digest_size=8).hexdigest() for each in states]


def remember_rng(generators: Iterable[torch.Generator]) -> Callable[[], None]:
    """Return a function that puts these generators and the host's back. It is quick enough for each batch."""
    of_python = random.getstate()
    of_numpy = np.random.get_state(legacy=False)
    of_torch = [(each, each.get_state()) for each in (torch.default_generator, *generators)]

    def put_back() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for generator, state in of_torch:
            generator.set_state(state)

    return put_back


def _seed_all(seeds: Sequence[int], device: torch.device) -> None:
    for_python, for_numpy, for_cpu, for_accelerator = seeds
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_cpu)  # `torch.manual_seed` would visit every kind of device.
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(for_accelerator)


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "base64": base64.b64encode(value.tobytes()).decode()}
    return {key: _pack(item) for key, item in value.items()} if isinstance(value, dict) else value


def _unpack(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "base64" in value:
        return np.frombuffer(base64.b64decode(value["base64"]), dtype=value["dtype"]).copy()
    return {key: _unpack(item) for key, item in value.items()}
