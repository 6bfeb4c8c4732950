"""Optimizers, schedulers and Trainers from configs."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_kit.builders.coercion import as_declared
from lightning_kit.core.arguments import invalid, suggest
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.lightning import is_a, private

_LIGHTNING = ("pytorch_lightning", "lightning.pytorch")
_HYDRA_KEYS = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
_GROUPS = ("callbacks", "logger", "loggers")
_OFF = (False, "false", "False")
_NOTHING = (None, "None", "null", *_OFF)


def get_optimizer(parameters: Iterable[Any], config: Any) -> Optimizer:
    """Build an optimizer whose settings are plain values, so that its state loads with `weights_only=True`.

    Args:
        parameters: Parameters or parameter groups.
        config: `{type: AdamW, args: {lr: 1e-3}}` or `{_target_: torch.optim.AdamW, lr: 1e-3}`, as a dict,
            DictConfig or dataclass; or the partial that Hydra has made of the latter.
    """
    key = _key_of(config, "optimizer")
    optimizer: Optimizer = _call(*_choose(key, _read(key, config), torch.optim, Optimizer), parameters)
    return optimizer


def get_scheduler(optimizer: Optimizer, config: Any) -> Any:
    """Build a learning-rate scheduler from a config like `get_optimizer`'s. A null config gives None.

    The `schedulers` of a SequentialLR or a ChainedScheduler are such configs in turn.
    """
    key = _key_of(config, "scheduler")
    spec = _read(key, config)
    return None if spec in _NOTHING else _scheduler(key, spec, optimizer)


def _scheduler(key: str, spec: Any, optimizer: Optimizer) -> Any:
    key, target, arguments = _choose(key, spec, torch.optim.lr_scheduler, LRScheduler)
    if str(arguments.get("T_max")).startswith("-"):  # torch takes it, and halts every second epoch.
        raise invalid(f"{key}.T_max", arguments["T_max"], "the run's length. Set it if max_epochs is -1")
    if isinstance(parts := arguments.get("schedulers"), list):
        built = [_scheduler(f"{key}.schedulers.{i}", part, optimizer) for i, part in enumerate(parts)]
        return _call(key, target, {**arguments, "schedulers": built, "optimizer": optimizer})
    return _call(key, target, arguments, optimizer)


def build_trainer(config: Any) -> pl.Trainer:
    """Build a Trainer, with its callbacks and loggers. A null callback or logger is skipped.

    Args:
        config: An app's config, of which `trainer`, `callbacks` and `logger` (or `loggers`) are read; or the
            Trainer's arguments alone. `_target_: lightning.pytorch.Trainer` among the Trainer's arguments
            chooses that namespace, for Lightning's own callbacks and loggers as well.
    """
    sections = config if isinstance(config, Mapping) else _read("config", config)
    if not isinstance(sections, Mapping):
        raise ConfigError(f"build_trainer needs a mapping, not a {type(config).__name__}.")
    # Only these are resolved: the rest of the app's config is none of our business.
    present = [name for name in ("trainer", *_GROUPS) if name in list(sections)]
    valid = ["trainer", "_target_", *_GROUPS, *inspect.signature(pl.Trainer).parameters]
    if "trainer" not in present and (stray := [name for name in sections if name not in valid]):
        raise ConfigError(
            f"The config has no `trainer` section, and {stray[0]!r} is no argument of a Trainer. "
            + suggest(stray[0], valid)
        )
    beside = {name: _read(name, sections, name) for name in (present if "trainer" in present else [])}
    arguments = (beside.pop("trainer") or {}) if beside else _read("trainer", sections)
    if not isinstance(arguments, dict):
        raise ConfigError(f"trainer={arguments!r} is not valid: it must hold the Trainer's arguments.")
    target = _locate("trainer", arguments.get("_target_", pl.Trainer))
    is_unified = any(base.__module__.startswith("lightning.") for base in getattr(target, "__mro__", ()))
    package = _LIGHTNING[is_unified]

    built: dict[str, list[Any]] = {}
    inside = {name: arguments.pop(name) for name in _GROUPS if name in arguments}
    if inside.get("logger") in (True, "true", "True"):
        del inside["logger"]
    for name, group in [*inside.items(), *beside.items()]:
        built.setdefault(name.replace("loggers", "logger"), []).extend(_group(name, group, package))
    if inside.get("logger") in _OFF:
        built["logger"] = []
    for logger in built.get("logger", ()):
        # Lightning passes `anonymous=None` of its own accord, which makes W&B warn the user of a deprecation.
        if is_a(logger, "WandbLogger") and private(logger, "_wandb_init").get("anonymous", "") is None:
            del private(logger, "_wandb_init")["anonymous"]
    options = {name: members or (False if name == "logger" else None) for name, members in built.items()}
    trainer: pl.Trainer = _call("trainer", target, {**arguments, **options}, package=package)
    return trainer


def _group(key: str, group: Any, package: str) -> list[Any]:
    """Build one member, a list of them, or a mapping of them by name."""
    if group in _NOTHING and key.count(".") < 2:  # Deeper down it is an argument, under a misspelt name.
        return []
    if isinstance(group, list) or (isinstance(group, dict) and "_target_" not in group):
        entries = group.items() if isinstance(group, dict) else enumerate(group)
        return [member for name, entry in entries for member in _group(f"{key}.{name}", entry, package)]
    if isinstance(group, str | int | float | None):
        raise ConfigError(
            f"{key}={group!r} belongs to no class. Check the spelling of {key.rpartition('.')[0] or key}, "
            "or give it a `_target_`."
        )
    return [_instantiate(key, group, package)]


def _key_of(config: Any, default: str) -> str:
    return (config._get_full_key(None) if isinstance(config, DictConfig) else "") or default


def _read(key: str, value: Any, entry: str | None = None) -> Any:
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
        return {name: _read(f"{key}.{name}", child) for name, child in value.items()}
    if type(value) in (list, tuple):
        return [_read(f"{key}.{index}", child) for index, child in enumerate(value)]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _choose(key: str, spec: Any, home: Any, base: type) -> tuple[str, Any, dict[str, Any]]:
    """The arguments' key, the class and the arguments, from either form of config."""
    if isinstance(spec, partial):
        spec = {"_target_": spec.func, **_read(key, spec.keywords)}
    if not isinstance(spec, dict) or not (spec.get("type") or spec.get("_target_")):
        raise ConfigError(
            f"{key} must name a class: write {{type: NAME, args: {{...}}}}, or give a `_target_`."
        )
    if "_target_" in spec:
        return key, _locate(key, spec["_target_"]), spec
    name, arguments = spec["type"], spec.get("args") or {}
    if stray := [entry for entry in spec if entry not in ("type", "args")]:
        raise ConfigError(f"{key}.{stray[0]} is not valid beside `type`. Arguments go under {key}.args.")
    if not isinstance(arguments, dict):
        raise ConfigError(f"{key}.args={arguments!r} is not valid: it must map argument names to values.")
    if not isinstance(name, str) or "." in name:
        return f"{key}.args", _locate(key, name), arguments
    known = {
        n: c for n, c in vars(home).items() if isinstance(c, type) and issubclass(c, base) and c is not base
    }
    if name not in known:
        raise ConfigError(f"{key}.type={name!r} is not in {home.__name__}. {suggest(name, known)}")
    return f"{key}.args", known[name], arguments


def _locate(key: str, target: Any, package: str | None = None) -> Any:
    """Import a dotted name. Lightning's own classes are taken from `package`, the Trainer's namespace."""
    if callable(target):
        return target
    path = str(target)
    for other in _LIGHTNING if package else ():
        path = f"{package}{path.removeprefix(other)}" if path.startswith(f"{other}.") else path
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        module, _, name = path.rpartition(".")
        classes = [each for each in dir(sys.modules.get(module)) if each[0].isupper()]
        hint = suggest(name, classes) if classes else str(error)
        raise ConfigError(f"{key}: cannot import {path!r}. {hint}") from error


def _instantiate(key: str, value: Any, package: str | None) -> Any:
    if isinstance(value, list):
        return [_instantiate(f"{key}.{index}", item, package) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _instantiate(f"{key}.{name}", child, package) for name, child in value.items()}
    target = _locate(key, value["_target_"], package)
    return _call(key, target, value, package=package, deferred=bool(value.get("_partial_")))


def _call(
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
        declared, takes_any = {}, True
    label, arguments = getattr(target, "__name__", target), {}
    for name, value in spec.items():
        if name in _HYDRA_KEYS:
            continue
        if name not in declared and not takes_any:
            valid = list(declared)[len(first) :]
            raise ConfigError(f"{key}.{name}: {label} has no argument {name!r}. {suggest(name, valid)}")
        if spec.get("_recursive_", True):
            value = _instantiate(f"{key}.{name}", value, package)
        arguments[name] = as_declared(f"{key}.{name}", value, declared[name]) if name in declared else value
    bound = partial(target, *first, *_instantiate(key, spec.get("_args_", []), package), **arguments)
    try:
        return bound if deferred else bound()
    except Exception as error:
        raise ConfigError(f"{key}: cannot build {label}: {error}") from error
