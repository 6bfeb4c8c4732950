"""select_weights. The oracle is a new module with weights put together by hand, under Lightning alone."""

import math
import re
import shutil
import zipfile
from operator import attrgetter
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from click.testing import CliRunner
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MinMetric

from lightning_kit import (
    ConfigError,
    EMACallback,
    LightningKitWarning,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    export_weights,
    load_from_checkpoint,
    load_weights,
    read_metadata,
    reconstruct_ema,
    select_weights,
)
from lightning_kit.cli import main
from lightning_kit.selection.search import _next_width
from tests.averaging import averaged, training
from tests.helpers import Model, assert_identical, fit, loader, make_trainer, weights

LAST = "epoch=5.ckpt (training)"


def held_out():
    x = torch.randn(32, 128, generator=torch.Generator().manual_seed(2))
    return DataLoader(TensorDataset(x, x[:, :2].sin()), 16)


def train(folder, model=None, *others, max_epochs=6, **options):
    model = model or Model()
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    callbacks = EMACallback(0.8), TrainableOnlyCheckpoint(), saver, *others
    return model, fit(model, *callbacks, max_epochs=max_epochs, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder, Model(), PostHocEMACallback(snapshot_every_n_steps=2))
    return folder


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def select(folder, model=None, trainer=None, **options):
    options = {"monitor": "val_loss", "dataloaders": held_out(), "max_trials": 6, **options}
    return select_weights(trainer or make_trainer(), model or Model(), folder, **options)


def loaded(path, which=None, kind=Model):
    load_weights(model := kind(), path, weights=which)
    return model


def score(model):
    return make_trainer().validate(model, held_out(), verbose=False)[0]["val_loss"]


def mean_of(labels):
    states = [loaded(*re.fullmatch(r"(.*) \((.*)\)", f"run/{each}").groups()).state_dict() for each in labels]
    model = Model()
    model.load_state_dict({key: torch.stack([s[key].double() for s in states]).mean(0) for key in states[0]})
    return model


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_every_row_has_the_score_of_the_weights_that_it_names(run, capsys):
    before = contents(run)
    rows = select(run, model := Model(), max_trials=60)
    assert contents(run) == before
    scores = {row.name: row.score for row in rows}
    assert list(scores.values()) == sorted(scores.values())
    assert score(model) == rows[0].score <= scores[LAST]
    assert [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()] == [
        "Weights",
        *scores,
    ]

    sets = [f"epoch={n}.ckpt ({each})" for n in range(6) for each in ("ema", "training", "posthoc-0.05")]
    for name in sets:
        assert scores[name] == score(mean_of([name]))

    widths = [
        match for name in scores if (match := re.fullmatch(r"posthoc \(sigma_rel=(.*), step (.*)\)", name))
    ]
    assert len(widths) > 2
    for match in widths:
        oracle = Model()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lightning_kit.ema.snapshots._LARGEST_PROFILE_ERROR", math.inf)
            oracle.load_state_dict(
                reconstruct_ema(run / "posthoc", float(match[1]), step=int(match[2])), False
            )
        assert scores[match.string] == pytest.approx(score(oracle), rel=1e-6)

    best = sorted([name for name in sets if "ema" in name] + [LAST], key=scores.get)
    best = list({name.split()[0]: name for name in reversed(best)}.values())
    best.sort(key=scores.get)
    assert scores["mean of the best 5"] == pytest.approx(score(mean_of(best[:5])), rel=1e-6)
    which = best[0].split()[1]
    last = [f"epoch={n}.ckpt {which}" for n in (3, 4, 5)]
    assert pytest.approx(score(mean_of(last)), rel=1e-6) in list(scores.values())

    soup = best[:1]
    for member in best[1:]:
        larger = score(mean_of([*soup, member]))
        assert pytest.approx(larger, rel=1e-6) in list(scores.values())
        if larger < score(mean_of(soup)):
            soup.append(member)


@pytest.mark.parametrize("max_trials", [1, 2, 7])
def test_the_validations_stay_within_the_limit_and_the_last_training_weights_are_among_them(run, max_trials):
    calls = []
    trainer = make_trainer(LambdaCallback(on_validation_end=lambda *_: calls.append(None)))
    rows = select(run, trainer=trainer, max_trials=max_trials, mode="max")
    assert len(rows) == len(calls) == max_trials
    assert LAST in [row.name for row in rows]
    assert rows[0].score == max(row.score for row in rows)


def test_a_module_that_is_further_on_than_its_files_is_a_candidate():
    saver = ModelCheckpoint("run", "early", every_n_epochs=2)
    trainer = fit(model := Model(), EMACallback(0.8), TrainableOnlyCheckpoint(), saver, max_epochs=3)
    expected = {"the module (ema)": Model(), "the module (training)": Model()}
    for oracle, state in zip(expected.values(), (averaged(model), training(model)), strict=True):
        oracle.load_state_dict(state)
    rows = select("run", model, trainer, dataloaders=loader(), out="best.ckpt")
    for name, oracle in expected.items():
        assert {row.name: row.score for row in rows}[name] == make_trainer().validate(oracle, loader())[0][
            "val_loss"
        ]
    assert rows[0].name in expected
    assert_identical(weights(loaded("best.ckpt")), weights(expected[rows[0].name]))


def test_the_fits_own_trainer_evaluates_the_winner_and_writes_nothing_meanwhile():
    class Direct(Model):
        def on_validation_epoch_end(self):
            self.logger.experiment.log_metrics({"direct": 1})
            self.logger.save()

    model, trainer = train("run", Direct(), logger=CSVLogger("run"))
    before = contents("run"), dict(trainer.callback_metrics), list(trainer.callbacks)
    rows = select("run", model, trainer)
    assert (contents("run"), trainer.callback_metrics, trainer.callbacks) == before
    assert not [row for row in rows if "the module" in row.name]  # Its weights are the last file's.
    assert trainer.validate(model, held_out())[0]["val_loss"] == rows[0].score
    trainer.save_checkpoint("after.ckpt")
    assert score(loaded("after.ckpt")) == rows[0].score


def test_the_result_is_a_small_checkpoint_that_every_loader_takes(run):
    rows = select(run, model := Model(), out="final/best.ckpt")
    winner = weights(model)
    assert Path("final/best.ckpt").stat().st_size < 30_000
    shutil.rmtree(run)
    assert_identical(weights(load_from_checkpoint(Model, "final/best.ckpt", init_args={"seed": 1})), winner)
    for callbacks in ([TrainableOnlyCheckpoint()], [TrainableOnlyCheckpoint(), EMACallback()]):
        (metrics,) = make_trainer(*callbacks).validate(Model(), held_out(), ckpt_path="final/best.ckpt")
        assert metrics["val_loss"] == rows[0].score
    export_weights("final/best.ckpt", "whole.ckpt")
    assert_identical(weights(Model.load_from_checkpoint("whole.ckpt")), winner)

    record = read_metadata("final/best.ckpt")["selected"]
    assert (record["name"], record["score"], record["monitor"]) == (rows[0].name, rows[0].score, "val_loss")
    assert record["trials"] == [{"name": row.name, "score": row.score} for row in rows]
    for command, shown in (("inspect", rows[0].name), ("verify", ""), ("ls", f"{rows[0].score:.6g}")):
        result = CliRunner().invoke(main, [command, "final/best.ckpt"])
        assert result.exit_code == 0
        assert shown in result.output


def test_a_result_in_the_folder_is_no_candidate_and_replaces_only_itself(run):
    first = select(run, out=run / "selected.ckpt", max_trials=4)
    assert select(run, out=run / "selected.ckpt", max_trials=4) == first
    listing = CliRunner().invoke(main, ["ls", str(run)]).output
    (line,) = [each for each in listing.splitlines() if "selected.ckpt" in each]
    assert line.endswith("chosen by select_weights")
    with pytest.raises(ConfigError, match=r"no earlier export or mean. Choose another path\.$"):
        select(run, out=run / "epoch=0.ckpt")


def test_the_result_goes_through_the_modules_own_hooks():
    class Renaming(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["moved"] = checkpoint["state_dict"].pop("head.3.weight")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.3.weight"] = checkpoint["state_dict"].pop("moved")

    train("run", Renaming(), PostHocEMACallback(snapshot_every_n_steps=2))
    select("run", model := Renaming(), out="best.ckpt", batchnorm=loader(), max_trials=4)
    assert_identical(weights(loaded("best.ckpt", kind=Renaming)), weights(model))


def test_all_candidates_get_the_same_random_numbers_and_find_the_same_state(run):
    seen = []

    class Noisy(Model):
        def __init__(self):
            super().__init__()
            self.noise = torch.Generator().manual_seed(0)
            self.lowest = MinMetric()

        def validation_step(self, batch, batch_idx):
            draws = torch.rand(()), torch.rand((), generator=self.noise), batch[0].sum()
            seen.append((*map(float, draws), self.lowest.update_count))
            torch.rand(int(self.loss(batch) * 1e6) % 50)
            self.lowest(1.0)
            super().validation_step(batch, batch_idx)

    shuffled = DataLoader(held_out().dataset, 16, shuffle=True, generator=torch.Generator())
    before = torch.get_rng_state()
    select(run, Noisy(), dataloaders=shuffled, max_trials=5)
    assert seen == seen[:2] * 5
    assert torch.equal(torch.get_rng_state(), before)


def test_statistics_are_recomputed_as_by_torch(run):
    rows = select(run, model := Model(), batchnorm=loader(), max_trials=2, out="best.ckpt")
    for row in reversed(rows):
        oracle = mean_of([row.name])
        torch.optim.swa_utils.update_bn(loader(), oracle)
        assert row.score == score(oracle)
    assert_identical(weights(model), weights(oracle))
    assert_identical(weights(loaded("best.ckpt")), weights(oracle))
    assert model.head[1].momentum == 0.1


def test_a_frozen_layer_keeps_its_statistics(run):
    model = Model()
    model.head[1].requires_grad_(False)
    with pytest.raises(ConfigError, match="no running statistics outside frozen layers"):
        select(run, model, batchnorm=loader())


class Wider(Model):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(256, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 2))


def test_files_that_cannot_be_used_are_passed_over_and_named(run):
    train("run/other base", Model(seed=1), max_epochs=7)
    train("run/wider", Wider(), max_epochs=1)
    Path("run/epoch=0.ckpt").write_bytes(Path("run/epoch=0.ckpt").read_bytes()[:5000])
    for path in (Path("run/epoch=1.ckpt"), min(Path("run/posthoc").iterdir())):
        data = bytearray(path.read_bytes())
        with zipfile.ZipFile(path) as archive:
            tensors = [each for each in archive.infolist() if "/data/" in each.filename]
        data[max(tensors, key=attrgetter("file_size")).header_offset + 1000] ^= 1
        path.write_bytes(data)
    with pytest.warns(LightningKitWarning) as caught:
        rows = select(run, model := Model(), max_trials=40)
    (message,) = (str(each.message) for each in caught if each.category is LightningKitWarning)
    for name in (
        "run/epoch=0.ckpt is truncated",
        "run/epoch=1",
        "wider/epoch=0",
        "other base/epoch=6.ckpt has another base",
        path.name,
    ):
        assert name in message
    assert not [row for row in rows if re.search("epoch=[01]|other|wider|sigma_rel", row.name)]
    assert LAST in [row.name for row in rows]
    assert_identical(weights(model.base), weights(Model().base))


def test_a_module_with_a_random_base_gets_that_of_the_files(run):
    rows = select(run, model := Model(seed=1), max_trials=3)
    assert rows == select(run, max_trials=3)
    assert_identical(weights(model.base), weights(Model().base))


def test_an_adapter_with_another_scale_is_passed_over():
    from peft import LoraConfig, get_peft_model

    class Adapted(Model):
        def __init__(self, alpha):
            super().__init__()
            self.base = get_peft_model(
                nn.Sequential(self.base), LoraConfig(target_modules=["0"], lora_alpha=alpha)
            )

    for alpha in (8, 16):
        train(f"sweep/{alpha}", Adapted(alpha), max_epochs=1)
    with pytest.warns(LightningKitWarning, match="sweep/16/epoch=0.ckpt and the module differ in lora_alpha"):
        rows = select("sweep", Adapted(8))
    assert {row.name for row in rows} == {"8/epoch=0.ckpt (ema)", "8/epoch=0.ckpt (training)"}


def test_a_sweep_of_plain_checkpoints_is_tried_in_the_order_of_its_own_scores():
    for index, lr in enumerate((1e-5, 1e-4, 1e-2, 1e-3, 1e-6)):
        fit(Model(lr=lr), ModelCheckpoint(f"sweep/{index}", "best", monitor="val_loss"))
    rows = select("sweep", dataloaders=loader(1), max_trials=4)
    assert rows[0].name == "2/best.ckpt (training)"


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("is_fitted", [True, False])
def test_after_an_error_the_module_is_as_before(run, error, is_fitted):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == 5:
            raise error

    model = train("other", max_epochs=1)[0] if is_fitted else Model(seed=1)

    def state():
        return weights(model), training(model), [int(layer.training) for layer in model.modules()]

    before = state()
    trainer = make_trainer(LambdaCallback(on_validation_batch_end=fail))
    with pytest.raises((error, SystemExit)):
        select(run, model, trainer, batchnorm=loader(), out="best.ckpt")
    assert_identical(state(), before)
    assert not Path("best.ckpt").exists()
    if is_fitted:
        assert_identical(averaged(model), before[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val/loss"}, "logged no 'val/loss'. Choose a monitor from what it logged: val_loss."),
        ({"mode": "lowest"}, "mode='lowest'"),
        ({"dataloaders": DataLoader([])}, "has nothing to validate"),
        ({"max_trials": 0}, "max_trials=0"),
        ({"out": "best.safetensors"}, "which its suffix belies"),
        ({"dataloaders": iter(held_out())}, "gave other batches"),
        ({"model": Wider()}, "holds no checkpoint that fits this Wider. .*of another shape"),
    ],
)
def test_bad_input_names_its_cause(run, options, message):
    with pytest.raises(ConfigError, match=message):
        select(run, **options)


def test_an_empty_folder_is_refused():
    with pytest.raises(ConfigError, match="Name a folder into which its ModelCheckpoint has saved"):
        select(".")


def test_a_score_that_is_nan_never_wins(run):
    class Failing(Model):
        def validation_step(self, batch, batch_idx):
            is_last = self.head[1].num_batches_tracked == 24
            self.log("val_loss", math.nan if is_last else self.loss(batch))

    rows = select(run, Failing(), max_trials=8)
    assert not math.isnan(rows[0].score)
    assert math.isnan(rows[-1].score)


@pytest.mark.parametrize("best", [0.012, 0.03, 0.1, 0.17, 0.27])
def test_the_search_over_the_width_ends_near_the_best(best):
    ranks = {0.1: abs(math.log(0.1 / best))}
    while width := _next_width(ranks):
        assert width not in ranks
        ranks[width] = abs(math.log(width / best))
    assert min(ranks.values()) < math.log(1.35)
    assert len(ranks) <= 7


def test_lightnings_own_average_is_a_candidate_and_its_callback_is_refused():
    rival = getattr(pl.callbacks, "EMAWeightAveraging", None) or pytest.skip("needs Lightning 2.6")
    trainer = fit(model := Model(), rival(decay=0.8), ModelCheckpoint("run", "last"))
    with pytest.raises(ConfigError, match="would put its own average in place"):
        select("run", model, trainer)
    assert {row.name for row in select("run")} == {"last.ckpt (ema)", "last.ckpt (training)"}


class Late(Model):
    """It builds its head in `setup`, and its `on_validation_end` needs what the validation gathered."""

    def __init__(self):
        super().__init__()
        del self.head

    def setup(self, stage):
        self.head = Model(seed=5).head
        self.is_open = True

    def teardown(self, stage):
        self.is_open = False

    def on_validation_start(self):
        assert self.is_open
        self.handle = self.head.register_forward_hook(lambda *_: None)

    def on_validation_end(self):
        self.handle.remove()


def test_a_module_that_builds_its_layers_in_setup_is_set_up_once(run):
    assert select(run, model := Late(), max_trials=3) == select(run, max_trials=3)
    assert not model.is_open
    assert not model.head._forward_hooks


def test_setup_does_not_replace_the_layers_of_a_fitted_module():
    trainer = fit(model := Late(), ModelCheckpoint("run", every_n_epochs=2), max_epochs=3)
    (last := Model()).load_state_dict(model.state_dict())
    assert {row.name: row.score for row in select("run", model, trainer)}["the module (training)"] == score(
        last
    )


def test_a_load_that_is_not_strict_takes_no_file_that_lacks_a_trained_layer(run):
    shorter = Model()
    del shorter.head[3]
    shorter.loss = lambda batch: shorter(batch[0]).square().mean()
    train("run/shorter", shorter, max_epochs=1)
    model = Model()
    model.strict_loading = False
    with pytest.warns(LightningKitWarning, match=r"shorter/epoch=0\.ckpt: It lacks head\.3\.weight"):
        rows = select(run, model)
    assert score(model) == rows[0].score


def test_a_module_that_computes_something_else_than_every_file_is_refused():
    class Scaled(Model):
        def __init__(self, scale):
            super().__init__()
            self.save_hyperparameters()

        def forward(self, x):
            return super().forward(x) * self.hparams.scale

    train("run", Scaled(2.0), max_epochs=1)
    with pytest.raises(ConfigError, match=r"another scale, .*load_from_checkpoint\(Scaled, path\)"):
        select("run", Scaled(0.5))


def test_a_save_hook_that_needs_a_fit_is_refused_before_the_search(run):
    class Saving(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["rate"] = self.trainer.optimizers[0].defaults["lr"]

        def validation_step(self, batch, batch_idx):
            raise NotImplementedError

    with pytest.raises(ConfigError, match="on_save_checkpoint, which fails outside a fit: IndexError"):
        select(run, Saving(), out="best.ckpt")
