"""Turning a checkpoint with another library's average into one of ours."""

import copy
import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from lightning_kit.checkpoint.descriptions.scores import without_scores
from lightning_kit.checkpoint.foreign.layouts import Place, plain_optimizers
from lightning_kit.checkpoint.foreign.names import STATISTICS, ForeignWeights
from lightning_kit.checkpoint.foreign.section import as_section, position_of
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import AveragesSection, Checkpoint, is_lightnings
from lightning_kit.core.arguments import flag
from lightning_kit.core.content import is_inexact
from lightning_kit.core.names import clean_key, matching, unwrap_model
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.errors import ConfigError, without_passwords
from lightning_kit.frozen.restore import restore_frozen
from lightning_kit.importing.optimizers import without_averages
from lightning_kit.io.archive import write_file
from lightning_kit.io.formats import FORMAT, KEY
from lightning_kit.io.outputs import check_file, refuse_inputs
from lightning_kit.io.storage import PathLike


def import_checkpoint(
    path: PathLike,
    out: PathLike,
    *,
    model: nn.Module | None = None,
    overwrite: bool = False,
    trusted: bool = False,
) -> None:
    """Write a checkpoint from which `EMACallback` continues another library's average, and print how.

    Args:
        path: A checkpoint with an average of another library's. It is not changed.
        out: The file to write, for a module without the old average's code.
        model: That module, where the file alone does not say which tensors were averaged. It is only read.
        overwrite: Replace whatever is at `out`. Otherwise only an earlier import, export or mean is replaced.
        trusted: Allow a file with pickled objects, which can run code as they load.
    """
    reader, model = CheckpointReader(path, trusted=trusted), None if model is None else unwrap_model(model)
    refuse_inputs(out, reader.files)
    check_file(out, "lightning", overwrite=flag("overwrite", overwrite))
    if not reader.foreign:
        raise ConfigError(
            f"{path} holds no average of another library's, so there is nothing to import. A Trainer with "
            f"EMACallback resumes from it as it is.{reader.unopened_advice}"
        )
    weights = reader.foreign_weights(model, needs_training=True)
    if inside := [key for key in weights.training if key.startswith(tuple(filter(None, weights.prefixes)))]:
        raise ConfigError(
            f"{path} has the network only inside its old average ({inside[0]}). Pass the new module to "
            "import_checkpoint as model=, to say where the network stands now."
        )
    state, section = as_section(weights, reader.checkpoint)
    base = weights.stored.base.renamed(weights.unless_old)
    restore_frozen(state, base, path, model)

    checkpoint = reader.with_state(state)
    if section.evaluated != reader.evaluated:
        checkpoint = without_scores(checkpoint)
    for place in (place for each in reader.foreign.values() for place in each.places):
        if checkpoint.get(place[0]) is not state:
            checkpoint = _without(checkpoint, place[:2] if place[0] == "callbacks" else place)
    if "optimizer_states" in checkpoint:
        optimizers = plain_optimizers(checkpoint)
        checkpoint["optimizer_states"] = [
            without_averages(each, weights.stored.state, len(base.tensors), weights) for each in optimizers
        ]
    ours = {**_without(checkpoint.get(KEY, {}), ("base",)), "format": FORMAT}
    ours["averages"] = section.model_dump(by_alias=True)
    parallel = reader.sections.parallel if model is None else parallel_parts(model)
    lines = [line for name in weights.found for line in _report(name, weights, section, checkpoint, parallel)]
    write_file({**checkpoint, KEY: ours}, out, is_output=True)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # A redirected console may lack a character.
    text = "\n".join([without_passwords(f"Wrote {out}"), *lines])
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if not (is_lightnings(checkpoint) and "optimizer_states" in checkpoint):
        print("It has no Trainer's state: call load_weights(..., averages=True), and start a new fit.")


def _without(entries: dict[Any, Any], place: Place) -> dict[Any, Any]:
    entries, key = copy.copy(entries), place[0]
    if key not in entries:  # The rest of the place is the start of dotted keys.
        prefix = "".join(f"{part}." for part in place)
        return {k: value for k, value in entries.items() if not clean_key(str(k)).startswith(prefix)}
    if len(place) > 1:
        entries[key] = _without(entries[key], place[1:])
    else:
        del entries[key]
    return entries


def _report(
    name: str, weights: ForeignWeights, section: AveragesSection, checkpoint: Checkpoint, parallel: list[str]
) -> Iterator[str]:
    found, progress = weights.found[name], section.progress[name]
    selection = _selection(name, weights, {k for k, n in section.names.items() if n in section.weights[name]})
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
    selection, others = {}, set(keys).difference(buffers, averaged)
    if any(map(weights.trains, own)):
        others = set(filter(weights.trains, others))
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
