"""Hyperparameters stay as Lightning stores them, unless one would bring the omitted base back into the file.

Such a one, as a captured network is, leaves a stand-in. It goes into a section of ours, where its tensors are
keys of the state dict. `restored_values.py` is the way back.
"""

import copy
import inspect
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from lightning_kit.checkpoint.hyperparameters.pickled_objects import ModelTensors, pickled
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS, STAND_IN, block_other_loaders
from lightning_kit.checkpoint.sections import Checkpoint, Where
from lightning_kit.core.content import digest, is_dense
from lightning_kit.core.names import clean_key, dotted_name
from lightning_kit.core.plain import config_items
from lightning_kit.core.state import State
from lightning_kit.frozen.base import BaseSection
from lightning_kit.io.conventions import KEY


def store_hyperparameters(checkpoint: Checkpoint, module: nn.Module, whole: State, base: BaseSection) -> None:
    """`whole` is the state dict from before `base` was omitted."""
    store = _Store(ModelTensors(module, whole), base)
    count = None
    while count != len(store.replaced):  # A stand-in takes along the values that share its tensors.
        count = len(store.replaced)
        for key in HYPERPARAMETERS:
            if store.holds_base(checkpoint.get(key)):
                checkpoint[key] = store.without_base(_as_dict(checkpoint, key), [key], frozenset())
    if store.replaced:
        moved = block_other_loaders(checkpoint, store.replaced, checkpoint["pytorch-lightning_version"])
        checkpoint[KEY]["stored_values"] = {"values": store.values, "moved": moved}


def _as_dict(checkpoint: Checkpoint, key: str) -> Any:
    """Hyperparameters that are one config, as a dict that can take the blocking entries."""
    if not OmegaConf.is_dict(checkpoint[key]):
        return checkpoint[key]
    checkpoint.pop(f"{HYPERPARAMETERS[key]}hparams_type", None)
    checkpoint[KEY].setdefault("hyperparameters", []).append(([key], "config"))
    return dict(config_items(checkpoint[key], lambda written, _: written))


def describe_unpicklable(module: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """A run removes the hyperparameters that cannot be pickled, and a loader would take their defaults."""
    saved = checkpoint.get("hyper_parameters", {})
    if type(saved) is not dict:
        return []
    names = []
    initial = vars(module).get("_hparams_initial", {})  # The public name makes a deep copy.
    for name in [name for name in initial if name not in saved]:
        parameter = inspect.signature(type(module).__init__).parameters.get(name)
        if parameter and any(parameter.default is each for each in (parameter.empty, initial[name])):
            continue  # It will be asked for, or its default is right.
        try:
            _walk(initial[name], lambda _: None)
        except Exception:  # Pickling runs other people's code.
            names.append(name)
    return names


def _walk(value: Any, visit: Callable[[Any], None]) -> None:
    """Show `visit` all that a pickle of the value would hold. No array's elements are read."""

    class Walker(pickle.Pickler):
        def persistent_id(self, inner: Any) -> Any:
            visit(inner)
            return 0 if issubclass(type(inner), Tensor | np.ndarray) else None

    with open(os.devnull, "wb") as nowhere:
        Walker(nowhere).dump(value)


class _FoundBase(Exception):
    pass


class _Store:
    """One save's walk."""

    def __init__(self, model: ModelTensors, base: BaseSection) -> None:
        self.values: list[dict[str, Any]] = []
        self.replaced: list[Where] = []
        self._model = model
        self._digests = base.digests()
        self._shapes = {tuple(record.shape) for record in base.tensors.values() if record.shape}
        # A sharded or packed weight is known by the layer that has it.
        owners = {key.rpartition(".")[0] for key in base.tensors}
        layers = model.module.named_modules(remove_duplicate=False)
        self._owners = {id(layer) for name, layer in layers if clean_key(name) in owners}
        self._met: dict[int, Any] = {}

    def holds_base(self, value: Any) -> bool:
        try:
            _walk(value, self._stop_at_base)
        except Exception as error:  # What cannot be pickled fails in torch.save, as it does without us.
            return isinstance(error, _FoundBase)
        return False

    def _stop_at_base(self, value: Any) -> None:
        if id(value) in self._owners or id(value) in self._met:  # A tie must not be cut in two.
            raise _FoundBase
        tensor = self._as_tensor(value)
        if tensor is not None and digest(tensor) in self._digests:
            raise _FoundBase

    def _as_tensor(self, value: Any) -> Tensor | None:
        """A tensor or an array of the shape of an omitted one, as pretrained vectors are."""
        if not issubclass(type(value), Tensor | np.ndarray) or getattr(value, "is_nested", False):
            return None
        if is_dense(value) and tuple(value.shape) in self._shapes:
            return value  # type: ignore[no-any-return]
        if type(value) is np.ndarray and value.shape in self._shapes:
            with suppress(TypeError, ValueError):  # A dtype or a byte order that torch lacks.
                return torch.from_numpy(value.copy())
        return None

    def without_base(self, value: Any, where: Where, parents: frozenset[int]) -> Any:
        if id(value) in parents or not self.holds_base(value):
            return value
        parents |= {id(value)}
        if type(value) in (list, tuple):
            return type(value)(self.without_base(each, [*where, i], parents) for i, each in enumerate(value))
        if type(value) in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
            entries = copy.copy(value)
            entries.update({key: self.without_base(value[key], [*where, key], parents) for key in value})
            return entries
        with suppress(Exception):  # Our loader then asks for it by name.
            self.values.append({"where": where, **self._stored(value)})
        self.replaced.append(where)
        return STAND_IN.format(dotted_name(type(value)))

    def _stored(self, value: Any) -> dict[str, Any]:
        tensor = self._as_tensor(value)
        if tensor is not None:
            return {"plain": type(value).__name__, "key": self._model.key_of(tensor)}
        data, tensors = pickled(value, self._model, self._met)
        return {"pickle": data, "tensors": tensors}
