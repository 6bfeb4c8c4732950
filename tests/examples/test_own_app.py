"""The app, the YAML and the commands of docs/how-to/projects.md, in a user's own project."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from lightning_kit import ConfigError, build_trainer, read_metadata
from tests.helpers import ROOT

PAGE = (ROOT / "docs/how-to/projects.md").read_text(encoding="utf-8")
FIVE = {"ema", "trainable_only", "watch", "hparams", "executable"}
CHANGE, DROP, CHOOSE, ADD, NAMED = map(shlex.split, re.findall(r"`python (app\.py .*?)`", PAGE))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in re.findall(r"```(?:yaml|py)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("my_project.py").write_text(
        "from tests.helpers import Model as MyModule, loader\ntrain_loader, val_loader = loader(), loader()"
    )
    monkeypatch.syspath_prepend(tmp_path)


def run(monkeypatch, *command):
    """Run the app in this process, and return what its checkpoint says."""
    monkeypatch.setattr(sys, "argv", [*command, "hydra/job_logging=none", "hydra/hydra_logging=none"])
    runpy.run_path(str(Path("app.py").resolve()), run_name="__main__")
    (checkpoint,) = (path for path in Path().rglob("*.ckpt") if path.name != "best.ckpt")
    return read_metadata(checkpoint)


@pytest.mark.parametrize(
    ("command", "callbacks", "decay"),
    [
        (CHANGE, FIVE, 0.9999),
        (DROP, FIVE - {"watch"}, 0.99),
        (CHOOSE, FIVE | {"posthoc_ema", "exact_resume"}, 0.99),
        (ADD, FIVE, 0.99),
        (["app.py", "+trainer=default", "+logger=tensorboard"], FIVE, 0.99),
    ],
)
def test_the_documented_commands_train(monkeypatch, command, callbacks, decay):
    saved = run(monkeypatch, *command)
    assert saved["config"]["callbacks"].keys() == callbacks
    assert saved["config"]["callbacks"]["ema"]["decay"] == decay
    assert saved["averages"]["ema"] == saved["step"] > 0
    assert list(saved["omitted"]) == ["base.weight"]
    assert bool(list(Path().glob("outputs/*/*/csv/*/hparams.yaml"))) == (command == ADD)


def test_the_run_group_continues_a_run_of_the_apps_own(monkeypatch):
    assert run(monkeypatch, *NAMED)["averages"] == {"ema": 4}
    best = Path("outputs/first/checkpoints/best.ckpt")
    written = best.stat().st_mtime_ns
    assert run(monkeypatch, *NAMED)["averages"] == {"ema": 4}
    assert best.stat().st_mtime_ns == written
    assert run(monkeypatch, *NAMED, "trainer.max_epochs=2")["averages"] == {"ema": 8}


def test_the_run_group_asks_for_a_metric(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ConfigError, match=r"callbacks\.best\.monitor"):
        run(monkeypatch, *NAMED[:2])


def test_the_apps_own_callbacks_group_merges_with_ours(monkeypatch):
    Path("conf/callbacks").mkdir()
    Path("conf/callbacks/ema.yaml").write_text("timer:\n  _target_: lightning.pytorch.callbacks.Timer\n")
    assert run(monkeypatch, "app.py", "+callbacks=ema")["config"]["callbacks"].keys() == {*FIVE, "timer"}


def test_windows_line_ends_a_byte_order_mark_and_quoted_values_give_the_same_run(monkeypatch):
    file = Path("conf/config.yaml")
    text = (
        file.read_text()
        .replace("max_epochs: 1", 'max_epochs: "2"\n  max_time: None')
        .replace("0.99", '"99e-2"')
    )
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert run(monkeypatch, "app.py")["averages"] == {"ema": 8}


def test_the_examples_online_logger_differs_from_the_offline_one_in_mode():
    def wandb_arguments(name, run_name="a"):
        with hydra.initialize_config_dir(str(ROOT / "examples/conf"), version_base="1.3"):
            overrides = [f"logger={name}", f"run_name={run_name}", "logger.wandb.save_dir=.", "wandb_id=a"]
            config = hydra.compose("train", overrides)
        return build_trainer(
            {"logger": OmegaConf.to_container(config.logger.wandb, resolve=True)}
        ).logger._wandb_init

    assert wandb_arguments("offline")["mode"] == "offline"
    assert "mode" not in wandb_arguments("wandb")
    assert wandb_arguments("offline")["resume"] == wandb_arguments("wandb")["resume"] == "allow"
    assert wandb_arguments("offline", "null")["resume"] is None
