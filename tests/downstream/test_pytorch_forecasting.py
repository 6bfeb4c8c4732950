"""In pytorch-forecasting the user builds the Trainer for `fit`, and `predict` builds another."""

import pytest

import lightning_kit as kit
from tests.downstream import jobs
from tests.helpers import assert_identical, weights

lightning = pytest.importorskip("lightning.pytorch")
Model = pytest.importorskip("pytorch_forecasting").TemporalFusionTransformer

from tests.projects.test_forecasting import sales  # noqa: E402  It needs the libraries above.


def fit(*callbacks, epochs=2, ckpt_path=None):
    lightning.seed_everything(0)
    data = sales()
    model = Model.from_dataset(data, hidden_size=4, learning_rate=0.01)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=list(callbacks), **jobs.QUIET)
    loaders = data.to_dataloader(True, batch_size=16), data.to_dataloader(False)
    trainer.fit(model, *loaders, ckpt_path=ckpt_path, weights_only=False)
    return model, trainer.checkpoint_callback.best_model_path


def predict(model):
    return model.predict(sales(), trainer_kwargs=dict(jobs.QUIET))


def test_training_is_undisturbed_and_the_average_predicts_before_and_after_a_save():
    (stock, _), (ours, path) = fit(recorder := jobs.Recorder()), fit(*jobs.callbacks())
    jobs.assert_trained_alike(ours, recorder)
    training = predict(stock)
    jobs.give_average(stock, recorder)
    jobs.assert_averaged(predict(ours), average=predict(stock), training=training)
    assert_identical(predict(Model.load_from_checkpoint(path)), predict(ours))


def test_a_resume_equals_an_uninterrupted_run():
    def run(**options):
        return fit(kit.ExactResume(0), *jobs.callbacks(), **options)

    (whole, _), (resumed, _) = run(), run(ckpt_path=run(epochs=1)[1])
    for name in ("ema", "training"):
        with kit.use_weights(resumed, name), kit.use_weights(whole, name):
            assert_identical(weights(resumed), weights(whole))


def test_the_docs_sample():
    sample = jobs.follow("pytorch-forecasting")
    assert_identical(sample["loaded"].predict(sample["data"]), sample["model"].predict(sample["data"]))
