"""Turning a checkpoint with another library's average into one of ours."""

import copy
import sys
from typing import Any

from torch import nn

from lightning_kit.checkpoint.descriptions.scores import without_scores
from lightning_kit.checkpoint.foreign.layouts import Location, plain_optimizers
from lightning_kit.checkpoint.foreign.section import as_section
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import is_lightnings
from lightning_kit.core.arguments import flag
from lightning_kit.core.names import clean_key, unwrap_model
from lightning_kit.core.parallel_keys import parallel_parts
from lightning_kit.errors import ConfigError, without_passwords
from lightning_kit.frozen.restore import restore_frozen
from lightning_kit.importing.advice import advice_on
from lightning_kit.importing.optimizers import without_averages
from lightning_kit.io.conventions import FORMAT, KEY
from lightning_kit.io.outputs import check_file, refuse_inputs
from lightning_kit.io.storage import PathLike
from lightning_kit.io.torch_file import write_file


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
        out: The file to write, for a module without the old average's code. That module must give its
            optimizers the parameters in the old order.
        model: That module, where the file alone does not say which tensors were averaged. Only the averaged
            parameters may have `requires_grad`. It is only read, and makes the printed `buffers=` exact.
        overwrite: Replace whatever is at `out`. Otherwise only an earlier import, export or mean is replaced.
        trusted: Allow a file with pickled objects, which can run code as they load.

    The average is found in a submodule, under a key that a hook added, or in a callback's state, which is
    dropped. One is called "ema". Several are called after where they stand, and only the first is evaluated.
    A list without names is taken to follow the order of `parameters()`. After the import of a file that no
    Trainer wrote, start a new fit with `load_weights(..., averages=True)`.
    """
    reader = CheckpointReader(path, trusted=trusted)
    model = None if model is None else unwrap_model(model)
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
    for location in (location for each in reader.foreign.values() for location in each.locations):
        if checkpoint.get(location[0]) is not state:  # A callback's state goes as a whole.
            checkpoint = _without(checkpoint, location[:2] if location[0] == "callbacks" else location)
    if "optimizer_states" in checkpoint:
        optimizers = plain_optimizers(checkpoint)
        checkpoint["optimizer_states"] = [
            without_averages(each, weights.stored.state, len(base.tensors), weights) for each in optimizers
        ]
    ours = {**_without(checkpoint.get(KEY, {}), ("base",)), "format": FORMAT}
    ours["averages"] = section.model_dump(by_alias=True)
    parallel = reader.sections.parallel if model is None else parallel_parts(model)
    lines = [
        line for name in weights.found for line in advice_on(name, weights, section, checkpoint, parallel)
    ]
    write_file({**checkpoint, KEY: ours}, out, is_output=True)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # A redirected console may lack a character.
    text = "\n".join([without_passwords(f"Wrote {out}"), *lines])
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if not (is_lightnings(checkpoint) and "optimizer_states" in checkpoint):
        print("It has no Trainer's state: call load_weights(..., averages=True), and start a new fit.")


def _without(entries: dict[Any, Any], location: Location) -> dict[Any, Any]:
    key = location[0]
    if key not in entries:  # The rest of the location is the start of dotted keys.
        prefix = "".join(f"{name}." for name in location)
        return {k: value for k, value in entries.items() if not clean_key(str(k)).startswith(prefix)}
    entries = copy.copy(entries)
    if len(location) > 1:
        entries[key] = _without(entries[key], location[1:])
    else:
        del entries[key]
    return entries
