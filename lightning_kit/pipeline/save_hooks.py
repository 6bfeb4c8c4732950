"""Whether a save runs any code of the user's that could look at the module."""

from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl

from lightning_kit.core.internals import all_modules, state_dict_hooks
from lightning_kit.pipeline.run import Request
from lightning_kit.trainer.lightning import private

# Their hooks read a weight through its parameter, if at all.
_KNOWN = {"torch", "torchmetrics", "pytorch_lightning", "lightning", "lightning_kit"}


def runs_users_hooks(trainer: pl.Trainer, request: Request) -> bool:
    modules = {getattr(hook, "__module__", None) for hook in _hooks(trainer, request)}
    return any(str(name).partition(".")[0] not in _KNOWN for name in modules)


def _hooks(trainer: pl.Trainer, request: Request) -> Iterator[Any]:
    module = trainer.lightning_module
    yield module.on_save_checkpoint
    for layer in all_modules(module):
        yield from state_dict_hooks(layer)
    for callback in private(trainer, "callbacks"):
        yield callback.state_dict
        yield callback.on_save_checkpoint
    for section in request.sections:
        yield section.describe
