"""Logging a run's settings and parameter counts without a callback."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from lightning_kit.core.arguments import invalid
from lightning_kit.core.messages import first_names, is_rank_zero, warn
from lightning_kit.core.quantized import true_shape
from lightning_kit.errors import ConfigError
from lightning_kit.hparams.config import by_attributes
from lightning_kit.hparams.masked_loggers import mask_loggers
from lightning_kit.hparams.secrets import Secrets
from lightning_kit.hparams.writer import HparamWriter
from lightning_kit.trainer.backends import backend_of
from lightning_kit.trainer.loggers import as_list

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
    """Log a config, parameter counts and extras from rank zero, as `HparamLogger` does.

    Call it before `fit`, since TensorBoard shows only the first call. The loggers also mask the
    hyperparameters that they are sent afterwards.

    Args:
        logger: One Lightning logger or several.
        config: Any mapping, record or object with attributes, logged as `_config`.
        model: The module to count, for `_num_params/total`, `/trainable` and `/non_trainable`.
        key_prefix: What stands before each key, to keep it apart from the module's own hyperparameters.
        extra_secret_keys: Words, dotted keys or glob patterns to mask, beside the built-in rule.
        **extras: More values: `fold=3` is logged as `_fold`.
    """
    loggers = as_list(logger)
    check_names(key_prefix, extras)
    if not loggers:
        warn(
            "log_hyperparameters was given no logger, so nothing was logged. "
            "Pass one, such as trainer.loggers."
        )
    elif is_rank_zero():
        settings = extras if config is None else {"config": by_attributes(config), **extras}
        logs_its_own = getattr(model, "_log_hyperparams", False)
        own = getattr(model, "hparams_initial", {}) if logs_its_own else {}
        secrets = Secrets(extra_secret_keys)
        secrets.learn(own)
        values = secrets.mask(settings)
        mask_loggers(loggers, secrets)  # For good: Lightning logs the module's own in a later fit.
        counts = {} if model is None else count_parameters(model)
        writer = HparamWriter(loggers, key_prefix)
        writer.send({**values, **counts})
        writer.finish(own)


def check_names(key_prefix: Any, extras: Any) -> None:
    if not isinstance(key_prefix, str):
        raise invalid("key_prefix", key_prefix, "a string, which may be empty")
    if not isinstance(extras, Mapping):
        raise ConfigError(f"extras must map names to values, but it is a {type(extras).__name__}.")
    if taken := [name for name in extras if str(name).partition("/")[0] in _RESERVED]:
        raise ConfigError(f"An extra cannot be called {taken[0]!r}: that key is in use. Choose another name.")


def unbuilt_parameters(model: nn.Module) -> list[str]:
    """Name the parameters of lazy layers that have not run yet."""
    return [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]


def count_parameters(model: nn.Module) -> dict[str, int]:
    """Count a tied parameter once, and a sharded one whole."""
    if unbuilt := unbuilt_parameters(model):
        warn(
            f"The parameter counts leave out {first_names(unbuilt)}: lazy layers have no size until they "
            "run. Run them once before they are counted."
        )
    built = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    backend = backend_of(model)
    sizes = {
        each: (backend.shape(each) if backend.layout(each) else true_shape(each)).numel() for each in built
    }
    total = sum(sizes.values())
    trainable = sum(size for parameter, size in sizes.items() if parameter.requires_grad)
    return {
        "num_params/total": total,
        "num_params/trainable": trainable,
        "num_params/non_trainable": total - trainable,
    }
