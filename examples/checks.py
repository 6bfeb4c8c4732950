"""What train.py checks before it trains or scores."""

import warnings

from lightning_kit import ConfigError, EMACallback, read_metadata


def tidy(config):
    """Mend or refuse what Hydra reads otherwise than it was meant."""
    if "experiment" in config:
        raise ConfigError(
            "The file of experiment= must begin with the line `# @package _global_`. Hydra misses that line "
            "behind a byte-order mark, so save the file as UTF-8 without one."
        )
    for key in ("seed", "ckpt_path", "evaluate", "report"):
        if config[key] == "None":
            config[key] = None


def check_same_run(config, path, trainer):
    """A checkpoint's weights can fit a model whose other settings differ, and then get a wrong score."""
    facts = read_metadata(path)
    saved = facts.get("config") or config
    if differ(saved["model"], config.model):
        raise ConfigError(
            f"{path} was trained with model={saved['model']}. "
            "Pass the experiment= and the model's overrides of that run, or begin a run of another name."
        )
    if not config.evaluate:
        return
    if differ(saved["data"], config.data):
        warnings.warn(f"{path} is scored on other data than its own, data={saved['data']}.", stacklevel=2)
    kept = [each.name for each in trainer.callbacks if isinstance(each, EMACallback)]
    if facts["evaluated"] not in ("training", *kept):
        raise ConfigError(f"{path} holds the average {facts['evaluated']!r}. Keep callbacks.ema to score it.")


def differ(saved, current):
    """Secrets and the environment's values are not stored, so they cannot be compared."""
    stored = (key for key, value in saved.items() if "***" not in str(value) and "${" not in str(value))
    return saved.keys() != current.keys() or any(saved[key] != current[key] for key in stored)
