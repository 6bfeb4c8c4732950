"""`averages=True`: a load leaves the module as a fit left it."""

import pytest
import torch

from lightning_kit import (
    CheckpointError,
    ConfigError,
    EMACallback,
    LightningKitWarning,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    load_from_checkpoint,
    load_weights,
)
from tests.averaging import averaged
from tests.helpers import Model, assert_identical, fit, weights
from tests.pipeline.test_averages import Renaming

NAMES = ("training", "ema", "slow")


def callbacks():
    return EMACallback(0.8), EMACallback(0.95, warmup="ratio", name="slow", evaluate=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("run"), Model()
    trainer = fit(model, *callbacks(), TrainableOnlyCheckpoint())
    trainer.save_checkpoint(folder / "last.ckpt")
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    return folder, {name: averaged(model, name) for name in NAMES}


@pytest.mark.parametrize("which", [None, *NAMES])
def test_the_module_holds_the_wanted_weights_and_can_use_the_others(run, which):
    folder, expected = run
    model = load_from_checkpoint(
        Model, folder / "last.ckpt", weights=which, averages=True, map_location="cpu"
    )
    assert_identical(weights(model), expected[which or "ema"])
    assert_identical({name: averaged(model, name) for name in NAMES}, expected)


def test_a_submodule_gets_its_part_of_each(run):
    folder, expected = run
    load_weights(head := Model(seed=1).head, folder / "last.ckpt", submodule="head", averages=True)
    for name in NAMES:
        assert_identical(averaged(head, name)["3.weight"], expected[name]["head.3.weight"])


def test_a_file_with_a_parallel_part_loads_into_a_plain_module():
    wrapped = Model()
    wrapped.head = torch.nn.DataParallel(wrapped.head)
    fit(wrapped, EMACallback(0.8), max_epochs=1).save_checkpoint("last.ckpt")
    load_weights(plain := Model(), "last.ckpt", averages=True)
    load_weights(head := Model().head, "last.ckpt", submodule="head", averages=True)
    for name in ("training", "ema"):
        expected = averaged(wrapped, name)["head.module.3.weight"]
        assert_identical(averaged(plain, name)["head.3.weight"], expected)
        assert_identical(averaged(head, name)["3.weight"], expected)


@pytest.mark.parametrize("kind", [Model, Renaming])
def test_a_new_fit_continues_them_as_a_second_fit_of_the_same_module_does(kind):
    fit(first := kind(), *callbacks()).save_checkpoint("last.ckpt")
    fit(loaded := kind(seed=1), *callbacks(), max_epochs=1)  # Its own averages make way, without a warning.
    load_weights(loaded, "last.ckpt", averages=True)
    for model in (first, loaded):
        model.lr = 0.003
        fit(model, *(ours := callbacks()))
        assert ours[0].num_updates == 16
    assert_identical(*({name: averaged(model, name) for name in NAMES} for model in (loaded, first)))


def test_post_hoc_averages_go_on_too():
    def posthoc():
        return PostHocEMACallback(0.1, snapshot_every_n_steps=4)

    fit(first := Model(), posthoc()).save_checkpoint("last.ckpt")
    loaded = load_from_checkpoint(Model, "last.ckpt", averages=True)
    for model in (first, loaded):
        fit(model, posthoc())
    assert_identical(averaged(loaded, "posthoc-0.1"), averaged(first, "posthoc-0.1"))


def test_what_cannot_be_brought_along_is_refused_before_the_load(run):
    model = Model()
    with pytest.raises(ConfigError, match="no average to bring along"):
        load_weights(model, run[0] / "weights.ckpt", averages=True)
    with pytest.raises(ConfigError, match="no weights called 'fast'"):
        load_weights(model, run[0] / "last.ckpt", weights="fast", averages=True)
    assert_identical(weights(model), weights(Model()))


def test_a_load_hook_that_changes_an_averaged_tensor_is_refused(run):
    class Halving(Model):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.3.weight"] = torch.div(
                checkpoint["state_dict"]["head.3.weight"], 2
            )

    with pytest.raises(CheckpointError, match=r"load hooks changed head\.3\.weight"):
        load_weights(Halving(), run[0] / "last.ckpt", averages=True)


def test_a_load_that_drops_an_average_names_the_remedy():
    fit(Model(seed=1), EMACallback(0.5)).save_checkpoint("other.ckpt")
    fit(model := Model(), EMACallback(0.5))
    with pytest.warns(LightningKitWarning, match="pass averages=True"):
        load_weights(model, "other.ckpt")
