"""A run whose weights go to NaN or inf keeps its last good checkpoint, and says so."""

import json
import math
import os
import shutil
import time
import warnings
from pathlib import Path

import lightning
import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch import nn

import lightning_kit as kit
from lightning_kit.cli import main
from lightning_kit.io.storage import absolute
from lightning_kit.pipeline.run import last_finite
from tests.fixtures.make import CONFIG, Fixture, train
from tests.helpers import ROOT, Model, Steps, assert_identical, fit, loader, make_trainer, weights
from tests.versions import resumes_after_its_batch

GOOD = "run/last-finite.ckpt"


class Corrupted(Steps):
    """The batches of these steps have a NaN, which spreads to the weights. An epoch has four steps."""

    def __init__(self, *bad_steps, seed=0):
        super().__init__(seed)
        self.bad_steps = bad_steps

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss((x * math.nan if self.global_step + 1 in self.bad_steps else x, y))


class Spoiled(Corrupted, pl.LightningModule):
    pass


class After(pl.Callback):
    """Calls `actions[step]` with the module, once that step is taken."""

    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_end(self, trainer, module, *_):
        with torch.no_grad():
            self.actions.get(trainer.global_step, id)(module)


def saver(folder="run", **options):
    defaults = {"save_last": True, "save_top_k": 0, "every_n_train_steps": 2, "enable_version_counter": False}
    return ModelCheckpoint(folder, **{**defaults, **options})


def section():
    return kit.HparamLogger({"a": 1})


def run(model, *callbacks, **options):
    """Return the Trainer, and the kit's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kit.LightningKitWarning)
        trainer = fit(model, *callbacks, **options)
    return trainer, [str(each.message) for each in caught if each.category is kit.LightningKitWarning]


def assert_holds_step(path, step, seed=0):
    """The file has the training weights that Lightning alone has after so many healthy steps."""
    fit(healthy := Model(seed), max_steps=step)
    kit.load_weights(loaded := Model(seed=9), path, weights="training")
    assert_identical(weights(loaded), weights(healthy))
    assert kit.read_metadata(path)["nonfinite"] is None


def mark(path="run/last.ckpt"):
    return kit.read_metadata(path)["nonfinite"]


def command(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_last": "link", "save_top_k": 1},
        {"save_last": False, "save_top_k": 1},
        {"save_last": False, "save_top_k": 1, "filename": "fixed"},
        {"save_last": False, "save_top_k": 1, "filename": "{step}/model"},
        {"save_weights_only": True},
        {"monitor": "step", "mode": "max", "save_top_k": 2},
        {"monitor": "val_loss", "save_top_k": 2, "every_n_train_steps": None},
    ],
    ids=str,
)
def test_the_last_good_file_survives_with_its_base(options):
    trainer, said = run(Spoiled(5), kit.TrainableOnlyCheckpoint(), saver(**options))
    (warning,) = said
    assert "head.0.weight" in warning
    assert absolute(GOOD) in warning
    assert f"step {8 if options.get('monitor') == 'val_loss' else 6} " in warning
    assert last_finite(trainer) == absolute(GOOD)
    shutil.move("run", "moved")
    assert_holds_step("moved/last-finite.ckpt", 4)
    assert [path.name for path in Path("moved").rglob("last-*")] == ["last-finite.ckpt"]


@pytest.mark.parametrize("callback", [kit.EMACallback, kit.ExecutableMetadataCallback, kit.ExactResume])
def test_any_callback_with_a_section_keeps_it(callback):
    _, said = run(Spoiled(5), callback(), saver())
    assert len(said) == 1
    assert (mark()["step"], mark()["last_finite"], mark()["last_finite_step"]) == (6, "last-finite.ckpt", 4)
    assert_holds_step(GOOD, 4)


def test_a_healthy_run_copies_nothing():
    trainer = fit(Model(), kit.EMACallback(), saver())
    assert os.listdir("run") == ["last.ckpt"]
    assert last_finite(trainer) == absolute("run/last.ckpt")
    os.remove("run/last.ckpt")
    assert last_finite(trainer) is None


class Explodes(pl.LightningModule):
    """Its learning rate is too high from the third step on."""

    def __init__(self, depth, lr):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.lr = nn.Sequential(*(nn.Linear(128, 128) for _ in range(depth))), lr

    def training_step(self, batch):
        self.optimizers().param_groups[0]["lr"] = self.lr if self.global_step >= 2 else 0.01
        return self.loss(batch)

    def loss(self, batch):
        return (self.net(batch[0]) - batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.parametrize("options", [{}, {"save_last": False, "save_top_k": 1}], ids=str)
@pytest.mark.parametrize(("depth", "lr"), [(1, 200), (4, 30), (4, 1e12)], ids=["slowly", "fast", "at once"])
@pytest.mark.parametrize("resumes", [False, True])
def test_the_file_is_from_before_the_weights_exploded(depth, lr, options, resumes):
    def train(**more):
        callbacks = kit.EMACallback(), saver(every_n_train_steps=1, **options)
        return run(Explodes(depth, lr), *callbacks, limit_val_batches=0, max_epochs=-1, **more)

    if resumes:
        train(max_steps=2)
    path = next(Path("run").iterdir()) if resumes else None
    _, (warning,) = train(max_steps=80 if depth == 1 else 12, ckpt_path=path)
    assert absolute(GOOD) in warning
    assert [each.name for each in Path("run").glob("last-*")] == ["last-finite.ckpt"]
    for which in ("training", "ema"):
        kit.load_weights(model := Explodes(depth, lr), GOOD, weights=which)
        assert all(model.loss(batch).isfinite() for batch in loader())


def test_weights_that_grow_once_and_train_on_are_good_again():
    grow = After({3: lambda module: module.head[3].bias.fill_(100)})
    run(Spoiled(161), section(), grow, saver(every_n_train_steps=2), max_epochs=41, limit_val_batches=0)
    assert mark()["last_finite_step"] == 160
    assert sorted(os.listdir("run")) == ["last-finite-v1.ckpt", "last-finite.ckpt", "last.ckpt"]
    assert_holds_step("run/last-finite-v1.ckpt", 2)


class Stalls(Spoiled):
    """From the fifth step on it learns nothing, so that huge weights stay finite."""

    def training_step(self, batch, batch_idx):
        return (
            super().training_step(batch, batch_idx) if self.global_step < 4 else self.head[3].bias.sum() * 0
        )


@pytest.mark.parametrize(("size", "stop", "end"), [(1e30, None, 120), (1e30, 8, 120), (1e3, 8, 12)])
def test_weights_that_stay_exploded_displace_no_good_file(size, stop, end):
    def train(**options):
        actions = {5: lambda m: m.head[3].bias.fill_(size), end: lambda m: m.head[3].bias.fill_(math.nan)}
        callbacks = section(), After(actions), saver(every_n_train_steps=4)
        return run(Stalls(), *callbacks, max_epochs=-1, limit_val_batches=0, **options)

    if stop:
        train(max_steps=stop)
    _, (warning,) = train(max_steps=end, ckpt_path="run/last.ckpt" if stop else None)
    assert absolute(GOOD) in warning
    assert sorted(os.listdir("run")) == ["last-finite.ckpt", "last.ckpt"]
    assert_holds_step(GOOD, 4)


class InPlace(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.save(checkpoint, path)


class Late(AsyncCheckpointIO):
    """Each write begins long after the save has returned."""

    def save_checkpoint(self, *args, **kwargs):
        getattr(self, "_ensure_setup", tuple)()
        self._executor.submit(time.sleep, 0.2)
        super().save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("plugin", [InPlace, Late])
def test_plugins_that_write_in_place_or_later(plugin):
    run(Spoiled(5), section(), saver(), plugins=[plugin()], max_steps=6)
    assert_holds_step(GOOD, 4)


def test_each_folder_keeps_its_own_and_a_weights_only_file_displaces_no_full_one():
    savers = [
        saver(every_n_train_steps=4),
        saver(save_last=False, save_top_k=1, save_weights_only=True),
        saver("other", every_n_train_steps=3),
    ]
    _, said = run(Spoiled(7), section(), *savers, max_epochs=3)
    assert len(said) == 1
    assert "optimizer_states" in torch.load(GOOD)
    for path, step in ((GOOD, 4), ("run/last-finite-weights.ckpt", 6), ("other/last-finite.ckpt", 6)):
        assert_holds_step(path, step)


def test_a_save_on_an_exception():
    failing = After({5: lambda _: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        run(Spoiled(5), section(), failing, saver(save_on_exception=True))
    assert mark()["step"] == 5
    assert_holds_step(GOOD, 4)


@pytest.mark.parametrize("options", [{}, {"save_last": "link", "save_top_k": 1}], ids=str)
def test_a_resumed_run_keeps_the_file_of_the_earlier_process(options):
    fit(Model(), section(), saver(**options), max_epochs=1)
    run(Spoiled(5), section(), saver(**options), ckpt_path="last")
    assert_holds_step(GOOD, 4)


def test_a_good_file_in_another_folder_is_named_and_not_copied():
    fit(Model(), section(), saver("first"), max_epochs=1)
    trainer, (warning,) = run(Spoiled(5), section(), saver(), ckpt_path="first/last.ckpt")
    assert last_finite(trainer) == absolute("first/last.ckpt")
    assert absolute("first/last.ckpt") in warning
    assert (os.listdir("run"), mark()["last_finite"]) == (["last.ckpt"], "../first/last.ckpt")


def test_a_run_that_fails_before_its_first_save():
    trainer, (warning,) = run(Spoiled(1), section(), saver())
    assert "No finite checkpoint is known. Start the run again with DivergenceGuard" in warning
    assert (last_finite(trainer), os.listdir("run"), mark()["step"]) == (None, ["last.ckpt"], 2)


def test_a_run_that_has_the_guard_is_not_told_to_add_it():
    spoiler = After({1: lambda module: module.head[0].weight.fill_(math.nan)})
    _, messages = run(Model(), section(), kit.DivergenceGuard(), spoiler, saver(), max_epochs=1)
    (warning,) = (each for each in messages if "no longer finite" in each)
    assert "No finite checkpoint is known. Start the run again, and save more often." in warning


def test_it_keeps_the_file_of_another_run_that_it_would_overwrite():
    fit(Model(seed=1), saver(), max_epochs=1)
    trainer, _ = run(Spoiled(1), section(), saver())
    assert last_finite(trainer) is None
    assert_holds_step(GOOD, 4, seed=1)


def test_the_copy_of_another_run_makes_way_and_each_marked_file_finds_its_own():
    for seed in (0, 1):
        run(Spoiled(5, seed=seed), section(), saver(enable_version_counter=True))
    assert_holds_step(GOOD, 4, seed=1)
    assert_holds_step("run/last-finite-v1.ckpt", 4, seed=0)
    for marked, good in (("last.ckpt", "last-finite-v1.ckpt"), ("last-v1.ckpt", "last-finite.ckpt")):
        with pytest.raises(kit.CheckpointError, match=rf"Resume from \S*run/{good},.*restores the old"):
            run(Model(), section(), ckpt_path=f"run/{marked}")


def test_a_model_that_recovers_and_fails_again():
    def fill(value):
        return lambda module: module.spare.fill_(value)

    model = Model()
    model.spare = nn.Parameter(torch.zeros(2))
    changes = After({4: fill(math.inf), 5: fill(0), 8: fill(math.nan)})
    _, said = run(model, section(), changes, saver())
    assert ["step 4 " in said[0], "step 8 " in said[1], len(said)] == [True, True, 2]
    assert (kit.read_metadata(GOOD)["step"], sorted(os.listdir("run"))) == (
        6,
        ["last-finite.ckpt", "last.ckpt"],
    )


def test_a_good_file_that_cannot_be_copied_is_neither_replaced_nor_removed(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", full_disk)
    _, said = run(Spoiled(5), kit.TrainableOnlyCheckpoint(), saver(save_top_k=1))
    assert any("No space left" in each for each in said)
    assert_holds_step("run/last.ckpt", 4)
    assert_holds_step("run/epoch=0-step=4.ckpt", 4)


def test_an_earlier_process_file_that_cannot_be_copied_outlasts_every_exploded_save(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    fit(Model(seed=1), saver())
    monkeypatch.setattr(shutil, "copyfileobj", full_disk)
    explode = After({5: lambda module: module.head[3].bias.fill_(1e30)})
    savers = (
        saver("first", every_n_train_steps=4),
        saver(every_n_train_steps=6, save_on_train_epoch_end=False),
    )
    run(Stalls(), section(), explode, *savers, max_epochs=3, limit_val_batches=0)
    assert_holds_step("run/last.ckpt", 8, seed=1)


@resumes_after_its_batch
def test_last_is_the_marked_file_and_its_resume_names_the_good_one():
    run(Spoiled(5), section(), saver())
    os.utime(GOOD, (2e9, 2e9))  # As after a copy of the folder.
    with pytest.raises(kit.CheckpointError, match=rf"last.ckpt is marked.* by step 6 .*{absolute(GOOD)},"):
        run(Model(), section(), saver(), ckpt_path="last", max_epochs=3)
    assert sorted(os.listdir("run")) == ["last-finite.ckpt", "last.ckpt"]

    os.remove("run/last.ckpt")
    assert fit(Model(), section(), saver("run", save_last=False), ckpt_path="last").ckpt_path is None

    fit(resumed := Model(seed=1), section(), saver(), ckpt_path=GOOD)
    fit(whole := Model())
    assert_identical(weights(resumed), weights(whole))
    assert mark() is None


def test_the_other_namespace():
    class Other(Corrupted, lightning.LightningModule):
        pass

    def saving():
        return lightning.pytorch.callbacks.ModelCheckpoint("run", save_last=True, save_top_k=1)

    run(Other(5), section(), saving(), lightning=lightning.pytorch)
    os.utime(GOOD, (2e9, 2e9))
    with pytest.raises(kit.CheckpointError, match=r"last\.ckpt is marked"):
        run(Other(), section(), saving(), lightning=lightning.pytorch, ckpt_path="last")


def test_a_bad_file_of_lightning_alone_is_never_taken_for_a_good_one():
    fit(Spoiled(3), saver(), max_epochs=1)
    assert command("verify", "run/last.ckpt").exit_code == 4
    with pytest.raises(kit.CheckpointError, match="allow_nonfinite"):
        kit.export_weights("run/last.ckpt", "out.safetensors")
    trainer, said = run(Model(), section(), saver(), ckpt_path="last")
    assert "has NaN in head.0.weight" in said[0]
    assert (last_finite(trainer), os.listdir("run")) == (None, ["last.ckpt"])


def test_a_mask_that_is_filled_after_the_sanity_check_is_a_constant():
    class Masked(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.zeros(2))

        def on_train_start(self):
            self.mask.fill_(-math.inf)

    trainer = fit(Masked(), section(), saver(), num_sanity_val_steps=1, max_steps=2)
    assert last_finite(trainer) == absolute("run/last.ckpt")


class CountsBatches(kit.CheckpointSection):
    """A user's hook need not call the base class's."""

    section = "batches"
    count = 0

    def on_train_batch_start(self, *_):
        self.count += 1

    def describe(self, trainer, checkpoint):
        return {"count": self.count}


@pytest.mark.parametrize("callback", [section, kit.EMACallback, CountsBatches])
def test_an_infinity_right_after_a_resume_in_mid_epoch_is_no_constant(callback):
    fit(Model(), callback(), saver(), max_steps=2)
    spoil = After({3: lambda module: module.head[1].running_var.fill_(math.inf)})
    run(Model(), spoil, callback(), saver(), ckpt_path="last", max_steps=4)
    assert mark()["tensors"]["training"] == ["head.1.running_var"]
    assert_holds_step(GOOD, 2)


def test_another_fit_takes_no_failure_for_a_constant():
    model = Model()
    model.register_buffer("scale", torch.ones(1))
    run(model, section(), After({3: lambda module: module.scale.fill_(math.inf)}), saver(), max_epochs=1)
    run(model, section(), saver("again"), max_epochs=1)
    assert mark("again/last.ckpt")["tensors"] == {"training": ["scale"]}


class Masked(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
        self.register_buffer("unset", torch.tensor(math.nan))
        self.register_buffer("cache", torch.zeros(0))
        self.register_buffer("huge", torch.full((9,), 3e38))
        self.table = nn.Parameter(torch.full((200, 200), math.inf), requires_grad=False)
        self.transitions = nn.Parameter(torch.tensor([0.0, -math.inf, 1.0]))
        self.observer = torch.ao.quantization.MinMaxObserver()

    def loss(self, batch):
        self.cache = torch.full((self.global_step + 1,), -math.inf)
        if self.global_step == 2:
            self.observer(batch[0])
        if self.global_step == 5:
            self.observer.reset_min_max_vals()
        return super().loss(batch) + self.transitions.logsumexp(0)


@pytest.mark.parametrize("callback", [kit.TrainableOnlyCheckpoint, kit.EMACallback])
def test_constants_and_observers_are_no_alarm(callback):
    exporter = kit.ExecutableMetadataCallback(export_path="model.pt2")
    extra = [exporter] if callback is kit.TrainableOnlyCheckpoint else []
    fit(Masked(), callback(), *extra, kit.PostHocEMACallback(snapshot_every_n_steps=4), saver())
    assert mark() is None
    assert os.path.exists("model.pt2") == bool(extra)
    kit.export_weights("run/last.ckpt", "plain.ckpt", format="lightning")
    assert [command("verify", path).exit_code for path in ("run/last.ckpt", "plain.ckpt")] == [0, 0]


def test_an_observer_may_be_reset_after_a_resume():
    fit(Masked(), section(), saver(), max_epochs=1)
    (model := Masked()).cache = torch.zeros(4)
    fit(model, section(), saver(), ckpt_path="last")
    assert model.observer.min_val == math.inf
    assert mark() is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mask", math.nan),
        ("mask", math.inf),
        ("table", math.nan),
        ("head.1.running_var", math.inf),
        ("head.3.bias", -math.inf),
        ("observer.max_val", math.inf),
    ],
)
def test_one_tensor_that_was_finite_is_named(key, value):
    spoil = After({4: lambda module: module.state_dict()[key].view(-1)[:1].fill_(value)})
    run(Masked(), kit.TrainableOnlyCheckpoint(), spoil, saver(), max_epochs=1)
    assert mark()["tensors"] == {"training": [key]}


def test_an_average_can_be_bad_while_the_training_weights_are_not():
    def fill(value):
        return lambda module: module.head[3].bias.fill_(value)

    class Repair(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.head[3].bias.data.nan_to_num_()

    run(Model(), After({3: fill(math.nan)}), Repair(), kit.EMACallback(0.5), saver(), max_epochs=1)
    assert mark()["tensors"] == {"ema": ["head.3.bias"]}
    kit.export_weights("run/last.ckpt", "training.safetensors", weights="training")
    kit.export_weights("run/last.ckpt", "base.safetensors", submodule="base")
    with pytest.raises(kit.CheckpointError, match=r"head\.3\.bias \(weights: ema\)"):
        kit.export_weights("run/last.ckpt", "head.safetensors", submodule="head")


def test_the_training_weights_can_be_bad_while_the_evaluated_average_is_not():
    spoil = After({4: lambda module: module.head[3].bias.fill_(math.nan)})
    run(Model(), kit.EMACallback(0.5), spoil, saver(), max_epochs=1)
    assert mark()["tensors"] == {"training": ["head.3.bias"]}
    kit.export_weights("run/last.ckpt", "ema.safetensors")
    assert all(each.isfinite().all() for each in safetensors.torch.load_file("ema.safetensors").values())


def test_the_commands():
    run(Spoiled(5), kit.EMACallback(), kit.TrainableOnlyCheckpoint(), saver())
    shown = command("inspect", "run/last.ckpt").output
    assert shown.startswith("nonfinite:\n  step: 6\n")
    assert "last_finite: last-finite.ckpt" in shown
    assert "nonfinite" not in command("inspect", GOOD).output
    verdict, as_json = command("verify", "run/last.ckpt"), command("verify", "run/last.ckpt", "--json")
    assert (verdict.exit_code, as_json.exit_code, command("verify", GOOD).exit_code) == (4, 4, 0)
    assert "whole" not in verdict.output
    assert "last-finite.ckpt" in verdict.output
    assert json.loads(as_json.output)["nonfinite"] == mark()

    for format in ("safetensors", "lightning"):
        refused = command("export", "run/last.ckpt", format, "--format", format)
        assert refused.exit_code == 1
        assert "--allow-nonfinite" in refused.output
        assert not os.path.exists(format)
        assert (
            command("export", "run/last.ckpt", format, "--format", format, "--allow-nonfinite").exit_code == 0
        )
    assert list(mark("lightning")["tensors"]) == ["ema"]


def test_the_export_at_the_end_raises_and_loses_neither_the_run_nor_an_earlier_executable():
    Path("model.pt2").write_text("earlier")
    message = r"model\.pt2 was not written: The model has NaN or inf in head\.0\.weight"
    with pytest.raises(kit.CheckpointError, match=message):
        run(Spoiled(1), kit.ExecutableMetadataCallback(export_path="model.pt2"), max_epochs=1)
    assert Path("model.pt2").read_text() == "earlier"
    [rescue] = Path().glob("export-failed-*.ckpt")
    assert mark(rescue)["step"] == 4


def test_the_best_weights_of_a_failed_run_are_still_exported():
    exporter = kit.ExecutableMetadataCallback(export_path="model.pt2", export_best=True)
    run(Spoiled(5), exporter, ModelCheckpoint("run", monitor="val_loss"))
    fit(healthy := Model(), max_epochs=1)
    x = next(iter(loader()))[0]
    torch.testing.assert_close(kit.load_executable("model.pt2")(x), healthy.eval()(x))


def test_snapshots_from_before_the_failure_give_the_averages_of_a_run_that_ended_there():
    _, (warning,) = run(Spoiled(5), kit.PostHocEMACallback(snapshot_every_n_steps=2, dirpath="failed"))
    assert "No more snapshots" in warning
    fit(Model(), kit.PostHocEMACallback(snapshot_every_n_steps=2, dirpath="ended"), max_epochs=1)
    assert_identical(kit.reconstruct_ema("failed", 0.1), kit.reconstruct_ema("ended", 0.1))


def test_a_save_before_training_takes_the_constants_as_they_are():
    trainer = make_trainer(section())
    trainer.validate(Masked(), loader(1))
    trainer.save_checkpoint("untrained.ckpt")
    assert mark("untrained.ckpt") is None


def test_released_files_keep_their_mark_and_their_constants():
    shutil.copytree(ROOT / "tests/fixtures/nonfinite1", "run")
    assert mark()["tensors"] == {"training": ["head.bias"]}
    assert [command("verify", path).exit_code for path in ("run/last.ckpt", GOOD)] == [4, 0]
    torch.manual_seed(0)
    (model := Fixture(CONFIG)).register_buffer("unset", torch.tensor(0.0))
    with pytest.raises(kit.CheckpointError, match=f"{GOOD},"):
        train(model, kit.TrainableOnlyCheckpoint(), ckpt_path="run/last.ckpt")
