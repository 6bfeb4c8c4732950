"""Modules, optimizers, loaders and hyperparameters of the kinds that real projects have."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

PROBE = torch.linspace(-1, 1, 3 * 128).view(3, 128)


def batches(count=4):
    return DataLoader(torch.randn(count * 4, 128, generator=torch.Generator().manual_seed(1)), batch_size=4)


class Task(pl.LightningModule):
    """Trains `net` to reverse its input, and keeps what its latest evaluation computed."""

    def __init__(self, build=lambda: nn.Linear(128, 128), seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.net = build()
        self.scored = None

    def forward(self, x):
        return self.net(x)

    def loss(self, x):
        return (self(x) - x.flip(-1)).square().mean()

    def training_step(self, x):
        return self.loss(x)

    def validation_step(self, x):
        self.scored = self(PROBE).clone()
        self.log("val_loss", self.loss(x))

    test_step = validation_step

    def on_train_epoch_start(self):
        self.train()  # After a validation, Lightning sets the flags and calls no train().

    def trainable(self):
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainable(), lr=0.5, momentum=0.5)


class Adapted(nn.Module):
    """A frozen weight, large enough to be omitted, and an adapter. The subclasses differ in eval mode."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(128, 128) / 16, requires_grad=False)
        self.delta = nn.Parameter(torch.randn(128, 128) / 16)

    def forward(self, x):
        return x @ (self.weight + self.delta)


class CachesInEval(Adapted):
    def train(self, mode=True):
        self.folded = None if mode else (self.weight + self.delta).detach()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.training else x @ self.folded


class CachesInABuffer(Adapted):
    def train(self, mode=True):
        self.register_buffer("folded", (self.weight + self.delta).detach(), persistent=False)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.training else x @ self.folded


class CachesOnFirstUse(Adapted):
    """As the attention biases of LeViT: only train() empties the cache."""

    def __init__(self):
        super().__init__()
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache.clear()
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return super().forward(x)
        return x @ self.cache.setdefault(x.device.type, (self.weight + self.delta).detach())


class MergesInPlace(Adapted):
    """As the layers of loralib."""

    merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ self.weight if self.merged else super().forward(x)


class MergesIntoNewMemory(Adapted):
    def __init__(self):
        super().__init__()
        self.merged = []

    def train(self, mode=True):
        if mode and self.merged:
            self.weight.data = self.weight.data - self.delta.data
            self.merged.pop()
        elif not (mode or self.merged):
            self.weight.data = self.weight.data + self.delta.data
            self.merged.append("delta")
        return super().train(mode)

    def forward(self, x):
        return x @ self.weight if self.merged else super().forward(x)


class DrawsNoise(Adapted):
    def __init__(self):
        super().__init__()
        self.register_buffer("noise", torch.zeros(128))

    def train(self, mode=True):
        if mode:
            self.noise.normal_()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.noise * self.training


class EmptiesItsCacheInEval(CachesOnFirstUse):
    def train(self, mode=True):
        if not mode:
            self.cache = {}
        return Adapted.train(self, mode)


class FoldsIntoItsAdapter(Adapted):
    """eval() rewrites a parameter that trains."""

    merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.delta.data += -self.weight.data if mode else self.weight.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ self.delta if self.merged else super().forward(x)


class BuildsALayerInEval(Adapted):
    def train(self, mode=True):
        self.fused = None if mode else nn.ParameterList([(self.weight + self.delta).detach()])
        if mode:
            del self.fused
        return super().train(mode)

    def forward(self, x):
        return x @ self.fused[0] if hasattr(self, "fused") else super().forward(x)


class CountsItsCalls(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def train(self, mode):  # With no default.
        self.calls += 1
        return super().train(mode)


class DeploysInEval(nn.Identity):
    def eval(self):
        raise SystemExit("A parent's eval() never calls this one.")


class MergesBesideOthers(MergesInPlace):
    def __init__(self):
        super().__init__()
        self.others = nn.Sequential(CountsItsCalls(), DeploysInEval())


MODE_LAYERS = [
    *(CachesInEval, CachesInABuffer, CachesOnFirstUse, EmptiesItsCacheInEval, BuildsALayerInEval, DrawsNoise),
    *(MergesInPlace, MergesIntoNewMemory, MergesBesideOthers, FoldsIntoItsAdapter),
]


class SharpnessAware(torch.optim.Optimizer):
    """Driven through its own two methods. The update is an inner optimizer's, or else its own."""

    def __init__(self, parameters, has_inner):
        super().__init__(parameters, {"lr": 0.5})
        self.inner = torch.optim.SGD(self.param_groups, 0.5) if has_inner else None

    def first_step(self):
        self.before = [(p, p.data.clone()) for p in self.param_groups[0]["params"]]
        for parameter, _ in self.before:
            parameter.data += 0.05 * parameter.grad
        self.zero_grad()

    def second_step(self):
        for parameter, start in self.before:
            parameter.data.copy_(start if self.inner else start - 0.5 * parameter.grad)
        if self.inner:
            self.inner.step()
        self.zero_grad()


class TwoPass(Task):
    automatic_optimization, has_inner = False, True

    def configure_optimizers(self):
        return SharpnessAware(self.trainable(), self.has_inner)

    def training_step(self, x):
        for step in (self.optimizers().first_step, self.optimizers().second_step):
            self.manual_backward(self.loss(x))
            step()


class TwoPassWithoutAStep(TwoPass):
    has_inner = False


class UpdatesByHand(Task):
    """In every second batch, from the gradients of both."""

    automatic_optimization = False

    def training_step(self, x, batch_idx):
        self.manual_backward(self.loss(x))
        if batch_idx % 2:
            for parameter in self.trainable():
                parameter.data -= 0.5 * parameter.grad
            self.zero_grad()


class StepsInBackward(Task):
    def configure_optimizers(self):
        own = {parameter: torch.optim.SGD([parameter], 0.5) for parameter in self.trainable()}

        def step(parameter):
            own[parameter].step()
            own[parameter].zero_grad()

        for parameter in own:
            parameter.register_post_accumulate_grad_hook(step)
        return super().configure_optimizers()


class StepsTheRawOptimizer(Task):
    automatic_optimization = False

    def training_step(self, x):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(self.loss(x))
        optimizer.step()


class FitsALatentToo(Task):
    """An optimizer of something else steps in every batch, and the module's in every second."""

    automatic_optimization = False

    def training_step(self, x, batch_idx):
        latent = x.clone().requires_grad_()
        latent.square().sum().backward()
        torch.optim.SGD([latent], 0.1).step()
        self.manual_backward(self.loss(latent.detach()))
        if batch_idx % 2:
            self.optimizers().step()
            self.zero_grad()


STEPPERS = [
    TwoPass,
    TwoPassWithoutAStep,
    UpdatesByHand,
    StepsInBackward,
    StepsTheRawOptimizer,
    FitsALatentToo,
]
