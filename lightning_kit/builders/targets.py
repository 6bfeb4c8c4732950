"""Building what a config's `_target_` names. Hydra finds and calls it; errors name the config's key."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import hydra.utils
import numpy as np
from hydra.errors import InstantiationException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_kit.builders.coercion import as_declared
from lightning_kit.core.arguments import suggest
from lightning_kit.core.versions import whitelisting
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.lightning import is_a

LIGHTNING = ("pytorch_lightning", "lightning.pytorch")
_HYDRA_KEYS = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
# The classes that the builders exist to build. Any other target is for the app's own whitelist to allow:
# with an entry of ours for it, Hydra would neither hold it against that list nor against its blocked targets.
_EXPECTED = re.compile(
    r"(lightning_kit|torch\.optim(\.lr_scheduler)?"
    r"|(pytorch_lightning|lightning(\.pytorch)?)(\.(callbacks|loggers|strategies|profilers|plugins))?)\.[A-Z]\w*"
)
OFF = (False, "false", "False")
NOTHING = (None, "None", "null", *OFF)


def read(key: str, value: Any, entry: str | None = None) -> Any:
    """Copy a config, or one entry of it, into dicts and lists. Built objects stay as they are."""
    try:
        value = value if entry is None else value[entry]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or key}: {str(error).splitlines()[0]}") from error
    if (
        dataclasses.is_dataclass(value)
        and not isinstance(value, type)
        and not is_a(value, "Callback", "Logger")
    ):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: read(f"{key}.{name}", child) for name, child in value.items()}
    if type(value) in (list, tuple):
        return [read(f"{key}.{index}", child) for index, child in enumerate(value)]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def locate(key: str, target: Any, package: str | None = None) -> Any:
    """Have Hydra import a dotted name, so that its list of blocked targets applies, to the call as well.

    Lightning's own classes are taken from `package`, the Trainer's namespace.
    """
    if callable(target):
        return target
    path = str(target).replace(":", ".")
    if path == MISSING:  # Hydra 1.4 would take it for no target.
        raise ConfigError(f"{key}: cannot import {path!r}. Name a class in its place.")
    for other in LIGHTNING if package else ():
        path = f"{package}{path.removeprefix(other)}" if path.startswith(f"{other}.") else path
    try:
        with whitelisting(hydra.utils, path) if _EXPECTED.fullmatch(path) else nullcontext():
            return hydra.utils.instantiate({"_target_": path, "_partial_": True})
    except (InstantiationException, OmegaConfBaseException) as error:
        if error.__cause__ is None:
            raise ConfigError(
                f"{key}: Hydra refuses {path!r}. {error}\n"
                "Build it in your own code, or add it to the app's execution_whitelist."
            ) from error
        module, _, name = path.rpartition(".")
        classes = [each for each in dir(sys.modules.get(module)) if each[0].isupper()]
        hint = suggest(name, classes) if classes else str(error.__cause__.__cause__ or error.__cause__)
        raise ConfigError(f"{key}: cannot import {path!r}. {hint}") from error


def definition_of(target: Any) -> Any:
    """The class or function behind what `locate` returned."""
    return target.func if isinstance(target, partial) else target


def build(key: str, value: Any, package: str | None) -> Any:
    if isinstance(value, list):
        return [build(f"{key}.{index}", item, package) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: build(f"{key}.{name}", child, package) for name, child in value.items()}
    target = locate(key, value["_target_"], package)
    return call(key, target, value, package=package, deferred=bool(value.get("_partial_")))


def call(
    key: str,
    target: Callable[..., Any],
    spec: dict[str, Any],
    *first: Any,
    package: str | None = None,
    deferred: bool = False,
) -> Any:
    try:
        declared = dict(inspect.signature(target).parameters)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    except ValueError:  # A built-in without a signature.
        declared = {}
        takes_any = True
    label = getattr(definition_of(target), "__name__", target)
    arguments = {}
    for name, value in spec.items():
        if name in _HYDRA_KEYS:
            continue
        if name not in declared and not takes_any:
            valid = list(declared)[len(first) :]
            raise ConfigError(f"{key}.{name}: {label} has no argument {name!r}. {suggest(name, valid)}")
        if spec.get("_recursive_", True):
            value = build(f"{key}.{name}", value, package)
        arguments[name] = as_declared(f"{key}.{name}", value, declared[name]) if name in declared else value
    if deferred and type(target) is not partial:
        target = definition_of(target)  # Hydra's own kind of partial would end up in pickles and logs.
    bound = partial(target, *first, *build(key, spec.get("_args_", []), package), **arguments)
    try:
        return bound if deferred else bound()
    except Exception as error:
        raise ConfigError(f"{key}: cannot build {label}: {error}") from error
