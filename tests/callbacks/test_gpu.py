"""Averages and checkpoints on a CUDA device."""

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from lightning_kit import (
    EMA,
    EMACallback,
    TrainableOnlyCheckpoint,
    load_executable,
    load_weights,
    use_weights,
)
from tests.averaging import Trajectory, assert_close, averaged, debiased
from tests.contracts.kit import UNDISTURBING, kit
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_average_and_resume(precision, device):
    def run(model, *others, **options):
        callbacks = EMACallback(0.8, warmup="debias", device=device), TrainableOnlyCheckpoint(), *others
        return fit(model, *callbacks, accelerator="cuda", precision=precision, **options)

    whole, resumed, trajectory = Model(), Model(seed=1), Trajectory()
    run(
        whole,
        trajectory,
        ModelCheckpoint(".", "{epoch}", save_top_k=-1),
        logger=CSVLogger("."),
        log_every_n_steps=2,
    )
    shadow = torch.load("epoch=1.ckpt", map_location="cpu")["lightning_kit"]["averages"]["weights"]["ema"]
    average = shadow["head.3.weight"] if precision == "bf16-true" else averaged(whole)["head.3.weight"]
    assert_close(
        average,
        debiased([{k: v.cpu() for k, v in s.items()} for s in trajectory.states], "head.3.weight", 0.8),
    )
    run(resumed, ckpt_path="epoch=0.ckpt")
    assert_identical((weights(resumed), averaged(resumed)), (weights(whole), averaged(whole)))


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_the_scaler_skipped(fused):
    class Overflowing(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e30 if batch_idx == 1 else 1e-3)

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), fused=fused)

    fit(Overflowing(), ema := EMACallback(), accelerator="cuda", precision="16-mixed")
    assert ema.num_updates == 6


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_no_host_sync_in_an_unwatched_step(precision):
    def strict(trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (2, 4, 6) else "default")

    first = LambdaCallback(on_train_batch_start=strict)
    last = LambdaCallback(on_train_batch_end=lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        trainer = fit(
            Model(),
            first,
            *kit(".", UNDISTURBING),
            last,
            accelerator="cuda",
            precision=precision,
            logger=CSVLogger("."),
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 8


def test_offload_and_saves_take_no_model_sized_device_memory():
    model = Model()
    model.large = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)))
    model.large[:2].requires_grad_(False)
    growth = []

    def measure(trainer, module, *_):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.save_checkpoint("one.ckpt")
        with use_weights(module, "ema"):
            growth.append(torch.cuda.max_memory_allocated() - before)
        growth.append(before - sum(parameter.nbytes for parameter in module.parameters()) - start)

    make_trainer(accelerator="cuda").fit(Model(), loader())  # cuBLAS keeps its workspaces.
    start = torch.cuda.memory_allocated()
    callbacks = EMACallback(device="cpu"), TrainableOnlyCheckpoint(), LambdaCallback(on_train_end=measure)
    fit(model, *callbacks, accelerator="cuda")
    assert max(growth) < model.large[0].weight.nbytes / 2


def test_average_leaves_the_device_with_the_module():
    model = Model()
    model.large = nn.Linear(4096, 4096)
    make_trainer(accelerator="cuda").fit(Model(), loader())
    start = torch.cuda.memory_allocated()
    trainer = fit(model, EMACallback(), accelerator="cuda")
    trainer.test(model, loader(1))
    assert torch.cuda.memory_allocated() - start < model.large.weight.nbytes / 2


def test_recurrent_layers_keep_their_flat_weights(recwarn):
    model, x = nn.LSTM(4, 4).cuda(), torch.ones(3, 1, 4, device="cuda")
    ema, expected = EMA(model, 0.5, warmup="none"), nn.LSTM(4, 4).cuda()
    expected.load_state_dict({name: tensor + 0.05 for name, tensor in model.state_dict().items()})
    for tensor in model.state_dict().values():
        tensor += 0.1
    ema.update()
    with ema.applied():
        torch.testing.assert_close(model(x)[0], expected(x)[0], atol=1e-3, rtol=0)
    assert not [warning for warning in recwarn if "contiguous" in str(warning.message)]


def test_all_five_leave_training_alone_and_their_files_open_on_the_cpu():
    fit(plain := Model(), accelerator="cuda")
    fit(
        model := Model(),
        *kit(".", UNDISTURBING),
        ModelCheckpoint(".", "last"),
        accelerator="cuda",
        logger=CSVLogger("."),
    )
    assert_identical(weights(model), weights(plain))
    load_weights(loaded := Model(seed=1).eval(), "last.ckpt")
    assert_identical(weights(loaded), averaged(model))
    x = torch.ones(3, 128)
    torch.testing.assert_close(load_executable("model.pt2")(x), loaded(x).detach())
