"""A Trainer and the loaders take the same steps, so each case here runs through both."""

import pytest
import torch

from lightning_kit import BaseMismatchError, EMACallback, TrainableOnlyCheckpoint, load_weights
from lightning_kit.core import content
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights


def by_loader(model, path):
    load_weights(model, path, averages=True)


def by_trainer(model, path):
    make_trainer(EMACallback()).test(model, loader(1), ckpt_path=path)


both_ways = pytest.mark.parametrize("load", [by_loader, by_trainer])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "last.ckpt"
    model = Model()
    fit(model, EMACallback(0.8), TrainableOnlyCheckpoint(save_base=False)).save_checkpoint(path)
    return path, {name: averaged(model, name) for name in ("training", "ema")}


def with_another_base():
    model = Model()
    model.base.weight.data.add_(1)
    return model


@both_ways
def test_the_base_is_read_once(run, load, monkeypatch):
    path, expected = run
    model = Model()
    addresses = []
    raw_bytes = content.raw_bytes

    def noting(tensor):
        addresses.append(tensor.data_ptr())
        return raw_bytes(tensor)

    monkeypatch.setattr(content, "raw_bytes", noting)
    load(model, path)
    assert addresses.count(model.base.weight.data_ptr()) == 1
    assert_identical({name: averaged(model, name) for name in expected}, expected)


@both_ways
def test_a_base_that_has_changed_since_an_earlier_load_is_refused(run, load):
    model = Model()
    load(model, run[0])
    model.base.weight.data.add_(1)
    before = weights(model)
    with pytest.raises(BaseMismatchError, match=r"base\.weight"):
        load(model, run[0])
    assert_identical(weights(model), before)


@both_ways
def test_an_omitted_tensor_that_was_put_back_into_the_file_is_loaded(run, load):
    path, expected = run
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["base.weight"] = expected["ema"]["base.weight"]
    torch.save(checkpoint, "mended.ckpt")
    model = with_another_base()
    load(model, "mended.ckpt")
    assert_identical({name: averaged(model, name) for name in expected}, expected)
