"""Persistent workers over a stream. They hold its place, so they stay, and are seeded anew for each pass."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import _DatasetKind, get_worker_info

from lightning_kit.core.rng import SeedKey, derive_seeds, fingerprints, reseed_each
from lightning_kit.resume.data.streams import holds_a_place, is_torchdata, put_back
from lightning_kit.trainer.lightning import private


class WorkerSetup:
    """A `worker_init_fn` that goes on from saved `states`, if there is one for each worker."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None, states: list[Any]) -> None:
        self._worker_init_fn = worker_init_fn
        self._states = states
        self._seed = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._first_seed = 0
        self._first_states: list[str] = []

    def seed_next_pass(self, key: SeedKey) -> None:
        self._seed.fill_(derive_seeds(key)[0] >> 2)

    def __call__(self, worker_id: int) -> None:
        info: Any = get_worker_info()
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        self._first_seed = info.seed
        self._first_states = fingerprints()
        if len(self._states) == info.num_workers:
            put_back(info.dataset, **self._states[worker_id])
        # A worker has no hook between passes, but makes a fetcher for each.
        _DatasetKind.create_fetcher = partial(self._begin_pass, _DatasetKind.create_fetcher)  # type: ignore[method-assign]

    def _begin_pass(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._seed_pass(get_worker_info())
        return original(*args, **kwargs)

    def _seed_pass(self, info: Any) -> None:
        """Workers that began alike, in other loaders or on other ranks, stay alike."""
        base = derive_seeds((int(self._seed), self._first_seed - info.id))[0] >> 2
        object.__setattr__(info, "seed", base + info.id)  # It is frozen.
        reseed_each([(int(self._seed), state) for state in self._first_states])


def running_setup(loader: Any) -> WorkerSetup | None:
    """The setup of the loader's present workers, if they began with one."""
    setup = getattr(getattr(loader, "_iterator", None), "kit_setup", None)
    return setup if isinstance(setup, WorkerSetup) else None


def worker_states(loader: Any) -> list[Any]:
    """For each worker, its dataset's last reported state, and how many samples it has been asked for since.

    Those are lost when an epoch is cut short, with or without a resume.
    """
    if not (is_torchdata(loader) and running_setup(loader) and holds_a_place(loader.dataset)):
        return []
    iterator = loader._iterator
    states = []
    is_working = private(iterator, "_workers_status")
    tasks = private(iterator, "_task_info").values()
    ahead = Counter(worker for worker, *result in tasks if result or is_working[worker])
    size = (loader.batch_size or 1) if isinstance(loader.dataset, Iterable) else 0
    for worker in range(loader.num_workers):
        reported = private(iterator, "_worker_snapshots")[f"worker_{worker}"].get_state()
        state = reported["dataset_state"]
        if state is None:  # The dataset is its own iterator.
            state = reported["fetcher_state"]["dataset_iter_state"]
        states.append({"state": copy.deepcopy(state), "ahead": ahead[worker] * size})
    return states
