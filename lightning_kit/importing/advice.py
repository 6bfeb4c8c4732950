"""What an import tells the user: the EMACallback that continues each average, and what the file lacks."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from lightning_kit.checkpoint.foreign.names import STATISTICS, ForeignWeights
from lightning_kit.checkpoint.foreign.section import position_of
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint
from lightning_kit.core.content import is_inexact
from lightning_kit.core.names import matching
from lightning_kit.core.parallel_keys import without_parallel


def advice_on(
    name: str, weights: ForeignWeights, section: AveragesSection, checkpoint: Checkpoint, parallel: list[str]
) -> Iterator[str]:
    found = weights.found[name]
    progress = section.progress[name]
    moved = {key for key, tensor in section.names.items() if tensor in section.weights[name]}
    selection = _selection(name, weights, moved)
    plain: dict[str, Any] = {
        argument: [without_parallel(pattern, parallel) for pattern in patterns]
        for argument, patterns in selection.items()
    }
    if len(weights.found) > 1:
        plain |= {"name": name, "evaluate": name == section.evaluated}
    arguments = {**found.arguments, **{argument: repr(value) for argument, value in plain.items()}}
    yield f"Remove the {found.layout} average from your code, and resume with:"
    yield f"    EMACallback({', '.join(f'{argument}={value}' for argument, value in arguments.items())})"
    if found.advice:
        yield found.advice
    if found.is_copy and not weights.own:
        yield "If it averaged other buffers than normalisation layers' statistics, name them in buffers=."
    steps, is_mid_batch = position_of(checkpoint)
    is_miscounted = found.calls is not None and steps and found.calls + progress.pending != steps
    if is_mid_batch and (found.calls is None or is_miscounted):
        yield "The file was saved before its last batch had ended, and the average may lack that one step."
    if is_miscounted:
        yield (
            f"The old average counted {found.calls} calls in {steps} steps. From here it counts one for each "
            "optimizer step, so adjust the decay if it was called more or less often than that."
        )
    if found.layout == "torch-ema" and found.training:
        yield "The file was saved with the average swapped in. The training weights are its collected_params."
    if progress.num_updates > 1 and all(key.endswith(STATISTICS) for key in section.weights[name]):
        yield (
            "The average equals the file's weights. If it was swapped in for the save, the training weights "
            "are lost, and training goes on from the average."
        )


def _selection(name: str, weights: ForeignWeights, moved: Collection[str]) -> dict[str, list[str]]:
    """`include` and `buffers`, where the defaults would not average what the library did."""
    found = weights.found[name]
    averaged = weights.average(name)
    own = weights.own
    keys = [key for key, value in weights.training.items() if is_inexact(value)]
    statistics = [key for key in keys if key.endswith(STATISTICS)]
    buffers = {*statistics, *(key for key in keys if key in own and not isinstance(own[key], nn.Parameter))}
    # The other libraries' copies hold the buffers also when they do not average them.
    kept = buffers.intersection(averaged if found.layout == "ema-pytorch" else moved)
    others = set(keys).difference(buffers, averaged)
    if any(map(weights.trains, own)):
        others = set(filter(weights.trains, others))
    selection = {}
    if others:
        selection["include"] = _patterns([k for k in keys if k in averaged and k not in buffers], others)
    if kept != matching(selection.get("include", ["*"]), statistics):
        selection["buffers"] = _patterns([key for key in keys if key in kept], buffers - kept)
    return selection


def _patterns(keys: list[str], others: Collection[str]) -> list[str]:
    """The fewest names of modules and tensors that select these keys and none of the others."""
    taken = {prefix for key in others for prefix in _prefixes(key)}
    return [*dict.fromkeys(next(p for p in _prefixes(key) if p not in taken) for key in keys)]


def _prefixes(key: str) -> list[str]:
    return [key.rsplit(".", cuts)[0] for cuts in range(key.count("."), -1, -1)]
