from pathlib import Path

import pytest
import torch

from lightning_kit import CheckpointSection, ConfigError, HparamLogger
from tests.fixtures import make
from tests.helpers import ROOT, Model, assert_identical, fit, loader, make_trainer, weights


def section(name, **methods):
    return type("Own", (CheckpointSection,), {"section": name, "describe": lambda *_: {}, **methods})()


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_section_is_saved_and_reviewed_before_any_weight_is_loaded(weights_only):
    def review(_, trainer, saved, checkpoint, path):
        seen.append((saved, path, weights(trainer.lightning_module)))

    def own():
        return section(
            "own", describe=lambda _, t, c: {"step": torch.tensor(c["global_step"])}, review=review
        )

    seen = []
    fit(Model(), own()).save_checkpoint("with.ckpt", weights_only=weights_only)
    fit(Model()).save_checkpoint("without.ckpt", weights_only=weights_only)
    for path in ("with.ckpt", "without.ckpt"):
        make_trainer(own()).test(Model(seed=1), loader(1), ckpt_path=path)
    assert [each[:2] for each in seen] == [({"step": 8}, "with.ckpt"), (None, "without.ckpt")]
    assert_identical(seen[0][2], weights(Model(seed=1)))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("base", "Own.section='base' is not valid"),
        (None, "Own.section=None is not valid"),
        ("config", "both write the section 'config'"),
    ],
)
def test_a_name_under_which_something_would_be_lost_is_refused(name, message):
    with pytest.raises(ConfigError, match=message):
        fit(Model(), section(name), HparamLogger())


def keys_of(value, path=""):
    if isinstance(value, dict):
        return {each for key, child in value.items() for each in keys_of(child, f"{path}/{key}")}
    return {path}


def test_todays_checkpoint_has_the_keys_of_the_released_one():
    make.train(make.Fixture(make.CONFIG), *make.callbacks()).save_checkpoint("full.ckpt")
    make.without_this_machine("full.ckpt")
    today, released = (
        torch.load(folder / "full.ckpt", weights_only=False)
        for folder in (Path(), ROOT / "tests/fixtures/format1")
    )
    # What has been added since, and a released reader skips.
    for each in today["lightning_kit"]["averages"]["progress"].values():
        del each["folders"]
    resume = today["lightning_kit"]["resume"]
    del resume["seeding"], resume["data"]["the start of the data's split"]
    for key in ("outputs", "submodule", "weights", "diverged_at"):
        del today["lightning_kit"]["metadata"][key]
    for name in ("averages", "base", "resume", "metadata"):
        assert keys_of(today["lightning_kit"][name]) == keys_of(released["lightning_kit"][name])
    progress = (each["lightning_kit"]["averages"]["progress"]["ema"] for each in (today, released))
    assert next(progress) == next(progress)
