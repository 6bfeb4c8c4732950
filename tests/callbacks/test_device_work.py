"""What each kind of step asks of a device, counted without one: waits for results, and kernel launches."""

from collections import Counter

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import lightning_kit as kit
from lightning_kit.core.norms import squared_norm
from lightning_kit.ema.kernels import Pairs
from tests.helpers import make_trainer

READS = (Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.__bool__, Tensor.__float__, Tensor.__int__)


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in READS
        return function(*args, **(kwargs or {}))


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace == "aten" and not function.is_view
        return function(*args, **(kwargs or {}))


class Layers(pl.LightningModule):
    def __init__(self, count):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def one_step(layers, *callbacks):
    """The fourth step of a fit."""
    seen = []
    with Waits() as waits, Launches() as launches:
        note = LambdaCallback(
            on_train_batch_start=lambda *_: seen.append(Counter(waits=waits.count, launches=launches.count))
        )
        trainer = make_trainer(note, *callbacks, max_steps=5, logger=CSVLogger("."), log_every_n_steps=50)
        trainer.fit(Layers(layers), DataLoader(torch.ones(8, 4)))
    return seen[4] - seen[3]


@pytest.mark.parametrize(
    ("callback", "waits", "launches"),
    [
        pytest.param(kit.TrainableOnlyCheckpoint, 0, 0, id="between saves"),
        pytest.param(kit.HparamLogger, 0, 0, id="hyperparameters"),
        pytest.param(kit.EMACallback, 0, 1, id="average"),
        pytest.param(lambda: kit.PostHocEMACallback(snapshot_every_n_steps=100), 0, 2, id="post-hoc"),
        pytest.param(lambda: kit.ExactResume(0), 0, 0, id="exact resume"),
        pytest.param(lambda: kit.DivergenceGuard(spike_sigmas=6), 1, 20, id="guard"),
        pytest.param(lambda: kit.WatchCallback(log_freq=100), 0, 0, id="unwatched"),
        pytest.param(lambda: kit.WatchCallback(None, on_nonfinite="raise"), 1, 15, id="checked"),
        pytest.param(lambda: kit.WatchCallback("gradients", log_freq=1), 1, 30, id="watched"),
    ],
)
def test_a_step_adds_few_waits_and_launches_however_many_small_layers_there_are(callback, waits, launches):
    few, many = (one_step(layers, callback()) - one_step(layers) for layers in (3, 30))
    assert few == many
    assert few["waits"] == waits
    assert few["launches"] <= launches


@pytest.mark.parametrize(("dtype", "update"), [(torch.float32, 1), (torch.bfloat16, 6)])
def test_on_a_gpu_a_multi_tensor_kernel_takes_many_large_tensors(dtype, update):
    """Meta tensors take a GPU's path. 40 of them fill three blocks, each with a cast and an update."""
    averages = [torch.empty(2**18, device="meta") for _ in range(40)]
    weights = [torch.empty_like(each, dtype=dtype) for each in averages]
    pairs = Pairs(zip(averages, weights, strict=True))
    with Launches() as updating:
        pairs.lerp(0.1)
    with Launches() as checking:
        squared_norm(weights, weights[0].device)
    assert updating.count == update
    assert checking.count <= 7
