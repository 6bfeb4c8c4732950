"""Writing the "averages" section: every set of weights besides the evaluated one in `state_dict`."""

from collections.abc import Callable, Collection
from dataclasses import replace

from torch import Tensor, nn

from lightning_kit.checkpoint.sections import AveragesSection
from lightning_kit.core.content import address, holds
from lightning_kit.core.names import named_tensors
from lightning_kit.core.state import State, canonical
from lightning_kit.ema.averages import TRAINING, Averages
from lightning_kit.trainer.backends import Backend

Tensors = dict[str, Tensor]  # by their names in the model


def label_of(weights: str) -> AveragesSection:
    """The section of a file that holds one set of weights, which only says what they are."""
    return AveragesSection(evaluated=weights, progress={}, names={}, weights={})


def averages_section(
    averages: Averages,
    saved: Collection[str],
    state: State,
    backend: Backend,
    for_storage: Callable[[Tensor], Tensor],
) -> AveragesSection:
    """Describe the `saved` averages beside `state`, which was taken from the module as it is now."""
    state = canonical(state)
    evaluated = averages.active
    model_tensors, sets = _sets_of(averages, saved)
    names = _names_by_key(state, model_tensors, averages.model, backend)
    keys = {name: key for key, name in names.items()}

    def stored(which: str, name: str) -> Tensor | str:
        """A set's tensor, or the key of the entry that equals it."""
        tensor = for_storage(backend.as_dtensor(sets[which][name], model_tensors[name]))
        if name not in keys or state[keys[name]].dtype != tensor.dtype:
            return tensor
        if backend.layout(tensor):  # Every rank must decide alike, so shards are not compared.
            set_in_module = evaluated if name in sets[evaluated] else TRAINING
            is_equal = which == set_in_module
        else:
            is_equal = holds(state[keys[name]], tensor)
        return keys[name] if is_equal else tensor

    return AveragesSection(
        evaluated=evaluated,
        progress={name: replace(averages.by_name[name].progress) for name in saved},
        names=names,
        weights={which: {name: stored(which, name) for name in each} for which, each in sets.items()},
    )


def _sets_of(averages: Averages, saved: Collection[str]) -> tuple[Tensors, dict[str, Tensors]]:
    """The model's tensors that have an average, and this rank's parts of them in each set of weights."""
    model_tensors: Tensors = {}
    sets: dict[str, Tensors] = {name: {} for name in (TRAINING, *saved)}
    for name in saved:
        average = averages.by_name[name]
        if average.has_content:
            model_tensors.update(average.model_tensors())
            sets[TRAINING].update(averages.training_weights(average))
            sets[name].update(average.shadow)
    return model_tensors, sets


def _names_by_key(state: State, averaged: Tensors, model: nn.Module, backend: Backend) -> dict[str, str]:
    """Which averaged tensor each entry holds, after the module's save hooks have had the state dict.

    Under its own key an entry may be a copy or a cast. Under another, it must be the tensor's own memory.
    """
    name_by_id = {id(tensor): name for name, tensor in averaged.items()}
    name_by_address = {address(tensor): name for name, tensor in averaged.items()}
    # Under sharding the entries are copies, so only the model can tell which are tied.
    tensor_by_key = averaged if backend.holds_whole_tensors else named_tensors(model)
    names = {}
    for key, value in state.items():
        name = name_by_id.get(id(tensor_by_key.get(key)))
        if name and (backend.layout(averaged[name]) or holds(value, averaged[name])):
            names[key] = name
        elif address(value) in name_by_address:
            names[key] = name_by_address[address(value)]
    return names
