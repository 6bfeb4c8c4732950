"""Sharded checkpoints after a kill, and at a URL. Each check runs on every rank."""

import os
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_kit import CheckpointError, load_weights
from lightning_kit.io.storage import names_in
from lightning_kit.run_storage import folders
from tests.distributed.models import Uneven, whole
from tests.distributed.weight_checks import fit, small
from tests.helpers import assert_identical
from tests.versions import ModelParallelStrategy


class Elsewhere(DirFileSystem):
    """A file system that all ranks share, and that is not the local one."""

    protocol = "elsewhere"

    def __init__(self):
        super().__init__(os.path.abspath("remote"), LocalFileSystem(auto_mkdir=True))


fsspec.register_implementation("elsewhere", Elsewhere, clobber=True)


def url_of(name):
    return f"{os.environ.get('TEST_STORAGE_URL', 'elsewhere://served')}/{name}"


def run(make_trainer, folder, epochs, seed=0, **options):
    saver = ModelCheckpoint(
        folder, save_last=True, save_top_k=0, every_n_train_steps=2, enable_version_counter=False
    )
    model = Uneven(True, seed)
    fit(make_trainer, model, *small(), saver, ckpt_path="last", max_epochs=epochs, **options)
    return model


def assert_continued(make_trainer, resumed):
    fit(make_trainer, uninterrupted := Uneven(True), *small())
    for which in ("training", "ema"):
        assert_identical(whole(resumed, which), whole(uninterrupted, which))


def check_a_kill_between_the_two_renames_needs_no_manual_step(make_trainer, shard):
    run(make_trainer, "renamed", 1)
    if dist.get_rank() == 0:
        Path("renamed/last.ckpt").rename("renamed/.last.ckpt.old")
        Path("renamed/.last.ckpt.new").mkdir()
    dist.barrier()
    load_weights(Uneven(), "renamed/last.ckpt")
    assert_continued(make_trainer, run(make_trainer, "renamed", 2, seed=1))
    assert [path.name for path in Path("renamed").glob("*last*")] == ["last.ckpt"]


def check_a_gathered_file_is_saved_and_resumed_at_a_url(make_trainer, shard):
    for epochs in (1, 2):
        gathering = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        model = run(make_trainer, url_of("gathered"), epochs, seed=epochs - 1, strategy=gathering)
    assert_continued(make_trainer, model)
    assert not list(Path().glob("*:"))


def check_an_upload_that_is_cut_short_leaves_the_previous_folder(make_trainer, shard):
    url, upload = url_of("sharded"), folders.upload

    def all_but_the_last(source, target):
        if target.endswith("meta.pt"):
            raise CheckpointError("cut short")
        upload(source, target)

    for epochs in (1, 2):  # The very first save fails, and so does one over a whole folder.
        with (
            mock.patch.object(folders, "upload", all_but_the_last),
            pytest.raises(CheckpointError, match="cut short"),
        ):
            run(make_trainer, url, epochs, seed=epochs - 1)
        model = run(make_trainer, url, epochs, seed=epochs - 1)
    assert_continued(make_trainer, model)
    assert len(names_in(f"{url}/last.ckpt")) == 5  # Two shards, the index under two names, and meta.pt.
    load_weights(loaded := Uneven(seed=1), f"{url}/last.ckpt")
    assert_identical(whole(loaded), whole(model, "ema"))
    assert not list(Path().glob("*:"))


def check_a_checkpoint_of_the_other_kind_outlives_a_failed_replacement(make_trainer, shard):
    def trained(is_sharded, seed):
        model, strategy = Uneven(True, seed), ModelParallelStrategy(2, 1, is_sharded)
        return model, fit(make_trainer, model, *small(), strategy=strategy, max_epochs=1)

    def assert_holds(path, model):
        load_weights(loaded := Uneven(seed=9), path)
        assert_identical(whole(loaded), whole(model, "ema"))
        dist.barrier()

    def fail(*_):
        raise CheckpointError("cut short")

    (gathered, gathering), (sharded, sharding) = trained(False, 0), trained(True, 1)
    for folder in (url_of("kinds"), "kinds"):
        gathering.save_checkpoint(path := f"{folder}/last.ckpt")
        if "://" in path:
            with mock.patch.object(folders, "upload", fail), pytest.raises(CheckpointError):
                sharding.save_checkpoint(path)
        assert_holds(path, gathered)
        sharding.save_checkpoint(path)
        with mock.patch.object(gathering.strategy.checkpoint_io, "save_checkpoint"):  # Nothing arrives.
            gathering.save_checkpoint(path)
        assert_holds(path, sharded)
        gathering.save_checkpoint(path)
        assert_holds(path, gathered)
        assert [name for name in names_in(folder) if "last" in name] == ["last.ckpt"]


def check_a_private_folder_stays_private(make_trainer, shard):
    trainer = fit(make_trainer, Uneven(True), *small(), max_epochs=1)
    trainer.save_checkpoint("private.ckpt")
    os.chmod("private.ckpt", 0o750)
    dist.barrier()
    trainer.save_checkpoint("private.ckpt")
    assert os.stat("private.ckpt").st_mode & 0o777 == 0o750
