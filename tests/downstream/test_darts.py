"""darts copies and pickles its callbacks, builds the Trainers, and loads through an allow-list."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl

import lightning_kit as kit
from tests.downstream import jobs
from tests.helpers import assert_identical, weights

darts = pytest.importorskip("darts")
serialization = pytest.importorskip("darts.utils.serialization")
Model = pytest.importorskip("darts.models").NBEATSModel
SERIES = darts.TimeSeries.from_values(np.sin(np.arange(60, dtype="float32")))

# darts logs nothing by default, and its safe loader refuses a logger.
pytestmark = pytest.mark.filterwarnings("ignore:The Trainer has no logger")


def build(*callbacks, **options):
    sizes = {"num_stacks": 1, "num_layers": 1, "layer_widths": 8, "batch_size": 16, "dropout": 0.1}
    trainer = {"callbacks": list(callbacks), **jobs.QUIET}
    return Model(8, 4, random_state=0, pl_trainer_kwargs=trainer, work_dir="runs", **sizes, **options)


def fit(*callbacks, epochs=2, **options):
    return build(*callbacks, **options).fit(SERIES, val_series=SERIES, epochs=epochs)


def predict(model):
    return model.predict(4, SERIES).values()


def allowing(callbacks):
    return serialization.safe_globals([type(each) for each in callbacks])


def test_training_is_undisturbed_and_the_average_predicts_before_and_after_a_save():
    stock, ours = fit(recorder := jobs.Recorder()), fit(*(callbacks := jobs.callbacks()))
    jobs.assert_trained_alike(ours.model, recorder)
    training = predict(stock)
    jobs.give_average(stock.model, recorder)
    jobs.assert_averaged(predict(ours), average=predict(stock), training=training)

    ours.save("clean.pt", clean=True)
    assert np.array_equal(predict(Model.load("clean.pt", pl_trainer_kwargs=jobs.QUIET)), predict(ours))
    ours.save("whole.pt")
    with allowing(callbacks):
        assert np.array_equal(predict(Model.load("whole.pt")), predict(ours))


def test_the_safe_loader_takes_our_callbacks_only_when_the_user_allows_them():
    fit(*jobs.callbacks()).save("whole.pt")
    assert not serialization.get_safe_globals()
    with pytest.raises(RuntimeError, match=r"lightning_kit.*EMACallback.*not allow-listed"):
        Model.load("whole.pt")


def test_watching_logs_to_its_tensorboard():
    watched = fit(kit.WatchCallback(log_freq=2), log_tensorboard=True)
    assert any(b"grad" in each.read_bytes() for each in Path(watched.work_dir).rglob("events.*"))


def test_a_resume_from_its_checkpoint_equals_an_uninterrupted_run():
    callbacks = [kit.ExactResume(0), *jobs.callbacks()]
    whole = fit(*callbacks, epochs=3)
    fit(*callbacks, save_checkpoints=True, model_name="stopped")
    with allowing(callbacks):
        resumed = Model.load_from_checkpoint("stopped", "runs", best=False)
    resumed.fit(SERIES, val_series=SERIES, epochs=3)
    for name in ("ema", "training"):
        with kit.use_weights(resumed.model, name), kit.use_weights(whole.model, name):
            assert_identical(weights(resumed.model), weights(whole.model))


def test_load_best_gives_the_average_of_the_best_epoch():
    ours = build(*jobs.callbacks(), save_checkpoints=True)
    ours.fit(SERIES, val_series=SERIES, epochs=2, load_best=True)
    assert "epoch=1" in ours.trainer.checkpoint_callback.best_model_path
    assert np.array_equal(predict(ours), predict(fit(kit.EMACallback())))


def test_a_trainer_that_is_given_only_to_fit_leaves_the_average_to_predict():
    def given(*callbacks):
        trainer = pl.Trainer(max_epochs=2, callbacks=list(callbacks), logger=False, **jobs.QUIET)
        return predict(build().fit(SERIES, val_series=SERIES, trainer=trainer))

    assert not np.array_equal(given(kit.EMACallback()), given())
    assert np.array_equal(given(*jobs.callbacks()), predict(fit(kit.EMACallback())))


def test_the_docs_sample():
    sample = jobs.follow("darts")
    for name in ("clean", "whole"):
        assert sample[name].predict(4, sample["series"]) == sample["model"].predict(4)
