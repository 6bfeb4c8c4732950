"""What differs between a resumed run's settings and those that its checkpoint was made with."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from lightning_kit.core.plain import Converter, flatten

_MAX_LINES = 50
_MAX_WIDTH = 200


def describe_changes(old: Any, new: Any) -> list[str]:
    """One line for each leaf that differs: "model.lr: 0.1 -> 0.01"."""
    before, after = flatten(old), flatten(new)
    lines = []
    for key in {**before, **after}:
        was, now = (repr(side[key]) if key in side else "(absent)" for side in (before, after))
        if was != now:
            lines.append(f"{key or 'config'}: {was[:_MAX_WIDTH]} -> {now[:_MAX_WIDTH]}")
    more = len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"and {more} more"] if more > 0 else lines


def optimizer_settings(optimizers: Iterable[Optimizer], schedulers: Iterable[Any]) -> dict[str, Any]:
    """Everything that loading these objects' state would overwrite, by a name fit for a message."""
    settings: dict[str, Any] = {}
    for index, optimizer in enumerate(optimizers):
        for number, group in enumerate(optimizer.param_groups):
            # A scheduler moves `lr`, and keeps the configured one as `initial_lr`.
            scheduled = {"lr": group["initial_lr"]} if "initial_lr" in group else {}
            settings |= _named(f"optimizer {index}, group {number}", {**group, **scheduled})
    for index, scheduler in enumerate(schedulers):
        settings |= _named(f"scheduler {index}", scheduler.state_dict())
    return settings


def _named(owner: str, state: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in state.items():
        if key == "_schedulers":  # The parts of a SequentialLR or a ChainedScheduler.
            for index, inner in enumerate(value):
                settings |= _named(f"{owner}.{index}", inner)
        elif key not in ("params", "param_names", "initial_lr", "base_lrs", "_last_lr"):
            settings[f"{key} ({owner})"] = Converter().convert(value)
    return settings


def undone_settings(configured: Mapping[str, Any], restored: Mapping[str, Any], first: Any) -> list[str]:
    """Name the configured settings that a restore has undone.

    `first` is what the saved run was configured with. It tells a new choice from a value that moved in
    training, as under ReduceLROnPlateau. Without it, a scheduler's settings cannot be told from its progress.
    """
    lost = [name for name, value in configured.items() if repr(restored.get(name, value)) != repr(value)]
    if first is None:
        return [name for name in lost if "(optimizer" in name]
    return [name for name in lost if name in first and repr(first[name]) != repr(configured[name])]
