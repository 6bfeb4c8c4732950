"""The "averages" section: every set of weights besides the evaluated one in `state_dict`.

A module's own hooks see `state_dict` alone. What they did to it is worked out from the tensors themselves.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.sections import AveragesSection
from lightning_kit.core.content import address, digest, is_dense
from lightning_kit.core.names import clean_key, named_tensors
from lightning_kit.core.state import State
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.trainer.backends import Backend, backend_of


def averages_section(
    averages: Averages, saved: Collection[str], state: State, backend: Backend
) -> AveragesSection:
    """Describe the `saved` averages beside `state`, which was taken from the module as it is now."""
    evaluated = averages.active
    weights: dict[str, dict[str, Tensor]] = {name: {} for name in (TRAINING, *saved)}
    model_tensors: dict[str, Tensor] = {}
    for name in saved:
        average = averages.by_name[name]
        if average.has_content:
            model_tensors.update(average.model_tensors())
            weights[TRAINING].update(averages.training_weights(average))
            weights[name].update(average.shadow)
    names = _link(state, model_tensors, backend, averages.model)
    keys = {name: key for key, name in names.items()}

    def entry(which: str, name: str) -> Tensor | str:
        tensor = backend.as_dtensor(weights[which][name], model_tensors[name])
        tensor = tensor if backend.saves_shards else backend.gathered(tensor)
        if name not in keys or state[keys[name]].dtype != tensor.dtype:
            return tensor
        if backend.layout(tensor):  # Every rank must decide alike, so shards are not compared.
            is_equal = which == (evaluated if name in weights[evaluated] else TRAINING)
        else:
            is_equal = holds(state[keys[name]], tensor)
        return clean_key(keys[name]) if is_equal else tensor

    return AveragesSection(
        evaluated=evaluated,
        progress={name: replace(averages.by_name[name].progress) for name in saved},
        names={clean_key(key): name for key, name in names.items()},
        weights={which: {name: entry(which, name) for name in weights[which]} for which in weights},
    )


def _link(state: State, placed: dict[str, Tensor], backend: Backend, model: nn.Module) -> dict[str, str]:
    """Find the keys under which the placed tensors ended up, renamed or cast."""
    by_address = {address(tensor): name for name, tensor in placed.items()}
    # Under sharding the entries are copies, so only the model can tell which are tied.
    by_id = {id(tensor): name for name, tensor in placed.items()}
    tensors = named_tensors(model) if backend.uses_distributed_checkpoint else placed
    names = {}
    for key, value in state.items():
        name = by_id.get(id(tensors.get(clean_key(key))))
        if name and (backend.layout(placed[name]) or holds(value, placed[name])):
            names[key] = name
        elif address(value) in by_address:
            names[key] = by_address[address(value)]
    return names


def holds(value: Any, tensor: Tensor) -> bool:
    """Whether the value equals the tensor, once that is cast to the value's dtype."""
    if value is tensor or address(value) == address(tensor):
        return True
    return is_dense(value) and value.shape == tensor.shape and torch.equal(value, tensor.detach().to(value))


def label_of(weights: str) -> AveragesSection:
    """The section of a file that holds one set of weights, which only says what they are."""
    return AveragesSection(evaluated=weights, progress={}, names={}, weights={})


class SavedWeightSets:
    """A file's sets of weights, from before the module's load hooks run until they have run."""

    def __init__(self, section: AveragesSection, state: State, module: nn.Module) -> None:
        self.section = section
        self.module = module
        self._backend = backend_of(module)
        state = {clean_key(key): value for key, value in state.items()}
        self.weights: dict[str, dict[str, Tensor]] = {}
        for which, entries in section.weights.items():
            found = {name: state.get(t) if isinstance(t, str) else t for name, t in entries.items()}
            self.weights[which] = {name: tensor for name, tensor in found.items() if tensor is not None}
        exact = {**self.weights[TRAINING], **self.weights[section.evaluated]}
        self._scored = {name: exact[name].to(t.dtype) for name, t in self.weights[TRAINING].items()}
        self._scored.update((name, state[key]) for key, name in section.names.items() if key in state)
        self._entries = [value for value in state.values() if is_dense(value)]
        self._scored_digests = {name: self._digest(tensor) for name, tensor in self._scored.items()}
        self._module_digests = {name: self._digest(tensor) for name, tensor in named_tensors(module).items()}

    def locate(self) -> tuple[dict[str, str], list[str]]:
        """After the load, find where each evaluated tensor arrived.

        Returns saved name -> name in the module, and the tensors that were altered on the way, whose other
        copies are therefore out of date. A tensor that the hooks merely dropped is in neither.
        """
        tensors = named_tensors(self.module)
        if edited := [n for n, t in self._scored.items() if self._digest(t) != self._scored_digests[n]]:
            return {}, edited
        now = {name: self._digest(tensor) for name, tensor in tensors.items()}
        arrived = {
            name: name
            for name, scored in self._scored.items()
            if name in tensors
            and scored.shape == self._backend.shape(tensors[name])
            and now[name] in _as_loaded(self._backend.own_part(scored, tensors[name]), tensors[name].dtype)
        }
        lost = [name for name in self._scored if name not in arrived]
        if not lost:
            return arrived, []

        claimed = {id(tensors[name]) for name in arrived}
        unclaimed = defaultdict(list)
        for name, tensor in tensors.items():
            if id(tensor) not in claimed:
                claimed.add(id(tensor))
                unclaimed[now[name]].append(name)
        dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
        ambiguous = []
        for name in lost:
            found = [
                new
                for each in self._digests_as(self._scored[name], dtypes)
                for new in unclaimed.get(each, ())
            ]
            if len(found) == 1:
                arrived[name] = found[0]
            elif found and not holds(self._scored[name], self.weights[TRAINING][name]):
                ambiguous.append(name)

        lost = [name for name in lost if name not in arrived]
        if not lost:
            return arrived, []
        from_file = {each for entry in self._entries for each in self._digests_as(entry, dtypes)}
        is_migrated = any(
            (each not in from_file or name in lost)
            and each != self._module_digests.get(name)
            and name not in arrived.values()
            for each, names in unclaimed.items()
            for name in names
        )
        return arrived, lost if is_migrated else ambiguous

    def take(self, which: str, arrived: dict[str, str]) -> dict[str, Tensor]:
        """This rank's part of one set of weights, under the module's names."""
        tensors = named_tensors(self.module)
        found = {arrived[name]: tensor for name, tensor in self.weights[which].items() if name in arrived}
        return {name: self._backend.own_part(tensor, tensors[name]) for name, tensor in found.items()}

    def _digest(self, tensor: Tensor) -> str:
        return digest(self._backend.local(tensor))

    def _digests_as(self, tensor: Tensor, dtypes: set[torch.dtype]) -> set[str]:
        return {digest(self._backend.local(tensor).to(dtype)) for dtype in {tensor.dtype, *dtypes}}


def _as_loaded(tensor: Tensor, dtype: torch.dtype) -> Iterator[str]:
    """Digests of the tensor in a module's dtype: as it is, or after a save hook halved its size."""
    yield digest(tensor.to(dtype))
    if tensor.is_floating_point():
        yield from (digest(tensor.to(half).to(dtype)) for half in (torch.float16, torch.bfloat16))
