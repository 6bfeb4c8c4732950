"""The arguments from which a checkpoint's module is built again."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning_kit.checkpoint.hyperparameters import rebuilt, stand_in_within
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.arguments import suggest
from lightning_kit.errors import ConfigError

_CLI_NOTES = ("_instantiator", "_class_path")  # what LightningCLI adds to the hyperparameters


def init_arguments(cls: type, reader: CheckpointReader, init_args: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if unknown := [name for name in init_args if name not in parameters and not takes_any]:
        raise ConfigError(f"{cls.__name__} has no argument {unknown[0]!r}. {suggest(unknown[0], parameters)}")

    saved = reader.checkpoint.get("hyper_parameters", {})
    # `save_hyperparameters(cfg)` stores that one argument as the whole of the hyperparameters.
    sole: str = reader.checkpoint.get("hparams_name", "")
    found: dict[str, tuple[Any, tuple[str, ...]]]
    if sole in parameters and parameters[sole].kind is not inspect.Parameter.VAR_KEYWORD:
        found = {sole: (saved, ("hyper_parameters",))}
    else:
        found = {name: (value, ("hyper_parameters", name)) for name, value in saved.items()}
    found = {
        name: entry
        for name, entry in found.items()
        if name not in init_args and (name in parameters or (takes_any and name not in _CLI_NOTES))
    }
    lacking = {name: stand_in for name, (value, _) in found.items() if (stand_in := stand_in_within(value))}
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not (is_variadic or name in found or name in init_args):
            lacking[name] = "<not among the saved hyperparameters>"
    if lacking:
        raise ConfigError(
            f"{reader.path} cannot supply {', '.join(f'{name} {why}' for name, why in lacking.items())} to "
            f"{cls.__name__}. Pass init_args={{{', '.join(f'{name!r}: ...' for name in lacking)}}}."
        )
    notes = reader.sections.hyperparameters
    return {**{name: rebuilt(value, where, notes) for name, (value, where) in found.items()}, **init_args}


def lightnings_hyperparameters(reader: CheckpointReader) -> dict[str, Any]:
    """The entries that hold hyperparameters, as Lightning alone would have written them."""
    entries = {}
    for prefix in ("", "datamodule_"):
        if (key := f"{prefix}hyper_parameters") in reader.checkpoint:
            entries[key] = rebuilt(reader.checkpoint[key], (key,), reader.sections.hyperparameters)
            if not isinstance(entries[key], dict):
                entries[f"{prefix}hparams_type"] = type(entries[key])
    return entries
