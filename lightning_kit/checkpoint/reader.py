"""A checkpoint opened outside a Trainer, whoever wrote it and in whichever format."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import nn

from lightning_kit.checkpoint.foreign.layouts import Foreign, find_averages, is_same_save
from lightning_kit.checkpoint.foreign.names import ForeignWeights
from lightning_kit.checkpoint.foreign.section import (
    as_section,
    lightnings_own_average,
    one_foreign_set,
    with_old_entries,
)
from lightning_kit.checkpoint.formats import open_checkpoint
from lightning_kit.checkpoint.hyperparameters.entries import opened_entry
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS
from lightning_kit.checkpoint.sections import Checkpoint, sections_of
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.messages import warn
from lightning_kit.core.state import State
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base_file import base_paths
from lightning_kit.io.conventions import IF_TRUSTED, SIBLING, sibling_of, state_key_of
from lightning_kit.io.storage import PathLike, exists
from lightning_kit.io.unbuilt import holds_unbuilt


class CheckpointReader:
    """Tells which sets of weights a checkpoint has, and gives them out.

    `read_tensors` and `lazy` are those of `Container.read`. `mapped` is `lazy` for the formats that then
    leave nothing out. Call `check_unchanged` once its tensors have been used. Whoever has fetched the file
    already passes `downloaded`, and whoever has read it, `checkpoint`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        trusted: bool,
        read_tensors: bool = True,
        lazy: bool = False,
        mapped: bool = False,
        downloaded: Path | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.path = path
        self.trusted = trusted
        self._read_tensors = read_tensors
        self._lazy = lazy
        self._has_only_weights = False
        self._mapped_files: dict[Path, os.stat_result] = {}
        if checkpoint is None:
            with open_checkpoint(path, trusted=trusted, downloaded=downloaded) as container:
                self._has_only_weights = container.has_only_weights
                if mapped and container.can_be_mapped:
                    self._mapped_files[container.path] = container.path.stat()
                    lazy = True
                checkpoint = container.read(read_tensors=read_tensors, lazy=lazy)
        if not (isinstance(checkpoint, dict) and state_key_of(checkpoint)):
            raise CheckpointError(
                f"{path} is not a checkpoint: it has no 'state_dict' or 'model' entry. "
                "A bare state dict loads with module.load_state_dict(torch.load(path))."
            )
        self.state_key = state_key_of(checkpoint)
        state = checkpoint[self.state_key]
        self.checkpoint = _with_entry_replaced(checkpoint, state, opened_entry(self.state_key, state, path))
        self.sections = sections_of(checkpoint, path)
        self.averages = self.sections.averages or lightnings_own_average(checkpoint, "ema")

    def check_unchanged(self) -> None:
        """A mapping outlasts a deletion or a rename, but follows a file that is written in place."""
        for path, before in self._mapped_files.items():
            with suppress(FileNotFoundError):
                now = path.stat()
                if os.path.samestat(now, before) and now.st_mtime_ns != before.st_mtime_ns:
                    raise CheckpointError(
                        f"{self.path} was written to while it was read. Try again, or use a copy of it."
                    )

    # What the checkpoint has.

    @property
    def files(self) -> list[PathLike]:
        """This checkpoint, and where the files that belong to it may be."""
        return [self.path, sibling_of(self.path), *base_paths(self.sections.base, self.path)]

    @cached_property
    def foreign_within(self) -> dict[str, Foreign]:
        """Other libraries' averages in this file, by name."""
        if self.sections.averages:
            return {}
        return find_averages(self.checkpoint, self.state_key, is_sibling=str(self.path).endswith(SIBLING))

    @cached_property
    def foreign(self) -> dict[str, Foreign]:
        """Those, or NeMo's in the file beside this one."""
        path = sibling_of(self.path)
        if self.sections.averages or not (str(self.path).endswith(".ckpt") and exists(path)):
            return self.foreign_within
        sibling = CheckpointReader(
            path, trusted=self.trusted, read_tensors=self._read_tensors, lazy=self._lazy
        )
        if not is_same_save(self.checkpoint, sibling.checkpoint):
            warn(
                f"{path} is from another run or step than {self.path}, and is not read as its average. "
                "Put the right file in its place."
            )
            return self.foreign_within
        return find_averages(self.checkpoint, self.state_key, sibling.checkpoint)

    @property
    def updates(self) -> dict[str, int | None]:
        """Each average's number of updates, or of calls for another library's, if the file has it."""
        if self.averages:
            return {name: each.num_updates for name, each in self.averages.progress.items()}
        return {name: each.calls for name, each in self.foreign.items()}

    # The names of its sets of weights.

    @property
    def evaluated(self) -> str | None:
        """The name of the weights in the state dict. None for safetensors, which do not say."""
        if self.averages:
            return self.averages.evaluated
        for name, average in self.foreign_within.items():
            if average.training is not None:  # It was saved while it stood in the module.
                return name
        if self._has_only_weights and not self.foreign_within:
            return None
        return TRAINING

    def name_of(self, weights: str | None) -> str:
        return weights or self.evaluated or TRAINING

    def check_name(self, weights: str | None) -> None:
        """Refuse the name of weights that the file does not have."""
        if weights is None or weights == self.evaluated:
            return
        if self.evaluated is None:
            raise ConfigError(
                f"{self.path} holds one set of weights, and does not say which. Leave out weights=."
            )
        sets = self.averages.weights if self.averages else [TRAINING, *self.foreign]
        names = list(sets) or [self.evaluated]
        if weights not in names:
            is_weights_only = self.averages and len(names) == 1
            why = " A weights-only file keeps no others." if is_weights_only else self.unopened_advice
            raise ConfigError(
                f"{self.path} has no weights called {weights!r}. It has: {', '.join(names)}.{why}"
            )

    @property
    def unopened_advice(self) -> str:
        """For an error about an average that was not found."""
        others = [value for key, value in self.checkpoint.items() if key not in HYPERPARAMETERS]
        return f" Its pickled objects may hold one. {IF_TRUSTED}" if holds_unbuilt(others) else ""

    # The weights themselves.

    def state(
        self,
        weights: str | None = None,
        submodule: str | None = None,
        *,
        only: Collection[str] | None = None,
        base_from: nn.Module | None = None,
    ) -> State:
        """One set of weights, as if nothing had been wrapped. The base, or `only` these keys, is put back."""
        return self.one_set(weights, None, submodule).plain(submodule).whole(only, base_from)

    def one_set(self, weights: str | None, module: nn.Module | None, submodule: str | None) -> StoredWeights:
        """The file with these weights alone. The module helps to place another library's average."""
        if weights is not None and not self.averages:
            found = self.foreign_within if weights == TRAINING else self.foreign
            if found and weights in (TRAINING, *found):
                model = None if submodule else module
                foreign = self.foreign_weights(model, needs_training=weights == TRAINING, found=found)
                return with_old_entries(foreign, one_foreign_set(foreign, weights), module, submodule)
        self.check_name(weights)
        return self.stored().one_set(weights)

    def all_sets(self, module: nn.Module, submodule: str | None) -> StoredWeights:
        """The file with its averages, ours or another library's, as a section of ours."""
        if not self.averages and self.foreign:
            foreign = self.foreign_weights(None if submodule else module, needs_training=True)
            state, averages = as_section(foreign, self.checkpoint)
            return replace(with_old_entries(foreign, state, module, submodule), averages=averages)
        if not (self.averages and self.averages.progress):
            raise ConfigError(
                f"{self.path} holds one set of weights, and no average to bring along. Leave out "
                "averages=True, or load a checkpoint that is neither weights-only nor an export."
            )
        return self.stored()

    def foreign_weights(
        self, model: nn.Module | None, *, needs_training: bool, found: dict[str, Foreign] | None = None
    ) -> ForeignWeights:
        """Other libraries' averages and the training weights, under the same names."""
        weights = ForeignWeights(found or self.foreign, self.stored(), self.state_key, model)
        if needs_training and not weights.has_training_weights():
            raise ConfigError(
                f"{self.path} holds an average alone, without the training weights. Read it with "
                "weights='ema'. For NeMo's, name the file without -EMA."
            )
        return weights

    def with_state(self, state: State) -> Checkpoint:
        """The checkpoint with another state dict in place of its own."""
        return _with_entry_replaced(self.checkpoint, self.checkpoint[self.state_key], state)

    def stored(self) -> StoredWeights:
        """The weights as the file has them, under canonical keys."""
        stored = StoredWeights.of(self.checkpoint, self.state_key, self.sections, self.averages, self.path)
        return replace(stored, may_lack_tied_names=self._has_only_weights)


def _with_entry_replaced(checkpoint: Checkpoint, old: State, new: State) -> Checkpoint:
    """A state dict may stand under two keys."""
    return {key: new if value is old else value for key, value in checkpoint.items()}
