"""An executable from a checkpoint, and the class that the user names."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_kit.checkpoint.hyperparameters.init_arguments import init_arguments
from lightning_kit.checkpoint.loaders import load_from_reader
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.arguments import coerced
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import class_name, join
from lightning_kit.errors import ConfigError
from lightning_kit.executable.call import Call
from lightning_kit.executable.exported_part import find_exported
from lightning_kit.executable.rebuilt_call import rebuilt_call
from lightning_kit.executable.record import Record, current_versions, parse_record
from lightning_kit.executable.tracing.write import export_module, record_without_trainer
from lightning_kit.io.conventions import KEY
from lightning_kit.io.outputs import refuse_inputs
from lightning_kit.io.storage import PathLike
from lightning_kit.nonfinite.mark import check_export
from lightning_kit.runs.listing import AVERAGED_FROM

_CASTS_INPUTS = ("16-true", "bf16-true", "64-true")


def export_checkpoint(
    path: PathLike,
    out: PathLike,
    *,
    model: str | None,
    init_args: Mapping[str, Any] | None,
    weights: str | None,
    submodule: str | None,
    dynamic_shapes: Any,
    allow_nonfinite: bool,
    trusted: bool,
) -> None:
    reader = CheckpointReader(path, trusted=trusted)
    refuse_inputs(out, reader.files)
    check_export(reader, weights, submodule, allow=allow_nonfinite)
    section = reader.checkpoint.get(KEY, {}).get("metadata")
    saved = None if section is None else parse_record(section, path)

    module = _build(_find_class(model or _recorded_class(reader, saved)), reader, init_args or {})
    load_from_reader(module, reader, weights)
    exported = find_exported(module, submodule, "--submodule")
    call = _example(exported, submodule, saved, path)

    record = saved or record_without_trainer(exported)
    changes = {
        "purpose": "inference",
        "versions": record.versions | current_versions(),
        "model": class_name(exported),
        "submodule": submodule,
        "weights": describe_weights(reader, weights),
        "step": coerced(reader.checkpoint.get("global_step"), int),
        "epoch": coerced(reader.checkpoint.get("epoch"), int),
        "diverged_at": reader.sections.divergence.diverged_at,
        "machine": {},  # A file that travels names no host and no path.
    }
    export_module(exported, out, call, dynamic_shapes, record.model_copy(update=changes), {})


def describe_weights(reader: CheckpointReader, weights: str | None) -> str | None:
    """Their name, and how a mean or a selection came about. None for a file that does not say."""
    name = weights or reader.evaluated
    ours = reader.checkpoint.get(KEY, {})
    if selected := ours.get("selected"):
        return f"selected: {selected['name']}"
    if inputs := ours.get(AVERAGED_FROM):
        return f"mean of {len(inputs)} checkpoints: {name}"
    return name


def _recorded_class(reader: CheckpointReader, saved: Record | None) -> str:
    """To import a name from a file is to run code of its choice."""
    name = saved.model if saved and not saved.model.startswith("__main__.") else None
    if name and reader.trusted:
        return name
    hint = f" It was saved from {':'.join(name.rsplit('.', 1))}." if name else ""
    raise ConfigError(
        f"{reader.path} holds weights, and no code. Name the model's class with --model "
        f"package.module:Class.{hint}"
    )


def _find_class(name: str) -> type[nn.Module]:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The class {name} cannot be imported: {error}. Write it as package.module:Class, and run the "
            "command in the folder from which Python imports that."
        ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ConfigError(f"{name} is no subclass of nn.Module. Name the model's class.")
    return found


def _build(cls: type[nn.Module], reader: CheckpointReader, init_args: Mapping[str, Any]) -> nn.Module:
    try:
        arguments = init_arguments(cls, reader, init_args)
    except ConfigError as error:
        error.add_note("""On the command line: --init-args '{"name": value}'""")
        raise
    parameters = inspect.signature(cls).parameters
    optional = [name for name, each in parameters.items() if each.default is not each.empty]
    if unknown := [name for name in optional if name not in arguments]:
        warn(
            f"{reader.path} does not record {first_names(unknown)}, so {cls.__name__} is built with its "
            "defaults. If the run had other values, pass them with --init-args."
        )
    module = cls(**arguments)
    configure_model = getattr(module, "configure_model", None)
    if callable(configure_model):
        configure_model()
    return module


def _example(exported: nn.Module, submodule: str | None, saved: Record | None, path: PathLike) -> Call:
    example = getattr(exported, "example_input_array", None)
    if example is not None:
        return Call.from_example(exported, example)
    remedy = f"Set self.{join(submodule or '', 'example_input_array')} in the class's __init__"
    if not (saved and saved.inputs):
        raise ConfigError(f"{path} records no inputs, and an export needs an example. {remedy}.")
    # An earlier release did not record whose inputs they are.
    if "submodule" in saved.model_fields_set and saved.submodule != submodule:
        other = f"pass --submodule {saved.submodule}" if saved.submodule else "leave out --submodule"
        raise ConfigError(f"{path} records the inputs of another part of the model. {remedy}, or {other}.")
    call = rebuilt_call(saved.inputs)
    if saved.options.get("precision") not in _CASTS_INPUTS:
        return call
    # The Trainer had cast the module and its inputs. This one is as its class builds it.
    dtype = next((each.dtype for each in exported.parameters() if each.is_floating_point()), None)
    return call.map(lambda _, tensor: tensor.to(dtype=dtype) if tensor.is_floating_point() else tensor)
