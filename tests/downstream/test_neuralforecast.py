"""neuralforecast copies models with their callbacks, builds the Trainers, and saves bare state dicts."""

import numpy as np
import pytest

import lightning_kit as kit
from tests.downstream import jobs

neuralforecast = pytest.importorskip("neuralforecast")
SERIES = pytest.importorskip("neuralforecast.utils").AirPassengersDF
models = pytest.importorskip("neuralforecast.models")


def build(*callbacks):
    options = {"max_steps": 6, "val_check_steps": 3, "mlp_units": [[8, 8]] * 3, "dropout_prob_theta": 0.1}
    model = models.NHITS(h=4, input_size=8, callbacks=list(callbacks), **options, **jobs.QUIET)
    return neuralforecast.NeuralForecast([model], freq="ME")


def fit(*callbacks):
    forecaster = build(*callbacks)
    forecaster.fit(SERIES, val_size=4)
    return forecaster


def predict(forecaster):
    return np.array(forecaster.predict()["NHITS"])


def reloaded(forecaster):
    forecaster.save("saved", overwrite=True)
    return neuralforecast.NeuralForecast.load("saved")


def test_training_is_undisturbed_and_the_average_predicts_before_and_after_a_save():
    stock, ours = fit(recorder := jobs.Recorder()), fit(*jobs.callbacks())
    jobs.assert_trained_alike(ours.models[0], recorder)
    training = predict(stock)
    jobs.give_average(stock.models[0], recorder)
    jobs.assert_averaged(predict(ours), average=predict(stock), training=training)
    assert np.array_equal(predict(reloaded(ours)), predict(ours))


def test_a_second_fit_goes_on_from_the_training_weights():
    stock, ours = fit(recorder := jobs.Recorder()), fit(*jobs.callbacks())
    for each in (stock, ours):
        predict(each)
        each.fit(SERIES, val_size=4)
    jobs.assert_trained_alike(ours.models[0], recorder)


def test_the_training_weights_are_saved_only_when_asked_for():
    ours = fit(kit.EMACallback(apply_on_fit_end=False))
    assert np.array_equal(predict(reloaded(ours)), predict(fit()))
    assert not np.array_equal(predict(ours), predict(fit()))


def test_a_cross_validation_scores_the_average_either_way():
    def scores(*callbacks):
        return build(*callbacks).cross_validation(SERIES, n_windows=3, refit=True)["NHITS"]

    default = scores(*jobs.callbacks())
    assert default.equals(scores(kit.EMACallback(apply_on_fit_end=False)))
    assert not default.equals(scores())


def test_exact_resume_joins_the_others():
    stock = fit(kit.ExactResume(0), recorder := jobs.Recorder())
    ours = fit(kit.ExactResume(0), *jobs.callbacks())
    jobs.assert_trained_alike(ours.models[0], recorder)
    assert np.array_equal(predict(reloaded(ours)), predict(ours))
    assert not np.array_equal(predict(stock), predict(ours))


def test_the_docs_sample():
    sample = jobs.follow("neuralforecast")
    ran = sample["forecaster"].models[0].trainer_kwargs["callbacks"][0]
    assert (sample["ema"].num_updates, ran.num_updates) == (0, 5)
    assert np.array_equal(predict(sample["loaded"]), predict(sample["forecaster"]))
