"""Bringing a module's averages and base, and the guard's counts, back from a spawned or forked run.

The parent runs no hook, and gets only a fit's weights back. So ours go into a file, whose path travels with
the launcher's extra results. Those pass a pipe of 64 KiB that is read only once the workers have ended.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch

from lightning_kit.core.attached import attached
from lightning_kit.core.content import is_dense
from lightning_kit.core.names import named_tensors
from lightning_kit.ema.averages import Averages
from lightning_kit.ema.schedule import Progress
from lightning_kit.frozen.base import Base
from lightning_kit.io.conventions import KEY
from lightning_kit.trainer.lightning import is_a, private
from lightning_kit.trainer.wrapping import Original

SetUp = Callable[[pl.Trainer], None]


_RECEIVER = "_recover_results_in_main_process"


def is_spawned(trainer: pl.Trainer) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def extra_results(
    set_up_parent: SetUp, original: Original, trainer: pl.Trainer, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the launcher's `get_extra_results`, in the spawned process."""
    extra = original(trainer, *args, **kwargs)
    module = trainer.lightning_module
    is_fit = trainer.state.fn == "fit"
    averages = attached(module, Averages)
    base = attached(module, Base)
    if not (is_fit or averages.by_name):
        return extra
    kept = {name: averages.by_name[name] for name in averages.fingerprints}
    contents = {
        "averages": {name: (each.shadow, each.progress.to_dict()) for name, each in kept.items()},
        "backup": averages.swap.backup,
        "default": (averages.default, averages.is_default_chosen),
        "fingerprints": averages.fingerprints,
        "base": (base.digests, base.files),
        "callbacks": {each.state_key: each.state_dict() for each in _returning(trainer) if is_fit},
        "weights": _weights(module) if trainer.ckpt_path and not is_fit else {},
    }
    with tempfile.NamedTemporaryFile(prefix="lightning_kit-", suffix=".pt", delete=False) as file:
        torch.save(contents, file)
    private(trainer.strategy.launcher, _RECEIVER)
    receiver = next(each for each in type(trainer.strategy.launcher).__mro__ if _RECEIVER in vars(each))
    return {**extra, KEY: _Results(receiver, partial(_restore, file.name, set_up_parent))}


def _weights(module: pl.LightningModule) -> dict[str, torch.Tensor]:
    """Those of a checkpoint that was evaluated. Lightning sends none, and the averages belong to them."""
    return {name: tensor.detach() for name, tensor in named_tensors(module).items() if is_dense(tensor)}


def _returning(trainer: pl.Trainer) -> list[pl.Callback]:
    return [each for each in trainer.callbacks if getattr(each, "_returns_state", False)]  # type: ignore[attr-defined]


class _Results:
    """Unpickling these is the only code of ours that runs in the parent."""

    def __init__(self, launcher_class: type, restore: SetUp) -> None:
        self._arguments = launcher_class, restore

    def __reduce__(self) -> Any:
        return _receive, self._arguments


def _receive(launcher_class: type, restore: SetUp) -> SetUp:
    """No instance is in reach here, so the class is wrapped, for the one call that follows at once."""
    original = vars(launcher_class)[_RECEIVER]

    def once(launcher: Any, worker_output: Any, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> Any:
        setattr(launcher_class, _RECEIVER, original)
        if ours := worker_output.extra.pop(KEY, None):
            ours(trainer)
        return original(launcher, worker_output, trainer, *args, **kwargs)

    setattr(launcher_class, _RECEIVER, once)
    return restore


def _restore(path: str, set_up_parent: SetUp, trainer: pl.Trainer) -> None:
    """Runs in the parent, just before the launcher loads a fit's weights."""
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    finally:
        os.unlink(path)
    set_up_parent(trainer)
    averages = attached(trainer.lightning_module, Averages)
    base = attached(trainer.lightning_module, Base)
    base.digests, base.files = contents["base"]
    averages.clear()
    for name, (shadow, progress) in contents["averages"].items():
        averages.by_name[name].reset(shadow, Progress.from_dict(progress))
    averages.set_training_weights({**contents["weights"], **contents["backup"]})
    default, is_chosen = contents["default"]
    averages.set_default(default, is_chosen=is_chosen)
    averages.fingerprints = contents["fingerprints"]
    for callback in _returning(trainer):
        if state := contents["callbacks"].get(callback.state_key):  # `configure_callbacks` may replace it.
            callback.load_state_dict(state)
