"""select_weights on sweeps. The oracle is each run's own module, loaded and validated by Lightning alone."""

import re
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_kit import ConfigError, LightningKitWarning, PostHocEMACallback, load_from_checkpoint
from lightning_kit.cli import main
from lightning_kit.runs.listing import Listing
from tests.helpers import Model, fit, loader, make_trainer
from tests.selection.test_select import held_out, select

pytestmark = pytest.mark.filterwarnings("error::lightning_kit.LightningKitWarning")


class Unrecorded(Model):
    def __init__(self, act="ReLU", lr=0.01, width=8):
        super().__init__(lr=lr)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layer = getattr(nn, act)() if isinstance(act, str) else act()
            self.head = nn.Sequential(nn.Linear(256, width), layer, nn.Linear(width, 2))

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": self.loss(batch), "val_gain": -self.loss(batch), "saturated": 1.0})


class Swept(Unrecorded):
    def __init__(self, act="ReLU", lr=0.01, width=8):
        super().__init__(act, lr, width)
        self.save_hyperparameters()


def sweep(monitor="val_loss", mode="min", **runs):
    for name, model in runs.items():
        fit(model, ModelCheckpoint(f"sweep/{name}", "best", monitor=monitor, mode=mode))


def own_score(model, name, data, monitor="val_loss"):
    model.load_state_dict(torch.load(f"sweep/{name}/best.ckpt", weights_only=False)["state_dict"])
    return make_trainer().validate(model, data, verbose=False)[0][monitor]


def runs_in(rows):
    return {name for row in rows for member in row.candidate.members for name in member.path.split("/")[1:2]}


@pytest.mark.parametrize(
    ("kind", "acts", "monitor", "data"),
    [
        (Swept, ("ReLU", "Tanh"), "val_loss", loader(1)),
        (Swept, ("ReLU", "Tanh"), "val_loss", held_out()),
        (Swept, ("ReLU", "Tanh"), None, held_out()),
        (Swept, ("ReLU", "LeakyReLU"), "saturated", held_out()),
        (Swept, (nn.ReLU, nn.Tanh), "val_loss", loader(1)),
        (Unrecorded, ("ReLU", "Tanh"), "val_loss", loader(1)),
    ],
    ids=["same data", "other data", "no stored score", "equal scores", "pickled", "no hyperparameters"],
)
def test_a_run_with_another_activation_is_neither_ranked_nor_mixed_in(kind, acts, monitor, data):
    ours, theirs = acts
    sweep(monitor, a=kind(theirs), b=kind(ours, 0.001), c=kind(ours, 0.003))
    monitor = monitor or "val_loss"
    trainer = make_trainer()
    with pytest.warns(LightningKitWarning, match=r"sweep/a/best\.ckpt.*call again with a module built"):
        rows = select("sweep", model := kind(ours), trainer, monitor=monitor, dataloaders=data, max_trials=20)
    assert runs_in(rows) == {"b", "c"}
    scores = {row.name: row.score for row in rows}
    for name in "bc":
        assert scores[f"{name}/best.ckpt (training)"] == own_score(kind(ours), name, data, monitor)
    assert "mean of the best 2" in scores
    assert trainer.lightning_module is model
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.parametrize(("act", "is_tried"), [("ReLU", True), ("Tanh", False)])
def test_snapshots_take_part_only_if_their_run_does(act, is_tried, recwarn):
    sweep(a=Swept())
    snapshots = PostHocEMACallback(snapshot_every_n_steps=2)
    fit(Swept(act, 0.003), snapshots, ModelCheckpoint("sweep/b", "best"))
    rows = select("sweep", Swept(), max_trials=12)
    assert any("sigma_rel" in row.name for row in rows) == is_tried
    assert any("another act" in str(each.message) for each in recwarn) != is_tried


class GivenALayer(Unrecorded):
    def __init__(self, base, lr):
        super().__init__(lr=lr)
        self.save_hyperparameters(ignore="base")
        self.base = base


class Configured(Unrecorded):
    def __init__(self, config):
        super().__init__(lr=config["lr"])
        self.save_hyperparameters(config)


class Seeded(Unrecorded):
    def __init__(self, lr, seed, batch_size):
        super().__init__(lr=lr)
        self.save_hyperparameters()
        pl.seed_everything(seed)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(held_out().dataset, self.hparams.batch_size)


@pytest.mark.parametrize(
    "build",
    [
        lambda lr: Swept(lr=lr),
        lambda lr: Swept(nn.Tanh, lr),
        lambda lr: Unrecorded(lr=lr),
        lambda lr: GivenALayer(Model().base, lr),
        lambda lr: Configured({"lr": lr}),
        lambda lr: Seeded(lr, int(lr * 1000), int(lr * 1000)),
    ],
    ids=["plain", "pickled", "no hyperparameters", "an ignored argument", "a config", "its own loader"],
)
def test_runs_that_differ_only_in_their_training_all_take_part_on_other_data(build, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    sweep(a=build(0.002), b=build(0.008))
    model = build(0.004)
    before = torch.get_rng_state()
    rows = select("sweep", model, dataloaders=None if isinstance(model, Seeded) else held_out())
    assert torch.equal(torch.get_rng_state(), before)
    scores = {row.name: row.score for row in rows}
    for name in "ab":
        assert scores[f"{name}/best.ckpt (training)"] == pytest.approx(own_score(model, name, held_out()))


def test_an_import_path_from_a_file_is_not_called_and_its_stored_score_decides():
    built = []

    class Instantiating(Unrecorded):
        def __init__(self, optimizer):
            super().__init__(lr=0.01 if optimizer["_target_"] == "ours" else 0.001)
            self.save_hyperparameters()
            built.append(optimizer["_target_"])

    sweep(a=Instantiating({"_target_": "ours"}), b=Instantiating({"_target_": "theirs"}))
    built.clear()
    build = partial(Instantiating, {"_target_": "ours"})
    assert runs_in(select("sweep", build(), dataloaders=loader(1))) == {"a", "b"}
    with pytest.warns(LightningKitWarning, match="nothing shows that this module computes the same"):
        assert runs_in(select("sweep", build())) == {"a"}
    assert built == ["ours", "ours"]


@pytest.mark.parametrize("other", [{"width": 32}, {"act": "Tanh"}])
def test_the_warning_says_that_the_best_file_was_left_out_and_its_remedy_works(other):
    sweep(a=Swept(lr=1e-6), b=Swept(lr=0.003, **other))
    best = own_score(Swept(**other), "b", loader(1))
    with pytest.warns(LightningKitWarning) as caught:
        select("sweep", Swept(lr=1e-6), dataloaders=loader(1))
    (message,) = (str(each.message) for each in caught if each.category is LightningKitWarning)
    assert f"sweep/b/best.ckpt has the best stored val_loss, {best:.6g}, and is left out" in message
    assert next(iter(other)) in message
    assert "strict_loading" not in message
    path = re.search(r"kit\.load_from_checkpoint\(Swept, '(.*)'\)", message)[1]
    with pytest.warns(LightningKitWarning) as caught:
        assert select("sweep", load_from_checkpoint(Swept, path), dataloaders=loader(1))[0].score == best
    assert not [each for each in caught if "best stored" in str(each.message)]


def test_the_result_has_the_winners_hyperparameters():
    sweep(a=Swept(lr=1e-6), b=Swept(lr=0.003))
    rows = select("sweep", Swept(lr=0.5), dataloaders=loader(1), out="best.ckpt")
    assert rows[0].name == "b/best.ckpt (training)"
    assert Swept.load_from_checkpoint("best.ckpt").hparams == {"act": "ReLU", "lr": 0.003, "width": 8}


def test_the_mode_is_the_stored_one_and_its_opposite_is_refused():
    sweep("val_gain", "max", a=Swept(lr=1e-6), b=Swept(lr=0.003))
    options = {"monitor": "val_gain", "dataloaders": loader(1)}
    assert select("sweep", Swept(), **options)[0].score == own_score(Swept(), "b", loader(1), "val_gain")
    with pytest.raises(ConfigError, match="mode='min' would pick the worst weights"):
        select("sweep", Swept(), mode="min", **options)
    assert select("sweep", Swept(), dataloaders=loader(1))[0].name == "b/best.ckpt (training)"
    assert Listing("sweep").best_first("val_gain")[0].path == "sweep/b/best.ckpt"
    result = CliRunner().invoke(main, ["average", "sweep", "--best", "1", "--out", "mean.ckpt"])
    assert "sweep/b/best.ckpt" in result.output


def test_a_file_that_was_not_ranked_gives_the_mode_too():
    for name, lr in (("a", 1e-6), ("b", 0.003)):
        saver = ModelCheckpoint("elsewhere", monitor="val_gain", mode="max", save_top_k=0)
        fit(Swept(lr=lr), saver).save_checkpoint(f"sweep/{name}/best.ckpt")
    rows = select("sweep", Swept(), monitor="val_gain", dataloaders=loader(1))
    assert rows[0].name == "b/best.ckpt (training)"


def test_files_that_disagree_on_the_mode_need_it_to_be_given():
    sweep("val_gain", "max", a=Swept(lr=1e-6))
    sweep("val_gain", "min", b=Swept(lr=0.003))
    options = {"monitor": "val_gain", "dataloaders": loader(1)}
    with pytest.raises(ConfigError, match="Say which is better"):
        select("sweep", Swept(), **options)
    assert select("sweep", Swept(), mode="max", **options)[0].name == "b/best.ckpt (training)"
    with pytest.warns(LightningKitWarning, match="need not be the best"):
        Listing("sweep").best_first()
    result = CliRunner().invoke(main, ["average", "sweep", "--best", "1", "--out", "mean.ckpt"])
    assert "ranked in several ways" in result.output
