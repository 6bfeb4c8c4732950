"""Where the base file goes, and how it gets there."""

import io
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_kit import ConfigError, LightningKitWarning, TrainableOnlyCheckpoint, load_weights
from tests.cli.folders import run, run_json
from tests.frozen.helpers import base_files, loaded, omitted, saved
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 1000), flip_a_bit, Path.unlink])
def test_a_base_file_that_was_damaged_during_the_run_is_written_again(damage):
    trainer = fit(model := Model(), TrainableOnlyCheckpoint())
    trainer.save_checkpoint("run/first.ckpt")
    damage(*base_files())
    trainer.save_checkpoint("run/one.ckpt")
    assert_identical(weights(loaded(Model(seed=1))), weights(model))


def test_a_sound_base_file_is_not_read_at_each_save(monkeypatch):
    trainer = fit(Model(), TrainableOnlyCheckpoint())
    trainer.save_checkpoint("run/first.ckpt")
    before = base_files()[0].stat()
    monkeypatch.setattr("lightning_kit.frozen.base_file.safe_open", None)
    trainer.save_checkpoint("run/one.ckpt")
    assert base_files()[0].stat() == before


@pytest.mark.parametrize(
    ("bases", "moved", "path"),
    [
        ("project/bases", "project", "moved/outputs/one.ckpt"),
        ("disk/bases", "disk", "moved/deep/out/one.ckpt"),
    ],
)
def test_a_shared_base_is_found_on_either_side_of_a_link_after_a_move(bases, moved, path):
    os.makedirs("project")
    os.makedirs("disk/deep/out")
    os.symlink(os.path.abspath("disk/deep/out"), "project/outputs")
    model = saved(Model(), path="project/outputs/one.ckpt", save_base=bases)
    shutil.move(moved, "moved")
    load_weights(other := Model(seed=1), path)
    assert_identical(weights(other), weights(model))


def test_the_folder_is_the_one_that_was_meant_when_it_was_given():
    callback = TrainableOnlyCheckpoint(save_base="bases")
    os.mkdir("elsewhere")
    with chdir("elsewhere"):
        fit(Model(), callback).save_checkpoint("one.ckpt")
    assert [path.parent.name for path in base_files()] == ["bases"]
    assert not Path("elsewhere/bases").exists()


def test_a_folder_that_cannot_be_written_fails_before_training():
    Path("bases").touch()
    trainer = make_trainer(TrainableOnlyCheckpoint(save_base="bases/shared"))
    with pytest.raises(ConfigError, match="cannot be written"):
        trainer.fit(Model(), loader())
    assert trainer.global_step == 0


class Scrambling(CheckpointIO):
    """It stands for encryption."""

    def __init__(self):
        self.names = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, plain := io.BytesIO())
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(plain.getvalue()[::-1])
        self.names.append(Path(path).name)

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return torch.load(io.BytesIO(Path(path).read_bytes()[::-1]))

    def remove_checkpoint(self, path):
        os.remove(path)


@pytest.mark.parametrize("wrapped", [lambda plugin: plugin, AsyncCheckpointIO], ids=["alone", "asynchronous"])
def test_the_base_goes_once_through_a_plugin_and_comes_back_through_it(wrapped):
    def train(model, epochs, **options):
        saver = ModelCheckpoint("run", "{epoch}", save_top_k=-1)
        fit(model, TrainableOnlyCheckpoint(), saver, plugins=[wrapped(plugin)], max_epochs=epochs, **options)

    plugin = Scrambling()
    train(Model(), 2)
    train(resumed := Model(seed=1), 3, ckpt_path="run/epoch=1.ckpt")
    fit(whole := Model(), max_epochs=3)
    assert_identical(weights(resumed), weights(whole))
    assert [name.partition("-")[0] for name in plugin.names] == [
        "base",
        *(f"epoch={n}.ckpt" for n in range(3)),
    ]
    row = whole.base.weight[0].numpy().tobytes()
    holders = [path.name for path in Path("run").iterdir() if row[::-1] in path.read_bytes()]
    assert holders == plugin.names[:1]
    assert not any(row in path.read_bytes() for path in Path("run").iterdir())


def test_a_store_without_files_gets_the_base_once():
    class Store(Scrambling):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert Path(path).name not in stored
            stored[Path(path).name] = checkpoint

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return stored[Path(path).name]

    stored, other = {}, Model(seed=1)
    trainer = fit(model := Model(), TrainableOnlyCheckpoint(), plugins=[Store()])
    for name in ("first.ckpt", "one.ckpt"):
        trainer.save_checkpoint(name)
    make_trainer(TrainableOnlyCheckpoint(), plugins=[Store()]).test(other, loader(1), ckpt_path="one.ckpt")
    assert_identical(weights(other), weights(model))
    assert not os.listdir()


def test_the_tools_read_a_base_that_a_plugin_wrote_plainly():
    class Noting(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)

    model = saved(Model(), trainer_options={"plugins": [Noting()]})
    assert omitted() == {"base.weight"}
    assert "Base: verified" in run("verify run/one.ckpt")
    assert [row["base"] for row in run_json("ls run")["checkpoints"]] == ["present"]
    run("average run/one.ckpt --out mean/mean.ckpt")
    load_weights(other := Model(seed=1), "mean/mean.ckpt")
    assert_identical(weights(other), weights(model))


def needs_an_epoch(checkpoint):
    checkpoint["epoch"] += 0


def rounds(checkpoint):
    state = checkpoint["state_dict"]
    state.update({key: value.half() for key, value in state.items() if value.is_floating_point()})


@pytest.mark.parametrize("habit", [needs_an_epoch, rounds])
def test_a_base_that_a_plugin_cannot_store_stays_in_the_checkpoints(habit):
    class Particular(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            habit(checkpoint)
            super().save_checkpoint(checkpoint, path)

    trainer = fit(model := Model(), TrainableOnlyCheckpoint(), plugins=[Particular()])
    with pytest.warns(LightningKitWarning, match="every checkpoint keeps it"):
        trainer.save_checkpoint("run/first.ckpt")
    trainer.save_checkpoint("run/one.ckpt")
    assert sorted(os.listdir("run")) == ["first.ckpt", "one.ckpt"]
    torch.testing.assert_close(weights(loaded(Model(seed=1))), weights(model), atol=1e-3, rtol=1e-3)
