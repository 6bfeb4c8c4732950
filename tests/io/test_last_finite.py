"""`last-finite.ckpt` at a URL."""

import pytest

import lightning_kit as kit
from lightning_kit.io.storage import names_in
from tests.helpers import Model
from tests.nonfinite.test_last_finite import Spoiled, assert_holds_step, run, saver
from tests.servers import shown


def test_it_is_kept_and_a_resume_from_last_names_it(url):
    run(Spoiled(5), kit.TrainableOnlyCheckpoint(), saver(url))
    assert_holds_step(f"{url}/last-finite.ckpt", 4)
    with pytest.raises(kit.CheckpointError) as refusal:
        run(Model(), kit.TrainableOnlyCheckpoint(), saver(url), ckpt_path="last", max_steps=10)
    assert str(refusal.value).startswith(f"{shown(url)}/last.ckpt is marked")
    assert f"Resume from {shown(url)}/last-finite.ckpt," in str(refusal.value)
    assert sorted(name for name in names_in(url) if "last" in name) == ["last-finite.ckpt", "last.ckpt"]
