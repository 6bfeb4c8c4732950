"""A Trainer, with its callbacks and loggers, from a config."""

import inspect
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl

from lightning_kit.builders.targets import LIGHTNING, NOTHING, OFF, build, call, definition_of, locate, read
from lightning_kit.core.arguments import suggest
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.lightning import is_a, private

_GROUPS = ("callbacks", "logger", "loggers")


def build_trainer(config: Any) -> pl.Trainer:
    """Build a Trainer, with its callbacks and loggers.

    Args:
        config: An app's config, of which `trainer`, `callbacks` and `logger` (or `loggers`) are read; or the
            Trainer's arguments alone. `_target_: lightning.pytorch.Trainer` among the Trainer's arguments
            chooses that namespace, for Lightning's own callbacks and loggers as well.

    Callbacks and loggers may be one entry, a list or a mapping. A null entry is skipped, and a `logger`
    section with no entries turns logging off.
    """
    sections = config if isinstance(config, Mapping) else read("config", config)
    if not isinstance(sections, Mapping):
        raise ConfigError(
            f"build_trainer needs a mapping, not a {type(config).__name__}. "
            "Pass one with a `trainer` section, or the Trainer's arguments alone."
        )
    # Only these are resolved: the rest of the app's config is none of our business.
    present = [name for name in ("trainer", *_GROUPS) if name in list(sections)]
    valid = ["trainer", "_target_", *_GROUPS, *inspect.signature(pl.Trainer).parameters]
    stray = [name for name in sections if name not in valid]
    if stray and "trainer" not in present:
        raise ConfigError(
            f"The config has no `trainer` section, and {stray[0]!r} is no argument of a Trainer. "
            + suggest(stray[0], valid)
        )
    if "trainer" in present:
        beside = {name: read(name, sections, name) for name in present}
        arguments = beside.pop("trainer") or {}
    else:
        beside = {}
        arguments = read("trainer", sections)
    if not isinstance(arguments, dict):
        raise ConfigError(f"trainer={arguments!r} is not valid: it must hold the Trainer's arguments.")
    target = locate("trainer", arguments.get("_target_", pl.Trainer))
    is_unified = any(
        base.__module__.startswith("lightning.") for base in getattr(definition_of(target), "__mro__", ())
    )
    package = LIGHTNING[is_unified]

    built: dict[str, list[Any]] = {}
    inside = {name: arguments.pop(name) for name in _GROUPS if name in arguments}
    if inside.get("logger") in (True, "true", "True"):
        del inside["logger"]
    for name, group in [*inside.items(), *beside.items()]:
        built.setdefault(name.replace("loggers", "logger"), []).extend(_group(name, group, package))
    if inside.get("logger") in OFF:
        built["logger"] = []
    for logger in built.get("logger", ()):
        # Lightning passes `anonymous=None` of its own accord, which makes W&B warn the user of a deprecation.
        if is_a(logger, "WandbLogger") and private(logger, "_wandb_init").get("anonymous", "") is None:
            del private(logger, "_wandb_init")["anonymous"]
    options = {name: members or (False if name == "logger" else None) for name, members in built.items()}
    trainer: pl.Trainer = call("trainer", target, {**arguments, **options}, package=package)
    return trainer


def _group(key: str, group: Any, package: str) -> list[Any]:
    """Build one member, a list of them, or a mapping of them by name."""
    if group in NOTHING and key.count(".") < 2:  # Deeper down it is an argument, under a misspelt name.
        return []
    if isinstance(group, list) or (isinstance(group, dict) and "_target_" not in group):
        entries = group.items() if isinstance(group, dict) else enumerate(group)
        return [member for name, entry in entries for member in _group(f"{key}.{name}", entry, package)]
    if isinstance(group, str | int | float | None):
        raise ConfigError(
            f"{key}={group!r} belongs to no class. Check the spelling of {key.rpartition('.')[0] or key}, "
            "or give it a `_target_`."
        )
    return [build(key, group, package)]
