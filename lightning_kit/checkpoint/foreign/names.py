"""Which of a checkpoint's tensors another library's average belongs to. What is ambiguous is refused."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.foreign.layouts import Foreign, flattened
from lightning_kit.checkpoint.stored_weights import StoredWeights
from lightning_kit.core.content import address, holds, is_dense, is_inexact
from lightning_kit.core.messages import first_names
from lightning_kit.core.state import State, add_tied, own_entries, renamed
from lightning_kit.errors import CheckpointError, ConfigError

Keys = list[str]  # for each tensor of an average, in its order, the key of the tensor that it follows

STATISTICS = ("running_mean", "running_var")


def prefixes_of(found: Iterable[Foreign], state_key: str) -> tuple[str, ...]:
    """A state-dict key is the old averages' own if it starts with one of these, with a dot added to it."""
    locations = [location for each in found for location in each.locations if location[0] == state_key]
    return tuple("".join(f"{name}." for name in location[1:]) for location in locations)


def possible_parameters(state: State) -> State:
    """The entries that a file alone does not show to be buffers, tied ones under their first key."""
    first: dict[Any, str] = {}
    for key, value in state.items():
        if is_inexact(value) and not key.endswith(STATISTICS):
            first.setdefault(address(value), key)
    return {key: state[key] for key in first.values()}


class ForeignWeights:
    """A state dict, taken apart into the training weights and other libraries' averages."""

    def __init__(
        self, found: Mapping[str, Foreign], stored: StoredWeights, state_key: str, model: nn.Module | None
    ) -> None:
        self.found = found
        self.stored = stored
        self.path = stored.path
        self.prefixes = prefixes_of(found.values(), state_key)
        self.own = renamed(own_entries(model), self.unless_old)
        self.training = renamed(stored.state, self.unless_old)
        for each in found.values():
            for prefix in prefixes_of([each], state_key):
                if each.online and not self._by_name(each, self.training):
                    self._move_online_model(each, prefix)
        for name, each in found.items():
            if each.training:
                self.training.update(self._placed(name, flattened(each.training)))

    def unless_old(self, key: str) -> str | None:
        return None if f"{key}.".startswith(self.prefixes) else key

    def _move_online_model(self, found: Foreign, prefix: str) -> None:
        """The module held its network only inside the average. It goes where the model has room for it."""
        free = {key: value for key, value in self.own.items() if key not in self.training}
        homes = {keys[0].removesuffix(next(iter(found.online))) for keys in _named(found.online, free)}
        old = f"{prefix}online_model."
        unmoved = old if prefix else ""  # With no prefix, the whole state dict is the average's.
        new = homes.pop() if len(homes) == 1 else unmoved
        moved = renamed(self.stored.state, lambda key: new + key[len(old) :] if key.startswith(old) else None)
        self.training.update(moved)

    def has_training_weights(self) -> bool:
        return bool(self.training) and all(each.training != {} for each in self.found.values())

    def average(self, name: str) -> State:
        """The tensors of an average, under each key that they have in `training`."""
        found = self.found[name]
        if not found.has_begun:
            raise CheckpointError(
                f"The {found.layout} average in {self.path} counts no update, so it holds the initial "
                "weights. Take weights='training'. If you filled it by hand, name its copy with submodule=."
            )
        if not self.training and isinstance(found.tensors, Mapping) and found.is_copy:
            return dict(found.tensors)
        return self._placed(name, found.flat())

    def _placed(self, name: str, tensors: list[Any]) -> State:
        placed = dict(zip(self.keys(name), tensors, strict=True))
        for state in (self.training, self.own):  # Tied tensors are mostly averaged under one name.
            add_tied(placed, state)
        return {key: value for key, value in placed.items() if key in self.training}

    def keys(self, name: str) -> Keys:
        """The keys of the tensors that an average's follow. Anything but one clear answer is refused."""
        found = self.found[name]
        options: list[Keys] = []
        for candidates in self._candidates(found):
            matches = self._options(found, candidates)
            if len(matches) == 1 or not options:
                options = matches
        start = f"The {found.layout} average in {self.path}"
        if not options:
            raise ConfigError(
                f"{start} fits no part of the model by names, shapes and order. If the file leaves tensors "
                "out, pass the whole model: to import_checkpoint as model=, or to load_weights."
            )
        if len(options) > 1:
            unsettled = [f"{a} or {b}" for a, b in zip(min(options), max(options), strict=True) if a != b]
            mixed = " If both were averaged, LitEma mixed them for good." if found.layout == "LitEma" else ""
            raise ConfigError(
                f"{start} could belong to {first_names(unsettled, 2)}, and the file does not say which. Pass "
                "the whole model, with requires_grad set on the averaged parameters alone: to "
                f"import_checkpoint as model=, or to load_weights.{mixed}"
            )
        if misplaced := _misplaced(dict(zip(options[0], found.flat(), strict=True)), self.training):
            raise CheckpointError(
                f"{start} is not in the model's order: {misplaced}. Copy it into the model with its own "
                "library, and save that."
            )
        return options[0]

    def _candidates(self, found: Foreign) -> Iterator[State]:
        """Where to look. Each overrules those before it, if it settles the matter."""
        if found.is_copy or (isinstance(found.tensors, Mapping) and found.layout != "LitEma"):
            yield {**self.own, **self.training}
            return
        yield possible_parameters(self.training)
        parameters = self.own_parameters()
        yield {key: value for key, value in parameters.items() if value.requires_grad}
        yield parameters

    def _options(self, found: Foreign, candidates: State) -> list[Keys]:
        if isinstance(found.tensors, list):
            return [*filter(self._is_in_file, _by_position(found.tensors, candidates))]
        options = [*filter(self._is_in_file, self._by_name(found, candidates))]
        trained = [keys for keys in options if any(self.trains(key) for key in keys)]
        return trained if len(options) > 1 and trained else options

    def _by_name(self, found: Foreign, candidates: State) -> list[Keys]:
        assert isinstance(found.tensors, Mapping)
        options = _named(found.tensors, candidates, has_dots=found.layout != "LitEma")
        if found.online:
            online: list[Any] = [found.online.get(name) for name in found.tensors]
            shared = []
            equal = []
            for keys in options:
                pairs = [(candidates[key], t) for key, t in zip(keys, online, strict=True) if is_dense(t)]
                if all(address(a) == address(b) for a, b in pairs):
                    shared.append(keys)
                elif all(holds(a, b) for a, b in pairs):
                    equal.append(keys)
            options = shared or equal
        # A module that is registered twice gives the same tensors under other keys.
        return [*{tuple(address(candidates[key]) for key in keys): keys for keys in options[::-1]}.values()]

    def own_parameters(self) -> State:
        return possible_parameters({k: v for k, v in self.own.items() if isinstance(v, nn.Parameter)})

    def trains(self, key: str) -> bool:
        return bool(getattr(self.own.get(key), "requires_grad", False))

    def _is_in_file(self, keys: Keys) -> bool:
        """Only frozen tensors may be missing, which a hook or TrainableOnlyCheckpoint left out."""
        missing = [key for key in keys if key not in self.training]
        return not missing or (any(map(self.trains, keys)) and not any(map(self.trains, missing)))


def _shape(value: Any) -> Any:
    return None if nn.parameter.is_lazy(value) else getattr(value, "shape", None)


def _named(tensors: Mapping[str, Any], candidates: State, *, has_dots: bool = True) -> list[Keys]:
    """Each submodule with all of these names and shapes. Names that collapse into one give two options."""
    by_prefix: dict[str, dict[str, Keys]] = defaultdict(lambda: defaultdict(list))
    for key, value in candidates.items():
        steps = key.split(".")
        for depth in range(len(steps)):
            name = ("." if has_dots else "").join(steps[depth:])
            if name in tensors and _shape(tensors[name]) == _shape(value):
                by_prefix[".".join(steps[:depth])][name].append(key)
    whole = [found for found in by_prefix.values() if len(found) == len(tensors)]
    return _distinct([[found[name][end] for name in tensors] for found in whole for end in (0, -1)])


def _by_position(groups: list[list[Tensor]], candidates: State) -> list[Keys]:
    """The earliest and the latest way to lay the lists along the model. If they agree, there is no other."""
    options = []
    for step in (1, -1):
        keys: Keys = []
        for group in groups:
            remaining = iter([*candidates][::step])
            shapes = [tensor.shape for tensor in group[::step]]
            keys += [next((k for k in remaining if _shape(candidates[k]) == s), "") for s in shapes][::step]
        if "" in keys:
            return []
        options.append(keys)
    earliest, latest = options
    if earliest != latest:
        return options
    return [earliest] if len(set(earliest)) == len(earliest) else []  # No two follow the same tensor.


def _distinct(options: Collection[Keys]) -> list[Keys]:
    return [*map(list, dict.fromkeys(map(tuple, options)))]


def _misplaced(average: State, training: State) -> str | None:
    """Describe a matrix whose average is unlike it and like another one. This refuses, and never chooses."""
    by_shape = defaultdict(list)
    for key, value in possible_parameters(training).items():
        if is_dense(value) and value.is_floating_point() and value.dim() > 1 and value.numel() >= 8:
            by_shape[value.shape].append(key)
    for keys in by_shape.values():
        if averaged := [key for key in keys if key in average]:
            cosines = _directions(average[k] for k in averaged) @ _directions(training[k] for k in keys).T
            for key, row in zip(averaged, cosines, strict=True):
                if row[keys.index(key)] < 0.5 and row.max() > 0.9:
                    return f"what stands for {key} looks like {keys[int(row.argmax())]}"
    return None


def _directions(tensors: Iterable[Tensor]) -> Tensor:
    samples = [t.detach().flatten()[:: t.numel() // 1024 + 1].float() for t in tensors]
    return nn.functional.normalize(torch.stack(samples), dim=1)
