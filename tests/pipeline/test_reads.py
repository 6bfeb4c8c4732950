"""What a Trainer's read passes on, and what a read of the user's leaves alone."""

import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import TorchCheckpointIO

from lightning_kit import CheckpointError, CheckpointSection, EMACallback, TrainableOnlyCheckpoint
from tests.averaging import averaged, training
from tests.helpers import Model, assert_identical, fit, loader, make_trainer
from tests.versions import needs, weights_only


@needs("pytorch-lightning", "2.6")
@pytest.mark.parametrize("given", [{}, {"weights_only": True}, {"weights_only": False}])
def test_a_plugin_sees_weights_only_as_it_was_given(given):
    class Noting(TorchCheckpointIO):
        def load_checkpoint(self, path, map_location=None, weights_only="not passed"):
            seen.append(weights_only)
            return torch.load(path)

    seen = []
    fit(Model(), EMACallback()).save_checkpoint("one.ckpt")
    for callbacks in ([], [EMACallback()]):
        make_trainer(*callbacks, plugins=[Noting()]).test(Model(), loader(1), ckpt_path="one.ckpt", **given)
    assert seen == [given.get("weights_only")] * 2


class Note:
    pass


class Noted(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = Note()

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


def test_torchs_switch_trusts_a_file_unless_the_argument_says_otherwise(monkeypatch):
    fit(Noted(), EMACallback(), max_epochs=1).save_checkpoint("one.ckpt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    fit(model := Noted(), EMACallback(), ckpt_path="one.ckpt")
    assert type(model.note) is Note
    if weights_only(True):
        with pytest.raises(CheckpointError, match="weights_only=False"):
            make_trainer(EMACallback()).fit(Noted(), loader(), ckpt_path="one.ckpt", weights_only=True)


class Planted:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("ran"),)


@needs("pytorch-lightning", "2.6")
def test_a_download_runs_no_code_unasked(monkeypatch):
    fit(Model(), max_epochs=1).save_checkpoint("one.ckpt")
    torch.save({**torch.load("one.ckpt"), "planted": Planted()}, "one.ckpt")
    monkeypatch.setenv("TORCH_HOME", os.path.abspath("cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/one.ckpt"
            make_trainer(TrainableOnlyCheckpoint()).test(Model(), loader(1), ckpt_path=url)
        finally:
            server.shutdown()
    assert not os.path.exists("ran")


@pytest.mark.parametrize("read", ["one.ckpt", "other.ckpt"])
def test_a_read_through_the_strategy_gives_a_whole_file_and_leaves_the_run_alone(read):
    class Reviewed(CheckpointSection):
        section = "reviewed"

        def describe(self, trainer, checkpoint):
            return {}

        def review(self, trainer, saved, checkpoint, path):
            reviewed.append(path)

    class Reading(Model):
        def on_load_checkpoint(self, checkpoint):
            look(self.trainer)

    def look(trainer, *_):
        assert "base.weight" in trainer.strategy.load_checkpoint(read)["state_dict"]

    def callbacks():
        return EMACallback(0.8), TrainableOnlyCheckpoint(), Reviewed()

    reviewed = []
    fit(Model(), *callbacks(), max_epochs=1).save_checkpoint("one.ckpt")
    fit(Model(seed=1), *callbacks()).save_checkpoint("other.ckpt")
    fit(resumed := Reading(), *callbacks(), LambdaCallback(on_train_batch_end=look), ckpt_path="one.ckpt")
    fit(whole := Model(), *callbacks())
    assert reviewed == ["one.ckpt"]
    assert_identical((averaged(resumed), training(resumed)), (averaged(whole), training(whole)))
