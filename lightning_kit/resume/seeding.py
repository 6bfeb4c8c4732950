"""The seeds of the global generators, each decided by a moment of the run.

Ranks that the user seeded alike draw alike, since they may shuffle one stream and then each take a share.
Only in a training step, and in loading the samples that it was dealt, does every rank draw its own numbers.

cuDNN's recurrent layers keep a dropout state that no checkpoint holds, and build it anew after each seeding.
That is what makes them exact, and it costs them a wait for the device in each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl

from lightning_kit.core.rng import fingerprints, isolated_rng, reseed, reseed_each
from lightning_kit.trainer.ranks import from_each_rank

# For each global generator, the first rank on which it is as it is on this one.
Groups = list[int]


class Seeding:
    """A run keeps the rules that it began with, so a change to any seed needs another `version`."""

    version = 2

    def __init__(self, trainer: pl.Trainer, seed: int) -> None:
        self.trainer = trainer
        self.seed = seed
        self._groups_at_start: Groups = []
        self._groups: Groups = []  # Empty until the first `on_train_start` is over.
        self._left_by_callbacks: list[list[str]] = []
        self._worker_seeds: dict[str, int] = {}

    @property
    def rank(self) -> int:
        """The rank among replicas. The ranks that share one by tensor parallelism must draw alike."""
        return int((self.trainer.distributed_sampler_kwargs or {}).get("rank", 0))

    @property
    def groups(self) -> Groups:
        """All ranks must ask together the first time."""
        if not self._groups_at_start:
            self._groups_at_start = self._find_groups([])
        return self._groups or self._groups_at_start

    def state(self) -> dict[str, Any]:
        return {
            "groups_at_start": self._groups_at_start,
            "groups": self._groups,
            "worker_seeds": dict(self._worker_seeds),
        }

    def load(self, state: dict[str, Any]) -> None:
        self._groups_at_start = state["groups_at_start"]
        self._groups = state["groups"]
        self._worker_seeds = dict(state["worker_seeds"])

    def reseed_rank(self, *key: int | str) -> None:
        reseed((self.seed, self.rank, *key), self._device)

    def reseed_group(self, *key: int | str) -> None:
        reseed_each([(self.seed, group, *key) for group in self.groups], self._device)

    def worker_seed(self, loader_name: str, drawn: int) -> int:
        """The seed with which a loader's persistent workers first started, before any resume."""
        return self._worker_seeds.setdefault(loader_name, drawn)

    @contextmanager
    def whole_run(self) -> Iterator[None]:
        with isolated_rng(self._device):
            self._reseed_start("start")
            yield

    @contextmanager
    def starting_callback(self) -> Iterator[None]:
        """A callback that restores the generators on a resume must not change what later hooks draw."""
        with isolated_rng(self._device):
            self._reseed_start("callback")
            before = fingerprints(self._device)
            yield
            pairs = zip(before, fingerprints(self._device), strict=True)
            self._left_by_callbacks.append(["" if new == old else new for old, new in pairs])

    def note_start_of_training(self) -> None:
        """Hooks may have seeded the ranks alike, or apart. A resume has seen that already."""
        if not self._groups:
            self._groups = self._find_groups(self._left_by_callbacks)

    def split_groups(self, prints: list[str]) -> None:
        """Ranks that drew alike go on doing so only where they have the same fingerprint in `prints`."""
        if prints:
            self.reseed_group("split")
            self._groups = self._find_groups([prints])

    def note_start_of_epoch(self) -> None:
        self._groups = self._find_groups([])

    @property
    def _device(self) -> Any:
        return self.trainer.strategy.root_device

    def _reseed_start(self, occasion: str) -> None:
        """`on_train_start` runs in each resume too, and must draw what it drew the first time."""
        groups = self._groups_at_start or self.groups
        reseed_each([(self.seed, group, occasion) for group in groups], self._device)

    def _find_groups(self, earlier: list[list[str]]) -> Groups:
        own = ["".join(prints) for prints in zip(*earlier, fingerprints(self._device), strict=True)]
        replicas = dict(reversed(from_each_rank(self.trainer, (self.rank, own))))
        return [
            min(rank for rank, prints in replicas.items() if prints[index] == own_print)
            for index, own_print in enumerate(replicas[self.rank])
        ]
