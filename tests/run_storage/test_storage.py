"""Which storage a Trainer gets, and its copies. tests/distributed has the saves of the sharded ones."""

import pytest
import torch
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO

import lightning_kit as kit
from lightning_kit.io.storage import names_in
from lightning_kit.run_storage import files, storage_of
from tests.helpers import ROOT, Model, fit, make_trainer
from tests.versions import ModelParallelStrategy


class Own(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, path)


def test_a_users_plugin_counts_inside_the_asynchronous_one_and_not_for_a_folder():
    def writer(plugin, **options):
        return storage_of(make_trainer(plugins=[plugin], **options)).own_writer

    own = Own()
    assert writer(AsyncCheckpointIO()) is None
    assert writer(own) is writer(AsyncCheckpointIO(own)) is own
    assert writer(own, strategy=ModelParallelStrategy(1, 1, save_distributed_checkpoint=False)) is own
    assert writer(own, strategy=ModelParallelStrategy(1, 1)) is None


def test_a_plugin_that_comes_after_the_fit_gets_the_base_too(tmp_path):
    trainer = fit(Model(), kit.TrainableOnlyCheckpoint(), max_epochs=1)
    trainer.strategy.checkpoint_io = Own()
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    assert [path.suffix for path in tmp_path.glob("base-*")] == [".pt"]


@pytest.mark.parametrize("folder", [".", "memory://copies"])
def test_a_folders_copy_outlives_a_failed_replacement(folder, monkeypatch):
    source, target = ROOT / "tests/fixtures/format1/sharded.ckpt", f"{folder}/last-finite.ckpt"
    storage = storage_of(make_trainer())
    storage.copy(str(source), target)
    with monkeypatch.context() as patch:
        patch.setattr(files, "copy_file", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            storage.copy(str(source), target)
    assert kit.read_metadata(target) == kit.read_metadata(source)
    storage.copy(str(source), target)
    assert names_in(folder) == ["last-finite.ckpt"]
