"""`ckpt_path="last"` at a URL."""

import time

import fsspec
import lightning
import pytest
import pytorch_lightning as pl

import lightning_kit as kit
from lightning_kit.core.versions import is_at_least
from tests import servers
from tests.helpers import Model, Steps, assert_identical, fit, loader, make_trainer, run_python, weights

in_memory = pytest.mark.parametrize("url", [servers.memory], indirect=True)


def saver(url, namespace=pl, **options):
    defaults = {"save_last": True, "save_top_k": 0, "enable_version_counter": False, "every_n_train_steps": 2}
    return namespace.callbacks.ModelCheckpoint(url, **{**defaults, **options})


class Counted(Model):
    batches = 0

    def on_train_batch_start(self, *_):
        self.batches += 1


def test_the_recipe_continues_and_ends_as_an_uninterrupted_run(url):
    def run(model, folder, **options):
        callbacks = kit.ExactResume(0), kit.EMACallback(0.5), kit.TrainableOnlyCheckpoint(), saver(folder)
        fit(model, *callbacks, ckpt_path="last", **options)
        return model

    run(Model(), url, max_steps=3)
    resumed, whole = run(Counted(seed=1), url), run(Model(), "local")
    assert resumed.batches == 5
    assert_identical(weights(resumed), weights(whole))
    assert kit.read_metadata(f"{url}/last.ckpt")["averages"] == {"ema": 8}


@in_memory
@pytest.mark.parametrize(
    "callback",
    [kit.EMACallback, kit.TrainableOnlyCheckpoint, kit.ExecutableMetadataCallback, kit.HparamLogger],
)
def test_any_callback_finds_it_also_to_validate(url, callback):
    fit(trained := Model(), saver(url))
    make_trainer(callback(), saver(url)).validate(model := Model(seed=1), loader(1), ckpt_path="last")
    assert_identical(weights(model), weights(trained))


@in_memory
def test_it_is_found_in_the_other_namespace_and_below_the_default_root(url):
    class Other(Steps, lightning.LightningModule):
        pass

    for epochs in (1, 2):
        callbacks = kit.TrainableOnlyCheckpoint(), saver(None, lightning.pytorch)
        options = {"lightning": lightning.pytorch, "default_root_dir": url, "max_epochs": epochs}
        trainer = fit(Other(), *callbacks, ckpt_path="last", **options)
    assert trainer.ckpt_path == f"{url}/checkpoints/last.ckpt"


@in_memory
def test_a_fit_without_ckpt_path_starts_over_and_so_does_lightning_alone(url):
    fit(Model(), kit.EMACallback(), saver(url))
    fit(fresh := Counted(), kit.EMACallback(), saver(url))
    fit(alone := Counted(), saver(url), ckpt_path="last")
    assert fresh.batches == alone.batches == 8


@pytest.mark.parametrize("url", [servers.memory, servers.s3, servers.ftp, servers.sftp], indirect=True)
def test_the_newest_version_is_taken(url):
    for name in ("last-v1", "last"):
        time.sleep(0 if url.startswith("memory") else 1.1)  # Servers count whole seconds.
        fit(Model(), kit.TrainableOnlyCheckpoint(), max_steps=1).save_checkpoint(f"{url}/{name}.ckpt")
    assert (
        fit(Model(), kit.TrainableOnlyCheckpoint(), saver(url), ckpt_path="last", max_steps=1).ckpt_path
        == f"{url}/last.ckpt"
    )


@in_memory
def test_a_server_that_fails_is_not_taken_for_an_empty_folder(url, monkeypatch):
    fit(Model(), saver(url))
    trainer = make_trainer(kit.EMACallback(), saver(url))

    def refuse(*_, **__):
        raise PermissionError("expired")

    with monkeypatch.context() as patch:
        patch.setattr(type(fsspec.filesystem("memory")), "info", refuse)
        with pytest.raises(PermissionError, match="expired"):
            trainer.fit(Model(), loader(), ckpt_path="last")


@in_memory
def test_callbacks_of_the_module_refuse_to_start_over_on_top_of_it(url):
    class Own(Model):
        def configure_callbacks(self):
            return [kit.TrainableOnlyCheckpoint()]

    fit(Own(), saver(url), ckpt_path="last")
    with pytest.raises(kit.ConfigError, match=r"would start over and replace .*/run/last\.ckpt"):
        fit(Own(), saver(url), ckpt_path="last", max_steps=2)
    finder = pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)
    with pytest.raises(kit.ConfigError, match="would start over"):  # Its own file is no resume.
        fit(Own(), finder, saver(url), ckpt_path="last", max_steps=2)
    resumed = fit(Own(), saver(url), ckpt_path=f"{url}/last.ckpt", max_epochs=3)
    assert resumed.global_step == (
        12 if is_at_least("pytorch-lightning", "2.5") else 13
    )  # It repeats a batch.


class LogsItself(Model):
    def configure_callbacks(self):
        return [kit.HparamLogger({"a": 1})]


@in_memory
def test_a_test_replaces_nothing_and_is_not_refused(url):
    fit(Model(), saver(url))
    assert make_trainer(saver(url)).test(LogsItself(), loader(), verbose=False)


@in_memory
def test_the_tuners_load_in_the_middle_of_a_fit_is_no_fresh_start(url):
    class Later(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    finder = Later(num_training_steps=2, update_attr=False)
    assert fit(LogsItself(), finder, saver(url), max_epochs=3).current_epoch == 3


SPAWNED = """
import sys
import lightning_kit as kit
from tests.helpers import Model, fit
from tests.io.test_last import saver

if __name__ == "__main__":
    fit(Model(), kit.EMACallback(), saver(sys.argv[1]), ckpt_path="last", strategy="ddp_spawn", max_epochs=3)
"""


@pytest.mark.parametrize("url", [servers.s3], indirect=True)
def test_a_spawned_process_finds_it(url, tmp_path):
    fit(Model(), kit.EMACallback(start_step=5), saver(url))
    before = kit.read_metadata(f"{url}/last.ckpt")["averages"]["ema"]
    (tmp_path / "train.py").write_text(SPAWNED)
    run_python("train.py", url)
    assert before < 8
    assert kit.read_metadata(f"{url}/last.ckpt")["averages"]["ema"] == before + 4
