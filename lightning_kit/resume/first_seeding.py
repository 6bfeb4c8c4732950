"""The seeds of runs whose checkpoints name no `seeding`. They go on by these, or they would not be exact.

Here every rank and every loader draws its own numbers, and every batch is seeded anew, in validation too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Generator

from lightning_kit.core.loaders import with_samplers
from lightning_kit.core.rng import SeedKey, derive_seeds, fingerprints, reseed
from lightning_kit.resume.data.seeded_loader import SeededLoader
from lightning_kit.resume.data.workers import WorkerSetup
from lightning_kit.resume.seeding import Groups, Seeding


class FirstSeeding(Seeding):
    version = 1

    def _find_groups(self, earlier: list[list[str]]) -> Groups:
        return [self.rank for _ in fingerprints()]


class _FirstWorkerSetup(WorkerSetup):
    def _seed_pass(self, info: Any) -> None:
        object.__setattr__(info, "seed", int(self._seed) + info.id)
        reseed((info.seed,))


class FirstSeededLoader(SeededLoader):
    _worker_setup = _FirstWorkerSetup

    def _indices(self, key: SeedKey) -> Iterator[Any]:
        self._reseed_order(key, 0)
        for number, index in enumerate(self.loader._index_sampler):
            yield index
            self._reseed_order(key, number + 1)

    def _loading_key(self, key: SeedKey) -> SeedKey:
        return key

    @contextmanager
    def _starting_workers(self, key: SeedKey) -> Iterator[None]:
        reseed((*key, "workers", self.seeding.rank))
        yield

    def _read(self, key: SeedKey) -> Iterator[Any]:
        self._reseed_order(key, 0)
        for number, batch in enumerate(self._open_stream(key)):
            yield batch
            self._reseed_order(key, number + 1)
            reseed((*key, "load", self.seeding.rank, number + 1))

    def _seed_persistent_workers(self, setup: WorkerSetup, key: SeedKey) -> Any:
        setup.seed_next_pass((*key, "workers", self.seeding.rank))
        return self.loader.generator

    def _reseed_order(self, key: SeedKey, number: int) -> None:
        key = (*key, "order", 0 if self._shares_order else self.seeding.rank, number)
        reseed(key)
        for position, generator in enumerate(self._generators_with_repeats):
            generator.manual_seed(derive_seeds((*key, position))[0])

    @cached_property  # Its sampler is replaced while workers start.
    def _generators_with_repeats(self) -> list[Generator]:
        """One that the loader shares with its sampler comes twice."""
        found = (getattr(owner, "generator", None) for owner in with_samplers(self.loader))
        return [each for each in found if isinstance(each, Generator)]
