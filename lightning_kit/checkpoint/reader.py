"""A checkpoint opened outside a Trainer: ours or another's, a sharded folder, or safetensors."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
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
from lightning_kit.checkpoint.formats.folders import read_folder
from lightning_kit.checkpoint.hyperparameters.entries import opened_entry
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS
from lightning_kit.checkpoint.sections import Checkpoint, sections_of
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.messages import warn
from lightning_kit.core.state import State
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base_file import places
from lightning_kit.io.archive import first_bytes, load_file
from lightning_kit.io.formats import IF_TRUSTED, SIBLING, is_safetensors, sibling_of, state_key_of
from lightning_kit.io.storage import PathLike, exists, local_copy
from lightning_kit.io.tensor_file import load_tensors
from lightning_kit.io.unbuilt import holds_unbuilt


class CheckpointReader:
    """`lazy` checks every byte too, but maps a file, and keeps no optimizer's tensors of a sharded folder."""

    def __init__(
        self,
        path: PathLike,
        *,
        trusted: bool,
        read_tensors: bool = True,
        lazy: bool = False,
        downloaded: Path | None = None,
        checkpoint: Checkpoint | None = None,  # if it has been read already
    ) -> None:
        self.is_safetensors = False
        if checkpoint is None:
            with local_copy(downloaded or path) as local_path:
                self.is_safetensors = local_path.is_file() and is_safetensors(first_bytes(local_path))
                if local_path.is_dir():
                    checkpoint = read_folder(
                        local_path, path, trusted=trusted, read_tensors=read_tensors, read_optimizers=not lazy
                    )
                elif self.is_safetensors:
                    checkpoint = {"model": load_tensors(local_path, path)}
                else:
                    checkpoint = load_file(
                        local_path, path, trusted=trusted, verify=read_tensors, mapped=lazy
                    )
        entries = checkpoint if isinstance(checkpoint, dict) else {}
        self.state_key = state_key_of(entries)
        if not self.state_key:
            raise CheckpointError(
                f"{path} is not a checkpoint: it has no 'state_dict' or 'model' entry. "
                "A bare state dict loads with module.load_state_dict(torch.load(path))."
            )
        self.path = path
        self.checkpoint = entries
        self.trusted = trusted
        self.checkpoint = self.with_state(opened_entry(self.state_key, entries[self.state_key], path))
        self._open = partial(CheckpointReader, trusted=trusted, read_tensors=read_tensors, lazy=lazy)
        self.sections = sections_of(entries, path)
        self.averages = self.sections.averages or lightnings_own_average(entries, "ema")

    @cached_property
    def foreign(self) -> dict[str, Foreign]:
        """Other libraries' averages by name, NeMo's in the file beside this one included."""
        path = sibling_of(self.path)
        if self.sections.averages or not (str(self.path).endswith(".ckpt") and exists(path)):
            return self.foreign_within
        sibling = self._open(path).checkpoint
        if not is_same_save(self.checkpoint, sibling):
            warn(f"{path} is from another run or step than {self.path}, and is not read as its average.")
            return self.foreign_within
        return find_averages(self.checkpoint, self.state_key, sibling)

    @cached_property
    def foreign_within(self) -> dict[str, Foreign]:
        if self.sections.averages:
            return {}
        return find_averages(self.checkpoint, self.state_key, is_sibling=str(self.path).endswith(SIBLING))

    @property
    def evaluated(self) -> str | None:
        """The name of the weights in the state dict. None for safetensors, which do not say."""
        if self.averages:
            return self.averages.evaluated
        swapped = (name for name, each in self.foreign_within.items() if each.training is not None)
        return next(swapped, None if self.is_safetensors and not self.foreign_within else TRAINING)

    @property
    def unopened_advice(self) -> str:
        """For an error about an average that was not found."""
        others = [value for key, value in self.checkpoint.items() if key not in HYPERPARAMETERS]
        return f" Its pickled objects may hold one. {IF_TRUSTED}" if holds_unbuilt(others) else ""

    def name_of(self, weights: str | None) -> str:
        return weights or self.evaluated or TRAINING

    def with_state(self, state: State) -> Checkpoint:
        """The checkpoint with another state dict in place of its own."""
        own = self.checkpoint[self.state_key]
        return {key: state if value is own else value for key, value in self.checkpoint.items()}

    @property
    def files(self) -> list[PathLike]:
        """This checkpoint, and where the files that belong to it may be."""
        return [self.path, sibling_of(self.path), *places(self.sections.base, self.path)]

    @property
    def updates(self) -> dict[str, int | None]:
        """Each average's number of updates, or of calls for another library's, if the file has it."""
        if self.averages:
            return {name: each.num_updates for name, each in self.averages.progress.items()}
        return {name: each.calls for name, each in self.foreign.items()}

    def _stored(self) -> StoredWeights:
        stored = StoredWeights.of(self.checkpoint, self.state_key, self.sections, self.averages, self.path)
        return replace(stored, may_lack_tied_names=self.is_safetensors)

    def foreign_weights(
        self, model: nn.Module | None, *, needs_training: bool, found: dict[str, Foreign] | None = None
    ) -> ForeignWeights:
        weights = ForeignWeights(found or self.foreign, self._stored(), self.state_key, model)
        if needs_training and not weights.has_training_weights():
            raise ConfigError(
                f"{self.path} holds an average alone, without the training weights. Read it with "
                "weights='ema'. For NeMo's, name the file without -EMA."
            )
        return weights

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
        return self._stored().one_set(weights)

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
        return self._stored()

    def check_name(self, weights: str | None) -> None:
        """Refuse the name of weights that the file does not have."""
        averages = self.averages
        if weights is None or weights == self.evaluated:
            return
        names = [*(averages.weights if averages else [TRAINING, *self.foreign])] or [str(self.evaluated)]
        if self.evaluated is None:
            raise ConfigError(
                f"{self.path} holds one set of weights, and does not say which. Leave out weights=."
            )
        if weights not in names:
            why = " A weights-only file keeps no others." if averages and len(names) == 1 else ""
            why = why or self.unopened_advice
            raise ConfigError(
                f"{self.path} has no weights called {weights!r}. It has: {', '.join(names)}.{why}"
            )
