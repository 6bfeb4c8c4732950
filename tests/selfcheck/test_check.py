"""`lightning-kit check`. The `installed` session runs all of it; here are the cases that need no compiler."""

import itertools
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer

import lightning_kit as kit
from lightning_kit.ema.kernels import Pairs
from lightning_kit.resume.seeding import Seeding
from lightning_kit.selfcheck import cases, speed
from lightning_kit.selfcheck.job import Job
from lightning_kit.selfcheck.oracles import Oracles
from lightning_kit.selfcheck.outcomes import Mismatch, cause
from lightning_kit.watch.statistics import Summary
from tests.cli.folders import run
from tests.versions import has

CPU = torch.device("cpu")
QUICK = [name for name in cases.JOBS if name not in ("compiled, .pt2", "ONNX", "W&B offline")]

pytestmark = pytest.mark.filterwarnings("ignore:DivergenceGuard skipped")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", QUICK)
def test_a_case_passes(name, device):
    result, details = cases.run_case(name, torch.device(device))
    assert result == "passed", details
    assert "skipped" not in details or not (has("ExactResume") and has("An executable"))


def test_the_command_prints_one_table_and_leaves_nothing_behind(monkeypatch):
    for name in ("HOME", "TMPDIR", "WANDB_DIR"):
        Path(name).mkdir()
        monkeypatch.setenv(name, str(Path(name).resolve()))
    monkeypatch.setenv("WANDB_MODE", "no mode that W&B would accept")
    header, blank, titles, _, row = run("check --device cpu --only w&b").splitlines()
    assert header.startswith(f"lightning-kit {kit.__version__}, torch {torch.__version__}, ")
    assert (blank, titles) == ("", "| Case | Result | Seconds | Details |")
    assert re.fullmatch(r"\| W&B offline \| passed \| \d+ \| training, average, .* \|", row)
    assert sorted(map(str, Path().rglob("*"))) == ["HOME", "TMPDIR", "WANDB_DIR"]


def test_a_wrong_average_fails_its_case_and_stops_no_other(monkeypatch, capsys):
    lerp = Pairs.lerp
    monkeypatch.setattr(Pairs, "lerp", lambda pairs, share: lerp(pairs, share * 0.99))
    monkeypatch.setattr(cases, "CASES", {**cases.CASES, "later": lambda _: ("passed", "")})
    assert not cases.print_table(CPU, ["background", "later"], sys.stdout)
    *_, broken, later = capsys.readouterr().out.splitlines()
    assert broken.startswith("| background save | FAILED |")
    assert re.search(
        r"\| training, logs, .*; average FAILED: \S+ is \S+ away from float64; posthoc FAILED", broken
    )
    assert later.startswith("| later | passed |")


def test_each_other_oracle_fails_when_its_feature_is_broken(monkeypatch):
    divided = Summary.divided
    monkeypatch.setattr(Summary, "divided", lambda summary, scale: divided(summary, 1))
    monkeypatch.setattr(kit.HparamLogger, "on_train_batch_end", lambda *_: torch.rand(1))
    seeds = itertools.count()
    monkeypatch.setattr(Seeding, "reseed_rank", lambda *_: torch.default_generator.manual_seed(next(seeds)))
    oracles = Oracles(Job("16-mixed", is_fused=True, executable="model.pt2"), CPU)
    with pytest.raises(Mismatch, match="away from Lightning alone"):
        oracles.training()
    with pytest.raises(Mismatch, match="a gradient norm of"):
        oracles.logs()
    with kit.use_weights(oracles.module, "training"):  # The files have the average.
        with pytest.raises(Mismatch, match="away from the module"):
            oracles.safetensors()
        if has("An executable"):
            with pytest.raises(Mismatch, match="the output on cpu"):
                oracles.executable()
    if has("ExactResume"):
        with pytest.raises(Mismatch, match="away from the run that never stopped"):
            oracles.resume()


@pytest.mark.parametrize(("fails_alone", "result"), [(True, "skipped"), (False, "FAILED")])
def test_only_what_lightning_alone_cannot_run_is_skipped(fails_alone, result, monkeypatch):
    fit = Trainer.fit

    def without_compiler(trainer, *args, **kwargs):
        if fails_alone or trainer.callbacks:
            raise RuntimeError("no compiler")
        fit(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "fit", without_compiler)
    outcome = cases.run_case("fused, fp32", CPU)
    assert outcome.result == result
    assert outcome.details.endswith("RuntimeError: no compiler")


@pytest.mark.parametrize("name", [name for name in cases.CASES if name not in cases.JOBS])
def test_a_benchmark_gives_a_figure(name, monkeypatch):
    for constant in ("_UPDATED_ON_CPU", "_STEPPED_ON_CPU"):
        monkeypatch.setattr(speed, constant, speed.Size(64, 64, 1))
    for constant in ("_WARM_UP_STEPS", "_TIMED_STEPS", "_MOST_ROUNDS"):
        monkeypatch.setattr(speed, constant, 1)
    result, details = cases.run_case(name, CPU)
    assert result == "measured", details
    assert re.search(r"\d ms", details)


def test_a_cause_is_one_cell_without_folders():
    error = OSError(f"cannot open '{os.path.join(os.sep, 'home', 'a name', 'x.ckpt')}'\n| run/y.ckpt")
    assert cause(error) == "OSError: cannot open 'x.ckpt' / run/y.ckpt"


def test_an_unknown_device_or_case_is_refused():
    with pytest.raises(kit.ConfigError, match="Choose from: cpu"):
        cases.choose_device("cuda:99")
    with pytest.raises(kit.ConfigError, match="bf16-mixed"):
        cases.print_table(CPU, ["fp8"], sys.stdout)
