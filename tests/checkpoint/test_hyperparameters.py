import array
import collections
import copy
import datetime as dt
import enum
import functools
import importlib
import ipaddress
import os
import pickle
import re
import statistics
import sys
import types
import uuid
import zoneinfo
from argparse import Namespace
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from click.testing import CliRunner
from omegaconf import OmegaConf
from pytorch_lightning.utilities import AttributeDict
from torch import nn

from lightning_kit import (
    CheckpointError,
    ConfigError,
    EMACallback,
    TrainableOnlyCheckpoint,
    export_weights,
    load_from_checkpoint,
)
from lightning_kit.cli import main
from tests.averaging import training
from tests.helpers import (
    ROOT,
    Model,
    assert_identical,
    fit,
    lightnings_refusal,
    loader,
    make_trainer,
    weights,
)
from tests.versions import weights_only


class Head(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


class Level(enum.IntEnum):
    LOW = 1


Pair = collections.namedtuple("Pair", "x y")
RELEASED = ROOT / "tests/fixtures/stand_ins1"
NORMAL = statistics.NormalDist(3, 2)


class Configured(Model):
    def __init__(self, value=None, other=None):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def on_load_checkpoint(self, checkpoint):
        self.hook_saw = checkpoint["hyper_parameters"]


def save(model, *callbacks, path="one.ckpt", **arguments):
    trainer = fit(model, TrainableOnlyCheckpoint(**arguments), *callbacks, max_epochs=1)
    trainer.save_checkpoint(path)
    return trainer


def plain_values(fold=0):
    """A pickle of torch's has no room for a time's `fold`."""
    zones = [dt.UTC, dt.timezone(dt.timedelta(hours=2), "here")]
    zones += map(zoneinfo.ZoneInfo, {"Europe/Paris"} & zoneinfo.available_timezones())
    return [
        *(Head.MEAN, Level.LOW, re.I | re.M, Pair(1, Head.SUM), AttributeDict(a=Path("b")), ...),
        *(
            dt.timedelta(1, 2, 3),
            dt.date(2026, 1, 2),
            dt.time(1, 2, 3, 4, fold=fold),
            dt.datetime(2026, 1, 2),
        ),
        *(dt.datetime(2026, 10, 25, 2, 30, tzinfo=zone, fold=fold) for zone in zones),
        *(Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=7), 1j, -(2**3000), b"", b"\xff", bytearray()),
        *(range(1, 9, 2), slice(None, 3), frozenset({1}), {Head.SUM}, {(1, 2): 3}, {Head.SUM: (b"", [1])}),
        *(Path("a"), PureWindowsPath("c:/a"), re.compile("a+", re.I), ipaddress.ip_network("192.0.2.0/24")),
        *(collections.deque([1], 3), collections.OrderedDict(b=Path("b"), a=1), collections.Counter("aab")),
        *(collections.defaultdict(list, a=[1]), collections.ChainMap({"a": 1}, {}), array.array("f", [0.1])),
        *(types.SimpleNamespace(a=Head.SUM), Namespace(a=Head.SUM), float, np.float32, np.dtype(">i2")),
        *(np.float32(0.1), np.float64(0.1), np.uint64(2**63), np.bool_(True), np.str_("a"), np.complex64(1j)),
        *(
            np.longdouble(1) / 3,
            np.datetime64("2026-01-02T03", "ns"),
            np.timedelta64(3, "D"),
            np.empty((0, 2)),
        ),
        *(np.arange(6).reshape(2, 3).T, np.array(["a"]), np.ones(2, "i4,f8"), np.array([[1], None], object)),
        OmegaConf.create({"head": Head.SUM, "at": [Path("a")]}),
    ]


def described(values):
    return [(type(each), repr(each)) for each in values]


@pytest.mark.parametrize("callbacks", [[], [TrainableOnlyCheckpoint()]], ids=["stock", "ours"])
def test_plain_values_come_back_as_they_went_in_without_trust(callbacks):
    fit(Configured(plain_values()), *callbacks, max_epochs=1).save_checkpoint("one.ckpt")
    loaded = load_from_checkpoint(Configured, "one.ckpt")
    fit(resumed := Configured(), TrainableOnlyCheckpoint(), ckpt_path="one.ckpt")
    for got in (loaded.hparams, loaded.hook_saw, resumed.hook_saw):
        assert list(got) == ["value", "other"]
        assert described(got["value"]) == described(plain_values())


def test_an_empty_text_of_numpys_is_plain():
    save(Configured(np.str_("")))
    assert load_from_checkpoint(Configured, "one.ckpt").hparams.value == ""


def test_released_stand_ins_for_plain_values_open():
    path = RELEASED / "values.ckpt"
    with pytest.raises(ConfigError, match=r"cannot supply other .*trusted=True"):
        load_from_checkpoint(Configured, path)
    got = load_from_checkpoint(Configured, path, init_args={"other": None}).hparams
    assert described(got.value) == described(plain_values(fold=1))
    assert load_from_checkpoint(Configured, path, trusted=True).hparams.other == NORMAL
    assert load_from_checkpoint(Sole, RELEASED / "sole.ckpt").hparams == {"head": Head.MEAN}


def test_released_file_with_stand_ins_opens():
    path = ROOT / "tests/fixtures/format1/stored_values.ckpt"
    got = load_from_checkpoint(Stored, path, trusted=True).hparams
    assert got.values_ == [Head.MEAN, dt.timedelta(5), {Decimal("1.5"): np.datetime64("2026-01-02")}, NORMAL]
    assert_identical(got.net.weight, torch.load(path)["state_dict"]["net.weight"])


class Stored(pl.LightningModule):
    def __init__(self, values_, net):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def validation_step(self, batch):
        pass


class Sole(Model):
    def __init__(self, cfg=None):
        super().__init__()
        self.save_hyperparameters(cfg, logger=False)


@pytest.mark.parametrize(
    ("cls", "value"),
    [
        (Configured, [Head.MEAN, NORMAL]),
        (Configured, Namespace(a=1)),
        (Sole, OmegaConf.create({"head": Head.MEAN, "same": "${head}"})),
    ],
)
def test_they_are_stored_as_lightning_stores_them(cls, value):
    save(model := cls(value))
    fit(cls(value), max_epochs=1).save_checkpoint("stock.ckpt")
    export_weights("one.ckpt", "full.ckpt", format="lightning")
    stock, *ours = (torch.load(f"{name}.ckpt", weights_only=False) for name in ("stock", "one", "full"))
    for checkpoint in ours:
        for key in ("hyper_parameters", "hparams_name", "hparams_type"):
            assert repr(checkpoint.get(key)) == repr(stock.get(key))
    assert cls.load_from_checkpoint("full.ckpt", **weights_only(False)).hparams == model.hparams
    assert load_from_checkpoint(cls, "one.ckpt", trusted=True).hparams == model.hparams


@pytest.mark.parametrize("cls", [Configured, Sole])
def test_interpolations_stay_live_and_reach_the_rest_of_their_config(cls):
    root = {
        "width": 4,
        "model": {"a": "${width}", "b": "${oc.select:.a}", "url": "${..width}:80"},
        "run": "${now:%H}",
    }
    save(cls(OmegaConf.create(root).model))
    got = load_from_checkpoint(cls, "one.ckpt").hparams
    config = got.get("value", got)
    assert (config.b, config.url) == (4, "4:80")
    config.a = 8
    assert config.b == 8


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_an_object_is_opened_only_when_trusted():
    save(model := Configured({"a": [NORMAL]}, Runs()))
    Path("ran").rmdir()  # Lightning made a deep copy.
    with pytest.raises(ConfigError, match=r"value .*NormalDist.*trusted=True"):
        load_from_checkpoint(Configured, "one.ckpt")
    loaded = load_from_checkpoint(Configured, "one.ckpt", init_args={"value": 1, "other": 2})
    assert_identical(weights(loaded), weights(model))
    with pytest.raises(CheckpointError, match=r"NormalDist is a pickled object.*trusted=True"):
        loaded.hook_saw["value"]["a"][0].mean  # noqa: B018
    fit(Configured(), TrainableOnlyCheckpoint(), ckpt_path="one.ckpt")
    export_weights("one.ckpt", "full.ckpt", format="lightning")
    assert not Path("ran").exists()
    assert load_from_checkpoint(Configured, "full.ckpt", trusted=True).hparams.value == {"a": [NORMAL]}
    assert Path("ran").exists()


def test_an_untrusted_file_imports_no_class(monkeypatch):
    Path("late.py").write_text("import enum\nHead = enum.Enum('Head', 'MEAN')")
    monkeypatch.syspath_prepend(".")
    save(Configured(importlib.import_module("late").Head.MEAN))
    del sys.modules["late"]
    with pytest.raises(ConfigError, match=r"cannot supply value <late\.Head"):
        load_from_checkpoint(Configured, "one.ckpt")
    assert "late" not in sys.modules
    value = load_from_checkpoint(Configured, "one.ckpt", trusted=True).hparams.value
    assert value is sys.modules.pop("late").Head.MEAN


@pytest.mark.parametrize(
    "text",
    [
        "${make:ran}",
        "${calls}",
        "${${name}:ran}",
        "${oc.env:UNSET,${make:ran}}",
        "${${oc.env:UNSET,make}:ran}",
        "${ make :ran}",
        "${oc.select:calls}",
        "${oc.decode:'\\${make:ran}'}",
    ],
)
def test_an_untrusted_file_calls_no_resolver(text):
    root = OmegaConf.create({"calls": "${make:ran}", "name": "make", "model": {"a": [text]}})
    save(Configured(root.model))
    OmegaConf.register_new_resolver("make", os.mkdir, replace=True)
    try:
        with pytest.raises(ConfigError, match=r"cannot supply value .*resolver.*trusted=True"):
            load_from_checkpoint(Configured, "one.ckpt")
        assert CliRunner().invoke(main, "diff one.ckpt one.ckpt").exit_code == 0
        assert CliRunner().invoke(main, "ls .").exit_code == 0
    finally:
        OmegaConf.clear_resolver("make")
    assert not Path("ran").exists()


def test_a_released_file_calls_nothing_that_it_names():
    checkpoint = torch.load(RELEASED / "sole.ckpt")
    (entry,) = checkpoint["lightning_kit"]["stored_values"]["values"]
    for plain in (("named", "os:mkdir", "ran"), ("class", "os.mkdir"), ("named", "this:s", "a")):
        entry["plain"] = plain
        torch.save(checkpoint, "edited.ckpt")
        with pytest.raises(ConfigError, match="cannot supply cfg"):
            load_from_checkpoint(Sole, "edited.ckpt")
    assert "this" not in sys.modules
    assert not Path("ran").exists()


class Parts(Model):
    def __init__(self, net, twin, loss, teacher):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.base, self.head = net
        self.twin, self.teacher = twin, copy.deepcopy(teacher)
        self.found = weights(net)
        nn.init.zeros_(self.head[3].bias)


def test_captured_networks_come_back_whole_without_a_second_copy_of_their_tensors():
    source, twin = Model(seed=3), nn.Linear(256, 8)
    twin.weight = source.head[0].weight
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))
    model = Parts(nn.Sequential(source.base, source.head), twin, loss, Model(seed=4).base)
    save(model, EMACallback(0.5))
    assert Path("one.ckpt").stat().st_size < source.base.weight.nbytes
    stored = torch.load("one.ckpt", weights_only=False)
    replaced = [name for name, value in stored["hyper_parameters"].items() if "not stored" in str(value)]
    assert replaced == ["net", "twin", "teacher"]  # The twin is tied to the net.
    with lightnings_refusal("stand-ins for net, twin, teacher"):
        Parts.load_from_checkpoint("one.ckpt", strict=False, **weights_only(False))

    loaded = load_from_checkpoint(Parts, "one.ckpt", trusted=True, weights="training")
    assert_identical(weights(loaded), training(model))
    assert_identical(loaded.found["0.weight"], source.base.weight)
    assert_identical(loaded.hparams.loss.weight, loss.weight)
    assert loaded.twin.weight is loaded.head[0].weight
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]
    evaluated = load_from_checkpoint(Parts, "one.ckpt", trusted=True)
    assert_identical(evaluated.head[3].bias, stored["state_dict"]["head.3.bias"])


class Embedded(Model):
    def __init__(self, vectors):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.embedding = nn.Embedding.from_pretrained(torch.as_tensor(vectors).clone())


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
def test_captured_vectors_come_back_from_the_base_file(convert):
    save(Embedded(vectors := convert(torch.randn(1000, 256))))
    assert Path("one.ckpt").stat().st_size < 100_000
    assert_identical(load_from_checkpoint(Embedded, "one.ckpt").hparams.vectors, vectors)
    next(Path().glob("base-*")).unlink()
    with pytest.raises(ConfigError, match=r"init_args=\{'vectors'"):
        load_from_checkpoint(Embedded, "one.ckpt")


def test_a_config_that_holds_the_base_comes_back_too():
    model = Sole(OmegaConf.create({"lr": 1, "rate": "${lr}", "at": {"a": 1}}, flags={"allow_objects": True}))
    model.hparams.net = model.base
    save(model)
    assert Path("one.ckpt").stat().st_size < model.base.weight.nbytes / 2
    with pytest.raises(ConfigError, match="cannot supply cfg"):
        load_from_checkpoint(Sole, "one.ckpt")
    got = load_from_checkpoint(Sole, "one.ckpt", trusted=True).hparams
    assert (got.rate, got.at.a) == (1, 1)
    assert_identical(got.net.weight, model.base.weight)


def test_what_cannot_be_stored_is_asked_for():
    model = Configured(lambda x: x, NORMAL)
    trainer = fit(model, TrainableOnlyCheckpoint(), max_epochs=1)
    model.hparams.other = functools.partial(model.forward)
    trainer.save_checkpoint("one.ckpt")
    assert Path("one.ckpt").stat().st_size < model.base.weight.nbytes / 2
    with pytest.raises(ConfigError, match=r"init_args=\{'other': \.\.\., 'value': \.\.\.\}"):
        load_from_checkpoint(Configured, "one.ckpt", trusted=True)
    assert load_from_checkpoint(Configured, "one.ckpt", init_args={"value": 1, "other": 2}).hparams.value == 1


def test_a_default_that_cannot_be_pickled_needs_no_stand_in():
    class Activated(Model):
        def __init__(self, act=lambda x: 2 * x):
            super().__init__()
            self.save_hyperparameters()

    save(Activated())
    assert load_from_checkpoint(Activated, "one.ckpt").hparams.act(2) == 4


def test_pickle_hyperparameters_stores_a_captured_base_too():
    save(Configured(base := Model().base), pickle_hyperparameters=True)
    loaded = Configured.load_from_checkpoint("one.ckpt", strict=False, **weights_only(False))
    assert_identical(loaded.hparams.value.weight, base.weight)
    assert pickle.loads(
        pickle.dumps(TrainableOnlyCheckpoint(pickle_hyperparameters=True))
    ).pickle_hyperparameters


class Data(pl.LightningDataModule):
    def __init__(self, window=None, scaler=None):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def train_dataloader(self):
        return loader()

    def state_dict(self):
        return {"seen": 3}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_datamodules_hyperparameters_come_back_too():
    trainer = make_trainer(TrainableOnlyCheckpoint(keep="base"), max_epochs=1, limit_val_batches=0)
    trainer.fit(Configured(1), data := Data(dt.timedelta(5), NORMAL))
    trainer.save_checkpoint("one.ckpt")
    assert Data.load_from_checkpoint("one.ckpt", **weights_only(False)).hparams == data.hparams
    assert load_from_checkpoint(Data, "one.ckpt", init_args={"scaler": None}).hparams.window == dt.timedelta(
        5
    )
    loaded = load_from_checkpoint(Data, "one.ckpt", trusted=True)
    assert (loaded.hparams, loaded.seen) == (data.hparams, 3)


class Decay(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.head, self.cfg, self.factor = Head.MEAN, OmegaConf.create({"by": 0.9}), np.float32(1)
        super().__init__(optimizer)

    def get_lr(self):
        self.factor *= np.float32(self.cfg.by if self.head is Head.MEAN else 0)
        return [self.factor * lr for lr in self.base_lrs]


class Counting(torch.optim.SGD):
    """Keeps an object for each parameter, as GaLore keeps its projectors."""

    def step(self, closure):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            counter = self.state[parameter].setdefault("counter", self.defaults["kind"]())
            counter.steps = getattr(counter, "steps", 0) + torch.ones(())
            parameter.data /= 1 + counter.steps / 100


class Counter:
    pass


class Scheduled(Model):
    kind = types.SimpleNamespace

    def configure_optimizers(self):
        optimizer = Counting(self.head.parameters(), lr=0.1)
        optimizer.defaults["kind"] = self.kind
        return [optimizer], [Decay(optimizer)]


@pytest.mark.parametrize("path", ["one.ckpt", RELEASED / "scheduled.ckpt"], ids=["today's", "released"])
def test_plain_values_in_optimizers_and_schedulers_resume_exactly(path):
    fit(whole := Scheduled(), max_epochs=3)
    trainer = save(Scheduled())
    assert all(state["counter"].steps == 4 for state in trainer.optimizers[0].state.values())
    fit(resumed := Scheduled(), TrainableOnlyCheckpoint(), ckpt_path=path, max_epochs=3)
    assert_continued(resumed, whole, path)


def assert_continued(resumed, whole, path):
    """A released file was computed on another machine, whose rounding may differ."""
    if path == "one.ckpt":
        assert_identical(weights(resumed), weights(whole))
    else:
        torch.testing.assert_close(weights(resumed), weights(whole))


@pytest.mark.parametrize("path", ["one.ckpt", RELEASED / "counting.ckpt"], ids=["today's", "released"])
def test_objects_in_an_optimizer_resume_only_when_trusted(path, monkeypatch):
    monkeypatch.setattr(Scheduled, "kind", Counter)
    fit(whole := Scheduled())
    save(Scheduled())
    make_trainer(TrainableOnlyCheckpoint()).validate(Scheduled(), loader(1), ckpt_path=path)
    with pytest.raises(CheckpointError, match=r"optimizer.*weights_only=False"):
        fit(Scheduled(), TrainableOnlyCheckpoint(), ckpt_path=path)
    trainer, resumed = make_trainer(TrainableOnlyCheckpoint()), Scheduled()
    trainer.fit(resumed, loader(), loader(1), ckpt_path=path, **weights_only(False))
    assert_continued(resumed, whole, path)


class Adds(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["scaler"] = NORMAL


def test_an_object_that_a_hook_added_stops_only_a_fit_that_could_read_it():
    class Reads(Adds):
        def on_load_checkpoint(self, checkpoint):
            self.scaler = checkpoint["scaler"]

    save(Adds())
    assert fit(Adds(), TrainableOnlyCheckpoint(), ckpt_path="one.ckpt").global_step == 8
    with pytest.raises(CheckpointError, match=r"NormalDist\) in its scaler.*weights_only=False"):
        fit(Reads(), TrainableOnlyCheckpoint(), ckpt_path="one.ckpt")


def test_a_plugin_that_reads_as_lightnings_does_is_read_around_too():
    class Counts(pl.plugins.TorchCheckpointIO):
        def remove_checkpoint(self, path):
            raise AssertionError

    save(Configured(NORMAL))
    assert (
        fit(Configured(), TrainableOnlyCheckpoint(), ckpt_path="one.ckpt", plugins=Counts()).global_step == 8
    )
