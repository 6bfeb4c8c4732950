"""Streams whose place outlasts an epoch: which objects hold that place, and putting one back to it."""

import copy
import inspect
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_kit.core.content import digest
from lightning_kit.core.loaders import digest_of_batch, with_samplers
from lightning_kit.core.rng import isolated_rng


def has_default_iterator(loader: object) -> bool:
    """Whether torch or torchdata decides how the loader iterates, and no subclass of the user's."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(
        ("torch.", "torchdata.")
    )


def is_torchdata(loader: object) -> bool:
    return hasattr(loader, "next_iter_state")


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def holds_a_place(value: Any) -> bool:
    """Hugging Face's streams start each pass over, and some cannot load their own state in a worker."""
    if not is_stateful(value) or type(value).__module__.startswith("datasets.iterable_dataset"):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except TypeError:  # It must be told its place by a loader, as litdata's dataset must.
        return False
    return True


def is_indexed(loader: Any) -> bool:
    """Whether batches can be skipped without reading them."""
    if not has_default_iterator(loader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not (is_stateful(loader) and is_stateful(loader.dataset))


def place_holders(loader: Any) -> dict[str, Any]:
    """What holds the place of one of torch's loaders in this process, by name.

    A StatefulDataLoader's own state is a place within one pass, and a pass is never carried on.
    """
    if not has_default_iterator(loader):
        return {}
    if is_stateful(loader) and not is_torchdata(loader):
        return {"loader": loader}
    holders = {type(each).__name__: each for each in with_samplers(loader) if each is not loader}
    if not (loader.num_workers or is_indexed(loader)):
        holders["dataset"] = loader.dataset
    return {name: each for name, each in holders.items() if holds_a_place(each)}


def state_of(holder: Any) -> Any:
    return copy.deepcopy(holder.state_dict())


def holder_states(loader: Any) -> dict[str, Any]:
    states = {name: state_of(each) for name, each in place_holders(loader).items()}
    # Where Lightning saves no state, ours must not be what keeps the file from loading without pickle.
    return {name: state for name, state in states.items() if is_stateful(loader) or _is_plain(state)}


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in (Tensor, bytes, str, bool, int, float, type(None))


def put_back_own_loader(loader: Any, state: Any, *, is_cut_short: bool) -> None:
    """Lightning loads a loader's state between whole passes too, so only one that is cut short is tried."""
    if any(kind.__module__.startswith("litdata.") for kind in type(loader).__mro__):
        loader.load_state_dict(state)
        loader.restore = False  # Or it would repeat the rest of that pass in each epoch.
    elif is_cut_short:
        put_back(loader, state)
    elif holds_a_place(loader):
        loader.load_state_dict(state)


def put_back(holder: Any, state: Any, ahead: int = 0) -> None:
    """Make the next pass over a new `holder` that of one which had this state, and then gave `ahead` items.

    To load the state is not enough: most streams then go on from it, even those that otherwise start each
    pass over. No protocol tells the kinds apart, so four items are read to see.
    """
    if not holds_a_place(holder):
        return
    initial = state_of(holder)
    if digest(state) == digest(initial) and not ahead:
        return
    if not hasattr(holder, "__iter__"):
        holder.load_state_dict(copy.deepcopy(state))
        return

    passes = [_begin_pass(holder), _begin_pass(holder)]
    holder.load_state_dict(copy.deepcopy(passes[0].state_after))
    passes += [_begin_pass(holder), _begin_pass(holder)]
    digests = [each.first_item for each in passes]
    if len(set(digests)) == 1:  # The items may be of a kind that no digest sees.
        digests = [digest(each.state_after) for each in passes]
    _, unloaded, loaded, after_loaded = digests

    if unloaded == loaded:  # Each pass goes on where the last stopped.
        holder.load_state_dict(copy.deepcopy(state))
        _read(holder, ahead)
    elif loaded == after_loaded:  # Each pass starts at whatever was loaded, so nothing may be.
        holder.load_state_dict(initial)
    else:  # Each pass starts over, but for the first after a load. The state may count the passes.
        holder.load_state_dict(copy.deepcopy(state))
        _read(holder, max(ahead, 1))


class _Beginning(NamedTuple):
    first_item: str  # a digest
    state_after: Any


def _begin_pass(holder: Any) -> _Beginning:
    with isolated_rng(key=("first item",)):
        items = iter(holder)
        return _Beginning(digest_of_batch(next(items, None)), state_of(holder))


def _read(holder: Any, count: int) -> None:
    if count:
        with isolated_rng():
            for _ in islice(holder, count):
                pass
