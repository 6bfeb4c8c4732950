"""A checkpoint opened outside a Trainer: a file or a sharded folder, ours or plain Lightning's."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from lightning_kit.checkpoint.fitting import fit_together
from lightning_kit.checkpoint.sections import sections_of
from lightning_kit.checkpoint.sharded_folder import Folder
from lightning_kit.checkpoint.weight_sets import lightnings_own_average
from lightning_kit.core.arguments import suggest
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key
from lightning_kit.core.parallel_keys import without_parallel
from lightning_kit.core.state import State, renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.restore import restore_frozen
from lightning_kit.io.archive import load_file
from lightning_kit.io.storage import PathLike, local_copy


class CheckpointReader:
    def __init__(
        self, path: PathLike, *, trusted: bool, read_tensors: bool = True, downloaded: Path | None = None
    ) -> None:
        with local_copy(downloaded or path) as local_path:
            if local_path.is_dir():
                checkpoint = Folder(local_path, path, trusted=trusted).checkpoint(read_tensors=read_tensors)
            else:
                checkpoint = load_file(local_path, path, trusted=trusted, verify=read_tensors)
        entries = checkpoint if isinstance(checkpoint, dict) else {}
        self.state_key = next((k for k in ("state_dict", "model") if isinstance(entries.get(k), Mapping)), "")
        if not self.state_key:
            raise CheckpointError(
                f"{path} is not a checkpoint: it has no 'state_dict' or 'model' entry. "
                "A bare state dict loads with module.load_state_dict(torch.load(path))."
            )
        self.path, self.checkpoint, self.trusted = path, entries, trusted
        self.sections = sections_of(entries, path)
        self.averages = self.sections.averages or lightnings_own_average(entries, "ema")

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
        state.update(self._replacements(weights, state))
        omitted = {key: record for key, record in self.sections.base.tensors.items() if key not in state}
        parallel = self.sections.parallel
        if submodule or module is None:
            state, omitted = (renamed(x, partial(without_parallel, parts=parallel)) for x in (state, omitted))
            submodule, parallel = submodule and without_parallel(clean_key(submodule), parallel), []
        if submodule:
            prefix = f"{submodule}."
            if not any(key.startswith(prefix) for key in (*state, *omitted)):
                parts = dict.fromkeys(key.rsplit(".", n)[0] for key in (*state, *omitted) for n in (1, 2, 99))
                raise ConfigError(f"{self.path} has no submodule {submodule!r}. {suggest(submodule, parts)}")
            state, omitted = _beneath(prefix, state), _beneath(prefix, omitted)
        if only is not None:
            omitted = {key: record for key, record in omitted.items() if key in only}
        base = self.sections.base.model_copy(update={"tensors": omitted})
        if module is not None:
            state, base, _ = fit_together(module, state, base, parallel)
        restore_frozen(state, base, self.path, module, on_mismatch=on_base_mismatch)
        return state

    def _replacements(self, weights: str | None, state: State) -> State:
        """The entries in which the wanted weights differ from the evaluated ones."""
        averages = self.averages
        evaluated = averages.evaluated if averages else TRAINING
        if weights is None or weights == evaluated:
            return {}
        if averages is None or weights not in averages.weights:
            names = list(averages.weights if averages else ()) or [evaluated]
            why = " A weights-only file keeps no others." if averages and len(names) == 1 else ""
            raise ConfigError(
                f"{self.path} has no weights called {weights!r}. It has: {', '.join(names)}.{why}"
            )
        if unlinked := sorted(averages.weights[TRAINING].keys() - set(averages.names.values())):
            warn(
                f"The module's save hooks dropped or rewrote {first_names(unlinked)}. What they stored for "
                f"these comes from the {evaluated!r} weights, not from {weights!r}."
            )
        is_updated = weights != TRAINING and averages.progress[weights].num_updates
        wanted = {**averages.weights[TRAINING], **(averages.weights[weights] if is_updated else {})}
        return {
            key: tensor.to(state[key].dtype) if key in state else tensor
            for key, name in averages.names.items()
            if not isinstance(tensor := wanted[name], str)
        }


def _beneath(prefix: str, entries: Mapping[str, Any]) -> State:
    # A submodule's own version stands under its name without the dot.
    return renamed(entries, lambda key: key[len(prefix) :] if f"{key}.".startswith(prefix) else None)
