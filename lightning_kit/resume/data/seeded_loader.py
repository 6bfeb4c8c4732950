"""A view of a data loader in which each batch depends only on its number, so an epoch can begin anywhere."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

import torch

from lightning_kit.core.loaders import digest_of_batch, generators_of, with_samplers
from lightning_kit.core.rng import SeedKey, derive_seeds, reseed, reseed_each
from lightning_kit.resume.data.generators import draw_seed, drawn_apart
from lightning_kit.resume.data.streams import has_default_iterator, holds_a_place, is_torchdata
from lightning_kit.resume.data.workers import WorkerSetup, running_setup
from lightning_kit.resume.signals import start_worker
from lightning_kit.trainer.wrapping import overridden

if TYPE_CHECKING:  # Loader workers import this file.
    from lightning_kit.resume.seeding import Seeding


class LoaderView:
    """Stands in for `loader` during one epoch or validation, and leaves its random numbers alone."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # Lightning calls `set_epoch` through these two.
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ([self.loader],)  # A pickled Trainer has the user's loader.

    def for_a_second_pass(self) -> Self:
        """A view that gives again what this one is about to. `EMACallback(compare=True)` asks for it."""
        second = object.__new__(type(self))
        vars(second).update(vars(self))
        return second

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(_open_afresh(self.loader))


class SeededLoader(LoaderView):
    """The `number`th loader of the epoch or validation `key`.

    `own_seeds` were drawn from its generators, and `name` outlasts it.
    Its first `skip` batches are to be thrown away, and `by_index` they are not even loaded.
    `first_batch` becomes a digest of the first batch, or of its indices, by which a replay can be checked.
    """

    _worker_setup = WorkerSetup

    def __init__(
        self,
        loader: Any,
        seeding: "Seeding",
        key: SeedKey,
        number: int,
        *,
        name: str,
        own_seeds: list[int],
        by_index: bool,
    ) -> None:
        super().__init__(loader)
        self.seeding = seeding
        self.key = (seeding.seed, *key)
        self.number = number
        self.name = name
        self.own_seeds = own_seeds
        self.by_index = by_index
        self.skip = 0
        self.first_batch: str | None = None
        self.worker_states: list[Any] = []  # For persistent workers that have yet to start.
        self._generators = generators_of(loader)
        self._groups = seeding.groups
        # Samplers that know their rank each take a share of one order, so all ranks must draw the same.
        self._shares_order = any(hasattr(each, "rank") for each in list(with_samplers(loader))[1:])
        self._passes = 0  # A shorter loader among several is passed through more than once.

    def __iter__(self) -> Iterator[Any]:
        key = (*self.key, self.number, self._passes)
        self._passes += 1
        return _Batches(self._by_index(key) if self.by_index else self._by_reading(key))

    def _by_index(self, key: SeedKey) -> Iterator[Any]:
        order = self._order(key)
        for _ in islice(order, self.skip):
            self.skip -= 1
            yield None
        first = next(order, None)
        if first is None:
            return
        loader = self.loader
        # A seeded index reseeds the worker that receives it. Without workers, this process does the loading.
        seeded = chain([first], order)
        indices = seeded if loader.num_workers else (_reseeded(each.key, each.index) for each in seeded)
        sampler = getattr(loader._iterator, "_index_sampler", None)
        if not (loader.persistent_workers and isinstance(sampler, _ReplaceableSampler)):
            _retire_workers(loader)
            sampler = _ReplaceableSampler(loader._index_sampler)
        sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        with (
            self._starting_workers(key),
            overridden(sampler, indices=indices),
            overridden(loader, **{sampler_name: sampler}),
        ):
            batches = _start(loader)
        yield from batches

    def _order(self, key: SeedKey) -> Iterator["_SeededIndex"]:
        loading = self._loading_key(key)
        for number, index in enumerate(self._indices(key)):
            self.first_batch = self.first_batch or digest_of_batch(index)
            yield _SeededIndex((*loading, "load", self.seeding.rank, number), index)

    def _indices(self, key: SeedKey) -> Iterator[Any]:
        """Workers ask for indices ahead of time, and a sampler may draw whenever it is asked."""
        groups = [0 for _ in self._groups] if self._shares_order else self._groups
        seed = partial(self._seed_pass, key, groups)
        return drawn_apart(partial(iter, self.loader._index_sampler), self._generators, seed, self.skip)

    def _loading_key(self, key: SeedKey) -> SeedKey:
        """As in torch, the loader's generator seeds its workers. Loaders without any never augment alike."""
        if self.loader.generator is None:
            return key
        # `self.key` has the epoch, since a generator may be given the same seed for each.
        return (*self.key, self.own_seeds[0], 0 if self.loader.num_workers else self.number, key[-1])

    def _starting_workers(self, key: SeedKey) -> AbstractContextManager[None]:
        seed = derive_seeds((*self._loading_key(key), "workers", self.seeding.rank))[0]
        return overridden(self.loader, generator=torch.Generator().manual_seed(seed))

    def _by_reading(self, key: SeedKey) -> Iterator[Any]:
        for batch in self._read(key):
            self.first_batch = self.first_batch or digest_of_batch(batch)
            yield batch

    def _read(self, key: SeedKey) -> Iterator[Any]:
        seed = partial(self._seed_pass, key, self._groups)
        return drawn_apart(partial(self._open_stream, key), self._generators, seed)

    def _open_stream(self, key: SeedKey) -> Any:
        loader = self.loader
        if not has_persistent_workers(loader):
            return _open_afresh(loader)
        setup = running_setup(loader)
        if setup is None:
            _retire_workers(loader)
            setup = self._worker_setup(loader.worker_init_fn, self.worker_states)
        generator = self._seed_persistent_workers(setup, key)
        # A worker's state is known only for the batches with which it reports it.
        reports = {"snapshot_every_n_steps": 1} if holds_a_place(loader.dataset) else {}
        with overridden(loader, worker_init_fn=setup, generator=generator, **reports):
            batches = _start(loader)
        loader._iterator.kit_setup = setup
        return batches

    def _seed_persistent_workers(self, setup: WorkerSetup, key: SeedKey) -> Any:
        """Return the generator from which torch is to seed them, if they have yet to start."""
        setup.seed_next_pass((*self.key, key[-1]))
        first_seed = self.seeding.worker_seed(self.name, draw_seed(self.loader.generator))
        return torch.Generator().manual_seed(first_seed)

    def _seed_pass(self, key: SeedKey, groups: list[int]) -> None:
        # With the 0, a plain shuffle has the order that it had under the first seeding.
        reseed_each([(*key, "order", group, 0) for group in groups])
        for generator, own_seed in zip(self._generators, self.own_seeds, strict=True):
            generator.manual_seed(derive_seeds((self.seeding.seed, own_seed, key[-1]))[0])


def has_persistent_workers(loader: Any) -> bool:
    return has_default_iterator(loader) and bool(loader.persistent_workers)


def sampler_seeds(loader: object) -> list[int]:
    """The seeds of samplers that, like DistributedSampler, make their own generator."""
    seeds = (getattr(each, "seed", None) for each in with_samplers(loader))
    return sorted({seed for seed in seeds if type(seed) is int})


@dataclass
class _SeededIndex:
    """Unpickles as its bare index, and reseeds the process in doing so: a worker, just before it loads."""

    key: SeedKey
    index: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _reseeded, (self.key, self.index)


def _reseeded(key: SeedKey, index: Any) -> Any:
    reseed(key)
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


def _open_afresh(loader: Any) -> Any:
    if not has_default_iterator(loader):
        return iter(loader)
    _retire_workers(loader)
    return _start(loader)


def _start(loader: Any) -> Any:
    with overridden(loader, worker_init_fn=partial(start_worker, loader.worker_init_fn)):
        return iter(loader)


def _retire_workers(loader: Any) -> None:
    loader._iterator = None
    if is_torchdata(loader):  # A StatefulDataLoader remembers having made an iterator.
        loader.load_state_dict({})
