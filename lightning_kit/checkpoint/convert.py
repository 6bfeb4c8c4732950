"""Writing a checkpoint's weights in formats that need no kit."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from lightning_kit.checkpoint.adapters import adapter_keys, choose_model, write_adapters
from lightning_kit.checkpoint.hyperparameters.init_arguments import lightnings_hyperparameters
from lightning_kit.checkpoint.hyperparameters.stand_ins import OPTIMIZATION
from lightning_kit.checkpoint.nonfinite import check_export
from lightning_kit.checkpoint.pretrained.folder import PretrainedPart
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.runs.scores import without_scores
from lightning_kit.checkpoint.sections import is_unmerged
from lightning_kit.checkpoint.weight_sets import label_of
from lightning_kit.core.arguments import choice, flag
from lightning_kit.core.messages import first_names
from lightning_kit.core.parallel_keys import with_parallel
from lightning_kit.core.state import renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import ConfigError
from lightning_kit.io.archive import write_file
from lightning_kit.io.formats import FORMAT, KEY
from lightning_kit.io.storage import PathLike, atomic_write
from lightning_kit.io.tensor_file import is_native, save_tensors


def export_weights(
    path: PathLike,
    out: PathLike,
    *,
    weights: str | None = None,
    submodule: str | None = None,
    format: str = "safetensors",
    trusted: bool = False,
    allow_nonfinite: bool = False,
) -> None:
    """Write one set of a checkpoint's weights to `out`.

    Args:
        path: A checkpoint or a sharded folder.
        out: The file to write; for "peft" and "pretrained", the folder.
        weights: None for the weights that were evaluated, "training", or an average's name.
        submodule: Write only the part with this dotted name, with the prefix stripped.
        format: "safetensors", "peft" for an adapter, "pretrained" for the `from_pretrained` of transformers
            or diffusers, with adapters merged in, or "lightning" for a full, ordinary checkpoint.
            That of an average has no optimizer's state.
        trusted: Allow a file with pickled objects, which can run code as they load.
        allow_nonfinite: Export weights that went to NaN or inf, too.
    """
    check_arguments(submodule, format)
    write_weights(CheckpointReader(path, trusted=trusted), out, weights, submodule, format, allow_nonfinite)


def check_arguments(submodule: str | None, format: str) -> None:
    choice("format", format, ("safetensors", "peft", "pretrained", "lightning"))
    if format == "lightning" and submodule:
        raise ConfigError(
            "A Lightning checkpoint holds a whole module. Use format='safetensors' for a submodule."
        )


def write_weights(
    reader: CheckpointReader,
    out: PathLike,
    weights: str | None,
    submodule: str | None,
    format: str,
    allow_nonfinite: bool,
) -> None:
    reader.check_output(out)
    notes = check_export(reader, weights, submodule, allow=flag("allow_nonfinite", allow_nonfinite))
    if format == "peft":
        adapters = choose_model(reader.checkpoint.get(KEY, {}).get("adapters", {}), submodule, reader.path)
        write_adapters(adapters, reader.state(weights, only=adapter_keys(adapters)), out)
    elif format == "pretrained":
        part = PretrainedPart(reader, submodule)
        part.write(part.state(weights), out)
    elif format == "lightning":
        checkpoint = _ordinary_checkpoint(reader, weights)
        if notes:
            checkpoint.setdefault(KEY, {"format": FORMAT, "parallel": reader.sections.parallel}).update(notes)
        write_file(checkpoint, out)
    else:
        write_safetensors(reader.state(weights, submodule), out)


def write_safetensors(state: Mapping[str, Any], out: PathLike) -> None:
    """Tied tensors are written under each name, so that a strict `load_state_dict` takes the result."""
    if foreign := [key for key, value in state.items() if not is_native(value)]:
        raise ConfigError(f"safetensors cannot hold {first_names(foreign)}. Use format='lightning'.")
    with atomic_write(out) as file:
        save_tensors(file, state)


def _ordinary_checkpoint(reader: CheckpointReader, weights: str | None) -> dict[str, Any]:
    parallel, held = reader.sections.parallel, reader.name_of(weights)
    state = renamed(reader.state(weights), lambda key: with_parallel(key, parallel))
    other_copies = (KEY, "current_model_state", "averaging_state")
    checkpoint = {key: value for key, value in reader.with_state(state).items() if key not in other_copies}
    checkpoint.setdefault("state_dict", state)  # No Trainer wrote a file that lacks one of these.
    checkpoint.setdefault("pytorch-lightning_version", version("pytorch-lightning"))
    if held != reader.evaluated:
        checkpoint = without_scores(checkpoint)
    if held != TRAINING:  # A file with no label is taken to hold the training weights.
        checkpoint[KEY] = {"format": FORMAT, "averages": label_of(held).model_dump(), "parallel": parallel}
        for key in OPTIMIZATION:  # Their state belongs to the training weights.
            checkpoint.pop(key, None)
    if is_unmerged(reader.checkpoint):  # Or a module in eval mode would take the adapters for merged.
        checkpoint.setdefault(KEY, {"format": FORMAT, "parallel": parallel})["unmerged"] = True
    checkpoint.update(lightnings_hyperparameters(reader, with_optimizers=held == TRAINING))
    if "callbacks" in checkpoint:  # Lightning would ask for our callbacks by the state that they left.
        checkpoint["callbacks"] = {
            key: state for key, state in checkpoint["callbacks"].items() if KEY not in state
        }
    return checkpoint
