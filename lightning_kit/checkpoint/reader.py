"""A checkpoint opened outside a Trainer: ours or another's, a sharded folder, or safetensors."""

from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from lightning_kit.checkpoint.foreign.layouts import Foreign, find_averages, is_same_save
from lightning_kit.checkpoint.foreign.names import ForeignWeights, add_tied, entries_of, is_inexact
from lightning_kit.checkpoint.foreign.section import as_section, lightnings_own_average
from lightning_kit.checkpoint.formats.folders import read_folder
from lightning_kit.checkpoint.hyperparameters.entries import opened_entry
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS
from lightning_kit.checkpoint.key_mapping import beneath, fit_together, for_submodule, with_keys
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint, sections_of
from lightning_kit.core.arguments import suggest
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key, join
from lightning_kit.core.parallel_keys import without_parallel
from lightning_kit.core.state import State, renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base import Omitted
from lightning_kit.frozen.base_file import places
from lightning_kit.frozen.restore import restore_frozen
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

    def foreign_weights(
        self, model: nn.Module | None, *, needs_training: bool, found: dict[str, Foreign] | None = None
    ) -> ForeignWeights:
        state = renamed(self.checkpoint[self.state_key], clean_key)
        weights = ForeignWeights(found or self.foreign, state, self.state_key, model, self.path)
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
        module: nn.Module | None = None,
        *,
        on_base_mismatch: str = "error",
        only: Collection[str] | None = None,
    ) -> State:
        """One set of weights as a state dict. The base, or `only` these keys of it, is put back.

        The keys are spelled for `module`; with none, as if nothing had been wrapped.
        """
        state = renamed(self.checkpoint[self.state_key], clean_key)
        is_foreign = weights is not None and not self.averages
        found = (self.foreign_within if weights == TRAINING else self.foreign) if is_foreign else {}
        if weights in (TRAINING, *found) and found:
            whole = None if submodule else module
            parts = self.foreign_weights(whole, needs_training=weights == TRAINING, found=found)
            average = {} if weights == TRAINING else parts.average(str(weights))
            state, old = parts.training, state
            state.update({key: _as(state.get(key), value) for key, value in average.items()})
            omitted = self._with_old_entries(state, old, parts, submodule, module)
        else:
            state.update(self._replacements(weights, state))
            omitted = self.sections.base.tensors
        return self._fitted(state, omitted, None, submodule, module, on_base_mismatch, only)[0]

    def state_with_averages(
        self, submodule: str | None, module: nn.Module, on_base_mismatch: str
    ) -> tuple[State, AveragesSection]:
        """The state dict that goes with the averages, and their section, both spelled for the module."""
        state, omitted = renamed(self.checkpoint[self.state_key], clean_key), self.sections.base.tensors
        averages = self.averages
        if not averages and self.foreign:
            parts, old = self.foreign_weights(None if submodule else module, needs_training=True), state
            state, averages = as_section(parts, self.checkpoint)
            omitted = self._with_old_entries(state, old, parts, submodule, module)
        if not (averages and averages.progress):
            raise ConfigError(
                f"{self.path} holds one set of weights, and no average to bring along. Leave out "
                "averages=True, or load a checkpoint that is neither weights-only nor an export."
            )
        state, fitted = self._fitted(state, omitted, averages, submodule, module, on_base_mismatch, None)
        return state, fitted or averages

    def _with_old_entries(
        self, state: State, old: State, parts: ForeignWeights, submodule: str | None, module: nn.Module | None
    ) -> dict[str, Omitted]:
        """Add the old average's own entries where they are still asked for. Returns what is then omitted."""
        asked = {join(submodule or "", key): value for key, value in entries_of(module).items()}
        is_inside = submodule and not parts.unless_old(submodule)

        def kept(key: str) -> str | None:
            return key if is_inside or key in asked else parts.unless_old(key)

        old = renamed(old, kept)
        for tied in (asked, old):  # ema-pytorch's online_model is the network itself, and is loaded last.
            add_tied(state, tied)
        state.update({key: value for key, value in old.items() if key not in state})
        getattr(state, "_metadata", {}).update(getattr(old, "_metadata", {}))
        return renamed(self.sections.base.tensors, kept)

    def _fitted(
        self,
        state: State,
        omitted: dict[str, Omitted],
        averages: AveragesSection | None,
        submodule: str | None,
        module: nn.Module | None,
        on_base_mismatch: str,
        only: Collection[str] | None,
    ) -> tuple[State, AveragesSection | None]:
        if module is None:  # A module has values of its own, and decides whether it loads a part.
            self._refuse_excluded(submodule, only)
        omitted = {key: record for key, record in omitted.items() if key not in state}
        parallel = self.sections.parallel
        if submodule or module is None:
            unwrap = partial(without_parallel, parts=parallel)
            state, omitted = renamed(state, unwrap), renamed(omitted, unwrap)
            averages = averages and with_keys(averages, unwrap)
            submodule, parallel = submodule and unwrap(clean_key(submodule)), []
        if submodule:
            prefix = f"{submodule}."
            if not any(key.startswith(prefix) for key in (*state, *omitted)):
                parts = dict.fromkeys(key.rsplit(".", n)[0] for key in (*state, *omitted) for n in (1, 2, 99))
                raise ConfigError(f"{self.path} has no submodule {submodule!r}. {suggest(submodule, parts)}")
            strip = partial(beneath, prefix)
            state, omitted = renamed(state, strip), renamed(omitted, strip)
            averages = averages and for_submodule(averages, prefix)
        if only is not None:
            omitted = {key: record for key, record in omitted.items() if key in only}
        base = self.sections.base.model_copy(update={"tensors": omitted})
        if module is not None:
            state, base, averages = fit_together(module, state, base, parallel, averages)
            if self.is_safetensors:  # Other writers keep a tied tensor under one of its names.
                add_tied(state, entries_of(module))
        restore_frozen(state, base, self.path, module, on_mismatch=on_base_mismatch)
        return state, averages

    def _refuse_excluded(self, submodule: str | None, only: Collection[str] | None) -> None:
        prefix = f"{clean_key(submodule)}." if submodule else ""
        lost = [key for key in self.sections.excluded if key.startswith(prefix)]
        if lost := [key for key in lost if only is None or key.removeprefix(prefix) in only]:
            raise CheckpointError(
                f"{self.path} was saved with exclude_frozen_parameters, and lacks {first_names(lost)}. "
                "Export an adapter or a trained submodule, or load it with `strict_loading = False`."
            )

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

    def _replacements(self, weights: str | None, state: State) -> State:
        """The entries in which the wanted weights differ from the evaluated ones."""
        self.check_name(weights)
        averages = self.averages
        if averages is None or not averages.weights:
            return {}
        evaluated, weights = averages.evaluated, weights or averages.evaluated
        if weights != TRAINING and not averages.progress[weights].num_updates:
            weights = TRAINING  # Before its first update, an average holds nothing or the initial weights.
        if weights == evaluated:
            return {}
        if unlinked := sorted(averages.weights[TRAINING].keys() - set(averages.names.values())):
            warn(
                f"The module's save hooks dropped or rewrote {first_names(unlinked)}. What they stored for "
                f"these comes from the {evaluated!r} weights, not from {weights!r}."
            )
        wanted = {**averages.weights[TRAINING], **averages.weights[weights]}
        return {
            key: _as(state.get(key), tensor)
            for key, name in averages.names.items()
            if not isinstance(tensor := wanted[name], str)
        }


def _as(entry: Any, value: Any) -> Any:
    return value.to(entry.dtype) if is_inexact(entry) else value
