"""What the second pass of a comparison keeps from one validation to the next, such as a best score so far."""

from typing import Any

from torch import Tensor, nn

from lightning_kit.core.content import digest
from lightning_kit.core.names import is_metric, named_modules
from lightning_kit.core.nested import copy_tensors

Totals = dict[str, dict[str, Any]]  # a metric's name, or that of a number in the module -> its attributes


class OtherTotals:
    """The other weights' own values for the module's metrics and numbers, where they differ.

    Each holds only while the usual value is as its pass left it. Whoever resets that one resets both.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        self.by_weights: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {}  # with the usual one's digest

    def digests(self) -> dict[str, str]:
        return {name: digest(values) for name, values in self._present().items()}

    def put_in(self, weights: str) -> None:
        present = self._present()
        metrics = self._metrics()
        for name, (usual, own) in self.by_weights.get(weights, {}).items():
            if name in present and digest(present[name]) == usual:
                vars(metrics.get(name, self._module)).update(copy_tensors(own, self._module.device))
                if name in metrics:
                    vars(metrics[name])["_computed"] = None

    def keep(self, weights: str, usual: dict[str, str]) -> None:
        self.by_weights[weights] = {
            name: (usual[name], copy_tensors(values, "cpu"))
            for name, values in self._present().items()
            if name in usual and digest(values) != usual[name]
        }

    def _metrics(self) -> dict[str, Any]:
        return {name: layer for name, layer in named_modules(self._module) if is_metric(layer)}

    def _present(self) -> Totals:
        totals = {name: _state_of(metric) for name, metric in self._metrics().items()}
        for name, value in vars(self._module).items():
            if _is_number(value):
                totals[name] = {name: _plain(value)}
            elif type(value) is list and all(map(_is_number, value)):
                totals[name] = {name: list(map(_plain, value))}
        return totals


def _state_of(metric: Any) -> dict[str, Any]:
    """A wrapper such as `MinMaxMetric` keeps tensors that it does not declare."""
    undeclared = [key for key, value in vars(metric).items() if type(value) is Tensor and key[0] != "_"]
    return {key: getattr(metric, key) for key in (*metric._defaults, *undeclared, "_update_count")}


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or type(value) is int or (type(value) is Tensor and value.numel() == 1)


def _plain(number: Any) -> Any:
    return float(number) if isinstance(number, float) else number  # NumPy's would stop a safe load.
