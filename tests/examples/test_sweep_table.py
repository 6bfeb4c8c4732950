from pathlib import Path

import pytest

from tests.examples.script import QUICK, run_here


def test_a_multirun_names_its_folders_and_ends_with_the_table(capsys):
    settings = ["optimizer.lr=1e-5,1e-2", "+api_key=hunter2", "+notes=a/b", "run_name=sweep", "logger=csv"]
    losses = run_here("--multirun", *settings, *QUICK, "~callbacks.watch", "~callbacks.executable")
    jobs = sorted(path.name for path in Path("outputs/sweep").glob("[0-9]-*"))
    assert [job.partition("+logger")[0] for job in jobs] == [
        "0-optimizer.lr_1e-05+api_key+notes_b",
        "1-optimizer.lr_0.01+api_key+notes_b",
    ]
    header, *rows = map(str.split, capsys.readouterr().out.partition("ls outputs/sweep\n")[2].splitlines())
    assert header == ["checkpoint", "step", "val/loss", "size", "averages", "base", "optimizer.lr"]
    best = {row[0].partition("/")[0]: float(row[2]) for row in rows if row[0].endswith("best.ckpt")}
    assert best == pytest.approx(dict(zip(jobs, losses, strict=True)), rel=1e-5)
    assert list(best.values()) == sorted(best.values())
