"""A file's weights on their way out of it. Their keys are made canonical here, and are renamed together."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import nn

from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint, Sections, is_unmerged
from lightning_kit.core.arguments import suggest
from lightning_kit.core.content import cast_like
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.parallel_keys import parallel_parts, plain_key, saved_parts, with_parallel
from lightning_kit.core.state import State, add_tied, canonical, own_entries, renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base import BaseSection
from lightning_kit.frozen.restore import restore_frozen
from lightning_kit.io.storage import PathLike

Rename = Callable[[str], str | None]  # None drops the key.


@dataclass(frozen=True)
class StoredWeights:
    """A state dict, what it omits, and the other sets of weights. No method changes the file's own dicts."""

    path: PathLike
    state: State
    base: BaseSection
    averages: AveragesSection | None
    parallel: list[str]  # the DataParallel and DDP parts, beneath which the keys have `module.`
    excluded: list[str]  # the keys that DeepSpeed left out, with nothing to restore them from
    is_unmerged: bool  # The tensors are those of train mode.
    has_base: bool  # The run had recorded a base, even if none of it could be omitted.
    may_lack_tied_names: bool = False  # Other writers of safetensors keep a tied tensor under one name.

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        state_key: str,
        sections: Sections,
        averages: AveragesSection | None,
        path: PathLike,
    ) -> Self:
        return cls(
            path=path,
            state=canonical(checkpoint.get(state_key, {})),
            base=sections.base,
            averages=averages,
            parallel=sections.parallel,
            excluded=sections.excluded,
            is_unmerged=is_unmerged(checkpoint),
            has_base=sections.has_base,
        )

    def one_set(self, weights: str | None) -> Self:
        """With this set in the state dict, and no others beside it. None is the evaluated set."""
        state = self.state
        if self.averages and self.averages.weights:
            state = renamed(state, str)
            state.update(self._differences(self.averages, weights or self.averages.evaluated))
        return replace(self, state=state, averages=None)

    def _differences(self, averages: AveragesSection, weights: str) -> State:
        """The entries in which a set differs from the evaluated one."""
        if weights != TRAINING and not averages.progress[weights].num_updates:
            weights = TRAINING  # Before its first update, an average holds nothing or the initial weights.
        if weights == averages.evaluated:
            return {}
        if unlinked := sorted(averages.weights[TRAINING].keys() - set(averages.names.values())):
            warn(
                f"The module's save hooks dropped or rewrote {first_names(unlinked)}. What they stored for "
                f"these comes from the {averages.evaluated!r} weights, not from {weights!r}. "
                "Load the evaluated weights, or stop the hooks from changing these."
            )
        wanted = {**averages.weights[TRAINING], **averages.weights[weights]}
        return {
            key: cast_like(wanted[name], self.state.get(key))
            for key, name in averages.names.items()
            if not isinstance(wanted[name], str)
        }

    def plain(self, submodule: str | None = None) -> Self:
        """With the keys of a model in which nothing is wrapped, or with those of one of its submodules."""
        plain = replace(self._renamed(partial(plain_key, parts=self.parallel)), parallel=[])
        return plain._within(plain_key(submodule, self.parallel)) if submodule else plain

    def _within(self, submodule: str) -> Self:
        def strip(key: str) -> str | None:
            # A submodule's own version stands under its name without the dot.
            return key[len(submodule) + 1 :] if f"{key}.".startswith(f"{submodule}.") else None

        if not any(key.startswith(f"{submodule}.") for key in (*self._keys(), *self.excluded)):
            names = dict.fromkeys(key.rsplit(".", cuts)[0] for key in self._keys() for cuts in (1, 2, 99))
            raise ConfigError(f"{self.path} has no submodule {submodule!r}. {suggest(submodule, names)}")
        within = self._renamed(strip)
        return replace(within, averages=within.averages and _with_names(within.averages, strip))

    def spelled_for(self, module: nn.Module) -> Self:
        """With `module.` in the keys wherever this module has a DataParallel or DDP part."""
        own = parallel_parts(module)
        saved = self.parallel or saved_parts(self._keys(), own)
        if set(saved) == set(own):
            spelled = self._renamed(str)
        else:
            spelled = self._renamed(lambda key: with_parallel(plain_key(key, saved), own))
        if self.may_lack_tied_names:
            add_tied(spelled.state, own_entries(module))
        return replace(spelled, parallel=own)

    def whole(self, only: Collection[str] | None = None, base_from: nn.Module | None = None) -> State:
        """The state dict with its base put back, or `only` these keys of it. `base_from` is only read."""
        if lost := [key for key in self.excluded if only is None or key in only]:
            raise CheckpointError(
                f"{self.path} was saved with exclude_frozen_parameters, and lacks {first_names(lost)}. "
                "Export an adapter or a trained submodule, or load it with `strict_loading = False`."
            )
        base = self.base if only is None else self.base.renamed(lambda key: key if key in only else None)
        state = renamed(self.state, str)
        restore_frozen(state, base, self.path, base_from)
        return state

    def _keys(self) -> list[str]:
        return [*self.state, *self.base.tensors]

    def _renamed(self, rename: Rename) -> Self:
        return replace(
            self,
            state=renamed(self.state, rename),
            base=self.base.renamed(rename),
            averages=self.averages and _with_keys(self.averages, rename),
            excluded=list(filter(None, map(rename, self.excluded))),
        )


def _with_keys(averages: AveragesSection, rename: Rename) -> AveragesSection:
    """The section for a state dict whose keys were renamed. A tensor that has no key left is dropped."""
    names = renamed(averages.names, rename)
    keys = {name: key for key, name in names.items()}
    dropped = set(averages.names.values()) - keys.keys()
    weights = {
        which: {
            name: keys.get(name, entry) if isinstance(entry, str) else entry
            for name, entry in each.items()
            if name not in dropped
        }
        for which, each in averages.weights.items()
    }
    return averages.model_copy(update={"names": names, "weights": weights})


def _with_names(averages: AveragesSection, strip: Rename) -> AveragesSection:
    """The section with a submodule's names. A tensor that is tied to one outside it is named by its key."""
    first_keys = {name: key for key, name in reversed(averages.names.items())}

    def rename(name: str) -> str | None:
        return strip(name) or first_keys.get(name)

    weights = {which: renamed(each, rename) for which, each in averages.weights.items()}
    names = {key: rename(name) for key, name in averages.names.items()}
    return averages.model_copy(update={"names": names, "weights": weights})
