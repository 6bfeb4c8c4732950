"""What `self.log` has gathered so far in a training epoch. Lightning's checkpoints leave it out.

Without it the resumed epoch logs other averages, and whatever monitors them takes another course.
"""

from functools import cache
from importlib import import_module
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from lightning_kit.integrations.lightning import namespace, private

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "dataloader_idx", "metric_attribute")


class _Restored:
    """Options that equal any others: `self.log` raises on a difference, and the user may have edited them."""

    def __eq__(self, other: object) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_options, (type(self).__bases__[1],), vars(self)


@cache
def _restored_kind(options_class: type) -> type:
    return type("Restored", (_Restored, options_class), {})


def _blank_options(options_class: type) -> object:
    """For copies and pickles, which cannot look a class up that is made at run time."""
    return object.__new__(_restored_kind(options_class))


def copy_to(device: Any, value: Any) -> Any:
    """Copy the tensors within dicts, lists and tuples."""
    if isinstance(value, dict):
        return {key: copy_to(device, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(copy_to(device, item) for item in value)
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


def capture_epoch_metrics(trainer: pl.Trainer) -> dict[str, Any]:
    """This rank's running sums and torchmetrics states, as tensors and primitives."""
    captured = {}
    for key, result in _results(trainer).items():
        meta = result.meta
        if result.has_reset or meta.sync.group is not None:  # A process group cannot be saved.
            continue
        metric = result if result.is_tensor else result.value
        captured[key] = {
            "options": {name: getattr(meta, name) for name in _OPTIONS}
            | {"reduce_fx": meta.reduce_fx.__name__},
            "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
            "is_tensor": result.is_tensor,
            "state": metric.metric_state | {"_update_count": private(metric, "_update_count")},
            "latest": private(result, "_forward_cache"),
        }
    copied: dict[str, Any] = copy_to("cpu", captured)
    return copied


def restore_epoch_metrics(trainer: pl.Trainer, captured: dict[str, Any]) -> None:
    """Put captured metrics back. Call `drop_restored_metrics` once the epoch has been logged."""
    module = import_module(f"{namespace(trainer).__name__}.trainer.connectors.logger_connector.result")
    lenient = _restored_kind(private(module, "_Metadata"))
    parts = dict(trainer.lightning_module.named_modules())
    device = trainer.strategy.root_device
    for key, saved in copy_to(device, captured).items():
        meta = lenient(**saved["options"])
        meta.sync = private(module, "_Sync")(fn=trainer.strategy.reduce, **saved["sync"])
        result = private(module, "_ResultMetric")(meta, saved["is_tensor"]).to(device)
        metric = result if result.is_tensor else parts.get(meta.metric_attribute)
        if metric is None:
            continue
        for name, value in saved["state"].items():
            setattr(metric, name, value)
        if not result.is_tensor:
            result.value = metric
        result._forward_cache = saved["latest"]
        _results(trainer)[key] = result
    # Otherwise the next batch counts as the epoch's first, in which `self.log` starts its sums afresh.
    private(trainer, "_logger_connector")._first_loop_iter = False


def drop_restored_metrics(trainer: pl.Trainer) -> None:
    results = _results(trainer)
    for key in [key for key, result in results.items() if isinstance(result.meta, _Restored)]:
        del results[key]


def _results(trainer: pl.Trainer) -> Any:
    return private(trainer, "fit_loop.epoch_loop._results")
