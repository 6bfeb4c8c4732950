"""A stand-in for a logger, during validations that are not the user's own."""

from collections.abc import Mapping
from typing import Any

from lightning_kit.core.metric_names import with_suffix

AXES = ("step", "epoch")  # Lightning takes these two for places on the x-axis.


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class QuietLogger:
    """It has the logger's class and attributes, and writes nothing but metrics with a `suffix`, if given."""

    def __init__(self, logger: Any, suffix: str | None = None) -> None:
        self._logger = logger
        self._suffix = suffix

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuilt, (self._logger, self._suffix)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._logger)  # Hooks pick their logger by its class.

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._logger, name)
        return do_nothing if callable(value) else value

    @property
    def experiment(self) -> Any:
        return _Nothing()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._suffix:
            named = {k if k in AXES else with_suffix(k, self._suffix): v for k, v in metrics.items()}
            self._logger.log_metrics(named, step=step)


def _rebuilt(logger: Any, suffix: str | None) -> QuietLogger:
    return QuietLogger(logger, suffix)


class _Nothing:
    """Takes any use, as an experiment does on the ranks above zero. The real one would open its files."""

    def __getattr__(self, name: str) -> Any:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __getitem__ = __call__
    __setitem__ = do_nothing
