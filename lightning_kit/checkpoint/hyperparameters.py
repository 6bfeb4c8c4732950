"""Hyperparameters in a form that `weights_only=True` loads, and the way back."""

from argparse import Namespace
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from lightning_kit.checkpoint.sections import Checkpoint, Sections
from lightning_kit.core.attached import attached
from lightning_kit.core.content import content_size, digest
from lightning_kit.core.names import dotted_name
from lightning_kit.core.plain import config_items
from lightning_kit.frozen.base import SMALLEST_OMITTED, Base
from lightning_kit.io.formats import KEY

Notes = list[tuple[list[Any], str]]  # where a value was, and its kind: "config", "path" or "namespace"

STAND_IN = "<not stored by lightning_kit: {}>"
_PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_REBUILD: dict[str, Any] = {
    "config": OmegaConf.create,
    "path": Path,
    "namespace": lambda values: Namespace(**values),
}


def store_hyperparameters(
    checkpoint: Checkpoint, module: torch.nn.Module, *, as_lightning_does: bool
) -> None:
    checkpoint[KEY]["hyperparameters"] = make_safe(checkpoint, attached(module, Base).record())


def restore_hyperparameters(checkpoint: Checkpoint, sections: Sections, path: str, *, trusted: bool) -> None:
    """Called as a Trainer reads a checkpoint, before any hook sees it."""


def make_safe(checkpoint: Checkpoint, base: Collection[str]) -> Notes:
    """Replace what only an unrestricted unpickler could load, and captured tensors of the `base`."""
    notes: Notes = []
    for prefix in ("", "datamodule_"):
        checkpoint.pop(f"{prefix}hparams_type", None)
        if (key := f"{prefix}hyper_parameters") in checkpoint:
            checkpoint[key] = _safe(checkpoint[key], [key], notes, base, frozenset())
    optimizers = checkpoint.get("optimizer_states", ())
    groups = [group for state in optimizers for group in state.get("param_groups", ())]
    for settings in (*groups, *checkpoint.get("lr_schedulers", ())):
        settings.update({key: _plain_setting(value) for key, value in settings.items()})
    return notes


def _plain_setting(value: Any) -> Any:
    """Hydra leaves an optimizer's `betas` a ListConfig, and a sweep leaves its `lr` a NumPy number."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain_setting, value))
    if isinstance(value, np.generic):
        return value.item()
    return _resolved(value) if OmegaConf.is_config(value) else value


def _safe(value: Any, where: list[Any], notes: Notes, base: Collection[str], parents: frozenset[int]) -> Any:
    if type(value) in _PRIMITIVES:
        return value
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    if is_tensor and (content_size(value) < SMALLEST_OMITTED or digest(value) not in base):
        return value
    if isinstance(value, np.generic) and type(value.item()) in _PRIMITIVES:
        return value.item()
    if isinstance(value, PurePath):
        notes.append((where, "path"))
        return str(value)
    is_cycle, parents = id(value) in parents, parents | {id(value)}
    content, kind = value, None
    if OmegaConf.is_config(value):
        content, kind = _resolved(value), "config"
    elif type(value) is Namespace:
        content, kind = vars(value), "namespace"

    if not is_cycle and isinstance(content, dict) and all(type(key) in _PRIMITIVES for key in content):
        safe: Any = {key: _safe(item, [*where, key], notes, base, parents) for key, item in content.items()}
    elif not is_cycle and type(content) in (list, tuple):
        safe = type(content)(_safe(item, [*where, i], notes, base, parents) for i, item in enumerate(content))
    elif type(content) is set and all(type(item) in _PRIMITIVES for item in content):
        safe = content
    else:
        return STAND_IN.format(dotted_name(type(value)))
    if kind:
        notes.append((where, kind))
    return safe


def _resolved(config: Any) -> Any:
    """Resolve leaf by leaf, as the config's parent is not stored. The environment's values stay out."""
    items = config_items(config, lambda written, resolved: written if "${oc.env:" in written else resolved)
    plain = {key: _resolved(value) if OmegaConf.is_config(value) else value for key, value in items}
    return plain if OmegaConf.is_dict(config) else list(plain.values())


def rebuilt(value: Any, where: tuple[Any, ...], notes: Notes) -> Any:
    """Undo `make_safe` for the value at `where`, stand-ins aside."""
    return _rebuilt(value, where, {tuple(place): kind for place, kind in notes if kind in _REBUILD})


def _rebuilt(value: Any, where: tuple[Any, ...], kinds: Mapping[tuple[Any, ...], str]) -> Any:
    if isinstance(value, dict):
        value = {key: _rebuilt(item, (*where, key), kinds) for key, item in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)(_rebuilt(item, (*where, i), kinds) for i, item in enumerate(value))
    return _REBUILD[kinds[where]](value) if where in kinds else value


def stand_in_within(value: Any) -> str | None:
    """The first stand-in anywhere in a stored value. LightningCLI's recipe for an object counts as one."""
    if isinstance(value, dict) and "class_path" in value:
        return STAND_IN.format(value["class_path"])
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(stand_in_within, items)), None)
    return value if isinstance(value, str) and value.startswith(STAND_IN.partition("{")[0]) else None
