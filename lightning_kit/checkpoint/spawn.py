"""Bringing a module's averages and base back from a spawned or forked fit.

The parent runs no hook, and gets only the weights back. So a parcel rides along with the launcher's extra
results, and unpacks itself as the parent unpickles it.
"""

import io
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch

from lightning_kit.core.attached import attached
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.schedule import Progress
from lightning_kit.frozen.base import Base
from lightning_kit.trainer.lightning import is_a, private
from lightning_kit.trainer.wrapping import Original, Wrapper

SetUp = Callable[[pl.Trainer], None]


def send_back_after_fit(trainer: pl.Trainer, set_up_parent: SetUp) -> list[Wrapper]:
    launcher = trainer.strategy.launcher
    if not is_a(launcher, "_MultiProcessingLauncher"):
        return []
    private(launcher, "get_extra_results")
    return [Wrapper(launcher, "get_extra_results", partial(_extra_results, set_up_parent))]


def _extra_results(set_up_parent: SetUp, original: Original, trainer: pl.Trainer) -> Any:
    if trainer.state.fn != "fit":
        return original(trainer)
    averages, base = attached(trainer.lightning_module, Averages), attached(trainer.lightning_module, Base)
    kept = {name: averages.by_name[name] for name in averages.fingerprints}
    contents = {
        "averages": {name: (each.shadow, each.progress.to_dict()) for name, each in kept.items()},
        "backup": averages.swap.backup,
        "default": averages.default,
        "fingerprints": averages.fingerprints,
        "base": (base.digests, base.files),
    }
    # As bytes: tensors would travel as shared memory, which ends with this process.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    return {**original(trainer), "lightning_kit": _Parcel(buffer.getvalue(), set_up_parent)}


class _Parcel:
    def __init__(self, contents: bytes, set_up_parent: SetUp) -> None:
        self.arguments = contents, set_up_parent

    def __reduce__(self) -> Any:
        return _unpack, self.arguments


def _unpack(data: bytes, set_up_parent: SetUp) -> None:
    """Runs in the parent, inside the launcher's `launch`, just before that loads the weights."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    trainer = next(f.f_locals["trainer"] for f in frames if is_a(f.f_locals.get("self"), "_Launcher"))
    set_up_parent(trainer)
    contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    averages, base = attached(trainer.lightning_module, Averages), attached(trainer.lightning_module, Base)
    base.digests, base.files = contents["base"]
    averages.clear()
    for name, (shadow, progress) in contents["averages"].items():
        averages.by_name[name].reset(shadow, Progress.from_dict(progress))
    averages.set_training_weights(contents["backup"])
    averages.set_default(contents["default"])
    averages.fingerprints = contents["fingerprints"]
