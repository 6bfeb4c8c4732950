"""A checkpoint's hyperparameters, and optimizers' and schedulers' state, as they were before the save.

Besides today's stand-ins, it reads those of 0.2, which had one for every object, and plain data for a config,
a path and a NumPy number.
"""

import copy
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torch import Tensor, nn

from lightning_kit.checkpoint.hyperparameters.configs import calls_a_resolver
from lightning_kit.checkpoint.hyperparameters.encoded_values import NUMPY_SCALARS, decode
from lightning_kit.checkpoint.hyperparameters.pickled_objects import unpickled
from lightning_kit.checkpoint.hyperparameters.plain_values import NEEDS_TRUST, opened
from lightning_kit.checkpoint.hyperparameters.stand_ins import (
    HYPERPARAMETERS,
    OPTIMIZATION,
    dotted,
    is_stand_in,
    unblocked,
)
from lightning_kit.checkpoint.sections import Checkpoint, Sections, StoredValue
from lightning_kit.core.messages import first_names
from lightning_kit.core.state import State
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import IF_TRUSTED
from lightning_kit.io.storage import PathLike
from lightning_kit.io.unbuilt import is_unbuilt

KeyPath = tuple[Any, ...]

_REBUILD: dict[str, Callable[[Any], Any]] = {
    "config": lambda values: OmegaConf.create(values, flags={"allow_objects": True}),
    "path": Path,
    "namespace": lambda values: Namespace(**values),
    **NUMPY_SCALARS,
}


class RestoredValues:
    """What cannot be restored stays as it is stored, and is listed in `lacking` with the reason.

    `read_state` gives the `state_dict` entries under some keys. Without it, what holds them is lacking.
    `for_a_copy` leaves unbuilt objects as they are, to be written again.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        sections: Sections,
        path: PathLike,
        *,
        trusted: bool,
        read_state: Callable[[Collection[str]], State] | None = None,
        for_a_copy: bool = False,
    ) -> None:
        self.checkpoint = unblocked(checkpoint, sections.stored_values.moved)
        self._blocking_entries = checkpoint.keys() - self.checkpoint.keys()
        self.lacking: dict[KeyPath, str] = {}
        self._kinds = {tuple(where): kind for where, kind in sections.hyperparameters if kind in _REBUILD}
        if for_a_copy:  # A Python number is as good, and spares the file `weights_only=False`.
            self._kinds = {where: kind for where, kind in self._kinds.items() if kind not in NUMPY_SCALARS}
        self._stored = {tuple(each.where): each for each in sections.stored_values.values}
        self._path = path
        self._trusted = trusted
        self._read_state = read_state
        self._for_a_copy = for_a_copy
        self._tensors: dict[int, Tensor] = {}

    def hyperparameters(self) -> Checkpoint:
        """The entries that hold them."""
        entries = {}
        for key, prefix in HYPERPARAMETERS.items():
            if key in self.checkpoint:
                entries[key] = self.restore(self.checkpoint[key], (key,))
                if OmegaConf.is_config(entries[key]):
                    entries[f"{prefix}hparams_type"] = type(entries[key])
                elif f"{prefix}hparams_type" in self._blocking_entries:
                    entries[f"{prefix}hparams_type"] = None
                name = f"{prefix}hparams_name"
                if name in self.checkpoint:
                    entries[name] = self.checkpoint[name]
        return entries

    def optimization(self) -> Checkpoint:
        """The entries that hold optimizers' and schedulers' state. A resume can do without no part of it."""
        entries = {key: self.checkpoint[key] for key in OPTIMIZATION if key in self.checkpoint}
        for key in entries.keys() & {where[0] for where in (*self._kinds, *self._stored)}:
            entries[key] = self._rebuilt(entries[key], (key,))
        if lacking := [f"{dotted([*at])} {why}" for at, why in self.lacking.items() if at[0] in entries]:
            raise CheckpointError(
                f"{self._path} cannot give back its optimizers' state: {first_names(lacking)}. Pickled "
                f"objects can run code as they load. {IF_TRUSTED}"
            )
        return entries

    def restore(self, value: Any, where: KeyPath) -> Any:
        value = self._rebuilt(value, where)
        if self._for_a_copy:
            return value
        value, lacking = opened(value)
        if lacking:
            self.lacking[where] = f"<{lacking[0]}> (pickled, {NEEDS_TRUST})"
        return value

    def _rebuilt(
        self, value: Any, where: KeyPath, parents: frozenset[int] = frozenset(), *, in_config: bool = False
    ) -> Any:
        if id(value) in parents:
            return value
        if is_stand_in(value):
            return self._in_place_of(value, where)
        kind = self._kinds.get(where)
        in_config = in_config or kind == "config"
        lacked_before = len(self.lacking)

        def rebuilt(key: Any, child: Any) -> Any:
            return self._rebuilt(child, (*where, key), ancestors, in_config=in_config)

        ancestors = parents | {id(value)}
        if type(value) in (dict, OrderedDict, Counter):
            value = copy.copy(value)
            for key, child in value.items():
                value[key] = rebuilt(key, child)
        elif type(value) in (list, tuple):
            value = type(value)(rebuilt(index, child) for index, child in enumerate(value))
        elif in_config and is_unbuilt(value):
            return self._lack(value, where, f"pickled, {NEEDS_TRUST}")
        elif in_config and not self._trusted and calls_a_resolver(str(value)):
            return self._lack(value, where, f"a resolver's call, {NEEDS_TRUST}")
        if kind is None or len(self.lacking) > lacked_before:
            return value
        if kind == "config" and type(value) not in (dict, list):
            return value  # OmegaConf would read a text as YAML.
        return _REBUILD[kind](value)

    def _in_place_of(self, stand_in: str, where: KeyPath) -> Any:
        if where not in self._stored:
            return self._lack(stand_in, where)
        try:
            return self._opened(self._stored[where])
        except Exception as error:  # Unpickling runs other people's code.
            return self._lack(stand_in, where, str(error) if type(error) is LookupError else repr(error))

    def _lack(self, value: Any, where: KeyPath, why: str = "") -> Any:
        self.lacking[where] = f"{value} ({why})" if why else value
        return value

    def _opened(self, stored: StoredValue) -> Any:
        if stored.key:
            tensor = self._state([stored.key])[stored.key].clone()
            if stored.plain == "Parameter":
                return nn.Parameter(tensor, requires_grad=False)
            return tensor.numpy() if stored.plain == "ndarray" else tensor
        if stored.pickle is None:
            return decode(stored.plain, trusted=self._trusted)
        if not self._trusted:
            raise LookupError(f"pickled, {NEEDS_TRUST}")
        state = self._state({source for source in stored.tensors.values() if isinstance(source, str)})
        tensors = {
            n: state[source] if isinstance(source, str) else source for n, source in stored.tensors.items()
        }
        return unpickled(stored.pickle, tensors, self._tensors)

    def _state(self, keys: Collection[str]) -> State:
        if not keys:
            return {}
        if self._read_state is None:
            raise LookupError("it holds the model's weights")
        return self._read_state(keys)
