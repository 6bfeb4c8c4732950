"""Where post-hoc snapshots go."""

import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from lightning_kit import ConfigError, LightningKitWarning, PostHocEMACallback, reconstruct_ema
from lightning_kit.io.storage import follow
from tests.frozen.test_base_file import Scrambling
from tests.helpers import Model, assert_identical, fit, loader, make_trainer


def train(epochs, *callbacks, model=None, dirpath=None, **options):
    posthoc = PostHocEMACallback(snapshot_every_n_steps=2, dirpath=dirpath)
    options = {"logger": CSVLogger(".", "logs"), "enable_checkpointing": True, **options}
    trainer = fit(model or Model(), posthoc, *callbacks, max_epochs=epochs, **options)
    return trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_path


def folders():
    return sorted({path.parent.as_posix() for path in Path().rglob("*-step-*.pt")})


def assert_whole(folder, epochs):
    assert folders() == [folder]
    train(epochs, dirpath="whole")
    assert_identical(reconstruct_ema(folder, 0.08), reconstruct_ema("whole", 0.08))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["logs/version_0/checkpoints/posthoc", "logs/version_1/checkpoints/posthoc"]),
        ({"enable_checkpointing": False}, ["logs/version_0/posthoc", "logs/version_1/posthoc"]),
        ({"logger": False}, ["checkpoints/posthoc"]),
        ({"enable_checkpointing": False, "logger": False}, ["posthoc"]),
    ],
)
def test_each_runs_snapshots_lie_with_its_checkpoints(options, expected):
    for _ in range(2):
        train(1, **options)
    assert folders() == expected


def test_a_run_keeps_its_folder_through_resumes_into_new_versions_and_a_move():
    os.mkdir("project")
    with chdir("project"):
        second = os.path.relpath(train(2, ckpt_path=train(1)))
    shutil.move("project", "moved")
    with chdir("moved"):
        assert "version_2" in train(3, ckpt_path=second)
        assert_whole("logs/version_0/checkpoints/posthoc", 3)


def test_a_second_fit_of_the_module_goes_on_in_the_same_folder():
    train(1, model=(model := Model()))
    train(1, model=model)
    assert folders() == ["logs/version_0/checkpoints/posthoc"]


def test_a_run_whose_file_records_no_folder_goes_on_in_the_root():
    checkpoint = torch.load(path := train(1, dirpath="posthoc"))
    for progress in checkpoint["lightning_kit"]["averages"]["progress"].values():
        del progress["folders"]
    torch.save(checkpoint, path)
    train(2, ckpt_path=path)
    assert_whole("posthoc", 2)


def test_a_run_at_a_url_finds_its_folder():
    def saver(attempt):
        return ModelCheckpoint(f"memory://snapshots/{attempt}")

    train(3, saver(2), ckpt_path=train(2, saver(1), ckpt_path=train(1, saver(0))))
    train(3, dirpath="whole")
    assert_identical(reconstruct_ema("memory://snapshots/0/posthoc", 0.08), reconstruct_ema("whole", 0.08))


@pytest.mark.parametrize("way", ["../../other/x", "/other/x", "//other/x", "s3://other/x"])
def test_a_recorded_folder_leads_to_no_other_server(way):
    assert (follow(way, "s3://bucket/run") or "s3://bucket/").startswith("s3://bucket/")


def test_snapshots_that_were_left_behind_are_asked_for():
    path = train(1)
    shutil.rmtree("logs/version_0/checkpoints/posthoc")
    with pytest.warns(LightningKitWarning, match="earlier snapshots.*Move them to .*version_1"):
        train(2, ckpt_path=path)


def test_a_given_folder_is_fixed_at_once_and_checked_before_training():
    Path("taken").touch()
    trainer = make_trainer(PostHocEMACallback(snapshot_every_n_steps=2, dirpath="taken/snapshots"))
    os.mkdir("elsewhere")
    with chdir("elsewhere"), pytest.raises(ConfigError, match="cannot be written"):
        trainer.fit(Model(), loader())
    assert trainer.global_step == 0


def test_plain_snapshots_join_a_plugins_files_only_on_request():
    with pytest.raises(ConfigError, match=r"Scrambling writes.*dirpath="):
        train(1, plugins=[Scrambling()], logger=False)
    train(1, plugins=[Scrambling()], logger=False, dirpath="plain")
    assert folders() == ["plain"]
