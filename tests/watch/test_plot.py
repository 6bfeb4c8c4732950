import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from click.testing import CliRunner
from matplotlib.figure import Figure
from matplotlib.image import imread
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from lightning_kit import EMACallback, LightningKitError, LightningKitWarning, WatchCallback
from lightning_kit.cli import main
from lightning_kit.watch.plots.history import read_history
from lightning_kit.watch.plots.picture import draw, plot_run
from lightning_kit.watch.plots.report import report
from tests.helpers import Model, fit, loader, make_trainer


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return Path(path)


def norms(source):
    return {step: values["grad_norm", "w"] for step, values in read_history(Path(source)).items()}


def test_resumed_run_reads_as_the_uninterrupted_one_and_is_drawn():
    def run(folder, **options):
        return fit(Model(), WatchCallback("all", 2), logger=CSVLogger(folder, prefix="a-b"), **options)

    run("whole")
    run("resumed", max_epochs=1).save_checkpoint("first.ckpt")
    run("resumed", ckpt_path="first.ckpt")
    history = read_history(Path("resumed"))
    assert list(history) == [1, 3, 5, 7]
    assert history == read_history(Path("whole"))
    assert plot_run("resumed") == Path("resumed/watch.png")
    assert imread("resumed/watch.png").std() > 0.1


def test_later_version_replaces_the_steps_that_were_abandoned():
    write("run/version_2/metrics.csv", "grad_norm/w,step\n1,1\n1,3\nnan,5\nnan,7\n")
    write("run/version_10/metrics.csv", "grad_norm/w,loss,step\n,0.5,0\n2,,3\n2,,5\n")
    write("run/version_11/metrics.csv", "step,test_loss\n0,0.5\n")
    assert norms("run") == {1: 1, 3: 2, 5: 2}


def test_file_that_a_spreadsheet_saved_again_gives_the_same_values():
    assert norms(write("a.csv", '\ufeff"step", "grad_norm/w"\r\n\r\n1.0,1E-03\r\n,\r\n')) == {1: 0.001}


def test_last_line_of_a_killed_run_is_left_out():
    with pytest.warns(LightningKitWarning, match="cut short"):
        assert norms(write("a.csv", "grad_norm/w,step\n0.25,1\n0.2")) == {1: 0.25}


def test_cells_lie_in_layer_order_and_bad_ones_are_marked():
    history = {
        10: {("grad_norm", "h.10"): 1.0, ("grad_norm", "h.2"): 0.5, ("grad_norm", "total"): 1.1},
        20: {("grad_norm", "h.10"): math.nan, ("grad_norm", "h.2"): 0.0},
        25: {("nonfinite", "h.2"): 3.0},
    }
    figure = draw(history, "run")
    cells = figure.axes[1]
    values, zeros, alarms = (mesh.get_array() for mesh in cells.collections)
    assert [label.get_text() for label in cells.get_yticklabels()] == ["h.2", "h.10"]
    assert values.tolist() == [[0.5, None, None], [1.0, None, None]]
    assert np.argwhere(~zeros.mask).tolist() == [[0, 1]]
    assert np.argwhere(~alarms.mask).tolist() == [[0, 2], [1, 1]]
    assert "first NaN or inf at step 20" in figure.get_suptitle()


class Ailing(pl.LightningModule):
    """The names are not in the model's order, and each layer but the first has a fault."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        for name in ("sound", "fading", "growing", "unused", "blocked"):
            self.add_module(name, nn.Linear(128, 1, bias=False))
        self.frozen = nn.Linear(128, 1).requires_grad_(False)
        self.dead = nn.ReLU()

    def training_step(self, batch):
        x, step = batch[0], self.global_step
        faulty = 0.1**step * self.fading(x) + 4**step * self.growing(x) + self.dead(self.blocked(x) - 99)
        loss = (self.sound(x) + faulty + self.frozen(x)).mean()
        self.log_dict({"train/loss": loss, "nll": loss + 1})
        return loss

    def validation_step(self, batch):
        self.log("val_loss", 1.0, on_step=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-9)


@pytest.fixture
def ailing():
    callback, logger = WatchCallback(["all", "activations"], 1), CSVLogger("run", prefix="a-b")
    with pytest.warns(LightningKitWarning, match="got no gradient"):
        make_trainer(callback, logger=logger, log_every_n_steps=2).fit(Ailing(), loader(), loader(1))
    return Path(logger.log_dir, "metrics.csv")


def test_report_names_each_fault_and_a_spreadsheets_copy_reads_the_same(ailing):
    result = CliRunner().invoke(main, ["plot", "run", "--json"], catch_exceptions=False)
    assert json.loads(result.stdout) == {
        "picture": str(Path("run/watch.png")),
        "watched_steps": 8,
        "skipped_steps": [],
        "divergences": [],
        "first_nonfinite_step": None,
        "nonfinite": [],
        "vanishing_gradients": ["fading.weight"],
        "exploding_gradients": ["growing.weight"],
        "no_gradients": ["unused.weight", "blocked.weight"],
        "dead_activations": ["dead"],
    }
    original = read_history(ailing)
    header, *rows = csv.reader(ailing.read_text().splitlines())
    for delimiter, mark in (";,", ";.", "\t,", "\t."):
        with open("copy.csv", "w", encoding="utf-8-sig", newline="") as file:
            numbers = [[cell.replace(".", mark).upper() for cell in row] for row in rows]
            csv.writer(file, delimiter=delimiter).writerows([header, *numbers])
        copy = read_history(Path("copy.csv"))
        assert (copy, vars(copy)) == (original, vars(original))


def test_picture_has_the_losses_above_layers_in_the_models_order(ailing):
    history = read_history(ailing)
    steps = {name: list(values) for name, values in history.losses.items()}
    assert steps == {"a-b-train/loss": [1, 3, 5, 7], "a-b-val_loss_epoch": [3, 7]}
    axes = draw(history, "run", history.order, history.losses, [2, 5]).axes
    loss, total, cells, outputs = axes[0], axes[4], axes[8], axes[10]
    assert loss.lines[0].get_ydata().tolist() == list(history.losses["a-b-train/loss"].values())
    assert total.lines[0].get_ydata().tolist() == [row["grad_norm", "total"] for row in history.values()]
    labels = [[label.get_text() for label in each.get_yticklabels()] for each in (cells, outputs)]
    assert labels[0] == [name for name, each in Ailing().named_parameters() if each.requires_grad]
    assert labels[1] == [name for name, _ in Ailing().named_children() if name != "unused"]
    for each in (loss, total, cells):
        assert [line[0, 0] for line in each.collections[-1].get_segments()] == [2, 5]
    assert list(read_history(ailing, ["a-b-nll"]).losses) == ["a-b-nll"]
    result = CliRunner().invoke(main, ["plot", "run", "--loss", "a-b-nl"])
    assert (result.exit_code, "Did you mean 'a-b-nll'" in result.output) == (2, True)


def test_skipped_steps_are_where_the_count_rose_in_the_attempt_that_counts():
    header = "grad_norm/w,guard/skipped,loss,step\n"
    write("run/version_0/metrics.csv", header + ",0,,0\n,1,,0\n1,,5,1\n,2,,2\n1,,4,5\n,3,,6\n1,,9,7\n")
    write("run/version_1/metrics.csv", header + ",2,,4\n1,,3,5\n,3,,7\n")
    write("run/version_2/metrics.csv", header + ",3,,8\n,4,,8\n,5,,9\n")
    write("run/version_3/metrics.csv", "loss,step\n0.5,0\n")
    history = read_history(Path("run"))
    assert history.skipped == [0, 2, 7, 8, 9]
    assert history.losses == {"loss": {1: 5, 5: 3}}


@pytest.mark.parametrize(
    ("values", "finding"),
    [
        ([1, 0.1, 0.01, 1e-3], None),
        ([1, 1e4, 1, 1], None),  # It recovered.
        ([0, 1e-4, 0.1, 0.5], None),  # As behind a layer that starts at zero.
        ([1e-9] * 4, "vanishing_gradients"),
        ([1, 1, 0, 0], "vanishing_gradients"),
        ([1e-2, 1, 10, 100], "exploding_gradients"),
        ([1e8] * 4, "exploding_gradients"),
        ([0] * 4, "no_gradients"),
        ([math.nan] * 4, "nonfinite"),
    ],
)
def test_report_of_a_log_without_order_judges_a_layer_by_its_last_steps(values, finding):
    rows = "".join(f"1,{value},{step}\n" for step, value in enumerate(values))
    found = report(read_history(write("a.csv", f"grad_norm/sound,grad_norm/w,step\n{rows}")))
    lists = {key: names for key, names in found.items() if isinstance(names, list) and names}
    assert lists == ({finding: ["w"]} if finding else {})


def test_names_stay_text_and_a_run_that_broke_at_once_is_drawn():
    write(r"$\run$/metrics.csv", "nonfinite/$\\oops<b>$,step\n3,0\n")
    assert r"$\oops&lt;b&gt;$" in plot_run(r"$\run$", "out.svg").read_text()


@pytest.mark.parametrize(
    ("files", "out", "message"),
    [
        ({}, None, "does not exist"),
        ({"notes.txt": ""}, None, "no metrics.csv"),
        ({"metrics.csv": ""}, None, "Train with WatchCallback"),
        ({"metrics.csv": "loss,step\n1,0\n"}, None, "Train with WatchCallback"),
        ({"metrics.csv": "grad_norm/w|step\n1|0\n"}, None, "commas, semicolons or tabs"),
        ({"metrics.csv": "grad_norm/w;step\n1;1.099\n"}, None, "line 2.*thousands separator"),
        ({"metrics.csv": "grad_norm/w;step\n1.234,5;0\n"}, None, "line 2"),
        ({"metrics.csv": 'grad_norm/w,step\n"1,5",0\n'}, None, "line 2.*1,5"),
        ({"metrics.csv": "grad_norm/w,step\n1\n1,2\n"}, None, "line 2 has 1 cells"),
        ({f"{job}/version_0/metrics.csv": "grad_norm/w,step\n1,0\n" for job in "01"}, None, "several runs"),
        ({"metrics.csv": "grad_norm/w,step\n1,0\n"}, "run/metrics.csv", "picture format"),
        ({"metrics.csv": "grad_norm/w,step\n1,0\n"}, "missing/out.png", "folder does not exist"),
    ],
)
def test_bad_input_names_its_cause(files, out, message):
    for name, text in files.items():
        write(f"run/{name}", text)
    with pytest.raises(LightningKitError, match=message):
        plot_run("run", out)


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(LightningKitError, match="`plots` extra: pip install matplotlib"):
        plot_run(".")


@pytest.mark.parametrize("watched", [True, False])
def test_a_loss_is_drawn_together_with_that_of_the_other_weights(watched, monkeypatch):
    class Many(Model):
        def training_step(self, batch, batch_idx):
            self.log_dict({f"loss_{n}": 1.0 for n in range(5)})  # Each is longer than the validation's.
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": self.loss(batch), "error": self.loss(batch) / 2})

    def drawn(*options):
        assert CliRunner().invoke(main, ["plot", "logs", *options]).exit_code == 0
        axes = figures.pop().axes[0]
        return dict(zip((each.get_text() for each in axes.get_legend().get_texts()), axes.lines, strict=True))

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    callbacks = [EMACallback(0.8, compare=True), *[WatchCallback(log_freq=2)] * watched]
    trainer = fit(Many(), *callbacks, logger=CSVLogger("logs"), log_every_n_steps=1)
    lines = drawn()
    usual, other = lines["val_loss"], lines["val_loss_training"]
    assert (other.get_color(), other.get_linestyle(), usual.get_linestyle()) == (usual.get_color(), "--", "-")
    assert other.get_ydata()[-1] == trainer.callback_metrics["val_loss_training"].item()
    assert list(drawn("--loss", "error")) == ["error", "error_training"]
