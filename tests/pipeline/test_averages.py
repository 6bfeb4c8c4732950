import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint, ModelPruning
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import nn

from lightning_kit import (
    CheckpointError,
    ConfigError,
    EMACallback,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    export_weights,
    load_weights,
)
from tests.averaging import Trajectory, assert_close, averaged, recursive, training
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights
from tests.versions import EMAWeightAveraging, resumes_after_its_batch

DECAY = 0.8


def both(model):
    return weights(model), averaged(model)


def saved_after_one_epoch(model, *callbacks, **options):
    fit(model, *callbacks, max_epochs=1, **options).save_checkpoint("one.ckpt")
    return model


@pytest.mark.parametrize("weights_only", [False, True])
def test_best_file_gives_the_weights_that_were_scored(weights_only):
    model, best = (
        Model(lr=0.3),
        ModelCheckpoint(".", monitor="val_loss", mode="max", save_weights_only=weights_only),
    )
    trainer = fit(model, EMACallback(DECAY), best, max_epochs=3)
    assert best.best_model_score != trainer.callback_metrics["val_loss"]
    scores = [
        trainer.test(ckpt_path="best", dataloaders=loader(1)),
        make_trainer().test(Model.load_from_checkpoint(best.best_model_path), loader(1)),
        *(
            make_trainer(callback).test(Model(), loader(1), ckpt_path=best.best_model_path)
            for callback in (EMACallback(), EMACallback(name="other"), TrainableOnlyCheckpoint())
        ),
    ]
    assert scores == [[{"test_loss": best.best_model_score.item()}]] * 5


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize(
    "hook",
    [
        pytest.param("on_train_batch_end", marks=resumes_after_its_batch),
        "on_validation_start",
        "on_validation_batch_end",
        "on_train_epoch_end",
    ],
)
def test_resuming_is_bit_exact_whenever_the_file_was_saved(hook, precision):
    def callbacks():
        return EMACallback(DECAY, start_step=1), EMACallback(0.5, name="b", every_n_steps=3, evaluate=False)

    def save(trainer, *_):
        if trainer.global_step == 4:
            trainer.save_checkpoint("saved.ckpt")

    whole, resumed, saver = Model(), Model(), LambdaCallback(**{hook: save})
    # Before ours, the saver sees a step that the average has not yet taken in.
    fit(whole, saver, *callbacks(), precision=precision)
    fit(resumed, *callbacks(), ckpt_path="saved.ckpt", precision=precision)
    assert_identical((*both(resumed), averaged(resumed, "b")), (*both(whole), averaged(whole, "b")))


def test_no_tensor_is_stored_twice_and_weights_only_files_hold_one_set():
    model = Model()
    model.base.requires_grad_(True)
    trainer = fit(model, EMACallback(DECAY))
    trainer.save_checkpoint("full.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    sets = torch.load("full.ckpt")["lightning_kit"]["averages"]["weights"]
    assert all(isinstance(entry, str) for entry in sets["ema"].values())
    assert_identical(sets["training"]["base.weight"], training(model)["base.weight"])
    assert torch.load("weights.ckpt")["lightning_kit"]["averages"]["weights"] == {}
    with pytest.raises(ConfigError, match="weights-only"):
        load_weights(Model(), "weights.ckpt", weights="training")


def test_checkpoint_without_an_average_starts_one():
    saved_after_one_epoch(Model())
    ema = EMACallback(DECAY, start_step=5)
    with pytest.warns(LightningKitWarning, match="no average called 'ema'"):
        fit(Model(), ema, ckpt_path="one.ckpt")
    assert ema.num_updates == 3


def test_lightning_warns_of_a_resume_without_the_kit():
    saved_after_one_epoch(Model(), EMACallback(DECAY))
    with pytest.warns(UserWarning, match="EMACallback"):
        fit(Model(), ckpt_path="one.ckpt")


def test_lightnings_own_average_is_taken_over():
    saver = ModelCheckpoint(".", "one")
    fit(Model(), EMAWeightAveraging(decay=DECAY), saver, max_epochs=1)
    resumed, whole, trajectory = Model(), Model(), Trajectory()
    fit(resumed, EMACallback(DECAY, warmup="none"), ckpt_path="one.ckpt")
    fit(whole, trajectory)
    assert_identical(training(resumed), weights(whole))
    expected = recursive(trajectory.states[1:], "head.3.weight", lambda n: DECAY)
    assert_close(averaged(resumed)["head.3.weight"], expected)


def edited(checkpoint, edit):
    checkpoint["state_dict"] = dict(edit(key, value) for key, value in checkpoint["state_dict"].items())


class Renaming(Model):
    def on_save_checkpoint(self, checkpoint):
        edited(checkpoint, lambda key, value: (f"net.{key}", value))

    def on_load_checkpoint(self, checkpoint):
        edited(checkpoint, lambda key, value: (key.removeprefix("net."), value.clone()))


class Transposing(Model):
    def on_save_checkpoint(self, checkpoint):
        edited(checkpoint, lambda key, value: (key, value.t().contiguous()))

    on_load_checkpoint = on_save_checkpoint


class Refilling(Model):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["base.weight"]

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["base.weight"] = self.base.weight


class Halving(Renaming):
    def on_save_checkpoint(self, checkpoint):
        edited(checkpoint, lambda key, value: (f"net.{key}", value.half() if "head.0" in key else value))


class Cloning(Model):
    def state_dict(self, *args, **kwargs):
        return {key: value.clone() for key, value in super().state_dict(*args, **kwargs).items()}


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("build", [Renaming, Transposing, Refilling, Cloning])
def test_the_modules_own_hooks_keep_working(build, small):
    def callbacks():
        return [EMACallback(DECAY), *([TrainableOnlyCheckpoint()] if small else [])]

    first, resumed, whole, loaded = saved_after_one_epoch(build(), *callbacks()), build(), Model(), build()
    fit(resumed, *callbacks(), ckpt_path="one.ckpt")
    fit(whole, EMACallback(DECAY))
    assert_identical(both(resumed), both(whole))
    load_weights(loaded, "one.ckpt")
    assert_identical(weights(loaded), averaged(first))


def test_load_hook_that_renames_a_layer_reaches_every_copy():
    class Newer(Model):
        def __init__(self):
            super().__init__()
            self.top = self.head
            del self.head

        def forward(self, x):
            return self.top(self.base(x))

        def on_load_checkpoint(self, checkpoint):
            edited(checkpoint, lambda key, value: (key.replace("head.", "top."), value))

    saved_after_one_epoch(Model(), EMACallback(DECAY))
    resumed, whole = Newer(), Model()
    fit(resumed, EMACallback(DECAY), ckpt_path="one.ckpt")
    fit(whole, EMACallback(DECAY))
    for actual, expected in zip(both(resumed), both(whole), strict=True):
        assert_identical(list(actual.values()), list(expected.values()))


def test_load_hook_that_drops_a_layer_drops_every_copy():
    class NewHead(Model):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.3.weight"] = self.head[3].weight

    first, loaded = saved_after_one_epoch(Model(), EMACallback(DECAY)), NewHead(seed=1)
    own = {"head.3.weight": weights(loaded)["head.3.weight"]}
    make_trainer(EMACallback()).test(loaded, loader(1), ckpt_path="one.ckpt")
    assert_identical(both(loaded), ({**weights(first), **own}, {**averaged(first), **own}))


@pytest.mark.parametrize("how", ["hook", "in place", "state-dict hook"])
def test_migration_that_cannot_reach_every_copy_is_refused_with_a_remedy_that_works(how):
    def double(state):
        value = state["head.3.weight"]
        state["head.3.weight"] = value.mul_(2) if how == "in place" else value * 2

    def migrating():
        model = Model()
        if how == "state-dict hook":
            model.register_load_state_dict_pre_hook(lambda _, state, *__: double(state))
        else:
            model.on_load_checkpoint = lambda checkpoint: double(checkpoint["state_dict"])
        return model

    first = saved_after_one_epoch(Model(), EMACallback(DECAY))
    with pytest.raises(CheckpointError, match=r"hooks changed head\.3\.weight.*export_weights"):
        fit(migrating(), EMACallback(DECAY), ckpt_path="one.ckpt")
    with pytest.warns(LightningKitWarning, match="hooks changed"):
        make_trainer(EMACallback()).test(scored := migrating(), loader(1), ckpt_path="one.ckpt")
    assert_identical(averaged(scored)["head.3.weight"], 2 * averaged(first)["head.3.weight"])

    export_weights("one.ckpt", "plain.ckpt", weights="training", format="lightning")
    with pytest.warns(LightningKitWarning, match="a new one starts"):
        fit(resumed := migrating(), EMACallback(DECAY), ckpt_path="plain.ckpt", max_epochs=1)
    assert_identical(resumed.head[3].weight, 2 * training(first)["head.3.weight"])


class ReadsItself(Model):
    """As hooks that call self.state_dict(), named_parameters() or get_peft_model_state_dict do."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.state_dict()


@pytest.mark.parametrize("weights_only", [False, True])
def test_save_hook_that_reads_the_module_stores_the_scored_weights(weights_only):
    fit(model := ReadsItself(), EMACallback(DECAY)).save_checkpoint("one.ckpt", weights_only=weights_only)
    load_weights(loaded := ReadsItself(), "one.ckpt", weights="ema")
    assert_identical(weights(loaded), averaged(model))


def test_save_hook_that_reads_the_module_resumes_the_average():
    fit(ReadsItself(), EMACallback(DECAY), max_epochs=1).save_checkpoint("one.ckpt")
    fit(resumed := ReadsItself(), EMACallback(DECAY), ckpt_path="one.ckpt")
    fit(whole := ReadsItself(), EMACallback(DECAY))
    assert_identical(averaged(resumed), averaged(whole))


def test_lightnings_pruning_callback_stores_the_scored_weights():
    model, saver = Model(), ModelCheckpoint(".")
    fit(model, ModelPruning("l1_unstructured", [(model.head[0], "weight")]), EMACallback(DECAY), saver)
    saved = torch.load(saver.best_model_path)["state_dict"]
    assert_identical(dict(saved), averaged(model))


@pytest.mark.filterwarnings("ignore::lightning_kit.errors.LightningKitWarning")
@pytest.mark.parametrize("hook", ["on_train_end", "on_test_start"])
def test_weights_loaded_inside_a_hook_are_the_ones_scored(hook):
    best = ModelCheckpoint(".", monitor="val_loss", mode="max")
    restore_best = LambdaCallback(**{hook: lambda _, module: load_weights(module, best.best_model_path)})
    trainer = fit(model := Model(lr=0.3), EMACallback(DECAY), restore_best, best, max_epochs=3)
    assert trainer.test(model, loader(1)) == [{"test_loss": best.best_model_score.item()}]


@pytest.mark.parametrize("then", ["save", "test"])
def test_statistics_recomputed_for_the_applied_average_are_kept(then):
    trainer = fit(model := Model(), EMACallback(DECAY, apply_on_fit_end=True))
    torch.optim.swa_utils.update_bn(loader(), model)
    recomputed = weights(model)
    if then == "save":
        trainer.save_checkpoint("one.ckpt")
        assert_identical(dict(torch.load("one.ckpt")["state_dict"]), recomputed)
    else:
        trainer.test(model, loader(1))
        assert_identical(weights(model), recomputed)


def test_best_file_scores_the_same_after_an_unevaluated_average_was_applied():
    best = ModelCheckpoint(".", monitor="val_loss")
    trainer = fit(Model(), EMACallback(DECAY, evaluate=False, apply_on_fit_end=True), best)
    scores = trainer.test(ckpt_path="best", dataloaders=loader(1))
    assert scores == [{"test_loss": best.best_model_score.item()}]


def test_applied_average_saved_by_another_trainer_keeps_the_training_weights():
    fit(model := Model(), EMACallback(DECAY, apply_on_fit_end=True))
    trainer = make_trainer(TrainableOnlyCheckpoint())
    trainer.test(model, loader(1))
    trainer.save_checkpoint("one.ckpt")
    load_weights(loaded := Model(), "one.ckpt", weights="training")
    assert_identical(weights(loaded), averaged(model, "training"))


@pytest.mark.filterwarnings("ignore::lightning_kit.errors.LightningKitWarning")
def test_layer_removed_from_the_applied_average_still_saves():
    trainer = fit(model := Model(), EMACallback(DECAY, apply_on_fit_end=True))
    model.head[3] = nn.Identity()  # PEFT's merge_and_unload does the like.
    trainer.save_checkpoint("one.ckpt")
    assert_identical(dict(torch.load("one.ckpt")["state_dict"]), weights(model))


def test_hooks_that_rename_and_halve_lose_no_precision_on_resume():
    first, resumed = saved_after_one_epoch(Halving(), EMACallback(DECAY)), Halving()
    fit(resumed, EMACallback(DECAY), ckpt_path="one.ckpt", max_epochs=1)
    assert_identical(both(resumed), both(first))


def test_trainers_that_share_a_strategy_object_each_save_their_own_average():
    strategy = SingleDeviceStrategy()
    for fold in range(2):
        trainer = fit(model := Model(fold), EMACallback(DECAY), strategy=strategy, accelerator="auto")
        trainer.save_checkpoint("fold.ckpt")
        assert_identical(dict(torch.load("fold.ckpt")["state_dict"]), averaged(model))
