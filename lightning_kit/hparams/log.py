"""Logging a run's settings without a callback, and closing its loggers."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from lightning_kit.core.arguments import checked, choice, invalid, one_or_several
from lightning_kit.core.log import is_rank_zero, warn
from lightning_kit.errors import ConfigError
from lightning_kit.hparams.counts import count_parameters
from lightning_kit.hparams.secrets import Secrets
from lightning_kit.hparams.writer import HparamWriter
from lightning_kit.trainer.lightning import among, private

# `_wandb` is where W&B keeps its own records.
_RESERVED = ("config", "datamodule", "origin", "num_params", "wandb")


def log_hyperparameters(
    logger: Any,
    config: Any = None,
    model: nn.Module | None = None,
    *,
    key_prefix: str = "_",
    extra_secret_keys: str | Iterable[str] = (),
    **extras: Any,
) -> None:
    """Log a config, parameter counts and extras from rank zero, as plain data with secrets masked.

    Args:
        logger: One Lightning logger or several.
        config: A dict, DictConfig, dataclass or Namespace, logged as `_config`.
        model: The module to count, for `_num_params/total`, `/trainable` and `/non_trainable`.
        key_prefix: What stands before each key, to keep it apart from the module's own hyperparameters.
        extra_secret_keys: Words, dotted keys or glob patterns to mask, beside the built-in rule.
        **extras: More values: `fold=3` is logged as `_fold`.
    """
    loggers = as_list(logger)
    check_names(key_prefix, extras)
    if not loggers:
        warn("log_hyperparameters was given no logger, so nothing was logged.")
    elif is_rank_zero():
        values = Secrets(extra_secret_keys).mask(extras if config is None else {"config": config, **extras})
        counts = {} if model is None else count_parameters(model)
        writer = HparamWriter(loggers, key_prefix)
        writer.send({**values, **counts})
        logs_its_own = getattr(model, "_log_hyperparams", False)
        writer.finish(getattr(model, "hparams_initial", None) if logs_its_own else None)


def check_names(key_prefix: Any, extras: Any) -> None:
    if not isinstance(key_prefix, str):
        raise invalid("key_prefix", key_prefix, "a string, which may be empty")
    if not isinstance(extras, Mapping):
        raise ConfigError(f"extras must map names to values, but it is a {type(extras).__name__}.")
    if taken := [name for name in extras if str(name).partition("/")[0] in _RESERVED]:
        raise ConfigError(f"An extra cannot be called {taken[0]!r}: that key is in use. Choose another name.")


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
