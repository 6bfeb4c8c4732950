"""Lightning's loggers, as users pass them, and closing them."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning_kit.core.arguments import checked, choice, one_or_several
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.lightning import among, private


@checked
def close_loggers(loggers: Any = None, *, status: str = "success") -> None:
    """Finalise loggers and finish the W&B run, so that the next job in this process gets its own.

    Args:
        loggers: One logger or several, such as `trainer.loggers`. An open W&B run is finished in any case.
        status: "success" or "failed".
    """
    exit_code = int(choice("status", status, ("success", "failed")) == "failed")
    several = as_list(loggers)
    # `logger.experiment` would start a run that has not begun.
    runs = [private(logger, "_experiment") for logger in among(several, "WandbLogger")]
    runs.append(getattr(sys.modules.get("wandb"), "run", None))
    with ExitStack() as closing:  # One logger's failure must not leave the others open.
        for run in {id(run): run for run in runs if run is not None}.values():
            closing.callback(run.finish, exit_code=exit_code)
        for logger in several:
            closing.callback(logger.finalize, status)


def as_list(loggers: Any) -> list[Any]:
    """Read one logger, several or none."""
    if hasattr(loggers, "log_hyperparams"):  # DummyLogger can be iterated over, without end.
        return [loggers]
    several = loggers.values() if isinstance(loggers, Mapping) else loggers
    found = [logger for logger in one_or_several(several) if logger]
    for logger in found:
        if not hasattr(logger, "log_hyperparams"):
            raise ConfigError(
                f"Expected a Lightning logger, not a {type(logger).__name__}. Pass trainer.loggers."
            )
    return found
