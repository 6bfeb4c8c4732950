"""Layers that act on train() and eval(). The oracle is the same tensors in a layer that does not."""

from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

import lightning_kit as kit
from lightning_kit.trainer.modes import unmerged
from tests.averaging import assert_close, debiased, training
from tests.helpers import assert_identical, make_trainer, weights
from tests.zoo import (
    MODE_LAYERS,
    PROBE,
    Adapted,
    DrawsNoise,
    FoldsIntoItsAdapter,
    MergesInPlace,
    Task,
    batches,
)

every_layer = pytest.mark.parametrize("layer", MODE_LAYERS)


def average(**options):
    return kit.EMACallback(0.8, warmup="debias", **options)


def trained(layer, *callbacks, **options):
    """Returns the module, its Trainer, and the outputs that each set of weights should give."""
    torch.manual_seed(0)
    task, states = Task(layer), [None]
    base = task.net.weight.detach().double().clone()
    record = LambdaCallback(on_train_batch_end=lambda *_: states.append(weights(task)))
    trainer = make_trainer(record, *callbacks, num_sanity_val_steps=1, **options)
    trainer.fit(task, batches(), batches(1))
    deltas = {"ema": debiased(states, "net.delta", 0.8), "training": states[-1]["net.delta"].double()}
    assert not torch.allclose(*deltas.values(), atol=1e-3)
    return task, trainer, {name: PROBE.double() @ (base + delta) for name, delta in deltas.items()}


def assert_output(actual, expected):
    torch.testing.assert_close(actual.detach().double(), expected, rtol=0, atol=1e-5)


@every_layer
def test_evaluation_scores_the_average_and_training_is_undisturbed(layer):
    saver = ModelCheckpoint("run", every_n_train_steps=3)
    task, trainer, outputs = trained(layer, average(), kit.TrainableOnlyCheckpoint(), saver)
    assert_output(task.scored, outputs["ema"])
    assert_identical(training(task), weights(trained(layer)[0]))
    for name in ("training", "ema", "training"):
        with kit.use_weights(task, name):
            trainer.test(task.train(), batches(1))
        assert_output(task.scored, outputs[name])


@every_layer
@pytest.mark.parametrize("eval_inside", [False, True])
def test_use_weights_in_either_order_with_eval(layer, eval_inside):
    task, _, outputs = trained(layer, average(apply_on_fit_end=False))
    task.train()
    if not eval_inside:
        assert_output(task.eval()(PROBE), outputs["training"])
    before = weights(task)
    with kit.use_weights(task, "ema"):
        assert_output(task.eval()(PROBE), outputs["ema"])
        with kit.use_weights(task, "training"):
            assert_output(task(PROBE), outputs["training"])
        assert_output(task(PROBE), outputs["ema"])
    assert_output(task(PROBE), outputs["training"])
    if not eval_inside:
        assert_identical(weights(task), before)


@every_layer
def test_files_from_within_a_validation_are_right_in_any_module(layer):
    saver = ModelCheckpoint("run", "best", monitor="val_loss", mode="min")
    exporter = kit.ExecutableMetadataCallback(export_path="model.pt2")
    task, trainer, outputs = trained(layer, average(), kit.TrainableOnlyCheckpoint(), saver, exporter)
    assert kit.read_metadata("run/best.ckpt")["step"] == 8
    assert_output(kit.load_executable("model.pt2")(PROBE), outputs["ema"])
    for name in outputs:
        for target in (Task(layer), Task(layer).eval(), Task(layer, seed=1).eval()):
            target(PROBE)
            kit.load_weights(target, "run/best.ckpt", weights=name)
            assert_output(target.eval()(PROBE), outputs[name])
    trainer.test(task, batches(1), ckpt_path="best")
    assert_output(task.scored, outputs["ema"])

    kit.save_model_checkpoint(task.eval(), "model.pt")
    kit.load_weights(fresh := Task(layer, seed=1), "model.pt")
    assert_output(fresh.eval()(PROBE), outputs["ema"])
    trainer.callbacks[1].copy_to(other := Task(layer, seed=1).eval())
    assert_output(other(PROBE), outputs["ema"])


@every_layer
def test_the_average_that_is_left_in_the_module_and_the_best_that_is_exported(layer):
    exporter = kit.ExecutableMetadataCallback(export_path="model.pt2", export_best=True)
    saver = ModelCheckpoint("run", monitor="val_loss")
    task, _, outputs = trained(layer, average(), exporter, saver)
    assert_output(kit.load_executable("model.pt2")(PROBE), outputs["ema"])
    assert_output(task.eval()(PROBE), outputs["ema"])
    with kit.use_weights(task, "training"):
        assert_output(task(PROBE), outputs["training"])


@every_layer
@pytest.mark.parametrize("export_best", [False, True])
def test_the_export_alone_merges_once_after_a_run_and_after_its_rerun(layer, export_best):
    def callbacks():
        exporter = kit.ExecutableMetadataCallback(export_path="model.pt2", export_best=export_best)
        back_to_training = LambdaCallback(on_train_end=lambda _, task: task.train())
        return exporter, back_to_training, ModelCheckpoint("run", "best", monitor="val_loss")

    _, _, outputs = trained(layer, *callbacks())
    assert_output(kit.load_executable("model.pt2")(PROBE), outputs["training"])
    make_trainer(*callbacks()).fit(Task(layer), batches(), batches(1), ckpt_path="run/best.ckpt")
    assert_output(kit.load_executable("model.pt2")(PROBE), outputs["training"])


@every_layer
def test_a_resume_from_within_a_validation_is_exact(layer):
    def fit(ckpt_path=None):
        saver = ModelCheckpoint(
            "run", "{epoch}", monitor="val_loss", save_top_k=-1, save_on_train_epoch_end=False
        )
        trainer = make_trainer(average(), kit.TrainableOnlyCheckpoint(), kit.ExactResume(0), saver)
        trainer.fit(task := Task(layer), batches(), batches(1), ckpt_path=ckpt_path)
        return weights(task), task.scored

    uninterrupted = fit()
    assert_identical(fit("run/epoch=0.ckpt"), uninterrupted)


def test_a_file_that_lightning_alone_saved_merged_loads_as_lightning_would():
    task, trainer, outputs = trained(MergesInPlace)
    trainer.save_checkpoint("merged.ckpt")
    kit.load_weights(target := Task(MergesInPlace).eval(), "merged.ckpt")
    assert_identical(weights(target), weights(task))
    assert_output(target(PROBE), outputs["training"])


@every_layer
def test_in_a_plain_loop(layer):
    net, plain = layer(), Adapted()
    ema = kit.EMA(net, 0.5, warmup="none")
    start = net.delta.detach().clone()
    net.delta.data += 1
    ema.update()
    plain.load_state_dict({"weight": net.weight, "delta": start + 0.5})
    before = weights(net.eval())
    with ema.applied():
        torch.testing.assert_close(net(PROBE), plain(PROBE), rtol=0, atol=1e-4)
    assert_identical(weights(net), before)
    assert_close(ema.shadow["delta"], start + 0.5)


def test_a_layer_that_cannot_change_its_mode_is_averaged_and_saved():
    class Fixed(nn.Linear):
        def train(self, mode=True):
            raise NotImplementedError

    class NeverValidates(Task):
        def on_train_epoch_start(self):
            pass

    trainer, task = make_trainer(average()), NeverValidates(lambda: Fixed(128, 128))
    trainer.fit(task, batches())
    trainer.save_checkpoint("one.ckpt")
    with kit.use_weights(task, "ema"):
        assert_identical(dict(torch.load("one.ckpt")["state_dict"]), weights(task))


def test_a_save_holds_the_noise_that_the_module_has():
    task, trainer, _ = trained(DrawsNoise, average())
    noise = task.net.noise.clone()
    trainer.save_checkpoint("one.ckpt")
    kit.save_model_checkpoint(task, "one.pt")
    saved = torch.load("one.ckpt")["state_dict"]["net.noise"], torch.load("one.pt")["model"]["net.noise"]
    assert_identical([*saved, task.net.noise], [noise] * 3)


def test_sections_alone_store_the_weights_as_lightning_does():
    task, trainer, _ = trained(MergesInPlace, kit.HparamLogger({}))
    trainer.save_checkpoint("one.ckpt")
    assert task.net.merged
    assert_identical(dict(torch.load("one.ckpt")["state_dict"]), weights(task))


def test_a_module_that_is_built_merged_is_told_which_loaders_to_use():
    with pytest.warns(kit.LightningKitWarning, match="built in eval mode") as caught:
        trained(lambda: MergesInPlace().eval(), average(), ModelCheckpoint("run"))
    assert sum(each.category is kit.LightningKitWarning for each in caught) == 1


def test_a_change_to_a_parameter_that_eval_rewrites_still_drops_the_average():
    task, _, _ = trained(FoldsIntoItsAdapter, average())
    task.net.delta.data *= 1.001
    with pytest.warns(kit.LightningKitWarning, match="dropped"), kit.use_weights(task, "ema"):
        pass


@pytest.mark.parametrize("name", ["ema", "training"])
@pytest.mark.parametrize("training", [True, False])
def test_an_ordinary_checkpoint_exported_from_merging_layers_loads_in_either_mode(name, training):
    _, trainer, outputs = trained(MergesInPlace, average())
    trainer.save_checkpoint("one.ckpt")
    kit.export_weights("one.ckpt", "ordinary.ckpt", weights=name, format="lightning")
    task = Task(MergesInPlace).train(training)
    kit.load_weights(task, "ordinary.ckpt")
    assert_output(task.eval()(PROBE), outputs[name])


@every_layer
def test_a_test_and_another_fit_leave_the_training_weights_as_without_the_kit(layer):
    def run(*callbacks):
        task, trainer, _ = trained(layer, *callbacks)
        trainer.test(task, batches(1))
        make_trainer(*callbacks).fit(task, batches(), batches(1))
        return training(task)

    assert_identical(run(average()), run())


def test_frozen_weights_that_are_loaded_beside_a_merged_average_stay():
    task, _, _ = trained(MergesInPlace, average())
    task.net.weight.data.fill_(1)
    assert training(task)["net.weight"].eq(1).all()


def test_what_train_draws_on_the_device_is_put_back():
    """A generator stands in for the device, which a parameter only claims."""
    generator = torch.Generator()
    accelerator = mock.Mock()
    accelerator.get_rng_state.side_effect = lambda _: generator.get_state()
    accelerator.set_rng_state.side_effect = lambda state, _: generator.set_state(state)
    drawn = []

    class OnDevice(nn.Module):
        def parameters(self):
            return [mock.Mock(is_cpu=False, is_meta=False, device=torch.device("cuda:1"))]

        def train(self, mode=True):
            drawn.append(torch.rand(1, generator=generator))
            return super().train(mode)

    model = OnDevice().eval()
    before = generator.get_state()
    with mock.patch("torch.get_device_module", return_value=accelerator), unmerged(model):
        pass
    assert len(drawn) > 1
    assert generator.get_state().equal(before)
    accelerator.set_rng_state.assert_called_with(mock.ANY, torch.device("cuda:1"))
