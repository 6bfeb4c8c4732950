"""What pickles of format 1 look for, where it no longer is. Nothing else knows the old names.

Each old module is an entry in `sys.modules` that imports nothing until a name in it is asked for.
"""

import sys
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


class _Attributes:
    """What an instance of an internal class is unpickled as, until `upgraded` takes its values out."""

    _before = _after = None  # The optimizer hooks that a pickle from the middle of a fit names.


_MOVED = {
    "core.averaging.ema.EMA": "ema.standalone:EMA",
    "integrations.checkpoints.checkpoint_io._save_atomically": "run_storage.files:save_atomically",
}
_GONE = (
    "core.averaging.average.Average",
    "core.averaging.kernels.Pairs",
    "core.averaging.posthoc.power_decay",
    "core.averaging.schedule.Progress",
    "core.averaging.schedule.Schedule",
    "core.averaging.selection.Selection",
    "core.settings.secrets.Secrets",
    "core.watching.watchlist.Watchlist",
    "files.checkpoints.omit.Omission",
    "files.executables.call.Call",
    "files.executables.record.Input",
    "files.executables.record.Value",
    "integrations.exporter.Exporter",
    "integrations.resume.seeded_loader.SeededLoader",
    "integrations.steps.StepClock",
    "integrations.steps.StepCounter",
)


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}".removeprefix("lightning_kit.")
        if path in _GONE:
            return _Attributes
        if path in _MOVED:
            return resolve_name(f"lightning_kit.{_MOVED[path]}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def _module(name: str) -> ModuleType:
    if name not in sys.modules and name != "lightning_kit.core":
        parent, _, leaf = name.rpartition(".")
        sys.modules[name] = _OldModule(name)
        setattr(_module(parent), leaf, sys.modules[name])
    return sys.modules.get(name) or import_module(name)


for _path in (*_MOVED, *_GONE):
    _module(f"lightning_kit.{_path.rpartition('.')[0]}")


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled callback or `EMA`, as this version has them."""
    new = {}
    for name, value in state.items():
        is_old = name in _CONVERTED and isinstance(_first_item(value), _Attributes)
        new.update(_converted(name, value) if is_old else {name: value})
    return new


_CONVERTED = (
    *("_average", "_clock", "settings", "omission", "_watchlist"),
    *("_pickled", "_exporter", "_inputs", "_example"),
)


def _first_item(value: Any) -> Any:
    if isinstance(value, dict | tuple) and value:
        return _first_item(next(iter(value.values() if isinstance(value, dict) else value)))
    return value


def _converted(name: str, old: Any) -> dict[str, Any]:
    match name:
        case "_average":
            average: dict[str, Any]
            average = {key: vars(getattr(old, key)) for key in ("schedule", "selection", "progress")}
            average |= {"model": old.model, "shadow": old._shadow, "tensors": old._live}
            average["is_active"] = old.parked is not None
            return {"_pickled_average": average, "_pickled_backup": old.parked}
        case "settings":
            schedule, selection = next(iter(old.values()))
            is_posthoc = getattr(schedule.warmup, "func", None) is _Attributes
            return {} if is_posthoc else {"_schedule": vars(schedule), "_selection": vars(selection)}
        case "omission":
            return {f"_{key}": getattr(old, key) for key in ("keep", "save_base", "on_base_mismatch")}
        case "_watchlist":
            return {"_watched": old._networks or old._patterns, "_unwatched": old._dropped}
        case "_pickled":
            secrets = resolve_name("lightning_kit.hparams.secrets:Secrets")()
            secrets.known = old[0].known
            return {"_pickled": (secrets.fingerprints(), old[1])}
        case "_exporter":
            return {"_export_path": old.path, "_export_best": old.best, "_dynamic_shapes": old.dynamic_shapes}
    return {}  # It belonged to a run that is over.
