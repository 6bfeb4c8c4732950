"""Putting one candidate after another into a module, and the module's own weights back after an error."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.descriptions.adapters import describe_adapters
from lightning_kit.checkpoint.loaders import load_from_reader
from lightning_kit.checkpoint.model_state import load_state
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.attached import attached
from lightning_kit.core.content import address, digest
from lightning_kit.core.internals import all_modules
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import named_tensors
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State, canonical, misfits, own_entries, renamed
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import BaseMismatchError, CheckpointError
from lightning_kit.frozen.base import Omitted
from lightning_kit.io.conventions import KEY
from lightning_kit.runs.average import as_checkpoint
from lightning_kit.runs.file_weights import FileWeights
from lightning_kit.runs.mean import Mean, adapter_settings
from lightning_kit.trainer.interrupts import uninterrupted
from lightning_kit.trainer.modes import reloading, unmerged


class Member(NamedTuple):
    """One set of a file's weights."""

    path: str
    weights: str | None  # None for those that were evaluated


@dataclass(frozen=True)
class Candidate:
    """The mean of the `members`, or without any the module's own weights. `changes` replace some tensors."""

    name: str
    members: tuple[Member, ...] = ()
    changes: Callable[[], Mapping[str, Tensor]] | None = None


class Loader:
    """What a load is about to overwrite waits in temporary files, so that it takes no memory."""

    def __init__(self, module: nn.Module, averages: Averages, step: int) -> None:
        self.module = module
        self.own_averages = averages
        self.own_step = step
        self._base: dict[str, str] = {}
        self._adapters = adapter_settings(describe_adapters(module))
        self._modes = {layer: layer.training for layer in all_modules(module)}
        self._folder = tempfile.TemporaryDirectory(prefix="lightning_kit-")
        self._backups: list[Path] = []
        self._backed_up: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        with uninterrupted(), self._folder:
            if kind is not None:
                self._restore()
                for layer, training in self._modes.items():  # Lightning leaves a failed run in eval mode.
                    layer.training = training

    def has_base(self, omitted: Mapping[str, Omitted]) -> bool:
        """Whether the module has these frozen weights now."""
        parts = parallel_parts(self.module)
        with unmerged(self.module):
            own = renamed(own_entries(self.module), lambda key: without_parallel(key, parts))
            return all(key in own and digest(own[key]) == each.digest for key, each in omitted.items())

    def share_base(self, omitted: Mapping[str, Omitted]) -> None:
        """From now on, a file that omits one of these tensors must have had the same."""
        self._base.update({key: record.digest for key, record in omitted.items()})

    def open(self, member: Member) -> FileWeights:
        """Refuse a file whose tensors would load, and mean something else in this module."""
        file = FileWeights(member.path, member.weights, trusted=False)
        shared = self._base.keys() & file.omitted.keys()
        if keys := sorted(key for key in shared if file.omitted[key].digest != self._base[key]):
            raise BaseMismatchError(f"{member.path} has another base: it differs in {first_names(keys)}.")
        saved = adapter_settings(file.reader.checkpoint.get(KEY, {}).get("adapters", {}))
        if fields := [name for name in saved if saved[name] != self._adapters.get(name, saved[name])]:
            raise CheckpointError(f"{member.path} and the module differ in {first_names(fields)}.")
        return file

    def load(self, candidate: Candidate) -> str:
        """Return a digest of the weights, which is the same for equal candidates."""
        # A load that is not strict leaves some tensors as they are, and they must not be an earlier one's.
        if not (candidate.members and getattr(self.module, "strict_loading", True)):
            self._restore()
        if candidate.members:
            path, checkpoint = self.checkpoint_of(candidate.members)
            reader = CheckpointReader(path, trusted=False, checkpoint=checkpoint)
            load_from_reader(self.module, reader, before_load=self._before_load)
            del reader, checkpoint  # before the changes are made
        if candidate.changes:
            changes = candidate.changes()
            own = named_tensors(self.module)
            matching = {name: own[name] for name in changes if name in own}
            if found := misfits(matching, dict(changes), "the module"):
                raise CheckpointError(f"These snapshots are of another model. Tensors: {found}.")
            self._back_up(dict(changes))
            with reloading(self.module):
                attached(self.module, Averages).set_training_weights(dict(changes))
        with unmerged(self.module):
            return digest(dict(own_entries(self.module)))

    def checkpoint_of(self, members: tuple[Member, ...]) -> tuple[str, Checkpoint]:
        """Their mean as a weights-only checkpoint, and the path from which its base file is found."""
        with tempfile.TemporaryFile() as scratch:
            mean = Mean(scratch, later_is_newer=False)
            for member in members:
                file = self.open(member)
                mean.add(file)
                file.held.clear()  # before the next is opened
                del file
            return mean.newest.path, as_checkpoint(mean, None)

    def _before_load(self, incoming: State) -> None:
        incoming = canonical(incoming)
        if not getattr(self.module, "strict_loading", True):  # A strict load says so itself.
            self._refuse_lacking(incoming)
        self._back_up(incoming)

    def _refuse_lacking(self, incoming: State) -> None:
        own = own_entries(self.module)
        given = {id(own[key]) for key in own.keys() & incoming.keys()}
        trained = [key for key, value in own.items() if getattr(value, "requires_grad", False)]
        if lacking := [key for key in trained if id(own[key]) not in given]:
            raise CheckpointError(f"It lacks {first_names(lacking)}, which this module trains.")

    def _back_up(self, incoming: State) -> None:
        with unmerged(self.module):
            own = own_entries(self.module)
            # The base comes back as the module's own tensors, and is left alone.
            keys = [
                key
                for key, value in own.items()
                if key not in self._backed_up and key in incoming and address(incoming[key]) != address(value)
            ]
            if keys:
                path = Path(self._folder.name, f"{len(self._backups)}.pt")
                torch.save({key: own[key] for key in keys}, path)
                self._backups.append(path)
                self._backed_up.update(keys)

    def _restore(self) -> None:
        if not self._backups:
            return
        with reloading(self.module):
            state = canonical(self.module.state_dict())
            for path in self._backups:
                # The files are this process's own, and an extra state may be any object.
                state.update(torch.load(path, map_location="cpu", mmap=True, weights_only=False))
            load_state(self.module, state, "The module's own state", strict=False)
