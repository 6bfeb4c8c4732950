"""The settings that checkpoints were made with, and those in which they differ."""

import operator
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

from lightning_kit.checkpoint.formats.outline import Unread
from lightning_kit.checkpoint.hyperparameters.plain_values import PlainBuilder
from lightning_kit.checkpoint.hyperparameters.stand_ins import HYPERPARAMETERS, unblocked
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.paths import path_parts, shared_length
from lightning_kit.core.plain import Converter, flatten
from lightning_kit.errors import MASK, without_passwords
from lightning_kit.io.conventions import KEY
from lightning_kit.io.storage import real_path
from lightning_kit.io.unbuilt import Unbuilt, name_of


@dataclass
class Settings:
    """Values by dotted key, and the folders in which the checkpoint is and was written."""

    config: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    hides_datamodule: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, path: str) -> Self:
        """From a checkpoint, or its outline."""
        ours = checkpoint.get(KEY, {})
        config = _flat(ours.get("config", {}).get("config"), "")  # It was stored as plain data.
        if run_id := config.get("wandb_id"):  # Our Hydra config draws one for each folder.
            config = {key: value for key, value in config.items() if value != run_id}
        checkpoint = unblocked(checkpoint, ours.get("stored_values", {}).get("moved", {}))
        hyperparameters: dict[str, Any] = {}
        for key, prefix in HYPERPARAMETERS.items():
            hyperparameters |= _flat(_OutlineConverter().convert(checkpoint.get(key)), prefix.rstrip("_"))
        callbacks = checkpoint.get("callbacks")
        states = callbacks.values() if isinstance(callbacks, dict) else ()
        written = [state.get("dirpath") for state in states if isinstance(state, dict)]
        written += [value for key, value in config.items() if key.endswith(("dirpath", "default_root_dir"))]
        folders = {posixpath.dirname(path), posixpath.dirname(real_path(path)), *filter(None, written)}
        hides_datamodule = bool(ours.get("config", {}).get("unlogged_datamodule"))
        return cls(
            config, hyperparameters, {without_passwords(str(each)) for each in folders}, hides_datamodule
        )

    def as_shown(self, name: str) -> Any:
        """A hyperparameter. What the config hides as `model.pin` does not show as `pin` either."""
        if self.hides_datamodule and name.startswith("datamodule."):
            return MASK
        ending = f".{name.removeprefix('datamodule.')}"
        for key, value in self.config.items():
            if f".{key}".endswith(ending) and (MASK in str(value) or "${" in str(value)):
                return value
        return self.hyperparameters[name]


class _OutlineConverter(Converter):
    """Gives the settings that pickled values, such as configs and partials, would hold."""

    def convert(self, value: Any, path: str = "") -> Any:
        if isinstance(value, Unread):
            value = f"<Tensor of shape {list(value.shape)}>"
        return super().convert(_settings_in(value) if isinstance(value, Unbuilt) else value, path)


def _settings_in(value: Unbuilt) -> Any:
    name = name_of(value)
    state = value.state
    if name.lower().endswith("partial") and isinstance(state, tuple):
        return {"_target_": state[0], **state[2]}
    if name.endswith("Namespace"):
        return state
    builder = PlainBuilder(for_display=True)
    plain = builder.build(value)
    if not builder.lacking:
        return plain
    # An enum's class is seldom imported here, and its value tells as much.
    is_simple = len(value.arguments) == 1 and isinstance(value.arguments[0], str | int | float)
    return value.arguments[0] if is_simple else dict(value) or f"<{name}>"


def _flat(plain: Any, prefix: str) -> dict[str, Any]:
    return flatten(plain, path=prefix) if plain else {}


def differing_settings(everyone: Sequence[Settings]) -> list[dict[str, Any]]:
    """For each checkpoint, its values of the keys that differ. One that recorded nothing has no say."""
    config = _differing([(each.config, each.folders) for each in everyone])
    others = _differing([(each.hyperparameters, each.folders) for each in everyone])
    # A hyperparameter is mostly a key of the config once more: `lr` for `model.lr`.
    repeated = {key for key in others if any(f".{each}".endswith(f".{key}") for each in config)}
    found = []
    for each in everyone:
        own = [key for key in others if key in each.hyperparameters and not (each.config and key in repeated)]
        values = {key: each.config[key] for key in config if key in each.config}
        found.append(values | {key: each.as_shown(key) for key in own})
    return found


def _differing(runs: list[tuple[dict[str, Any], set[str]]]) -> list[str]:
    runs = [run for run in runs if run[0]]

    def differs(key: str) -> bool:
        if len({repr(values.get(key, ...)) for values, _ in runs}) == 1:
            return False
        ways = (_seen_from(values.get(key), folders) for values, folders in runs)
        return not all(accumulate(ways, operator.and_))

    return list(filter(differs, dict.fromkeys(key for values, _ in runs for key in values)))


def _seen_from(value: Any, folders: set[str]) -> set[tuple[Any, ...]]:
    """A path as steps up from each folder, and then down. Two runs' `<run folder>/logs` come out equal."""
    if not isinstance(value, str):
        return set()
    parts = path_parts(value)
    ways = set()
    for folder in map(path_parts, folders):
        for start in range(len(folder)):  # A relative path may start anywhere.
            shared = shared_length(folder[start:], parts) if folder[start] in parts else 0
            if shared > 1:  # One name alone may be a model's or a data set's as well.
                ways.add((len(folder) - start - shared, *parts[shared:]))
    return ways
