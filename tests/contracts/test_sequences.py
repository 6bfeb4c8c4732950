"""Random sequences of what a user does, against a float64 model of the rules in docs/api.md."""

import copy
import itertools
import tempfile
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np
import pytorch_lightning as pl
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import lightning_kit as kit
from tests.helpers import make_trainer

DECAY, RATE = 0.35, 0.25
LAYERS = ("base", "body")  # Just large enough to be left out of a file.
PARAMETERS, STATISTIC = (*LAYERS, "head"), "norm.running_mean"


def initial_weights(seed):
    generator = np.random.default_rng(seed)
    sizes = {"base": 16384, "body": 16384, "head": 3}
    weights = {name: generator.random(size, np.float32).astype(np.float64) for name, size in sizes.items()}
    return {**weights, STATISTIC: np.zeros(1)}


class Stop(Exception):
    pass


class Module(pl.LightningModule):
    """Each step pulls the trainable weights towards a target, and shows that target to a BatchNorm."""

    def __init__(self, seed):
        super().__init__()
        weights = initial_weights(seed)
        for name in PARAMETERS:
            setattr(self, name, nn.Parameter(torch.tensor(weights[name]).float(), name != "base"))
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.plan, self.scored = [], []

    def weights(self):
        return {name: self.state_dict()[name].double().numpy() for name in (*PARAMETERS, STATISTIC)}

    def stop_if(self, moment):
        if self.plan and self.plan[0].stop == moment:
            raise Stop

    def on_train_batch_start(self, *_):
        self.plan = self.upcoming[:1]
        del self.upcoming[0]
        self.stop_if("before the batch")
        if layer := self.plan[0].toggle:
            getattr(self, layer).requires_grad_(not getattr(self, layer).requires_grad)

    def training_step(self, *_):
        target = self.plan[0].target
        self.norm(torch.full((2, 1), target))
        self.stop_if("before the step")
        return sum((parameter - target).square().sum() / 2 for parameter in self.parameters())

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = not self.upcoming

    def validation_step(self, *_):
        self.scored.append(self.weights())
        self.stop_if("in validation")

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.stop_if("after the step")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


@dataclass
class Batch:
    target: float
    toggle: str | None = None  # The layer that is frozen or thawed just before.
    stop: str | None = None


@dataclass
class Weights:
    """The documented rules. Arrays are replaced and never written, so a copy of the dicts is a snapshot."""

    training: dict
    average: dict = field(default_factory=dict)
    updates: int = 0
    owes_update: bool = False
    thawed: set = field(default_factory=set)  # Trainable at some time, whether or not a step followed.

    def named(self, name):
        return self.training | (self.average if name == "ema" and self.updates else {})

    def step(self, target, trainable):
        for name in trainable:
            self.average.setdefault(name, self.training[name])
            self.training[name] = self.training[name] - RATE * (self.training[name] - target)
        self.owes_update = True

    def update(self):
        if self.owes_update:
            self.updates, self.owes_update = self.updates + 1, False
            decay = min(DECAY, (1 + self.updates) / (10 + self.updates))
            for name, average in self.average.items():
                value = self.training[name]
                self.average[name] = decay * average + (1 - decay) * value


@dataclass
class File:
    path: str
    weights: Weights
    omitted: set
    is_weights_only: bool


def assert_close(actual, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=2e-6, err_msg=name)


def warns_of_a_drop(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kit.LightningKitWarning)
        action()
    ours = [str(each.message) for each in caught if each.category is kit.LightningKitWarning]
    assert all("dropped" in message for message in ours), ours
    return bool(ours)


layers, sets = st.sampled_from(LAYERS), st.sampled_from(["training", "ema"])
toggles = st.lists(st.sampled_from([None, None, None, *LAYERS]), min_size=1, max_size=3)
moments = st.sampled_from(["before the batch", "before the step", "after the step", "in validation"])
seeds = st.sampled_from([None, 0, 1])  # Of a module that is built anew. None keeps the present one.
ages = st.integers(0, 3)


class Sequences(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.files = tempfile.TemporaryDirectory(), []
        self.targets = (float(np.float32(np.sin(number))) for number in itertools.count(1))
        self.order = 1
        self.build(0)

    def teardown(self):
        self.folder.cleanup()

    def build(self, seed):
        if seed is not None:
            self.module, self.trainer = Module(seed), None
            self.weights, self.trainable = Weights(initial_weights(seed)), {"body", "head"}
            self.default = "training"
            self.base = [self.weights.training[name] for name in LAYERS]

    def new_trainer(self, apply=False):
        callbacks = [kit.EMACallback(DECAY, apply_on_fit_end=apply), kit.TrainableOnlyCheckpoint()]
        options = {"max_epochs": -1, "val_check_interval": 1, "default_root_dir": self.folder.name}
        self.trainer = make_trainer(*callbacks[:: self.order], **options)
        return self.trainer

    def assert_scored(self, *expected):
        scored, self.module.scored = self.module.scored, []
        for actual, wanted in zip(scored[-len(expected) :] if expected else [], expected, strict=True):
            assert_close(actual, wanted)

    def train(self, toggles, stop=None, apply=False, path=None):
        batches = [Batch(next(self.targets), toggle) for toggle in toggles]
        batches[-1].stop, self.module.upcoming = stop, list(batches)
        with suppress(Stop):
            self.new_trainer(apply).fit(self.module, itertools.repeat(0), [0], ckpt_path=path)
        self.module.plan = []
        self.module.train()  # An interrupted validation leaves it in eval mode.

        weights, scored = self.weights, []
        weights.thawed |= self.trainable
        weights.update()
        for batch in batches:
            if batch.stop == "before the batch":
                break
            self.trainable ^= {batch.toggle} - {None}
            weights.thawed |= self.trainable
            before = weights.training[STATISTIC]
            weights.training[STATISTIC] = 0.9 * weights.training[STATISTIC] + 0.1 * batch.target
            if batch.stop == "before the step":
                break
            weights.average.setdefault(STATISTIC, before)
            weights.step(batch.target, self.trainable)
            if batch.stop == "after the step":
                break
            weights.update()
            scored.append(weights.named("ema"))
        self.default = "ema" if apply else "training"
        self.assert_scored(*scored)

    def file(self, age):
        return self.files[-1 - age % len(self.files)]

    def take_base_of(self, file):
        self.base += [file.weights.training[name] for name in file.omitted]

    @initialize(order=st.sampled_from([1, -1]), toggles=toggles, stop=st.none() | moments)
    def begin(self, order, toggles, stop):
        self.order = order
        self.train(toggles, stop)
        self.save(weights_only=False)

    @rule(toggles=toggles, apply=st.booleans())
    def fit(self, toggles, apply):
        self.train(toggles, apply=apply)

    @rule(toggles=toggles, stop=moments)
    def interrupt(self, toggles, stop):
        self.train(toggles, stop)

    @rule(layer=layers, trains=st.booleans())
    def freeze_or_thaw(self, layer, trains):
        getattr(self.module, layer).requires_grad_(trains)
        self.trainable = self.trainable | {layer} if trains else self.trainable - {layer}

    @precondition(lambda self: self.default == "training" and self.weights.updates)
    @precondition(lambda self: set(LAYERS) - set(self.weights.average))
    @rule()
    def overwrite_a_layer_that_has_not_trained(self):
        """The average may be dropped if the layer was about to join it. It must not keep the old value."""
        layer, value = min(set(LAYERS) - set(self.weights.average)), next(self.targets)
        getattr(self.module, layer).data.fill_(value)
        self.weights.training[layer] = np.full(16384, value)
        if warns_of_a_drop(lambda: self.use_weights(["training"], validate=False)):
            assert layer in self.weights.thawed
            self.weights = Weights(self.weights.training)

    @rule(apply=st.booleans())
    def validate(self, apply):
        self.new_trainer(apply).validate(self.module, [0], verbose=False)
        self.default = "ema" if apply else "training"
        self.assert_scored(self.weights.named("ema"))

    @precondition(lambda self: self.trainer)
    @rule(names=st.lists(sets, min_size=1, max_size=3), validate=st.booleans())
    def use_weights(self, names, validate):
        with ExitStack() as blocks:
            for outer, name in itertools.pairwise([None, *names]):
                blocks.callback(lambda outer=outer: self.assert_holds(outer or self.default))
                blocks.enter_context(kit.use_weights(self.module, name))
                self.assert_holds(name)
            if validate:
                self.new_trainer(apply=True).validate(self.module, [0], verbose=False)
                self.default = "ema"
                self.assert_scored(self.weights.named(names[-1]))

    @precondition(lambda self: self.trainer)
    @rule(weights_only=st.booleans())
    def save(self, weights_only):
        path, scored = f"{self.folder.name}/{len(self.files)}.ckpt", self.weights.named("ema")
        self.trainer.save_checkpoint(path, weights_only=weights_only)
        frozen = set(LAYERS) - self.trainable
        omitted = {name for name in frozen if any(np.array_equal(scored[name], each) for each in self.base)}
        state = torch.load(path, weights_only=True)["state_dict"]
        assert set(LAYERS) - set(state) == omitted
        assert_close(state, {name: scored[name] for name in scored.keys() - omitted})
        weights = Weights(scored) if weights_only else copy.deepcopy(self.weights)
        self.files.append(File(path, weights, omitted, weights_only))

    @rule(age=ages, name=st.none() | sets, seed=seeds)
    def load_weights(self, age, name, seed):
        self.build(seed)
        file, before = self.file(age), self.weights
        name = None if file.is_weights_only else name
        loaded = file.weights.named(name or "ema")
        changed = {key for key in PARAMETERS if not np.array_equal(loaded[key], before.training[key])}
        is_other = bool(changed & before.average.keys())
        if changed & before.thawed and not is_other:
            return  # The docs leave open whether a layer that was about to join counts.
        warned = warns_of_a_drop(lambda: kit.load_weights(self.module, file.path, weights=name))
        assert warned == (is_other and before.updates > 0)
        self.weights = Weights(loaded) if is_other else before
        self.weights.training, self.default = loaded, "training"
        self.take_base_of(file)

    @rule(age=ages, seed=seeds, apply=st.booleans())
    def validate_a_file(self, age, seed, apply):
        self.build(seed)
        file = self.file(age)
        self.new_trainer(apply).validate(self.module, [0], ckpt_path=file.path, verbose=False)
        self.default = "ema" if apply else "training"
        self.weights = copy.deepcopy(file.weights)
        self.take_base_of(file)
        self.assert_scored(self.weights.named("ema"))

    @rule(age=ages, seed=seeds, toggles=toggles)
    def resume(self, age, seed, toggles):
        self.build(seed)
        file = self.files[0] if self.file(age).is_weights_only else self.file(age)
        self.weights = copy.deepcopy(file.weights)
        self.take_base_of(file)
        self.train(toggles, path=file.path)

    def assert_holds(self, name):
        assert_close(self.module.weights(), self.weights.named(name))

    @invariant()
    def module_holds_its_default_weights(self):
        self.assert_holds(self.default)
        self.weights.thawed |= self.trainable


TestSequences = Sequences.TestCase
TestSequences.settings = settings(
    max_examples=30, stateful_step_count=16, suppress_health_check=list(HealthCheck)
)


def test_layer_that_is_thawed_and_then_overwritten_is_not_scored_with_its_old_value():
    run = Sequences()
    run.begin(order=1, toggles=[None], stop=None)
    run.freeze_or_thaw("base", trains=True)
    run.module_holds_its_default_weights()
    run.use_weights(["ema"], validate=False)
    run.overwrite_a_layer_that_has_not_trained()
    run.validate(apply=False)
    run.teardown()
