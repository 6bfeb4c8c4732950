"""An executable from a checkpoint, and the class that the user names."""

import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_kit.checkpoint.hyperparameters.init_arguments import init_arguments
from lightning_kit.checkpoint.hyperparameters.plain_values import NEEDS_TRUST
from lightning_kit.checkpoint.loaders import build, load_built
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.arguments import coerced
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import class_name, clean_key, join
from lightning_kit.errors import CheckpointError, ConfigError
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
_USERS_CODE = ("<module>", "__init__", "configure_model")


@contextmanager
def _working_folder(*, first: bool) -> Iterator[None]:
    """An installed command does not find its modules. While it is first, they hide the libraries'."""
    folder = os.getcwd()
    sys.path.insert(0 if first else len(sys.path), folder)
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each is not folder]  # An equal entry is not ours.


@_working_folder(first=False)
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

    with _working_folder(first=True):
        module = _build(_find_class(model or _recorded_class(reader, saved)), reader, init_args or {})
    lacking = _load(module, reader, weights)
    exported = find_exported(module, submodule, "--submodule")
    _check_lacking(exported, lacking, path)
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
            f"The class {name} cannot be imported: {_described(error)}. Write it as package.module:Class, "
            "and run the command in the folder from which Python imports that."
        ) from error
    except (Exception, SystemExit) as error:  # A training script may parse the command line.
        raise ConfigError(
            f"The class {name} cannot be imported, as its module raised {_described(error)}. Mend that, or "
            "move the class to a module that only defines things."
        ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ConfigError(f"{name} is no subclass of nn.Module. Name the model's class.")
    return found


def _described(error: BaseException) -> str:
    """With the innermost line of an imported module or a constructor, as the command shows no traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" at {each.filename}:{each.lineno}" for each in frames if each.name in _USERS_CODE]
    return f"{type(error).__name__}: {error}{''.join(places[-1:])}"


def _build(cls: type[nn.Module], reader: CheckpointReader, init_args: Mapping[str, Any]) -> nn.Module:
    try:
        arguments = init_arguments(cls, reader, init_args)
    except ConfigError as error:
        error.add_note("""On the command line: --init-args '{"name": value}'""")
        if NEEDS_TRUST in str(error):
            error.add_note("If you trust the file, --trusted builds its objects.")
        raise
    if unknown := [name for name in _optional_arguments(cls) if name not in arguments]:
        warn(
            f"{reader.path} does not record {first_names(unknown)}, so {cls.__name__} is built with its "
            "defaults. If the run had other values, pass them with --init-args."
        )
    try:
        module: nn.Module = build(cls, arguments)
    except Exception as error:
        raise ConfigError(
            f"The class {cls.__name__} cannot be built: {_described(error)}. Pass other arguments with "
            "--init-args."
        ) from error
    return module


def _optional_arguments(cls: type) -> list[str]:
    """With those of the base classes that `**kwargs` reach."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            own = inspect.signature(vars(base)["__init__"]).parameters
            parameters = {**own, **parameters}
            if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
                break
    return [name for name, each in parameters.items() if each.default is not each.empty]


def _load(module: nn.Module, reader: CheckpointReader, weights: str | None) -> dict[str, Tensor]:
    """Returns the tensors that a lenient load left as they were built. A tied one needs only one name."""
    missing = set(load_built(module, reader, weights))
    tensors = dict(
        chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    )
    loaded = {id(tensor) for name, tensor in tensors.items() if name not in missing}
    return {clean_key(name): tensor for name, tensor in tensors.items() if id(tensor) not in loaded}


def _check_lacking(exported: nn.Module, lacking: Mapping[str, Tensor], path: PathLike) -> None:
    own = set(map(id, chain(exported.parameters(), exported.buffers())))
    names = [name for name, tensor in lacking.items() if id(tensor) in own]
    if trainable := [name for name in names if lacking[name].requires_grad]:
        raise CheckpointError(
            f"{path} lacks the trainable {first_names(trainable)}, which would be exported untrained. Name "
            "the class that saved it, or a part without them with --submodule. If the class loads them "
            "itself, freeze them there."
        )
    if names:
        warn(
            f"{path} lacks {first_names(names)}, so the export has the values that the class gives them. "
            "That is right only if it builds them as they were in the run."
        )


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
