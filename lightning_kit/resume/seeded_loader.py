"""A view of a data loader in which each batch depends only on its place, so an epoch can begin anywhere."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import torch

from lightning_kit.core.rng import Place, derive_seeds, reseed
from lightning_kit.resume.signals import start_worker
from lightning_kit.resume.streams import (
    digest_of_batch,
    has_default_iterator,
    holds_a_place,
    is_indexed,
    is_torchdata,
    with_samplers,
)
from lightning_kit.resume.workers import WorkerSetup, running_setup
from lightning_kit.trainer.wrapping import overridden


class SeededLoader:
    """Stands in for `loader` during one epoch or validation. Its first `skip` batches are to be thrown away.

    `first_batch` becomes a digest of the first batch, or of its indices, by which a replay can be checked.
    """

    def __init__(self, loader: Any, place: Place, rank: int, skip: int = 0) -> None:
        self.loader, self.place, self.rank, self.skip = loader, place, rank, skip
        self.first_batch: str | None = None
        self.worker_states: list[Any] = []  # For persistent workers that have yet to start.
        # Lightning calls `set_epoch` through these two.
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)
        parts = list(with_samplers(loader))
        generators = (getattr(part, "generator", None) for part in parts)
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]
        # Samplers that know their rank each take a share of one order, so all ranks must draw the same.
        self._order_rank = 0 if any(hasattr(part, "rank") for part in parts[1:]) else rank
        self._passes = 0  # A shorter loader among several is passed through more than once.

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ([self.loader],)  # A pickled Trainer has the user's loader.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        place = (*self.place, self._passes)
        self._passes += 1
        return _Batches(self._by_index(place) if is_indexed(self.loader) else self._by_reading(place))

    def _by_index(self, place: Place) -> Iterator[Any]:
        order = self._order(place)
        for _ in islice(order, self.skip):
            self.skip -= 1
            yield None
        if (first := next(order, None)) is None:
            return
        loader = self.loader
        # A seeded index reseeds the worker that receives it. Without workers, this process does the loading.
        seeded = chain([first], order)
        indices = seeded if loader.num_workers else (_reseeded(each.place, each.index) for each in seeded)
        sampler = getattr(loader._iterator, "_index_sampler", None)
        if not (loader.persistent_workers and isinstance(sampler, _ReplaceableSampler)):
            _retire_workers(loader)
            sampler = _ReplaceableSampler(loader._index_sampler)
        sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        reseed((*place, "workers", self.rank))
        with overridden(sampler, indices=indices), overridden(loader, **{sampler_name: sampler}):
            batches = _start(loader)
        yield from batches

    def _order(self, place: Place) -> Iterator["_SeededIndex"]:
        self._reseed_order(place, 0)
        for number, index in enumerate(self.loader._index_sampler):
            self.first_batch = self.first_batch or digest_of_batch(index)
            yield _SeededIndex((*place, "load", self.rank, number), index)
            # Workers ask for indices ahead of time, and a sampler may draw whenever it is asked.
            self._reseed_order(place, number + 1)

    def _by_reading(self, place: Place) -> Iterator[Any]:
        self._reseed_order(place, 0)
        for number, batch in enumerate(self._open_stream(place)):
            self.first_batch = self.first_batch or digest_of_batch(batch)
            yield batch
            self._reseed_order(place, number + 1)
            reseed((*place, "load", self.rank, number + 1))

    def _open_stream(self, place: Place) -> Any:
        loader, place = self.loader, (*place, "workers", self.rank)
        if not has_default_iterator(loader):
            return iter(loader)
        if not loader.persistent_workers:
            _retire_workers(loader)
            return _start(loader)
        if (setup := running_setup(loader)) is None:
            _retire_workers(loader)
            setup = WorkerSetup(loader.worker_init_fn, self.worker_states)
        setup.seed_next_pass(place)
        # A worker's state is known only for the batches with which it reports it.
        reports = {"snapshot_every_n_steps": 1} if holds_a_place(loader.dataset) else {}
        with overridden(loader, worker_init_fn=setup, **reports):
            batches = _start(loader)
        loader._iterator.kit_setup = setup
        return batches

    def _reseed_order(self, place: Place, number: int) -> None:
        place = (*place, "order", self._order_rank, number)
        reseed(place)
        for position, generator in enumerate(self._generators):
            generator.manual_seed(derive_seeds((*place, position))[0])


def sampler_seeds(loader: object) -> list[int]:
    """The seeds of samplers that, like DistributedSampler, make their own generator."""
    seeds = (getattr(part, "seed", None) for part in with_samplers(loader))
    return sorted({seed for seed in seeds if type(seed) is int})


@dataclass
class _SeededIndex:
    """Unpickles as its bare index, and reseeds the process in doing so: a worker, just before it loads."""

    place: Place
    index: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _reseeded, (self.place, self.index)


def _reseeded(place: Place, index: Any) -> Any:
    reseed(place)
    return index


@dataclass
class _ReplaceableSampler:
    """A sampler whose indices can be exchanged: persistent workers keep the sampler that they began with."""

    indices: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


class _Batches(chain[Any]):
    """A generator that, like `_ReplaceableSampler`, pickles as empty, so that the Trainer stays picklable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return chain, ()


def _start(loader: Any) -> Any:
    with overridden(loader, worker_init_fn=partial(start_worker, loader.worker_init_fn)):
        return iter(loader)


def _retire_workers(loader: Any) -> None:
    loader._iterator = None
    if is_torchdata(loader):  # A StatefulDataLoader remembers having made an iterator.
        loader.load_state_dict({})
