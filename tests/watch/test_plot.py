import math
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from pytorch_lightning.loggers import CSVLogger

from lightning_kit import LightningKitError, LightningKitWarning, WatchCallback
from lightning_kit.watch.history import read_history
from lightning_kit.watch.plot import draw, plot_run
from tests.helpers import Model, fit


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
        ({"metrics.csv": "grad_norm/w;step\n1;0\n"}, None, "comma-separated"),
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
    with pytest.raises(LightningKitError, match=r"lightning-kit\[plots\]"):
        plot_run(".")
