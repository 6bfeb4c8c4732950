"""Other libraries' averages as a section of ours, with the progress from which their schedules go on."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from lightning_kit.checkpoint.foreign.layouts import Foreign, weight_averaging
from lightning_kit.checkpoint.foreign.names import ForeignWeights
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.content import address, cast_like, holds, is_dense, is_inexact
from lightning_kit.core.names import join
from lightning_kit.core.state import State, add_tied, own_entries, renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.ema.schedule import Progress


def one_foreign_set(weights: ForeignWeights, name: str) -> State:
    """The state dict with the training weights or an average in it."""
    state = renamed(weights.training, str)
    if name != TRAINING:
        state.update({key: cast_like(value, state.get(key)) for key, value in weights.average(name).items()})
    return state


def with_old_entries(
    weights: ForeignWeights, state: State, module: nn.Module | None, submodule: str | None
) -> StoredWeights:
    """The file with this state dict, and with the old average's own entries where the module has them."""
    asked = {join(submodule or "", key): value for key, value in own_entries(module).items()}
    is_inside = submodule and not weights.unless_old(submodule)

    def kept(key: str) -> str | None:
        return key if is_inside or key in asked else weights.unless_old(key)

    old = renamed(weights.stored.state, kept)
    for tied in (asked, old):  # ema-pytorch's online_model is the network itself, and is loaded last.
        add_tied(state, tied)
    state.update({key: value for key, value in old.items() if key not in state})
    getattr(state, "_metadata", {}).update(getattr(old, "_metadata", {}))
    return replace(weights.stored, state=state, base=weights.stored.base.renamed(kept))


def as_section(weights: ForeignWeights, checkpoint: Checkpoint) -> tuple[State, AveragesSection]:
    """The state dict with the first average in it, and the section that goes with it."""
    training = weights.training
    first: dict[object, str] = {}
    name_of = {key: first.setdefault(address(value), key) for key, value in training.items()}
    sets: dict[str, State] = {}
    for name in weights.found:
        # What never moved is left out: a frozen tensor needs no average, and any other joins again.
        sets[name] = {
            name_of[key]: tensor.detach()
            for key, tensor in weights.average(name).items()
            if is_inexact(tensor) and not holds(tensor, training[key])
        }
    sets = {TRAINING: {name: training[name] for each in sets.values() for name in each}, **sets}
    evaluated = next(iter(weights.found))
    cast = {name: tensor.to(training[name].dtype) for name, tensor in sets[evaluated].items()}
    state = renamed(training, str)
    state.update({key: cast[name] for key, name in name_of.items() if name in cast})
    sets[evaluated].update({name: name for name, tensor in sets[evaluated].items() if tensor is cast[name]})
    return state, AveragesSection(
        evaluated=evaluated,
        progress={name: progress_of(each, checkpoint) for name, each in weights.found.items()},
        names={key: name for key, name in name_of.items() if name in sets[TRAINING]},
        weights=sets,
    )


def lightnings_own_average(checkpoint: Checkpoint, name: str) -> AveragesSection | None:
    """The section for a file of WeightAveraging's, whose state dict has the average in it already."""
    found = weight_averaging(checkpoint)
    if found is None:
        return None
    assert isinstance(found.training, Mapping)
    pairs = zip(found.training.items(), found.flat(), strict=True)
    training = {key: own for (key, own), average in pairs if is_dense(own) and not holds(average, own)}
    return AveragesSection(
        evaluated=name,
        progress={name: progress_of(found, checkpoint)},
        names={key: key for key in training},
        weights={TRAINING: training, name: {key: key for key in training}},
    )


def progress_of(found: Foreign, checkpoint: Checkpoint) -> Progress:
    steps, is_mid_batch = position_of(checkpoint)
    calls = max(steps, 1) if found.calls is None else found.calls
    progress = found.progress or Progress(calls, calls, calls)
    # A module's own on_train_batch_end, where many update, runs after a save in that hook.
    is_owed = is_mid_batch and found.calls == steps - 1
    return replace(progress, bias_correction=float(progress.num_updates > 0), pending=is_owed)


def position_of(checkpoint: Checkpoint) -> tuple[int, bool]:
    """The run's number of steps, and whether the file was saved before the last batch had ended."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    batches = loop.get("epoch_loop.batch_progress", {}).get("current", {})
    is_mid_batch = batches.get("processed", 0) > batches.get("completed", 0)
    stepped = loop.get("epoch_loop.state_dict", {}).get("_batches_that_stepped")
    if stepped is None or len(checkpoint.get("optimizer_states", ())) < 2:
        return int(checkpoint.get("global_step", 0)), is_mid_batch
    return stepped + is_mid_batch, is_mid_batch  # `global_step` adds up all optimizers' steps.
