import copy
import json
import os
import pickle
import random
import socket
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_kit import (
    CheckpointError,
    ConfigError,
    EMACallback,
    ExactResume,
    ExecutableMetadataCallback,
    LightningKitWarning,
    TrainableOnlyCheckpoint,
    __version__,
    load_executable,
    load_weights,
    read_metadata,
    use_weights,
)
from tests.averaging import training
from tests.helpers import Model, Steps, assert_identical, fit, loader, make_trainer, weights

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(2))


class Noisy(Model):
    """Draws from all three generators in each step, and in eval mode too."""

    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + random.random() + np.random.rand())


class CallsItsPart(Model):
    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.base(batch[0])), batch[1])


class CallsForward(Model):
    def loss(self, batch):
        return nn.functional.mse_loss(self.forward(x=batch[0]), batch[1])


def exporting(**arguments):
    return ExecutableMetadataCallback(export_path="out/model.pt2", **arguments)


def assert_exported(model, x=X):
    torch.testing.assert_close(load_executable("out/model.pt2")(x), model.eval()(x))


def save(model=None, *callbacks, **options):
    trainer = fit(model or Model(), ExecutableMetadataCallback(), *callbacks, **{"max_epochs": 1, **options})
    trainer.save_checkpoint("a.ckpt")
    return trainer


def edit_record(change):
    checkpoint = torch.load("a.ckpt", weights_only=True)
    change(checkpoint["lightning_kit"]["metadata"])
    torch.save(checkpoint, "a.ckpt")


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_a_checkpoint_says_what_it_was_made_with():
    pl.seed_everything(7)
    trainer = save(accumulate_grad_batches=2, gradient_clip_val=0.5)
    checkpoint = torch.load("a.ckpt", weights_only=True)
    record = checkpoint["lightning_kit"]["metadata"]
    assert json.loads(json.dumps(record)) == record
    assert checkpoint["optimizer_states"]
    assert (record["format"], record["purpose"], record["seed"]) == (1, "training", 7)
    assert record["model"] == "tests.helpers.Model"
    assert record["versions"]["torch"] == torch.__version__
    assert record["versions"]["lightning"] == pl.__version__
    assert record["versions"]["lightning_kit"] == __version__
    assert record["inputs"] == {"x": {"type": "tensor", "dtype": "float32", "shape": [8, 128], "position": 0}}
    expected = {
        "precision": "32-true",
        "world_size": 1,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
    }
    assert expected.items() <= record["options"].items()
    assert record["machine"]["host"] == socket.gethostname()
    assert not record["machine"].keys() & record["options"].keys()
    [optimizer] = record["optimizers"]
    assert (optimizer["type"], optimizer["groups"][0]["lr"]) == ("torch.optim.adam.Adam", 0.01)

    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert read_metadata("weights.ckpt")["purpose"] == "inference"


def test_the_record_holds_no_data():
    class Texts(Model):
        def forward(self, x, texts=None, author=None):
            return super().forward(x)

        def loss(self, batch):
            return self(batch[0], ["private words"], author="private name").sum()

    save(Texts())
    inputs = read_metadata("a.ckpt")["inputs"]
    assert [each["type"] for each in inputs.values()] == ["tensor", "list", "str"]
    assert b"private" not in Path("a.ckpt").read_bytes().replace(str(Path.cwd()).encode(), b"")


def test_inputs_come_from_the_example_or_else_the_first_call():
    model = Model()
    model.example_input_array = torch.zeros(1, 128)
    save(model)
    assert read_metadata("a.ckpt")["inputs"]["x"]["shape"] == [1, 128]
    save(CallsForward())
    assert read_metadata("a.ckpt")["inputs"]["x"]["keyword"]
    save(CallsItsPart())
    assert read_metadata("a.ckpt")["inputs"] is None


def test_the_module_can_be_copied_while_its_first_call_is_awaited():
    copies = []

    def take_copies(trainer, module, *_):
        copies.extend([copy.deepcopy(module), pickle.loads(pickle.dumps(module))])
        assert b"lightning_kit." not in pickle.dumps(module)

    model = Model()
    fit(model, ExecutableMetadataCallback(), LambdaCallback(on_train_batch_start=take_copies), max_steps=1)
    assert "forward" not in vars(model)
    for each in copies:
        assert_identical(each.eval()(X), Model().eval()(X))


def test_an_exception_in_the_first_batch_gives_forward_back():
    def fail(*_):
        raise RuntimeError("stop")

    model = Model()
    with pytest.raises(RuntimeError, match="stop"):
        fit(model, exporting(), LambdaCallback(on_before_backward=fail))
    assert "forward" not in vars(model)
    assert not Path("out/model.pt2").exists()


def test_a_mismatch_is_one_table_and_follows_the_policy():
    save(accumulate_grad_batches=2)
    edit_record(lambda record: record["versions"].update(torch="1.9.0"))
    table = rf"saved +current\n +torch +1.9.0 +{torch.__version__[:4]}.*\n +accumulate_grad_batches +2 +1\n"
    with pytest.warns(LightningKitWarning, match=table) as caught:
        fit(Model(), ExecutableMetadataCallback(), ckpt_path="a.ckpt")
    assert sum(each.category is LightningKitWarning for each in caught) == 1
    fit(Model(), ExecutableMetadataCallback(on_mismatch="ignore"), ckpt_path="a.ckpt")
    model = Model()
    with pytest.raises(CheckpointError, match=table):
        fit(model, ExecutableMetadataCallback(on_mismatch="error"), ckpt_path="a.ckpt")
    assert_identical(weights(model), weights(Model()))


def test_patch_releases_machines_and_a_longer_run_are_no_mismatch():
    def elsewhere(record):
        record["versions"]["torch"] = ".".join(torch.__version__.split(".")[:2]) + ".99+cu999"
        record["machine"].update(host="other", device_ids=[7], default_root_dir="/other")

    save(Model(), GradientAccumulationScheduler({0: 2}))
    edit_record(elsewhere)
    strict = ExecutableMetadataCallback(on_mismatch="error")
    trainer = fit(Model(), strict, GradientAccumulationScheduler({0: 2}), ckpt_path="a.ckpt", max_epochs=3)
    assert trainer.global_step == 6


def test_an_export_leaves_the_random_state_alone_though_eval_draws():
    class Drawing(Model):
        def train(self, mode=True):
            torch.rand(1)
            return super().train(mode)

    def state_after(*callbacks):
        torch.manual_seed(0)
        fit(Drawing(), *callbacks)
        return torch.get_rng_state()

    assert state_after(ExecutableMetadataCallback(export_path="model.pt2")).equal(state_after())


def test_evaluation_compares_precision_alone_and_keeps_the_random_state():
    save(accumulate_grad_batches=2)
    strict = ExecutableMetadataCallback(on_mismatch="error")
    torch.manual_seed(123)
    make_trainer(strict).test(Model(), loader(), ckpt_path="a.ckpt", verbose=False)
    assert torch.initial_seed() == 123
    with pytest.raises(CheckpointError, match=r"precision +32-true +bf16-mixed"):
        make_trainer(strict, precision="bf16-mixed").test(Model(), loader(), ckpt_path="a.ckpt")


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "Upgrade lightning_kit"), ({"versions": 3}, "damaged.*versions")]
)
def test_a_newer_or_damaged_record_is_refused(change, message):
    save()
    edit_record(lambda record: record.update(change))
    with pytest.raises(CheckpointError, match=message):
        fit(Model(), ExecutableMetadataCallback(), ckpt_path="a.ckpt")


def test_a_checkpoint_without_a_record_resumes():
    fit(Model(), max_epochs=1).save_checkpoint("a.ckpt")
    assert fit(Model(), ExecutableMetadataCallback(on_mismatch="error"), ckpt_path="a.ckpt").global_step == 8


@pytest.mark.parametrize("restore", [True, False])
def test_a_resume_goes_on_with_the_saved_random_state(restore):
    pl.seed_everything(7)
    save(Noisy())
    expected, drawn = draw(), []
    pl.seed_everything(7)
    probe = LambdaCallback(on_train_start=lambda *_: drawn.extend(draw()))
    fit(Noisy(), ExecutableMetadataCallback(restore_rng=restore), probe, ckpt_path="a.ckpt")
    assert [a == b for a, b in zip(drawn, expected, strict=True)] == [restore] * 3


@pytest.mark.parametrize(
    ("seeding", "is_new"),
    [(lambda: pl.seed_everything(8), True), (lambda: torch.manual_seed(8), True), (torch.seed, False)],
)
def test_the_saved_random_state_yields_to_a_seed_that_the_user_has_changed(seeding, is_new):
    """`torch.seed` draws one, as a process does that sets none."""

    def first_draw(*callbacks):
        os.environ.pop("PL_GLOBAL_SEED", None)
        seeding()
        drawn = []
        probe = LambdaCallback(on_train_start=lambda *_: drawn.append(torch.rand(())))
        fit(Noisy(), *callbacks, probe, ckpt_path="a.ckpt").save_checkpoint("b.ckpt")
        return drawn[0]

    pl.seed_everything(7)
    save(Noisy())
    saved = torch.rand(())
    expected = first_draw() if is_new else saved
    assert first_draw(ExecutableMetadataCallback()) == expected
    assert read_metadata("b.ckpt")["seed"] == (8 if is_new else 7)


def test_a_resumed_epoch_does_not_repeat_the_first_epochs_order():
    def first_batch(ckpt_path, max_epochs):
        pl.seed_everything(0)
        seen = []
        probe = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: seen.append(batch[0]))
        trainer = make_trainer(ExecutableMetadataCallback(), probe, max_epochs=max_epochs)
        data = DataLoader(loader().dataset, batch_size=8, shuffle=True, num_workers=1)
        trainer.fit(Model(), data, ckpt_path=ckpt_path)
        trainer.save_checkpoint("a.ckpt")
        return seen[0]

    assert not torch.equal(first_batch(None, 1), first_batch("a.ckpt", 2))


def test_exact_resume_stays_exact_in_either_order():
    whole = Noisy()
    fit(whole, ExactResume(seed=1))
    save(Noisy(), ExactResume(seed=1), max_epochs=2, max_steps=3)
    for order in (1, -1):
        resumed = Noisy()
        fit(resumed, *[ExecutableMetadataCallback(), ExactResume(seed=1)][::order], ckpt_path="a.ckpt")
        assert_identical(weights(resumed), weights(whole))


@pytest.mark.parametrize("tuned", [False, True])
def test_recording_and_exporting_leave_training_bit_identical(tuned):
    def run(*callbacks):
        pl.seed_everything(0)
        model, trainer = Noisy(), make_trainer(*callbacks)
        if tuned:
            Tuner(trainer).lr_find(model, loader(), num_training=4, update_attr=False)
            assert not Path("out/model.pt2").exists()
        trainer.fit(model, loader(), loader(1))
        assert all(module.training for module in model.modules())
        return weights(model), draw()

    assert_identical(run(), run(exporting()))


@pytest.mark.parametrize(("lightning", "order"), [(pl, 1), (lightning.pytorch, -1)])
def test_the_export_holds_the_average_in_either_order(lightning, order):
    model = type("Model", (Steps, lightning.LightningModule), {})()
    callback = pickle.loads(pickle.dumps(exporting()))
    fit(model, *[EMACallback(decay=0.9), callback][::order], lightning=lightning)
    assert_exported(model)
    assert_exported(model, X[:1])
    with use_weights(model, "training"):
        assert not torch.allclose(load_executable("out/model.pt2")(X), model(X))
    record = read_metadata("out/model.pt2")
    assert (record["purpose"], record["step"], record["machine"]) == ("inference", 8, {})
    assert record["inputs"]["x"]["shape"] == ["batch", 128]
    assert str(Path.cwd()).encode() not in Path("out/model.pt2").read_bytes()


def test_export_best_takes_the_best_checkpoint_and_leaves_the_module_alone():
    class WorseEachEpoch(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(self.current_epoch))

    model, twin, best = WorseEachEpoch(), WorseEachEpoch(), Model()
    tracker = ModelCheckpoint(monitor="val_loss")
    fit(model, exporting(export_best=True), EMACallback(decay=0.9), TrainableOnlyCheckpoint(), tracker)
    fit(twin)
    assert_identical(training(model), weights(twin))
    load_weights(best, tracker.best_model_path)
    assert_exported(best)
    assert read_metadata("out/model.pt2")["step"] == 4


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16), ("64-true", torch.float64)],
)
def test_a_part_is_exported_in_the_dtype_of_its_weights(precision, dtype):
    model = CallsItsPart()
    fit(model, exporting(export_module="head"), precision=precision, max_steps=2)
    assert_exported(model.head, torch.randn(5, 256, dtype=dtype))


@pytest.mark.parametrize("compiled", ["whole", "part"])
def test_a_compiled_model_is_exported(compiled):
    model = Model()
    if compiled == "part":
        model.head = torch.compile(model.head, backend="eager", fullgraph=True)
    trained = torch.compile(model, backend="eager", fullgraph=True) if compiled == "whole" else model
    make_trainer(exporting(), max_steps=2).fit(trained, loader())
    with torch.compiler.set_stance("force_eager"):
        assert_exported(model)


def test_logging_in_forward_stays_out_of_the_export():
    class Logs(Model):
        def forward(self, x):
            self.log("mean", x.mean(), batch_size=1)
            return super().forward(x)

    trainer = make_trainer(exporting(), max_steps=1)
    trainer.fit(Logs(), loader())
    assert_identical(trainer.callback_metrics["mean"], next(iter(loader()))[0].mean())


class Branches(Model):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CallsItsPart, r"example_input_array.*export_module.*'base', 'head'"),
        (Branches, "cannot trace.*Branches"),
    ],
)
def test_an_export_that_cannot_work_is_reported_after_the_first_batch(model, message):
    trainer = make_trainer(exporting())
    with pytest.raises(ConfigError, match=message):
        trainer.fit(model(), loader())
    assert trainer.global_step == 1


def test_a_failure_at_the_end_keeps_the_run_and_the_old_file():
    class BreaksLate(Model):
        def forward(self, x):
            return super().forward(x) + (random.random() if self.current_epoch == 2 else 0)

    Path("out").mkdir()
    Path("out/model.pt2").write_text("old")
    model, tracker = BreaksLate(), ModelCheckpoint()
    with pytest.raises(CheckpointError, match=r"Training is complete and saved in .*differs from") as caught:
        fit(model, exporting(), tracker)
    assert [path.read_text() for path in Path("out").iterdir()] == ["old"]
    [rescue] = Path().glob("export-failed-*.ckpt")
    assert rescue.name in str(caught.value)
    for path in (rescue, tracker.best_model_path):
        assert_identical(dict(torch.load(path)["state_dict"]), weights(model))


def test_a_dry_run_writes_nothing():
    fit(Model(), exporting(export_best=True), fast_dev_run=True)
    assert not list(Path("out").iterdir())


def test_the_path_is_fixed_when_it_is_given(monkeypatch):
    callback, home = exporting(), Path.cwd()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    fit(Model(), callback, max_steps=1)
    assert list(home.rglob("*.pt2")) == [home / "out/model.pt2"]


def test_a_path_that_cannot_be_written_is_refused_before_the_first_step():
    Path("out").write_text("a file, where the folder should be")
    trainer = make_trainer(exporting())
    with pytest.raises(ConfigError, match=r"model\.pt2 cannot be written"):
        trainer.fit(Model(), loader())
    assert trainer.global_step == 0


def test_one_callback_serves_several_modules():
    callback = exporting()
    fit(Model(), callback, max_steps=1)
    second = CallsForward(seed=1)
    fit(second, callback, max_steps=1)
    assert_exported(second)
    assert read_metadata("out/model.pt2")["model"].endswith("CallsForward")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on_mismatch": "raise"}, "'warn', 'error', 'ignore'"),
        ({"export_path": "model.pt"}, r"ends in \.pt2 or \.onnx"),
        ({"export_best": True}, "Set export_path"),
        ({"export_pth": "model.pt2"}, "Did you mean 'export_path'"),
        ({"export_module": "haed"}, "Did you mean 'head'"),
        ({"export_path": "model.pt2", "export_best": True}, r"Add ModelCheckpoint\(monitor"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(arguments, message):
    model = Model()
    with pytest.raises(ConfigError, match=message):
        fit(model, ExecutableMetadataCallback(**arguments))
    assert_identical(weights(model), weights(Model()))


def test_an_opaque_strategy_is_refused_only_for_export():
    trainer = make_trainer(strategy=pl.strategies.DDPStrategy())
    # The real one cannot be set up without a TPU, and it is known by its name.
    trainer.strategy.__class__ = type(
        "XLAStrategy", (pl.strategies.DDPStrategy,), {"__module__": pl.strategies.XLAStrategy.__module__}
    )
    trainer.strategy.connect(model := Model())
    ExecutableMetadataCallback().setup(trainer, model, "fit")
    with pytest.raises(ConfigError, match="XLAStrategy"):
        exporting().setup(trainer, model, "fit")


@pytest.mark.gpu
def test_a_resume_restores_the_cuda_generator():
    save(Noisy(), accelerator="cuda")
    expected, drawn = torch.rand(3, device="cuda"), []
    torch.manual_seed(99)
    probe = LambdaCallback(on_train_start=lambda *_: drawn.append(torch.rand(3, device="cuda")))
    fit(Noisy(), ExecutableMetadataCallback(), probe, ckpt_path="a.ckpt", accelerator="cuda")
    assert_identical(drawn, [expected])


@pytest.mark.gpu
def test_a_gpu_run_is_undisturbed_and_its_export_runs_on_both_devices():
    def run(*callbacks):
        pl.seed_everything(0)
        model = Model()
        model.head.insert(1, nn.Dropout(0.5))
        fit(model, *callbacks, accelerator="cuda", precision="bf16-mixed")
        return model

    model = run(EMACallback(decay=0.9), exporting())
    assert_identical(weights(model), weights(run()))
    with use_weights(model, "ema"):
        assert_exported(model)
        on_gpu = load_executable("out/model.pt2", device="cuda")(X)
        assert on_gpu.is_cuda
        torch.testing.assert_close(on_gpu.cpu(), model(X), rtol=1e-3, atol=1e-3)
