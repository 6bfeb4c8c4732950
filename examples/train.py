"""Train the experiment that conf/train.yaml describes. docs/how-to/examples.md lists things to try."""

import gc
from pathlib import Path

import hydra
import pytorch_lightning as pl
from checks import can_test, check_checkpoint, check_strategy, normalize_config, takes
from console import print_summary, silence_noise
from hydra.utils import call, instantiate
from omegaconf import DictConfig
from shared import ema_callbacks, plain

from lightning_kit import ConfigError, build_trainer, close_loggers, use_weights


def build_model(config: DictConfig) -> pl.LightningModule:
    """Build the module and its nested `_target_`s. Other values are plain, so a checkpoint can hold them."""
    make = instantiate(config.model, _partial_=True, _convert_="all")
    # These stay configs: the module builds its optimizer itself, once it has parameters.
    wanted = [key for key in ("optimizer", "scheduler") if takes(make, key) and key not in config.model]
    model: pl.LightningModule = make(**{key: plain(config.get(key)) for key in wanted})
    return model


def score_test_set(
    trainer: pl.Trainer, model: pl.LightningModule, data: pl.LightningDataModule
) -> dict[str, dict[str, float]]:
    """Test each average and the training weights. A plain `trainer.test` scores only one of them."""
    if not can_test(model, data):
        return {}
    averages = [each.name for each in ema_callbacks(trainer) if each.num_updates]
    scores = {}
    for weights in [*averages, "training"]:
        with use_weights(model, weights):
            trainer.test(model, data, verbose=False)
        metrics = trainer.callback_metrics
        scores[weights] = {key: value.item() for key, value in metrics.items() if key.startswith("test/")}

    row = {f"{key}/{weights}": value for weights in scores for key, value in scores[weights].items()}
    for logger in trainer.loggers:
        logger.log_metrics(row, step=trainer.global_step)
    return scores


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(config: DictConfig) -> float:
    """Train or load a model, score it, and return the validation metric for a sweeper."""
    gc.collect()  # In a multirun, frees the previous job's model before this one is built.
    silence_noise()
    normalize_config(config)
    pl.seed_everything(config.seed, workers=True)

    data: pl.LightningDataModule = instantiate(config.data)
    model = build_model(config)
    trainer = build_trainer(config)
    check_strategy(trainer, model)
    last = Path(trainer.default_root_dir, "checkpoints/last.ckpt")

    status = "failed"
    try:
        if config.evaluate:
            check_checkpoint(config.evaluate, config, trainer)
        elif last.exists() or last.with_name(".last.ckpt.old").exists():  # A folder, killed in its rename.
            check_checkpoint(last, config, trainer)
            trainer.fit(model, data, ckpt_path="last")
        else:
            trainer.fit(model, data, ckpt_path=config.ckpt_path)
        (validation,) = trainer.validate(model, data, ckpt_path=config.evaluate, verbose=False)
        test = score_test_set(trainer, model, data)
        status = "success"
    finally:
        close_loggers(trainer.loggers, status=status)  # Each job of a multirun gets its own W&B run.

    if trainer.is_global_zero:
        report = call(config.report, trainer, model, data) if config.report and not config.evaluate else {}
        print_summary(trainer, config, validation, test, report)

    if config.metric not in validation:
        raise ConfigError(f"metric={config.metric!r} is not logged. Choose from {', '.join(validation)}.")
    return validation[config.metric]


if __name__ == "__main__":
    main()
