"""The loaders of a fit: built from a seed, and opened at any batch of an epoch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

import pytorch_lightning as pl
from torch import Generator, Tensor
from torch.utils.data import Subset
from tqdm.auto import tqdm

from lightning_kit.core.loaders import generators_of
from lightning_kit.core.rng import SeedKey, fingerprints, isolated_rng
from lightning_kit.resume.data.generators import draw_seed, set_states
from lightning_kit.resume.data.seeded_loader import (
    LoaderView,
    SeededLoader,
    has_persistent_workers,
    sampler_seeds,
)
from lightning_kit.resume.data.streams import (
    has_default_iterator,
    holder_states,
    is_indexed,
    is_stateful,
    is_torchdata,
    place_holders,
    put_back,
    put_back_own_loader,
    state_of,
)
from lightning_kit.resume.data.workers import worker_states
from lightning_kit.resume.first_seeding import FirstSeededLoader, FirstSeeding
from lightning_kit.resume.seeding import Seeding
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.wrapping import overridden


class FitData:
    def __init__(self, trainer: pl.Trainer, seeding: Seeding) -> None:
        self.trainer = trainer
        self.seeding = seeding
        self._views: list[SeededLoader] = []
        self._left_by_loaders: list[str] = []  # The global generators after `train_dataloader` last ran.
        self._states_at_epoch_start: dict[str, Any] = {"loaders": []}
        # For workers that are not running: before a resume starts them, and after the fit.
        self._worker_states: list[tuple[object, list[Any]]] = []
        self._own_seeds: list[list[int]] = []  # What this epoch drew from each loader's generators.
        self._before_validation: dict[Generator, Tensor] = {}
        self._for_validation_generators: list[Tensor] = []  # On a resume, until those loaders are built.

    def build_training_loaders(self, original: Callable[[], None]) -> None:
        fit_loop = self.trainer.fit_loop

        # Lightning calls this between making the loaders and starting on them, which it does too early to
        # be of use. Stand-ins keep it from reading, and from moving a stateful loader to mid-epoch.
        def hold_back(*_: Any, **__: Any) -> None:
            self._left_by_loaders = fingerprints(self.trainer.strategy.root_device)
            stack.enter_context(_replacing_loaders(fit_loop, map(_stand_in, self._loaders())))

        with ExitStack() as stack, overridden(fit_loop, _load_combined_loader_states=hold_back):
            self._build_loaders(original)
        fit_loop._last_train_dl_reload_epoch = self._reload_epoch()

    def prepare_new_epoch(self) -> None:
        """Reload ahead of the epoch's start hooks, since `train_dataloader` may seed the ranks apart."""
        self.trainer.fit_loop.setup_data()
        self.seeding.split_groups(self._left_by_loaders)

    def build_validation_loaders(self, original: Callable[[], None]) -> None:
        self._build_loaders(original)
        if generators := self._validation_generators():
            set_states(generators, self._for_validation_generators)
            self._for_validation_generators = []

    def _build_loaders(self, original: Callable[[], None]) -> None:
        # The same on all ranks, since a `random_split` may be among what is built.
        key = (self.seeding.seed, "loaders", self._reload_epoch())
        with isolated_rng(self.trainer.strategy.root_device, key):
            original()

    def open_validation(self, original: Callable[[], None], key: SeedKey) -> None:
        """A validation is never entered halfway, so only workers that outlast it need seeds of ours."""
        loop = self.trainer.fit_loop.epoch_loop.val_loop
        loaders = _loaders_of(loop)
        self._before_validation = {each: each.get_state() for each in generators_of(*loaders)}
        views = [
            self._seeded_view(loaders, number, key, _draw_seeds(loader))
            if has_persistent_workers(loader) or isinstance(self.seeding, FirstSeeding)
            else LoaderView(loader)
            for number, loader in enumerate(loaders)
        ]
        with _replacing_loaders(loop, views):
            original()

    def close_validation(self) -> None:
        """Its loaders may share a generator with those of training."""
        set_states(self._before_validation, self._before_validation.values())
        self._before_validation = {}

    def certain_validation_batches(self) -> int:
        """How many batches the open validation is sure to have. A stream's length is only a claim."""
        fetcher = private(self.trainer, "fit_loop.epoch_loop.val_loop._data_fetcher")
        return int(fetcher.length or 0) if all(map(is_indexed, fetcher.combined_loader.flattened)) else 0

    def open_epoch(self, fetcher: Any, key: SeedKey, skip: int, *, is_new: bool) -> None:
        """Start an epoch's data, and pass over its first `skip` batches."""
        fit_loop = self.trainer.fit_loop
        loaders = self._loaders()
        if is_new or list(map(len, self._own_seeds)) != [len(generators_of(each)) for each in loaders]:
            self._own_seeds = list(map(_draw_seeds, loaders))
        self._states_at_epoch_start = self.states(within_epoch=False)
        self._views = [
            self._seeded_view(loaders, number, key, seeds) for number, seeds in enumerate(self._own_seeds)
        ]
        for view, states in zip(self._views, self._states_at_epoch_start["streams"], strict=True):
            view.skip = skip
            view.worker_states = states.get("workers", [])
        with _replacing_loaders(fit_loop, self._views):
            iter(fetcher)
        if skip:
            consumed = islice(iter(fetcher.__next__, None), skip)  # `iter(fetcher)` would start it over.
            quiet = not self.trainer.is_global_zero or all(view.by_index for view in self._views)
            for _ in tqdm(consumed, "Replaying consumed batches", total=skip, disable=quiet):
                pass

    def first_batches(self) -> list[str | None]:
        return [view.first_batch for view in self._views]

    def states(self, within_epoch: bool) -> dict[str, Any]:
        """The states from which the loaders begin this epoch, or else the next."""
        if within_epoch:
            return self._states_at_epoch_start
        self.note_workers()
        return {
            "loaders": [state_of(loader) for loader in self._stateful_loaders()],
            "streams": [self._stream_states(loader) for loader in self._loaders()],
            "built_in_epoch": max(self.trainer.fit_loop._last_train_dl_reload_epoch, 0),
        }

    def generator_states(self) -> dict[str, Any]:
        def states(generators: list[Generator]) -> list[Tensor]:
            return [self._before_validation.get(each, each.get_state()) for each in generators]

        return {
            "training": states(generators_of(*self._loaders())),
            "validation": self._for_validation_generators or states(self._validation_generators()),
            "epoch_seeds": self._own_seeds,
        }

    def _validation_generators(self) -> list[Generator]:
        shared = generators_of(*self._loaders())
        loaders = _loaders_of(self.trainer.fit_loop.epoch_loop.val_loop)
        return [each for each in generators_of(*loaders) if each not in shared]

    def _stream_states(self, loader: object) -> dict[str, Any]:
        workers = self._noted_states(loader)
        return holder_states(loader) | ({"workers": workers} if workers else {})

    def note_workers(self) -> None:
        """Keep the states of persistent workers, which Lightning drops at the end of the fit."""
        found = [(loader, worker_states(loader) or self._noted_states(loader)) for loader in self._loaders()]
        self._worker_states = [(loader, states) for loader, states in found if states]

    def _noted_states(self, loader: object) -> list[Any]:
        return next((states for owner, states in self._worker_states if owner is loader), [])

    def load_states(self, saved: dict[str, Any]) -> None:
        fit_loop = self.trainer.fit_loop
        epoch = saved.get("built_in_epoch", self._reload_epoch())
        generators = saved.get("generators", {"training": [], "validation": [], "epoch_seeds": []})
        has_states = saved["loaders"] or any(saved.get("streams", [])) or generators["training"]
        if epoch < self._reload_epoch() and has_states:
            # The states are those of the loaders before a reload, with which the next may share a stream.
            fit_loop._combined_loader = None
            with overridden(fit_loop.epoch_progress.current, processed=epoch, completed=epoch):
                fit_loop.setup_data()
        limit = self.trainer.limit_train_batches
        for loader, state in zip(self._stateful_loaders(), saved["loaders"], strict=False):
            put_back_own_loader(loader, state, is_cut_short=isinstance(limit, int) or limit < 1)
        for loader, states in zip(self._loaders(), saved.get("streams", []), strict=False):
            if is_torchdata(loader) and has_default_iterator(loader):
                loader.next_iter_state = None  # A data module may have given it the place in mid-epoch.
            for name, holder in place_holders(loader).items():
                if name in states:
                    put_back(holder, states[name])
            self._worker_states.append((loader, states.get("workers", [])))
        self._load_generators(generators)  # Last, since putting a stream back reads from it.

    def _load_generators(self, saved: dict[str, Any]) -> None:
        set_states(generators_of(*self._loaders()), saved["training"])
        self._own_seeds = saved["epoch_seeds"]
        # Loaders that are built anew come with their seeds, and a validation moves none.
        if not private(self.trainer, "reload_dataloaders_every_n_epochs"):
            self._for_validation_generators = saved["validation"]
            self.build_validation_loaders(lambda: None)

    def layout(self) -> dict[str, Any]:
        """The settings that decide what is in each batch."""
        loaders = self._loaders()
        if not loaders:
            return {}
        return {
            "the batch size": ", ".join(str(_batch_size(loader)) for loader in loaders),
            "the number of batches": str(self.trainer.num_training_batches),
            "the start of the data's split": [
                index for loader in loaders for index in _first_of_split(loader)
            ],
            "the sampler's seed": [seed for loader in loaders for seed in sampler_seeds(loader)],
            "num_workers": [
                getattr(loader, "num_workers", 0)
                for loader in loaders
                if not self._goes_by_index(loader, loaders)
            ],
        }

    def is_in_order(self) -> bool:
        return all(getattr(loader, "in_order", True) or not loader.num_workers for loader in self._loaders())

    def _loaders(self) -> list[Any]:
        return _loaders_of(self.trainer.fit_loop)

    def _stateful_loaders(self) -> list[Any]:
        return [each for each in self._loaders() if is_stateful(each) and not has_default_iterator(each)]

    def _seeded_view(self, loaders: list[Any], number: int, key: SeedKey, seeds: list[int]) -> SeededLoader:
        kind = FirstSeededLoader if isinstance(self.seeding, FirstSeeding) else SeededLoader
        loader = loaders[number]
        name = f"{key[0]} {number} of epoch {self._reload_epoch()}"
        by_index = self._goes_by_index(loader, loaders)
        return kind(loader, self.seeding, key, number, name=name, own_seeds=seeds, by_index=by_index)

    def _goes_by_index(self, loader: Any, loaders: list[Any]) -> bool:
        """A seed for each batch would unpair loaders whose workers the user seeds alike."""
        if not is_indexed(loader):
            return False
        # New persistent workers of torchdata's draw one more order than running ones, which no replay would.
        if isinstance(self.seeding, FirstSeeding) or (is_torchdata(loader) and loader.persistent_workers):
            return True
        return not (_has_seeded_workers(loader) and sum(map(_has_seeded_workers, loaders)) > 1)

    def _reload_epoch(self) -> int:
        """The epoch in which a run that never stopped has last built its loaders."""
        period = private(self.trainer, "reload_dataloaders_every_n_epochs")
        return int(self.trainer.current_epoch // period * period) if period else 0


def _loaders_of(loop: object) -> list[Any]:
    combined = private(loop, "_combined_loader")
    return [] if combined is None else list(combined.flattened)


def _draw_seeds(loader: object) -> list[int]:
    return list(map(draw_seed, generators_of(loader)))


def _has_seeded_workers(loader: Any) -> bool:
    """Whether a `worker_init_fn` of the user's may seed them. Lightning's follows the loader's seed."""
    function = getattr(loader, "worker_init_fn", None)
    is_lightnings = getattr(getattr(function, "func", None), "__name__", "") == "pl_worker_init_function"
    return function is not None and not is_lightnings and loader.num_workers > 0


@contextmanager
def _replacing_loaders(loop: object, replacements: Iterable[Any]) -> Iterator[None]:
    """Iterators made in the block keep the replacements; `trainer.train_dataloader` stays the user's."""
    with overridden(private(loop, "_combined_loader"), _flattened=list(replacements)):
        yield


def _stand_in(loader: Any) -> Any:
    with suppress(TypeError, NotImplementedError):
        return range(len(loader))
    return iter(())


def _first_of_split(loader: object) -> list[int]:
    """An unseeded `random_split` before the fit would move validation samples into a resumed training."""
    dataset = getattr(loader, "dataset", None)
    return list(map(int, islice(dataset.indices, 5))) if isinstance(dataset, Subset) else []


def _batch_size(loader: object) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if type(size) is int else None
