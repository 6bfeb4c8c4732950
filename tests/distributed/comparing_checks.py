"""Validating both sets of weights, and selecting among a run's. Each check runs on every rank."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_kit import ConfigError, EMACallback, TrainableOnlyCheckpoint, load_weights, select_weights
from tests import helpers
from tests.contracts.kit import seed
from tests.distributed.models import NoisyUneven, Uneven, whole
from tests.helpers import Model, assert_identical, loader, weights


class Drawing(NoisyUneven):
    def on_fit_start(self):
        seed(self.global_rank)  # Here, since a fork reseeds Python's generator.

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", self.loss((x + torch.randn_like(x), y)), sync_dist=True)


class Normalising(Model):
    """Each rank's statistics are its own, until DDP sends rank zero's."""

    def __init__(self, shard):
        super().__init__()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)


def check_compare_scores_both_sets_and_leaves_training_alone(make_trainer, shard):
    def run(kind, *callbacks):
        model = kind(shard)
        trainer = make_trainer(*callbacks, num_sanity_val_steps=1, reference=True)
        trainer.fit(model, loader(), loader(4))
        return whole(model), {name: value.item() for name, value in trainer.callback_metrics.items()}

    for kind in [Drawing] if shard else [Drawing, Normalising]:
        _, alone = run(kind)
        trained, usual = run(kind, EMACallback(0.8))
        compared, both = run(kind, EMACallback(0.8, compare=True))
        assert_identical(compared, trained)
        assert both == {"val_loss": usual["val_loss"], "val_loss_training": alone["val_loss"]}


def check_selection_agrees_with_one_process_or_is_refused(make_trainer, shard):
    def build(sharded):
        return Uneven(sharded) if shard else Model()

    saver = ModelCheckpoint("selection", "{epoch}", save_top_k=-1)
    trainer = make_trainer(EMACallback(0.8), TrainableOnlyCheckpoint(), saver, max_epochs=3, reference=True)
    model = build(shard)
    trainer.fit(model, loader())
    options = {"monitor": "val_loss", "dataloaders": loader(), "max_trials": 3}
    expected = select_weights(helpers.make_trainer(), build(False), "selection", **options)
    if shard:
        with pytest.raises(ConfigError, match="Select in one process"):
            select_weights(trainer, model, "selection", **options)
        return
    rows = select_weights(trainer, model, "selection", out="selected.ckpt", **options)
    assert {row.name: row.score for row in rows} == pytest.approx({row.name: row.score for row in expected})
    load_weights(alone := Model(), "selected.ckpt")
    assert_identical(weights(alone), weights(model))

    options |= {"batchnorm": loader(), "out": "selected.ckpt"}
    if trainer.strategy.launcher and trainer.strategy.launcher.is_interactive_compatible:
        with pytest.raises(ConfigError, match="spawned processes keep them"):
            select_weights(trainer, model, "selection", **options)
        return
    trainer.strategy.barrier()
    select_weights(trainer, model, "selection", **options)
    load_weights(alone, "selected.ckpt")
    assert_identical(weights(alone), weights(model))  # On every rank.
    inputs = model.head[0](model.base(loader().dataset.tensors[0]))
    torch.testing.assert_close(model.head[1].running_mean, inputs.mean(0))
