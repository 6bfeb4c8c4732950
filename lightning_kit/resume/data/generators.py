"""The `generator`s of loaders and samplers. They stay the user's, so those seeded alike stay alike.

An epoch draws one seed from each, and that seed decides its order. Nothing else of ours moves them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Generator, Tensor

from lightning_kit.core.rng import remember_rng

_MOST_AT_ONCE = 256


def draw_seed(generator: Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def set_states(generators: Iterable[Generator], states: Iterable[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        with suppress(RuntimeError):  # It was saved from another kind of device.
            generator.set_state(state.cpu())


def drawn_apart(
    open_items: Callable[[], Iterator[Any]],
    generators: list[Generator],
    seed: Callable[[], None],
    skip: int = 0,
) -> Iterator[Any]:
    """Items whose random numbers follow from `seed` alone, and change nobody else's.

    Nothing runs between the first `skip`, so many share one exchange of the generators' states.
    """
    items = None
    go_on = seed
    while True:
        count = min(max(skip, 1), _MOST_AT_ONCE)
        skip -= count
        give_back = remember_rng(generators)
        try:
            go_on()
            if items is None:
                items = open_items()
            drawn = list(islice(items, count))
            go_on = remember_rng(generators)
        finally:
            give_back()
        yield from drawn
        if len(drawn) < count:
            return
