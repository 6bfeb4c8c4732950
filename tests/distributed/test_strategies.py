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
from tests.distributed.launch import SharedProcesses, checks_of, launch
from tests.distributed.models import Uneven
from tests.distributed.weight_checks import fit, small

CONTRACTS = checks_of("contract_checks", "comparing_checks")
ON_EVERY_RANK = [
    *CONTRACTS,
    *checks_of("weight_checks", "watch_checks", "executable_checks", "resume_checks", "finite_checks"),
    *checks_of("guard_checks"),
]
CHECKS = {
    "ddp": ON_EVERY_RANK,
    "fsdp2": [*ON_EVERY_RANK, *checks_of("storage_checks")],
    **dict.fromkeys(["torchrun", "ddp_spawn", "ddp_fork"], CONTRACTS),
}
(LONE_FAILURE,) = checks_of("lone_failure_checks")
# One case of each strategy is in every run. torchrun only starts "ddp" in another way.
IN_EVERY_RUN = {
    "ddp": "contract_checks.check_all_against_an_oracle_and_a_run_without_them",
    "fsdp2": "contract_checks.check_all_against_an_oracle_and_a_run_without_them",
    "ddp_spawn": "contract_checks.check_exact_resume_in_the_other_order",
    "ddp_fork": "contract_checks.check_an_average_on_both_sides_of_a_pipes_size_comes_back",
}


def cases():
    assert all(check in CHECKS[strategy] for strategy, check in IN_EVERY_RUN.items())
    for strategy, checks in CHECKS.items():
        for check in checks:
            marks = () if check == IN_EVERY_RUN.get(strategy) else pytest.mark.matrix
            yield pytest.param(strategy, check, marks=marks)


@pytest.fixture(scope="module")
def processes(request, tmp_path_factory):
    """For each strategy, the processes that run the selected checks."""
    selected = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    return {
        strategy: SharedProcesses(
            strategy,
            tmp_path_factory.mktemp(strategy),
            [case["check"] for case in selected if case.get("strategy") == strategy and "check" in case],
            reporters=1 if strategy in ("ddp_spawn", "ddp_fork") else 2,  # There the parent runs the checks.
        )
        for strategy in CHECKS
    }


@pytest.mark.parametrize(("strategy", "check"), list(cases()))
def test_on_two_ranks(strategy, check, processes):
    passed, output = processes[strategy].outcome(check)
    assert passed, output[-8000:]


@pytest.mark.matrix
@pytest.mark.parametrize(("strategy", "check"), [("ddp", LONE_FAILURE), ("fsdp2", LONE_FAILURE)])
def test_a_failure_on_one_rank_is_saved_unless_others_hold_shards(strategy, check, processes):
    passed, output = processes[strategy].outcome(check)
    assert not passed
    if strategy == "ddp":
        assert "RuntimeError: on one rank alone" in output
        assert read_metadata(processes[strategy].folder / "lone/one.ckpt")["averages"] == {"ema": 2}
    else:
        assert "RuntimeError: on one rank alone\nNo checkpoint was saved" in output


@pytest.fixture
def files_of_two_ranks(processes, monkeypatch):
    assert processes["fsdp2"].outcome("weight_checks.check_files_to_resume_elsewhere")[0]
    monkeypatch.chdir(processes["fsdp2"].folder)


@pytest.mark.matrix
def test_files_of_two_ranks_resume_on_three(files_of_two_ranks):
    results, output = launch("fsdp2", checks_of("elsewhere_checks"), Path.cwd(), ranks=3)
    assert results == [checks_of("elsewhere_checks")] * 3, output[-8000:]


@pytest.mark.matrix
def test_files_of_two_ranks_resume_in_one_process(files_of_two_ranks):
    elsewhere_checks.check_resume_matches_one_uninterrupted_process(helpers.make_trainer, False)


@pytest.mark.matrix
def test_the_commands_read_sharded_and_gathered_files_alike(files_of_two_ranks):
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


def test_xla_is_refused_by_the_callbacks_that_it_would_break():
    # The real one needs a TPU. The kit knows it by name, and tests/upstream pins the name.
    name = "XLAStrategy"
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
