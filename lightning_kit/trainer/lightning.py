"""Lightning under both of its names, and the private attributes that several callbacks need.

`pytorch_lightning` and `lightning.pytorch` have distinct classes, so `isinstance` fails across them.
"""

import operator
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_kit.errors import ConfigError

if TYPE_CHECKING:
    import pytorch_lightning as pl

C = TypeVar("C")

METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")  # of the logger connector
_NAMESPACES = {"pytorch_lightning": "pytorch_lightning", "lightning": "lightning.pytorch"}


def namespace(instance: object) -> ModuleType:
    """The Lightning package that a Trainer or a module comes from."""
    roots = (base.__module__.partition(".")[0] for base in type(instance).__mro__)
    return import_module(next(_NAMESPACES[root] for root in roots if root in _NAMESPACES))


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` for Lightning's classes, by name and in either namespace."""
    return any(
        base.__name__ in class_names and base.__module__.startswith(("pytorch_lightning.", "lightning"))
        for base in type(instance).__mro__
    )


def among(instances: Iterable[Any], *class_names: str) -> list[Any]:
    return [instance for instance in instances if is_a(instance, *class_names)]


def callbacks_of(trainer: Any, role: type[C]) -> list[C]:
    """The callbacks of a kind. They are looked up each time, as the list may change between runs."""
    return [callback for callback in trainer.callbacks if isinstance(callback, role)]


def refuse_duplicate(trainer: "pl.Trainer", kind: type, remedy: str) -> None:
    if len(callbacks_of(trainer, kind)) > 1:
        raise ConfigError(f"A Trainer takes one {kind.__name__}. {remedy}")


def private(owner: object, path: str) -> Any:
    """Read a dotted private attribute of Lightning's, with a clear error if a release removed it."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise ConfigError(
            f"lightning_kit needs {type(owner).__name__}.{path}, which this version of Lightning does not "
            "have. Upgrade lightning_kit, or install the Lightning version in its constraints.txt."
        ) from error


def has_own_hook(module: "pl.LightningModule", name: str) -> bool:
    return getattr(type(module), name) is not getattr(namespace(module).LightningModule, name)


def logger_step(trainer: "pl.Trainer") -> int:
    """The x-axis value that `self.log` uses in the current batch. It is not `global_step`."""
    return int(private(trainer, "fit_loop.epoch_loop._batches_that_stepped"))


def is_last_evaluation_batch(trainer: "pl.Trainer") -> bool:
    """Of all the loaders of a validation or a test. A loader that ends before its length never has one."""
    return bool(private(trainer, "_evaluation_loop.batch_progress.is_last_batch"))
