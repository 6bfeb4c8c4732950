"""What train.py checks before it trains or scores."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import pytorch_lightning as pl
from omegaconf import DictConfig
from pytorch_lightning.strategies import FSDPStrategy
from shared import ema_callbacks

from lightning_kit import ConfigError, read_metadata


def normalize_config(config: DictConfig) -> None:
    """Refuse an experiment that Hydra did not merge at the top level, and read `key=None` as `key=null`."""
    if "experiment" in config:
        raise ConfigError(
            "The file of experiment= must begin with the line `# @package _global_`. Hydra misses that line "
            "behind a byte-order mark, so save the file as UTF-8 without one."
        )
    for key in ("seed", "ckpt_path", "evaluate", "report"):
        if config[key] == "None":
            config[key] = None
    if "deepspeed" in str(config.trainer.get("strategy")).lower() and "trainable_only" in config.callbacks:
        config.callbacks.trainable_only = None  # DeepSpeed decides what its folders hold.


def check_strategy(trainer: pl.Trainer, model: pl.LightningModule) -> None:
    """Refuse now what Lightning would fail at after the fit: it cannot wrap one module in FSDP twice."""
    if isinstance(trainer.strategy, FSDPStrategy) and not is_own(model.configure_model):
        raise ConfigError(
            "trainer=fsdp needs a model that wraps its layers in configure_model, and "
            f"{type(model).__name__} has none. See lora.py, or use trainer=ddp."
        )


def is_own(hook: Callable[..., object]) -> bool:
    return not hook.__module__.startswith(("pytorch_lightning.", "lightning.pytorch."))


def takes(function: Callable[..., object], argument: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == argument or each.kind is each.VAR_KEYWORD for each in parameters)


def can_test(model: pl.LightningModule, data: pl.LightningDataModule) -> bool:
    """Whether there is a `test_step`, and data for it."""
    return is_own(model.test_step) and (is_own(data.test_dataloader) or is_own(model.test_dataloader))


def check_checkpoint(path: str | Path, config: DictConfig, trainer: pl.Trainer) -> None:
    """Refuse a checkpoint of other model settings: its weights may still fit, and get a wrong score."""
    metadata = read_metadata(path)
    saved = metadata.get("config") or config
    if settings_differ(saved["model"], config.model):
        raise ConfigError(
            f"{path} was trained with model={saved['model']}. "
            "Pass the experiment= and the model's overrides of that run, or begin a run of another name."
        )
    if not config.evaluate:
        return
    if settings_differ(saved["data"], config.data):
        warnings.warn(f"{path} is scored on other data than its own, data={saved['data']}.", stacklevel=2)
    averages = [each.name for each in ema_callbacks(trainer)]
    if (weights := metadata["evaluated"]) not in ("training", *averages):
        raise ConfigError(f"{path} holds the average {weights!r}. Keep callbacks.ema to score it.")


def settings_differ(saved: Mapping[str, object], current: DictConfig) -> bool:
    # Secrets and the environment's values are not stored, so they cannot be compared.
    stored = (key for key, value in saved.items() if "***" not in str(value) and "${" not in str(value))
    return saved.keys() != current.keys() or any(saved[key] != current[key] for key in stored)
