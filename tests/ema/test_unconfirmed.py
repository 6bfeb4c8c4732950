"""A fused optimizer under a GradScaler, where only the device knows which steps were real."""

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import MixedPrecision
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_kit import EMA, EMACallback, PostHocEMACallback, WatchCallback
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, loader, make_trainer

OVERFLOWS = {0, 1, 4, 5, 6, 9, 255, 256, 257}


class Fused(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (torch.inf if batch_idx in OVERFLOWS else 1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), 0.01, fused=True)


def fit(model, batches, *callbacks, device="cpu", **options):
    plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, 1024.0))
    trainer = make_trainer(*callbacks, plugins=[plugin], max_epochs=1, accelerator=device, **options)
    trainer.fit(model, loader(batches))
    return trainer


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("batches", "settings"),
    [
        (262, {}),
        (16, {"start_step": 3}),
        (16, {"every_n_steps": 3, "warmup": "ratio"}),
        (16, {"warmup": lambda n: 0.9 - 0.5 / n}),
    ],
)
def test_the_average_is_that_of_the_real_steps(batches, settings, device):
    settings = {"warmup": "debias", **settings}  # The two start from other running statistics.
    model, kept = Fused(), []

    def start(trainer, module, optimizer):
        kept.append(None if kept else EMA(module, 0.9, **settings))

    def update(trainer, module, outputs, batch, batch_idx):
        if batch_idx not in OVERFLOWS:
            kept[0].update()

    by_hand = LambdaCallback(on_before_optimizer_step=start, on_train_batch_end=update)
    fit(
        model,
        batches,
        callback := EMACallback(0.9, apply_on_fit_end=False, **settings),
        by_hand,
        device=device,
    )
    assert callback.num_updates == len(set(range(batches)) - OVERFLOWS) // settings.get(
        "every_n_steps", 1
    ) - settings.get("start_step", 0)
    with kept[0].applied():
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_identical(averaged(model, "ema"), expected)


def test_snapshots_come_at_the_real_steps(tmp_path):
    fit(Fused(), 15, PostHocEMACallback(snapshot_every_n_steps=2, dirpath="posthoc"))
    assert sorted(int(path.stem.split("-")[-1]) for path in tmp_path.glob("posthoc/*")) == [2, 4, 6, 8, 9]


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
        return func(*args, **(kwargs or {}))


def test_no_step_waits_for_the_device():
    def waits(*callbacks):
        counts = []
        with Waits() as mode:
            note = LambdaCallback(on_train_batch_start=lambda *_: counts.append(mode.count))
            fit(Fused(), 12, note, *callbacks)
        return counts[-1] - counts[1]

    averagers = EMACallback(0.9), EMACallback(0.9, start_step=50, name="late", evaluate=False)
    others = PostHocEMACallback(snapshot_every_n_steps=100), WatchCallback(None, on_nonfinite="warn")
    with pytest.warns(UserWarning, match="has no logger"):
        assert waits(*averagers, *others) == waits()
