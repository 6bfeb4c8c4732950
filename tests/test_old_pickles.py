"""Pickles that a released version wrote, and the modules that they name, must work in every later one."""

import copy
import io
import pickle
import shutil
import threading
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from lightning_kit import EMA, CheckpointSection, EMACallback, HparamLogger, load_executable, reconstruct_ema
from tests.fixtures import pickles
from tests.helpers import ROOT, Model, assert_identical, loader, make_trainer, run_python, weights
from tests.logged import hparams_yaml

RELEASED = sorted((ROOT / "tests/fixtures").glob("format*/pickles"))


def results_of(make_callbacks, folder):
    """Everything that callbacks which are made in the folder leave there after a fit."""
    Path(folder).mkdir()
    with chdir(folder):
        pickles.train(pickles.with_base(), *make_callbacks())
        checkpoint = torch.load("saved/best.ckpt", weights_only=True)
        ours, averages = checkpoint["lightning_kit"], checkpoint["lightning_kit"]["averages"]
        numbers = [name for name, each in averages["weights"]["slow"].items() if not isinstance(each, str)]
        assert not numbers  # The evaluated average is the state dict.
        tensors = (
            checkpoint["state_dict"],
            averages["weights"]["training"]["net.1.weight"],
            reconstruct_ema("snapshots", 0.2),
            load_executable("net.pt2")(pickles.BATCHES[0]),
        )
        facts = (
            sorted(averages["progress"]),
            ours["config"]["config"],
            ours["resume"]["seed"],
            list(ours["base"]["tensors"]),
            [len(list(Path(name).iterdir())) for name in ("bases", "snapshots")],
            Path("logs/version_0/metrics.csv").read_text(),
            [line for line in Path("logs/version_0/hparams.yaml").read_text().splitlines() if "x_a" in line],
        )
    return tensors, facts


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results_of(pickles.callbacks, tmp_path_factory.mktemp("pickles") / "run")


@pytest.mark.parametrize("folder", RELEASED, ids=lambda path: path.parent.name)
@pytest.mark.parametrize("moment", ["new", "in_a_fit", "after_a_fit"])
def test_released_callbacks_work_as_new_ones(folder, moment, expected):
    tensors, facts = results_of(
        partial(pickle.loads, (folder / f"callbacks_{moment}.pkl").read_bytes()), "run"
    )
    assert_identical(tensors, expected[0])
    assert facts == expected[1]


@pytest.mark.parametrize("folder", RELEASED, ids=lambda path: path.parent.name)
@pytest.mark.parametrize("name", ["ema", "ema_applied"])
def test_released_ema_goes_on(folder, name):
    model, uninterrupted = pickle.loads((folder / f"{name}.pkl").read_bytes()), pickles.averaged_model()
    assert_identical(model.ema.shadow, uninterrupted.ema.shadow)
    if name == "ema_applied":
        assert_identical(model[1].weight, uninterrupted.ema.shadow["1.weight"])
        model.ema.restore()
    for each in (model, copy.deepcopy(model)):
        pickles.step(each, 3)
        assert_identical(weights(each), weights(pickles.averaged_model(4)))
        assert_identical(each.ema.state_dict()["shadow"], pickles.averaged_model(4).ema.shadow)


PROGRAM = """
import lightning_kit
from lightning_kit.callbacks.ema import EMACallback
from lightning_kit.callbacks.exact_resume import ExactResume
from lightning_kit.callbacks.executable import ExecutableMetadataCallback
from lightning_kit.callbacks.hparams import HparamLogger
from lightning_kit.callbacks.posthoc import PostHocEMACallback
from lightning_kit.callbacks.trainable_only import TrainableOnlyCheckpoint
from lightning_kit.callbacks.watch import WatchCallback
from lightning_kit.cli import main
from tests.helpers import Model, fit

assert EMACallback is lightning_kit.EMACallback


class DataVersion(lightning_kit.CheckpointSection):
    section = "data_version"

    def describe(self, trainer, checkpoint):
        return {"version": 3}

    def review(self, trainer, saved, checkpoint, path):
        print(path, saved)


fit(Model(), DataVersion(), max_epochs=1).save_checkpoint("one.ckpt")
fit(Model(), DataVersion(), ckpt_path="one.ckpt")
main(["verify", "one.ckpt"])
"""


def test_released_imports():
    assert run_python("-c", PROGRAM).stdout.splitlines() == [
        "one.ckpt {'version': 3}",
        "one.ckpt is whole. Base: included.",
    ]


def names_in(data):
    """What a pickle takes from the kit."""
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Recording(io.BytesIO(data)).load()
    return {(module, name) for module, name in names if module.startswith("lightning_kit")}


class PicklesTheTrainer(pl.Callback):
    def __init__(self, stored):
        self.stored = stored

    def __getstate__(self):
        return {}

    def store(self, trainer, *_):
        self.stored.append(pickle.dumps(trainer))

    on_train_batch_start = on_after_backward = on_train_batch_end = on_train_end = store


def test_a_pickle_names_public_classes_only():
    stored = [pickle.dumps(used := pickles.callbacks()), pickle.dumps(CheckpointSection())]
    pickles.train(pickles.with_base(), *used, PicklesTheTrainer(stored))
    stored.append(pickle.dumps(used))
    model = pickles.averaged_model()
    with model.ema.applied():
        stored.append(pickle.dumps(model))
    stored += [pickle.dumps(pickle.loads(path.read_bytes())) for each in RELEASED for path in each.iterdir()]

    public = {(type(callback).__module__, type(callback).__name__) for callback in used}
    assert all(module.startswith("lightning_kit.callbacks.") for module, _ in public)
    public |= {("lightning_kit", "EMA"), ("lightning_kit", "CheckpointSection")}
    assert set().union(*map(names_in, stored)) == public


def test_todays_pickles_work_as_new_ones(expected):
    def used_before():
        pickles.train(pickles.with_base(), *(used := pickles.callbacks()))
        for folder in ("bases", "snapshots", "logs", "saved"):
            shutil.rmtree(folder)
        Path("net.pt2").unlink()
        return pickle.loads(pickle.dumps(used))

    tensors, facts = results_of(used_before, "run")
    assert_identical(tensors, expected[0])
    assert facts == expected[1]

    model = pickles.averaged_model()
    with model.ema.applied():
        twin = pickle.loads(pickle.dumps(model))
    twin.ema.restore()
    pickles.step(twin, 3)
    assert_identical(twin.ema.shadow, pickles.averaged_model(4).ema.shadow)


def test_a_pickle_holds_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    data = pickle.dumps(HparamLogger({"password": "from-the-config", "optimizer": "not-a-secret"}))
    assert b"not-a-secret" in data
    assert b"from-the-" not in data


class DropsItsLock:
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class Mixed(EMACallback, DropsItsLock):
    pass


class Slotted(EMACallback):
    __slots__ = ("note",)


class OwnGet(EMA):
    def __getstate__(self):
        return vars(self).copy()


class OwnSet(EMA):
    def __setstate__(self, state):
        vars(self).update(state)


def test_subclasses_may_pickle_in_their_own_way():
    mixed, slotted = Mixed(name="a"), Slotted(name="b")
    mixed.lock, slotted.note = threading.Lock(), "kept"
    mixed, slotted = copy.deepcopy((mixed, slotted))
    assert (list(mixed.settings), list(slotted.settings), slotted.note) == (["a"], ["b"], "kept")
    for kind in (OwnGet, OwnSet):
        model = pickles.Small().net
        model.ema = kind(model, 0.6, warmup="debias", exclude="0")
        for number in range(3):
            pickles.step(model := copy.deepcopy(model), number)
        assert_identical(model.ema.shadow, pickles.averaged_model().ema.shadow)


def test_a_copy_still_masks_the_configs_secrets_in_a_datamodule():
    class Data(pl.LightningDataModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return loader(1)

    callback = copy.deepcopy(pickle.loads(pickle.dumps(HparamLogger({"api_key": "from-the-config"}))))
    logger = pl.loggers.CSVLogger("logs")
    make_trainer(callback, logger=logger).fit(Model(), Data("data-from-the-config-2"))
    assert hparams_yaml(logger)["_datamodule"] == {"folder": "data-***-2"}
    assert hparams_yaml(logger)["folder"] == "data-***-2"
