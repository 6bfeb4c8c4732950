"""The loaders of a fit: built from a seed, and opened at any batch of an epoch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

import pytorch_lightning as pl
from tqdm.auto import tqdm

from lightning_kit.core.rng import Place, isolated_rng
from lightning_kit.resume.seeded_loader import SeededLoader, sampler_seeds
from lightning_kit.resume.streams import (
    has_default_iterator,
    is_indexed,
    is_stateful,
    is_torchdata,
    part_states,
    put_back,
    put_back_own_loader,
    state_of,
    stateful_parts,
)
from lightning_kit.resume.workers import worker_states
from lightning_kit.trainer.lightning import private
from lightning_kit.trainer.wrapping import overridden


def data_rank(trainer: pl.Trainer) -> int:
    """The rank among replicas. The ranks that share one replica by tensor parallelism must draw alike."""
    return int((trainer.distributed_sampler_kwargs or {}).get("rank", 0))


class FitData:
    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self._views: list[SeededLoader] = []
        self._states_at_epoch_start: dict[str, Any] = {"loaders": []}
        # For workers that are not running: before a resume starts them, and after the fit.
        self._worker_states: list[tuple[object, list[Any]]] = []

    def build_training_loaders(self, original: Callable[[], None], seed: int) -> None:
        fit_loop = self.trainer.fit_loop

        # Lightning calls this between making the loaders and starting on them, which it does too early to
        # be of use. Placeholders keep it from reading, and from moving a stateful loader to mid-epoch.
        def hold_back(*_: Any, **__: Any) -> None:
            stack.enter_context(_replacing_loaders(fit_loop, map(_placeholder, self._loaders())))

        with ExitStack() as stack, overridden(fit_loop, _load_combined_loader_states=hold_back):
            self.build_loaders(original, seed)
        fit_loop._last_train_dl_reload_epoch = self._reload_epoch()

    def build_loaders(self, original: Callable[[], None], seed: int) -> None:
        # The same on all ranks, since a `random_split` may be among what is built.
        with isolated_rng(self.trainer.strategy.root_device, (seed, "loaders", self._reload_epoch())):
            original()

    def open_validation(self, original: Callable[[], None], place: Place) -> None:
        loop = self.trainer.fit_loop.epoch_loop.val_loop
        with _replacing_loaders(loop, self._seeded_views(loop, place)):
            original()

    def certain_validation_batches(self) -> int:
        """How many batches the open validation is sure to have. A stream's length is only a claim."""
        fetcher = private(self.trainer, "fit_loop.epoch_loop.val_loop._data_fetcher")
        return int(fetcher.length or 0) if all(map(is_indexed, fetcher.combined_loader.flattened)) else 0

    def open_epoch(self, fetcher: Any, place: Place, skip: int) -> None:
        """Start an epoch's data, and pass over its first `skip` batches."""
        fit_loop = self.trainer.fit_loop
        self._states_at_epoch_start = self.states(within_epoch=False)
        self._views = self._seeded_views(fit_loop, place, skip)
        for view, states in zip(self._views, self._states_at_epoch_start["streams"], strict=True):
            view.worker_states = states.get("workers", [])
        with _replacing_loaders(fit_loop, self._views):
            iter(fetcher)
        if skip:
            consumed = islice(iter(fetcher.__next__, None), skip)  # `iter(fetcher)` would start it over.
            quiet = not self.trainer.is_global_zero or all(map(is_indexed, self._loaders()))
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

    def _stream_states(self, loader: object) -> dict[str, Any]:
        workers = self._noted_states(loader)
        return part_states(loader) | ({"workers": workers} if workers else {})

    def note_workers(self) -> None:
        """Keep the states of persistent workers, which Lightning drops at the end of the fit."""
        self._worker_states = [
            (loader, states)
            for loader in self._loaders()
            if (states := worker_states(loader) or self._noted_states(loader))
        ]

    def _noted_states(self, loader: object) -> list[Any]:
        return next((states for owner, states in self._worker_states if owner is loader), [])

    def load_states(self, saved: dict[str, Any]) -> None:
        fit_loop, epoch = self.trainer.fit_loop, saved.get("built_in_epoch", self._reload_epoch())
        if epoch < self._reload_epoch() and (saved["loaders"] or any(saved["streams"])):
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
            for name, part in stateful_parts(loader).items():
                if name in states:
                    put_back(part, states[name])
            self._worker_states.append((loader, states.get("workers", [])))

    def layout(self) -> dict[str, Any]:
        """The settings that decide what is in each batch."""
        if not (loaders := self._loaders()):
            return {}
        return {
            "the batch size": ", ".join(str(_batch_size(loader)) for loader in loaders),
            "the number of batches": str(self.trainer.num_training_batches),
            "the sampler's seed": [seed for loader in loaders for seed in sampler_seeds(loader)],
            "num_workers": [
                getattr(loader, "num_workers", 0) for loader in loaders if not is_indexed(loader)
            ],
        }

    def is_in_order(self) -> bool:
        return all(getattr(loader, "in_order", True) or not loader.num_workers for loader in self._loaders())

    def _loaders(self) -> list[Any]:
        combined = private(self.trainer.fit_loop, "_combined_loader")
        return [] if combined is None else list(combined.flattened)

    def _stateful_loaders(self) -> list[Any]:
        return [each for each in self._loaders() if is_stateful(each) and not has_default_iterator(each)]

    def _seeded_views(self, loop: object, place: Place, skip: int = 0) -> list[SeededLoader]:
        loaders, rank = private(loop, "_combined_loader").flattened, data_rank(self.trainer)
        return [SeededLoader(loader, (*place, number), rank, skip) for number, loader in enumerate(loaders)]

    def _reload_epoch(self) -> int:
        """The epoch in which a run that never stopped has last built its loaders."""
        period = private(self.trainer, "reload_dataloaders_every_n_epochs")
        return int(self.trainer.current_epoch // period * period) if period else 0


@contextmanager
def _replacing_loaders(loop: object, replacements: Iterable[Any]) -> Iterator[None]:
    """Iterators made in the block keep the replacements; `trainer.train_dataloader` stays the user's."""
    with overridden(private(loop, "_combined_loader"), _flattened=list(replacements)):
        yield


def _placeholder(loader: Any) -> Any:
    with suppress(TypeError, NotImplementedError):
        return range(len(loader))
    return iter(())


def _batch_size(loader: object) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if type(size) is int else None
