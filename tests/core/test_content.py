"""Reading a tensor leaves no mark on it."""

import torch
from pytorch_lightning.loggers import CSVLogger
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

from lightning_kit import (
    EMACallback,
    TrainableOnlyCheckpoint,
    load_weights,
    save_model_checkpoint,
    use_weights,
)
from tests.contracts.kit import kit
from tests.helpers import Model, assert_identical, fit, weights


def test_every_tensor_can_still_be_resized_after_saves_and_loads():
    fit(model := Model(), *kit("."), logger=CSVLogger("logs"), max_epochs=1).save_checkpoint("one.ckpt")
    fit(model, *kit("."), logger=CSVLogger("logs"), ckpt_path="one.ckpt")
    with use_weights(model, "training"):
        save_model_checkpoint(model, "model.pt", drop_untrained_params=True)
    load_weights(model, "model.pt")
    assert [key for key, value in model.state_dict().items() if not value.untyped_storage().resizable()] == []


def test_quantisation_aware_training_resumes():
    def run(**options):
        model = Model()
        observer = MovingAveragePerChannelMinMaxObserver
        model.head.insert(1, FakeQuantize(observer, 0, 255, ch_axis=1, qscheme=torch.per_channel_affine))
        fit(model, EMACallback(0.8), TrainableOnlyCheckpoint(), **options).save_checkpoint("one.ckpt")
        return weights(model)

    whole = run()
    run(max_epochs=1)
    assert_identical(run(ckpt_path="one.ckpt"), whole)
