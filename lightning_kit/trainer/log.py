"""Python logging from rank zero."""

import logging

from lightning_kit.core.messages import is_rank_zero
from lightning_kit.errors import without_passwords


class _RankZeroAdapter(logging.LoggerAdapter[logging.Logger]):
    def isEnabledFor(self, level: int) -> bool:
        return is_rank_zero() and super().isEnabledFor(level)


def get_pylogger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return a logger that speaks on rank zero only. The rank is looked up at each call.

    Args:
        name: The name for `logging.getLogger`, usually `__name__`.
    """
    return _RankZeroAdapter(logging.getLogger(name))


class KitLogger:
    """The kit's few lines show in a script that never set logging up, and only once in one that did.

    Logging is set up with the first line, so that an import changes nothing.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def info(self, message: str) -> None:
        package = logging.getLogger("lightning_kit")
        if package.level == logging.NOTSET:
            package.setLevel(logging.INFO)
        if not package.hasHandlers():
            console = logging.StreamHandler()
            console.addFilter(lambda _: not logging.getLogger().handlers)
            package.addHandler(console)
        get_pylogger(self._name).info(without_passwords(message), stacklevel=2)
