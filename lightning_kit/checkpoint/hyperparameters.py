"""Hyperparameters, and optimizers' and schedulers' state, in a form that `weights_only=True` loads.

A config, a path and a NumPy number stay in place as plain data. Any other value that torch would refuse
leaves a stand-in there, and goes into a section of ours. `restored_values.py` is the way back.
"""

import copy
import inspect
from argparse import Namespace
from collections import Counter, OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from lightning_kit.checkpoint.pickled_objects import ModelTensors, pickled
from lightning_kit.checkpoint.plain_values import NUMPY_SCALARS, encode, is_primitive
from lightning_kit.checkpoint.restored_values import RestoredValues
from lightning_kit.checkpoint.sections import Checkpoint, Sections, Where
from lightning_kit.checkpoint.stand_ins import HYPERPARAMETERS, OPTIMIZATION, STAND_IN, guard, place_name
from lightning_kit.core.attached import attached
from lightning_kit.core.content import content_size, digest
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import dotted_name
from lightning_kit.core.plain import resolved_config
from lightning_kit.frozen.base import SMALLEST_OMITTED, Base
from lightning_kit.io.formats import KEY


def store_hyperparameters(checkpoint: Checkpoint, module: nn.Module, *, as_lightning_does: bool) -> None:
    if as_lightning_does:
        return
    store = _Store(ModelTensors(module, checkpoint.get("state_dict", {}), attached(module, Base).record()))
    if removed := _removed_by_lightning(module, checkpoint.get("hyper_parameters", {})):
        checkpoint["hyper_parameters"] = {**checkpoint.get("hyper_parameters", {}), **removed}
    for key in (*HYPERPARAMETERS, *OPTIMIZATION):
        if key in checkpoint:
            checkpoint[key] = store.safe(checkpoint[key], [key], frozenset())
    for prefix in HYPERPARAMETERS.values():
        checkpoint.pop(f"{prefix}hparams_type", None)
    checkpoint[KEY]["hyperparameters"] = store.notes
    # Other loaders would give a dict for a Namespace, and `getattr(args, name, default)` would not notice.
    lacking = [*store.replaced, *(where for where, kind in store.notes if kind == "namespace")]
    if lacking:
        moved = guard(checkpoint, lacking, checkpoint["pytorch-lightning_version"])
        checkpoint[KEY]["stored_values"] = {"values": store.values, "moved": moved}
    warned = attached(module, _warned)
    if store.objects.keys() - warned:
        warned.update(store.objects)
        names = first_names([f"{name} ({fate})" for name, fate in store.objects.items()], 10)
        warn(
            f"The checkpoint has stand-ins for objects, so Lightning's own loader will refuse it: {names}. "
            "lightning_kit.load_from_checkpoint opens pickled ones with trusted=True, and takes any in "
            "init_args. TrainableOnlyCheckpoint(pickle_hyperparameters=True) stores them as Lightning does, "
            "and save_hyperparameters(ignore=...) leaves them out."
        )


def restore_hyperparameters(
    checkpoint: Checkpoint, sections: Sections, path: str, *, trusted: bool, resuming: bool
) -> None:
    """Called as a Trainer reads a checkpoint, before any hook sees it."""
    values = RestoredValues(checkpoint, sections, path, trusted=trusted)
    checkpoint.update(values.hyperparameters(), **values.optimization() if resuming else {})


def _removed_by_lightning(module: nn.Module, saved: Any) -> dict[str, Any]:
    """A run removes the hyperparameters that cannot be pickled, and a loader would take their defaults."""
    removed = {}
    initial = vars(module).get("_hparams_initial", {})  # The public name makes a deep copy.
    for name in [name for name in initial if name not in saved] if type(saved) is dict else ():
        parameter = inspect.signature(type(module).__init__).parameters.get(name)
        if parameter and any(parameter.default is each for each in (parameter.empty, initial[name])):
            continue  # It will be asked for, or its default is right.
        try:
            pickled(initial[name], None, {})
        except Exception:
            removed[name] = initial[name]
    return removed


def _warned(_: nn.Module) -> set[str]:
    return set()


class _Store:
    """One save's walk. It copies each container, as an optimizer's state dict holds its live state."""

    def __init__(self, model: ModelTensors) -> None:
        self.notes: list[tuple[Where, str]] = []
        self.values: list[dict[str, Any]] = []
        self.replaced: list[Where] = []
        self.objects: dict[str, str] = {}  # for the warning: a name, and what became of it
        self._model = model
        self._met: dict[int, Any] = {}

    def safe(self, value: Any, where: Where, parents: frozenset[int]) -> Any:
        is_state = where[0] in OPTIMIZATION
        if is_primitive(value) or (is_state and isinstance(value, Tensor)):
            return value
        if type(value) in (Tensor, nn.Parameter) and not self._is_base(value):
            return value
        if type(value) in NUMPY_SCALARS and is_primitive(value.item()):
            self.notes.append((where, NUMPY_SCALARS[type(value)]))
            return value.item()
        if type(value) is type(Path()):
            self.notes.append((where, "path"))
            return str(value)
        content, kind = value, None
        if OmegaConf.is_config(value):
            # An optimizer's `betas` are better left a list.
            content, kind = (
                resolved_config(value),
                None if is_state and OmegaConf.is_list(value) else "config",
            )
        elif type(value) is Namespace:
            content, kind = vars(value), "namespace"

        is_dict = type(content) in (dict, OrderedDict, Counter)
        if (is_dict or type(content) is set) and not all(map(is_primitive, content)):
            return self._replace(value, where)
        if id(value) in parents or not (is_dict or type(content) in (list, tuple, set)):
            return self._replace(value, where)
        if kind:
            self.notes.append((where, kind))
        parents |= {id(value)}
        if not is_dict:
            return type(content)(self.safe(item, [*where, i], parents) for i, item in enumerate(content))
        safe = copy.copy(content)
        for key, item in content.items():
            safe[key] = self.safe(item, [*where, key], parents)
        return safe

    def _is_base(self, tensor: Tensor) -> bool:
        return content_size(tensor) >= SMALLEST_OMITTED and digest(tensor) in self._model.base

    def _replace(self, value: Any, where: Where) -> Any:
        is_state = where[0] in OPTIMIZATION
        try:
            stored = self._stored(value, None if is_state else self._model)
        except Exception as error:  # Pickling runs other people's code.
            if is_state:
                return value  # No run could be resumed without it, so torch may try, and fail loudly.
            self.objects[place_name(where)] = f"not stored: {str(error)[:100]}"
        else:
            self.values.append({"where": where, **stored})
            if "pickle" in stored:
                self.objects[place_name(where)] = "pickled"
        self.replaced.append(where)
        return STAND_IN.format(dotted_name(type(value)))

    def _stored(self, value: Any, model: ModelTensors | None) -> dict[str, Any]:
        tensor = value if type(value) in (Tensor, nn.Parameter) else None
        if type(value) is np.ndarray and value.nbytes >= SMALLEST_OMITTED:  # Such as pretrained vectors.
            with suppress(TypeError, ValueError):  # A dtype or a byte order that torch lacks.
                tensor = torch.from_numpy(value.copy())
        if model and tensor is not None and (key := model.key_of(tensor)):
            return {"plain": type(value).__name__, "key": key}
        with suppress(Exception):
            return {"plain": encode(value)}
        data, tensors = pickled(value, model, self._met)
        return {"pickle": data, "tensors": tensors}
