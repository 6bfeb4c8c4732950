"""The running sums of `self.log` and the states of torchmetrics, which Lightning's checkpoints leave out.

Without them the resumed epoch logs other averages, and whatever monitors those takes another course.
"""

from importlib import import_module
from operator import itemgetter
from typing import Any

import pytorch_lightning as pl

from lightning_kit.core.attached import attached
from lightning_kit.core.nested import copy_tensors
from lightning_kit.ema.evaluation.other_totals import OtherTotals
from lightning_kit.resume.position import Position
from lightning_kit.trainer.lightning import namespace, private

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "dataloader_idx", "metric_attribute")
# Lightning resets the torchmetrics that a loop has logged just after the hook in which these are saved.
_ENDING_LOOPS = {"after_validation": "fit_loop.epoch_loop.val_loop", "after_epoch": "fit_loop.epoch_loop"}


class _Restored:
    """Options that equal any others: `self.log` raises on a difference, and the user may have edited them."""

    def __init__(self, options: object) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._options, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ([self._options],)  # A pickled Trainer has Lightning's own.

    def __eq__(self, other: object) -> bool:
        return True


def capture_metrics(trainer: pl.Trainer, position: Position) -> dict[str, Any]:
    """This rank's metrics, as tensors and primitives."""
    captured: dict[str, Any] = {
        "epoch_metrics": _logged_so_far(trainer) if position.within_epoch else {},
        "torchmetrics": _torchmetrics(trainer, position),
    }
    if compared := attached(trainer.lightning_module, OtherTotals).by_weights:
        captured["compared"] = compared
    return dict(copy_tensors(captured, "cpu"))


def _logged_so_far(trainer: pl.Trainer) -> dict[str, Any]:
    return {
        key: {
            "options": {name: getattr(result.meta, name) for name in _OPTIONS}
            | {"reduce_fx": result.meta.reduce_fx.__name__},
            "sync": {"_should": result.meta.sync.should, "rank_zero_only": result.meta.sync.rank_zero_only},
            "is_tensor": result.is_tensor,
            "state": _state_of(result),
            "latest": private(result, "_forward_cache"),
        }
        for key, result in _results(trainer).items()
        if not result.has_reset and result.meta.sync.group is None  # A process group cannot be saved.
    }


def _torchmetrics(trainer: pl.Trainer, position: Position) -> dict[str, Any]:
    ending = _ENDING_LOOPS.get(position.next)
    logged = private(trainer, f"{ending}._results").values() if ending else ()
    spent = {
        id(submodule) for result in logged if not result.is_tensor for submodule in result.value.modules()
    }
    return {
        name: _state_of(submodule)
        for name, submodule in trainer.lightning_module.named_modules()
        if hasattr(type(submodule), "update_called")
        and submodule.update_called
        and id(submodule) not in spent
    }


def _state_of(metric: Any) -> dict[str, Any]:
    return {**metric.metric_state, "_update_count": private(metric, "_update_count")}


def restore_torchmetrics(trainer: pl.Trainer, captured: dict[str, Any]) -> None:
    states = captured["torchmetrics"]
    for name, submodule in trainer.lightning_module.named_modules():
        vars(submodule).update(copy_tensors(states.get(name, {}), trainer.strategy.root_device))
    attached(trainer.lightning_module, OtherTotals).by_weights = dict(captured.get("compared", {}))


def restore_epoch_metrics(trainer: pl.Trainer, captured: dict[str, Any]) -> None:
    """Put back what `self.log` had. Call `drop_restored_metrics` once the epoch has been logged."""
    module = import_module(f"{namespace(trainer).__name__}.trainer.connectors.logger_connector.result")
    submodules = dict(trainer.lightning_module.named_modules())
    device = trainer.strategy.root_device
    for key, saved in copy_tensors(captured, device).items():
        options = private(module, "_Metadata")(**saved["options"])
        options.sync = private(module, "_Sync")(fn=trainer.strategy.reduce, **saved["sync"])
        result = private(module, "_ResultMetric")(_Restored(options), saved["is_tensor"]).to(device)
        vars(result).update(saved["state"], _forward_cache=saved["latest"])
        if not result.is_tensor:
            if options.metric_attribute not in submodules:
                continue
            result.value = submodules[options.metric_attribute]
        _results(trainer)[key] = result
    # Otherwise the next batch counts as the epoch's first, in which `self.log` starts its sums afresh.
    private(trainer, "_logger_connector")._first_loop_iter = False


def drop_restored_metrics(trainer: pl.Trainer) -> None:
    results = _results(trainer)
    for key in [key for key, result in results.items() if isinstance(result.meta, _Restored)]:
        del results[key]


def _results(trainer: pl.Trainer) -> Any:
    return private(trainer, "fit_loop.epoch_loop._results")
