from pathlib import Path

import pytest
import safetensors.torch
from click.testing import CliRunner
from pytorch_lightning.strategies import SingleDeviceStrategy

from lightning_kit import (
    ConfigError,
    EMACallback,
    ExecutableMetadataCallback,
    HparamLogger,
    PostHocEMACallback,
    TrainableOnlyCheckpoint,
    WatchCallback,
    read_metadata,
)
from lightning_kit.cli import main
from tests import helpers
from tests.distributed import elsewhere_checks
from tests.distributed.launch import checks_of, launch
from tests.distributed.models import Uneven
from tests.distributed.weight_checks import fit, small

ON_EVERY_RANK = ["contract_checks", "weight_checks", "watch_checks", "executable_checks", "resume_checks"]


def run_checks(strategy, modules, *, then=(), reporters=2, **options):
    results, output = launch(strategy, [*modules, *then], Path.cwd(), **options)
    assert results == [list(checks_of(modules))] * reporters, output[-8000:]
    return output


def test_ddp():
    output = run_checks("ddp", ON_EVERY_RANK, then=["lone_failure_checks"])
    assert "RuntimeError: on one rank alone" in output
    assert read_metadata("lone/one.ckpt")["averages"] == {"ema": 2}


def test_fully_shard():
    output = run_checks("fsdp2", ON_EVERY_RANK, then=["lone_failure_checks"])
    assert "RuntimeError: on one rank alone\nNo checkpoint was saved" in output

    run_checks("fsdp2", ["elsewhere_checks"], ranks=3, reporters=3)
    elsewhere_checks.check_resume_matches_one_uninterrupted_process(helpers.make_trainer, False)

    fit(helpers.make_trainer, Uneven(), *small(), max_epochs=1).save_checkpoint("single.ckpt")
    paths = ["single.ckpt", "portable/own.ckpt", "portable/gathered.ckpt"]
    assert len({read_metadata(path)["base_file"] for path in paths}) == 1  # It is named by the digests.
    for command in (["inspect"], ["verify"]):
        assert CliRunner().invoke(main, [*command, paths[1]]).exit_code == 0
    for path in paths[1:]:
        assert (
            CliRunner().invoke(main, ["export", path, f"{path}.out", "--weights", "training"]).exit_code == 0
        )
    helpers.assert_identical(*(safetensors.torch.load_file(f"{path}.out") for path in paths[1:]))


def test_torchrun_on_two_nodes():
    run_checks("torchrun", ["contract_checks"])


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_spawned_and_forked(strategy):
    run_checks(strategy, ["contract_checks"], reporters=1)


@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"])
def test_opaque_strategies_are_refused_by_the_callbacks_that_they_would_break(name):
    # The real ones need a GPU or a TPU. The kit knows them by name, and tests/upstream pins the names.
    opaque = type(name, (SingleDeviceStrategy,), {"__module__": "pytorch_lightning.strategies"})
    broken = [
        EMACallback(),
        PostHocEMACallback(snapshot_every_n_steps=1),
        TrainableOnlyCheckpoint(),
        WatchCallback(),
        ExecutableMetadataCallback(export_path="model.pt2"),
    ]
    for callback in broken:
        with pytest.raises(ConfigError, match=f"{type(callback).__name__} .* {name}.*ModelParallelStrategy"):
            helpers.fit(helpers.Model(), callback, strategy=opaque())
    others = HparamLogger({"a": 1}), ExecutableMetadataCallback()
    helpers.fit(helpers.Model(), *others, strategy=opaque(), max_epochs=1).save_checkpoint("one.ckpt")
    assert helpers.fit(helpers.Model(), *others, strategy=opaque(), ckpt_path="one.ckpt").global_step == 8
    assert read_metadata("one.ckpt")["config"] == {"a": 1}
