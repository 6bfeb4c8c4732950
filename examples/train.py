"""Train the experiment that conf/train.yaml describes. docs/examples.md lists things to try."""

import gc
from pathlib import Path

import hydra
import pytorch_lightning as pl
from checks import check_same_run, tidy
from console import print_summary, quieten
from hydra.utils import call, instantiate

from lightning_kit import ConfigError, EMACallback, build_trainer, close_loggers, use_weights


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(config):
    gc.collect()  # Frees the previous job of a multirun.
    quieten()
    tidy(config)
    pl.seed_everything(config.seed, workers=True, verbose=False)
    data = instantiate(config.data)
    # The model gets plain dicts, which a checkpoint can hold, and builds the optimizer from them later.
    training = {"optimizer": config.optimizer, "scheduler": config.get("scheduler")}
    model = instantiate(config.model, **training, _recursive_=False, _convert_="all")
    trainer = build_trainer(config)

    status = "failed"
    try:
        last = Path(trainer.default_root_dir, "checkpoints/last.ckpt")
        if config.evaluate or last.exists():
            check_same_run(config, config.evaluate or last, trainer)
        if not config.evaluate:
            trainer.fit(model, data, ckpt_path="last" if last.exists() else config.ckpt_path)
        (validation,) = trainer.validate(model, data, ckpt_path=config.evaluate, verbose=False)
        scores = test(trainer, model, data)
        status = "success"
    finally:
        close_loggers(trainer.loggers, status=status)  # Each job of a multirun gets its own W&B run.

    if trainer.is_global_zero:
        notes = call(config.report, trainer, model, data) if config.report and not config.evaluate else {}
        print_summary(trainer, config, validation, scores, notes)
    if config.metric not in validation:
        raise ConfigError(f"metric={config.metric!r} is not logged. Choose from {', '.join(validation)}.")
    return validation[config.metric]


def test(trainer, model, data):
    """Score each average and the training weights. A plain `trainer.test` scores the evaluated average."""
    averages = [each.name for each in trainer.callbacks if isinstance(each, EMACallback) and each.num_updates]
    scores = {}
    for weights in [*averages, "training"]:
        with use_weights(model, weights):
            trainer.test(model, data, verbose=False)
        logged = trainer.callback_metrics
        scores[weights] = {key: logged[key].item() for key in logged if key.startswith("test/")}
    named = {f"{key}/{weights}": value for weights in scores for key, value in scores[weights].items()}
    for logger in trainer.loggers:
        logger.log_metrics(named, step=trainer.global_step)
    return scores


if __name__ == "__main__":
    main()
