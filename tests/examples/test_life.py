"""Stopping, continuing and evaluating a run of examples/train.py. soak.py does so from outside."""

import shutil
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
from omegaconf.errors import InterpolationResolutionError

from lightning_kit import ConfigError, read_metadata
from tests import wandb_log
from tests.examples.script import EXAMPLES, QUICK, assert_same_end, documented, run_here

FIRST, EVALUATE = documented("Stop, continue and score a run")
# The loss falls, so the first epoch stays the best only if its score is remembered.
THREE_EPOCHS = [*QUICK, "trainer.max_epochs=3", "callbacks.best.mode=max"]


class Stopper(pl.Callback):
    """Sends this process a signal in the middle of certain steps."""

    def on_before_backward(self, trainer, *_):
        if number := {24: signal.SIGTERM, 40: signal.SIGINT}.get(trainer.global_step):
            signal.raise_signal(number)


@pytest.fixture
def signal_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def wandb_ids(run):
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    runs = (next(each.run for each in wandb_log.records(file) if each.HasField("run")) for file in files)
    return [(each.run_id, each.display_name) for each in runs]


@pytest.mark.usefixtures("signal_handlers")
def test_sigterm_and_ctrl_c_save_and_the_same_command_continues_the_run():
    command = [*FIRST, *THREE_EPOCHS, f"+callbacks.stopper._target_={__name__}.Stopper"]
    run = Path("outputs/first")
    for step in (25, 41):
        with pytest.raises(SystemExit):
            run_here(*command)
        assert read_metadata(run / "checkpoints/last.ckpt")["step"] == step
    assert run_here(*command) == run_here("run_name=whole", "logger=csv", *THREE_EPOCHS)

    assert_same_end(run, Path("outputs/whole"))
    assert read_metadata(run / "checkpoints/best.ckpt")["step"] == 18
    assert sorted(path.name for path in run.rglob("*.ckpt")) == ["best.ckpt", "last.ckpt"]
    assert set(wandb_ids(run)) == {((run / "run_id.txt").read_text(), "first")}
    assert len(wandb_ids(run)) > 1  # Attempts that begin in one second share a folder.


def test_a_finished_run_only_exports_again_and_a_deleted_one_starts_over():
    command = ["run_name=7", "trainer.max_epochs=1", "model.features=64", "logger=csv"]
    run = Path("outputs/7")
    score = run_here(*command)
    shutil.copytree(run, "before")
    (run / "model.pt2").unlink()  # As if it was killed between its last save and the export.
    assert run_here(*command) == score
    assert read_metadata(run / "model.pt2")["step"] == 18
    assert_same_end(run, Path("before"))

    shutil.rmtree(run)
    run_here("run_name=7", *QUICK)
    ((wandb_id, name),) = wandb_ids(run)
    assert wandb_id != Path("before/run_id.txt").read_text()
    assert name == "7"


def test_a_smoke_test_leaves_nothing_for_the_named_run_to_continue():
    command = ["run_name=first", *QUICK, "logger=csv"]
    run_here(*command, "+trainer.fast_dev_run=true")
    assert run_here(*command, "ckpt_path=None", "evaluate=None") == run_here(*command, "run_name=whole")
    assert_same_end(Path("outputs/first"), Path("outputs/whole"))


def test_an_experiment_behind_a_byte_order_mark_is_refused():
    Path("experiment").mkdir()
    text = (EXAMPLES / "conf/experiment/digits.yaml").read_text()
    Path("experiment/own.yaml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(ConfigError, match="byte-order mark"):
        run_here("--config-dir=.", "experiment=own")


def test_the_resolved_config_prints_without_a_run(capsys):
    run_here("--cfg=job", "--resolve", "run_name=first")
    assert "wandb_name: first" in capsys.readouterr().out


def test_runs_without_a_name_never_continue_each_other():
    for nothing in ("run_name=None", "run_name="):
        run_here(nothing, *QUICK, "logger=csv", "trainer.max_steps=1")
    assert len(list(Path().glob("outputs/*/*/checkpoints/last.ckpt"))) == 2


def test_a_name_that_hydra_reads_as_a_fraction_is_refused():
    with pytest.raises(InterpolationResolutionError, match=r"read as the number 1\.1, .* Quote it"):
        run_here("run_name=1.10")


def test_a_named_sweep_continues_only_jobs_with_the_same_settings():
    def sweep(rate):
        return run_here("--multirun", "run_name=sweep", f"optimizer.lr={rate}", *QUICK, "logger=csv")

    assert sweep(0.01) == sweep(0.01) != sweep(0.001)
    attempts = [len(list(job.glob("csv/version_*"))) for job in Path().glob("outputs/sweep/0-*")]
    assert sorted(attempts) == [1, 2]


def test_evaluating_gives_the_score_that_the_checkpoint_had(capsys):
    settings = [*QUICK, "logger=csv", "metric=val/accuracy"]
    after_one_epoch = run_here(*settings)
    expected = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Test, ")]
    assert run_here(*FIRST, *settings, *THREE_EPOCHS) != after_one_epoch
    files = {path: path.stat().st_mtime_ns for path in Path().rglob("*.ckpt")}
    capsys.readouterr()

    assert run_here(*EVALUATE, *settings, "seed=5") == after_one_epoch  # Another seed builds another base.
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("Test, ")] == expected
    assert len(expected) == 2
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*.ckpt")} == files

    with pytest.raises(ConfigError, match=r"trained with model=.*'label_smoothing': 0\.1"):
        run_here(*EVALUATE, *settings, "model.label_smoothing=0")
    with pytest.raises(ConfigError, match=r"holds the average 'ema'\. Keep callbacks\.ema"):
        run_here(*EVALUATE, *settings, "~callbacks.ema")
    with pytest.warns(UserWarning, match="other data than its own.*'batch_size': 64"):
        run_here(*EVALUATE, *settings, "data.batch_size=32")
    with pytest.raises(FileNotFoundError, match=r"nothing\.ckpt"):
        run_here("evaluate=nothing.ckpt", *settings)
    with pytest.raises(ConfigError, match="Choose from val/accuracy, val/loss"):
        run_here(*EVALUATE, *settings, "metric=test/loss")
