"""The module names under which programs and pickles of a released version look for things."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "core.averaging.average": "ema.accumulate",
    "core.averaging.ema": "ema.standalone",
    "core.averaging.kernels": "ema.kernels",
    "core.averaging.posthoc": "ema.posthoc",
    "core.averaging.schedule": "ema.schedule",
    "core.averaging.selection": "ema.selection",
    "core.settings.secrets": "hparams.secrets",
    "core.watching.watchlist": "watch.watchlist",
    "files.checkpoints.omit": "frozen.omit",
    "files.executables.call": "export.call",
    "files.executables.record": "export.record",
    "integrations.checkpoints.pipeline": "checkpoint.pipeline",
    "integrations.exporter": "export.exporter",
    "integrations.lightning": "trainer.lightning",
    "integrations.steps": "trainer.steps",
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home = _MOVED.get(self.__name__.removeprefix("lightning_kit."))
        if home is None or name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"lightning_kit.{home}"), name)


def _add(name: str) -> ModuleType:
    if name == "lightning_kit.core":
        return import_module(name)
    if name not in sys.modules:
        parent, _, leaf = name.rpartition(".")
        sys.modules[name] = _OldModule(name)
        setattr(_add(parent), leaf, sys.modules[name])
    return sys.modules[name]


for _name in _MOVED:
    _add(f"lightning_kit.{_name}")
