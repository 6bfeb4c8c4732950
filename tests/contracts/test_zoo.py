"""What runs without the kit runs with it, to the same weights: fit, resume, and test from a file."""

import datetime
import decimal
import enum
import functools
import pathlib
import statistics

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import CombinedLoader
from torch import nn, optim
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_kit import ExecutableMetadataCallback, use_weights
from tests.contracts.kit import kit
from tests.helpers import assert_identical, make_trainer
from tests.versions import weights_only
from tests.zoo import MODE_LAYERS, STEPPERS, Task, batches


def linear():
    return nn.Linear(128, 128)


def on_a_base(*layers):
    return nn.Sequential(linear().requires_grad_(False), *layers)


def tied():
    net = on_a_base(linear(), nn.Tanh(), linear())
    net[3].weight = net[1].weight
    return net


class ObservesInTraining(FakeQuantize):
    """Its buffers take their size at the first batch, and again as a checkpoint loads."""

    def __init__(self):
        observer = MovingAveragePerChannelMinMaxObserver
        super().__init__(observer, 0, 255, ch_axis=1, qscheme=torch.per_channel_affine)

    def train(self, mode=True):
        self.enable_observer(mode)
        return super().train(mode)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(65, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.filter)


class SparseGradients(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(-1))


class GrowingState(nn.Linear):
    history = torch.zeros(0)

    def forward(self, x):
        if self.training:
            self.history = torch.cat([self.history, x.mean()[None]])
        return super().forward(x) + self.history.sum()

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class OwnMethodNames(nn.Linear):
    def reshard(self):
        raise AssertionError("This deals out the data again.")

    to_local = full_tensor = unshard = reshard


MODULES = {
    **{layer.__name__: layer for layer in MODE_LAYERS},
    "batch norm": lambda: on_a_base(linear(), nn.BatchNorm1d(128), nn.Dropout()),
    "tied": tied,
    "lazy": lambda: on_a_base(nn.LazyLinear(128)),
    "spectral norm": lambda: on_a_base(parametrizations.spectral_norm(linear())),
    "weight norm": lambda: on_a_base(parametrizations.weight_norm(linear())),
    "pruned": lambda: on_a_base(prune.l1_unstructured(linear(), "weight", 0.5)),
    "scripted": lambda: on_a_base(torch.jit.script(nn.Sequential(linear(), nn.BatchNorm1d(128)))),
    "traced": lambda: on_a_base(torch.fx.symbolic_trace(linear())),
    "compiled": lambda: torch.compile(on_a_base(linear()), backend="eager"),
    "data parallel": lambda: nn.Sequential(nn.DataParallel(on_a_base(linear()))),
    "recurrent": lambda: on_a_base(Recurrent(128, 128)),
    "complex": lambda: on_a_base(Spectral()),
    "sparse gradients": lambda: SparseGradients(128, 128, sparse=True),
    "quantisation aware": lambda: on_a_base(linear(), ObservesInTraining()),
    "growing state": lambda: GrowingState(128, 128),
    "own method names": lambda: OwnMethodNames(128, 128),
}


class WithOptimizer(Task):
    def __init__(self, build):
        super().__init__(lambda: on_a_base(linear()))
        self.build = build

    def configure_optimizers(self):
        optimizer = self.build(self.trainable())
        return [optimizer], [optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


OPTIMIZERS = {
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "LBFGS": functools.partial(optim.LBFGS, max_iter=2),
    "Adafactor": optim.Adafactor,
    "a tensor for lr": lambda parameters: optim.Adam(parameters, torch.tensor(0.01), foreach=False),
}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(batches())


class WithLoader(Task):
    def __init__(self, build):
        super().__init__()
        self.train_dataloader = build

    def training_step(self, batch):
        return self.loss(torch.cat(list(batch.values())) if isinstance(batch, dict) else batch)


LOADERS = {
    "no DataLoader": Stream,
    "a stream": lambda: DataLoader(Stream(), batch_size=None),
    "several": lambda: CombinedLoader({"a": batches(), "b": batches(2)}, "max_size_cycle"),
    "stateful": lambda: StatefulDataLoader(batches().dataset, batch_size=4),
}


class Pooling(enum.Enum):
    MEAN = "mean"


class WithHyperparameter(Task):
    def __init__(self, value):
        super().__init__(lambda: on_a_base(linear()))
        self.save_hyperparameters(logger=False)


HYPERPARAMETERS = {
    "plain": lambda: [
        Pooling.MEAN,
        datetime.timedelta(1),
        decimal.Decimal("0.1"),
        pathlib.Path("a"),
        np.arange(3),
    ],
    "an object": lambda: statistics.NormalDist(3, 2),
    "a module": nn.MSELoss,
    "a partial": lambda: functools.partial(optim.SGD, lr=0.1),
}


def library(name):
    return pytest.importorskip(name)


class WithSam(Task):
    automatic_optimization = False

    def configure_optimizers(self):
        return library("pytorch_optimizer").SAM(self.trainable(), optim.SGD, lr=0.1)

    def training_step(self, x):
        for step in (self.optimizers().first_step, self.optimizers().second_step):
            self.manual_backward(self.loss(x))
            step(zero_grad=True)


class WithTorchsStepInBackward(Task):
    def on_train_start(self):
        from torch.distributed.optim import _apply_optimizer_in_backward

        _apply_optimizer_in_backward(optim.SGD, self.trainable(), {"lr": 0.5})


ZOO = {
    **{name: functools.partial(Task, build) for name, build in MODULES.items()},
    **{kind.__name__: kind for kind in (*STEPPERS, WithTorchsStepInBackward)},
    **{name: functools.partial(WithOptimizer, build) for name, build in OPTIMIZERS.items()},
    **{name: functools.partial(WithLoader, build) for name, build in LOADERS.items()},
    **{name: lambda build=build: WithHyperparameter(build()) for name, build in HYPERPARAMETERS.items()},
    "loralib": lambda: Task(lambda: library("loralib").Linear(128, 128, r=4)),
    "pytorch_optimizer's SAM": WithSam,
}
# Lightning alone resumes these wrongly, so the uninterrupted run is the oracle.
SAVED_MERGED_BY_LIGHTNING = ("Merges", "Folds", "BuildsALayer", "loralib")


def state_of(task):
    torch.manual_seed(0)
    return {key: value.detach().clone() for key, value in task.train().state_dict().items()}


def run(build, out, callbacks=(), epochs=2, ckpt_path=None):
    seeded = LambdaCallback(on_train_epoch_start=lambda trainer, _: torch.manual_seed(trainer.current_epoch))
    trainer, task = make_trainer(seeded, *callbacks, logger=CSVLogger("logs"), max_epochs=epochs), build()
    train = None if isinstance(task, WithLoader) else batches()
    trainer.fit(task, train, batches(1), ckpt_path=ckpt_path, **weights_only(bool(callbacks)))
    trainer.save_checkpoint(out)
    return task


def everything(folder):
    return [*kit(folder, ["ema", "small", "watch", "hparams", "posthoc"]), ExecutableMetadataCallback()]


# The kit may warn, as that it cannot see gradients. It must not fail, or change a weight.
@pytest.mark.filterwarnings("ignore::lightning_kit.errors.LightningKitWarning")
@pytest.mark.parametrize("name", ZOO)
def test_the_kit_changes_no_result(name):
    build = ZOO[name]
    expected = state_of(run(build, "alone.ckpt"))
    task = run(build, "whole.ckpt", everything("whole"))
    with use_weights(task, "training"):
        assert_identical(state_of(task), expected)
    assert any(not torch.equal(value, expected[key]) for key, value in state_of(task).items())

    if not name.startswith(SAVED_MERGED_BY_LIGHTNING):
        run(build, "alone.ckpt", epochs=1)
        expected = state_of(run(build, "alone.ckpt", ckpt_path="alone.ckpt"))
    run(build, "half.ckpt", everything("half"), epochs=1)
    resumed = run(build, "half.ckpt", everything("half"), ckpt_path="half.ckpt")
    with use_weights(resumed, "training"):
        assert_identical(state_of(resumed), expected)

    make_trainer(*everything("test")).test(fresh := build(), batches(1), ckpt_path="whole.ckpt")
    torch.testing.assert_close(fresh.scored, task.scored)
