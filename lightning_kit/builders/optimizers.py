"""Optimizers and schedulers from configs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from omegaconf import DictConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_kit.builders.targets import NOTHING, call, locate, read
from lightning_kit.core.arguments import invalid, suggest
from lightning_kit.errors import ConfigError


def get_optimizer(parameters: Iterable[Any], config: Any) -> Optimizer:
    """Build an optimizer whose settings are plain values, so that its state loads with `weights_only=True`.

    Args:
        parameters: Parameters or parameter groups.
        config: `{type: AdamW, args: {lr: 1e-3}}` or `{_target_: torch.optim.AdamW, lr: 1e-3}`, as a dict,
            DictConfig or dataclass; or what Hydra has made of the latter with `_partial_: true`. `type` is a
            class of `torch.optim`, or a dotted path. Values are read as the class declares them, so "1e-3"
            works.
    """
    key = _key_of(config, "optimizer")
    optimizer: Optimizer = call(*_choose(key, read(key, config), torch.optim, Optimizer), parameters)
    return optimizer


def get_scheduler(optimizer: Optimizer, config: Any) -> Any:
    """Build a learning-rate scheduler.

    Args:
        optimizer: The optimizer to schedule.
        config: A config like `get_optimizer`'s, whose `type` may name a class of `torch.optim.lr_scheduler`.
            The `schedulers` of a SequentialLR or a ChainedScheduler are such configs in turn. None gives
            None.
    """
    key = _key_of(config, "scheduler")
    spec = read(key, config)
    return None if spec in NOTHING else _scheduler(key, spec, optimizer)


def _scheduler(key: str, spec: Any, optimizer: Optimizer) -> Any:
    key, target, arguments = _choose(key, spec, torch.optim.lr_scheduler, LRScheduler)
    if str(arguments.get("T_max")).startswith("-"):  # torch takes it, and halts every second epoch.
        raise invalid(f"{key}.T_max", arguments["T_max"], "the run's length. Set it if max_epochs is -1")
    inner = arguments.get("schedulers")
    if isinstance(inner, list):
        built = [_scheduler(f"{key}.schedulers.{i}", each, optimizer) for i, each in enumerate(inner)]
        return call(key, target, {**arguments, "schedulers": built, "optimizer": optimizer})
    return call(key, target, arguments, optimizer)


def _key_of(config: Any, default: str) -> str:
    return (config._get_full_key(None) if isinstance(config, DictConfig) else "") or default


def _choose(key: str, spec: Any, home: Any, base: type) -> tuple[str, Any, dict[str, Any]]:
    """The arguments' key, the class and the arguments, from either form of config."""
    if isinstance(spec, partial):
        spec = {"_target_": spec.func, **read(key, spec.keywords)}
    if not isinstance(spec, dict) or not (spec.get("type") or spec.get("_target_")):
        raise ConfigError(
            f"{key} must name a class: write {{type: NAME, args: {{...}}}}, or give a `_target_`."
        )
    if "_target_" in spec:
        return key, locate(key, spec["_target_"]), spec
    name = spec["type"]
    arguments = spec.get("args") or {}
    if stray := [entry for entry in spec if entry not in ("type", "args")]:
        raise ConfigError(f"{key}.{stray[0]} is not valid beside `type`. Arguments go under {key}.args.")
    if not isinstance(arguments, dict):
        raise ConfigError(f"{key}.args={arguments!r} is not valid: it must map argument names to values.")
    if not isinstance(name, str) or "." in name:
        return f"{key}.args", locate(key, name), arguments
    known = {
        n: c for n, c in vars(home).items() if isinstance(c, type) and issubclass(c, base) and c is not base
    }
    if name not in known:
        raise ConfigError(f"{key}.type={name!r} is not in {home.__name__}. {suggest(name, known)}")
    return f"{key}.args", known[name], arguments
