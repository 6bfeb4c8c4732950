"""The arguments from which a checkpoint's module or datamodule is built again."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from lightning_kit.checkpoint.hyperparameters.cli_arguments import is_recipe, parsed
from lightning_kit.checkpoint.hyperparameters.entries import opened_entry
from lightning_kit.checkpoint.hyperparameters.restored_values import RestoredValues
from lightning_kit.checkpoint.hyperparameters.stand_ins import (
    HYPERPARAMETERS,
    block_other_loaders,
    dotted,
    is_stand_in,
)
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.arguments import suggest
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.parallel_keys import without_parallel
from lightning_kit.errors import ConfigError
from lightning_kit.io.unbuilt import Unbuilt

_CLI_NOTES = ("_instantiator", "_class_path")  # what LightningCLI adds to the hyperparameters


def restored_values(
    reader: CheckpointReader, *, with_weights: bool = True, for_a_copy: bool = False
) -> RestoredValues:
    def read_state(keys: Collection[str]) -> dict[str, Any]:
        plain = {key: without_parallel(key, reader.sections.parallel) for key in keys}
        state = reader.state(only=set(plain.values()))
        return {key: state[plain[key]] for key in keys}

    return RestoredValues(
        reader.checkpoint,
        reader.sections,
        reader.path,
        trusted=reader.trusted,
        read_state=read_state if with_weights else None,
        for_a_copy=for_a_copy,
    )


def init_arguments(cls: type, reader: CheckpointReader, init_args: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if unknown := [name for name in init_args if name not in parameters and not takes_any]:
        raise ConfigError(f"{cls.__name__} has no argument {unknown[0]!r}. {suggest(unknown[0], parameters)}")

    key = getattr(cls, "CHECKPOINT_HYPER_PARAMS_KEY", "hyper_parameters")
    values = restored_values(reader)
    saved = values.checkpoint.get(key, {})
    # `save_hyperparameters(cfg)` stores that one argument as the whole of the hyperparameters.
    sole: str = values.checkpoint.get(getattr(cls, "CHECKPOINT_HYPER_PARAMS_NAME", "hparams_name"), "")
    found: dict[str, tuple[Any, tuple[str, ...]]]
    if sole in parameters and parameters[sole].kind is not inspect.Parameter.VAR_KEYWORD:
        found = {sole: (saved, (key,))}
    else:
        if isinstance(saved, Unbuilt):  # A config, whose entries are the arguments.
            saved = opened_entry(key, saved, reader.path)
        found = {name: (value, (key, name)) for name, value in saved.items()}

    def is_wanted(name: str) -> bool:
        return name not in init_args and (name in parameters or (takes_any and name not in _CLI_NOTES))

    arguments = {}
    lacking = {}
    for name in filter(is_wanted, found):
        value, where = found[name]
        arguments[name] = values.restore(value, where)
        if reasons := [why for at, why in values.lacking.items() if at[: len(where)] == where]:
            lacking[name] = reasons[0]
        elif ("_instantiator" in saved and not is_stand_in(value)) or is_recipe(value):
            try:
                arguments[name] = parsed(cls, name, arguments[name], trusted=reader.trusted)
            except LookupError as error:
                lacking[name] = f"({error})"
    for name in filter(is_wanted, parameters):
        if _is_required(parameters[name]) and name not in found:
            lacking[name] = "<not among the saved hyperparameters>"
    if key == "hyper_parameters":
        for name in filter(is_wanted, reader.sections.unpicklable_hyperparameters):
            lacking[name] = "<not stored, as it cannot be pickled>"
    if lacking:
        raise ConfigError(
            f"{reader.path} cannot supply {', '.join(f'{name} {why}' for name, why in lacking.items())} to "
            f"{cls.__name__}. Pass init_args={{{', '.join(f'{name!r}: ...' for name in lacking)}}}."
        )
    return {**arguments, **init_args}


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return parameter.default is parameter.empty and not is_variadic


def lightnings_hyperparameters(reader: CheckpointReader, *, with_optimizers: bool) -> dict[str, Any]:
    """The entries that hold hyperparameters and optimizers' state, as Lightning would have written them."""
    values = restored_values(reader, for_a_copy=True)
    entries = {**values.hyperparameters(), **(values.optimization() if with_optimizers else {})}
    if lacking := [[*where] for where in values.lacking if where[0] in HYPERPARAMETERS]:
        block_other_loaders(entries, lacking, reader.checkpoint["pytorch-lightning_version"])
        warn(
            f"The export has only stand-ins for {first_names([*map(dotted, lacking)])}, so Lightning's "
            "load_from_checkpoint will refuse it. Pickled objects come along with trusted=True (--trusted). "
            "Or load the export with lightning_kit's load_from_checkpoint and init_args."
        )
    return entries
