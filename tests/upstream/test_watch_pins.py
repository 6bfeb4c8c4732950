"""The private attributes, and the order of events, that WatchCallback relies on."""

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision

from tests.helpers import Model, fit


def test_tensorboard_logger_keeps_its_prefix():
    assert TensorBoardLogger("logs", prefix="run")._prefix == "run"


@pytest.mark.parametrize(("fused", "stage"), [(False, "UNSCALED"), (True, "READY")])
def test_scaler_records_that_only_unfused_gradients_are_unscaled_before_the_hook(fused, stage):
    scaler, stages = torch.amp.GradScaler("cpu"), []

    class Looking(Model):
        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), fused=fused)

        def on_before_optimizer_step(self, optimizer):
            stages.append(scaler._per_optimizer_states[id(optimizer)]["stage"].name)

    fit(Looking(), plugins=MixedPrecision("16-mixed", "cpu", scaler), max_steps=1)
    assert stages == [stage]
