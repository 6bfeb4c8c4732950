"""pytorch-forecasting keeps its fitted scalers and its loss among the hyperparameters."""

import lightning.pytorch
import numpy as np
import pytest

from lightning_kit import TrainableOnlyCheckpoint, load_from_checkpoint
from tests.helpers import assert_identical, make_trainer, weights

forecasting = pytest.importorskip("pytorch_forecasting")
pandas = pytest.importorskip("pandas")


def sales():
    time = np.tile(np.arange(30), 2)
    frame = pandas.DataFrame({"time": time, "shop": np.repeat(["a", "b"], 30), "sales": 5 + np.sin(time)})
    return forecasting.TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="sales",
        group_ids=["shop"],
        max_encoder_length=6,
        max_prediction_length=2,
        static_categoricals=["shop"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["sales"],
        target_normalizer=forecasting.GroupNormalizer(groups=["shop"]),
    )


def train(cls, callback, epochs=1, **options):
    data = sales()
    model, batches = cls.from_dataset(data, hidden_size=4), data.to_dataloader(False, batch_size=32)
    trainer = make_trainer(callback, lightning=lightning.pytorch, max_epochs=epochs)
    trainer.fit(model, batches, batches, **options)
    trainer.save_checkpoint("one.ckpt")
    return model, next(iter(batches))[0]


@pytest.mark.parametrize("cls", [forecasting.TemporalFusionTransformer, forecasting.RecurrentNetwork])
def test_our_loader_and_its_own_give_the_same_forecasts(cls):
    train(cls, TrainableOnlyCheckpoint())
    model, x = train(cls, TrainableOnlyCheckpoint(), 2, ckpt_path="one.ckpt", weights_only=False)
    ours = load_from_checkpoint(cls, "one.ckpt", trusted=True)
    for loaded in (ours, cls.load_from_checkpoint("one.ckpt", weights_only=False)):
        assert_identical(weights(loaded), weights(model))
        assert_identical(loaded.eval()(x).prediction, model.eval()(x).prediction)
