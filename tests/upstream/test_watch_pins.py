"""The private attributes, and the order of events, that WatchCallback relies on."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision

from tests.helpers import Model, fit, loader, make_trainer


def test_the_hook_and_the_clipping_are_in_one_method_of_the_precision_plugin():
    trainer, norms = make_trainer(max_steps=1, gradient_clip_val=1e-3), []
    stock = trainer.precision_plugin._after_closure

    def note(model, optimizer):
        norms.append(float(model.head[0].weight.grad.norm()))
        stock(model, optimizer)
        norms.append(float(model.head[0].weight.grad.norm()))

    trainer.precision_plugin._after_closure = note
    trainer.fit(Model(), loader())
    assert norms[0] > 1e-3 >= norms[1]


@pytest.mark.parametrize("name", ["_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"])
def test_each_step_looks_its_global_hooks_up_by_name_and_asks_for_their_values(name, monkeypatch):
    calls = []
    hooks = SimpleNamespace(values=lambda: [lambda *_: calls.append(name)])
    monkeypatch.setattr(import_module("torch.optim.optimizer"), name, hooks)
    torch.optim.SGD(Model().parameters(), lr=1).step()
    assert calls == [name]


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
