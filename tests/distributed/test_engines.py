"""FSDPStrategy, DeepSpeed and tensor parallelism.

DeepSpeed's cases skip unless it is installed. So do most of FSDP's in engine_feature_checks, to save time.
"""

from importlib.util import find_spec

import pytest

from tests.distributed.launch import SharedProcesses, cases_of
from tests.versions import needs

pytestmark = needs("pytorch-lightning", "2.6")  # The CPU patches are for its strategies.

CASES = cases_of("engine_checks", "engine_feature_checks", "parallel_checks", "plain_checks", "base_checks")
(LONE_FAILURE,) = cases_of("lone_engine_checks")
QUICK = ("exact[fsdp-accumulate]", "average[fsdp]", "process[fsdp]", "batch[fsdp]", "checkpoint[fsdp]")
IN_EVERY_RUN = {
    "engine_checks.check_the_average_follows_the_masters_and_leaves_training_alone[fsdp]",
    "parallel_checks.check_a_checkpoint_omits_the_base_resumes_and_opens_in_one_process[tp]",
}
assert IN_EVERY_RUN.issubset(CASES)


def on_each_accelerator(cases):
    marks = {case: () if case in IN_EVERY_RUN else pytest.mark.matrix for case in cases}
    on_cpu = [pytest.param("cpu", case, marks=marks[case]) for case in cases]
    on_cuda = [pytest.param("cuda", case, marks=pytest.mark.gpu) for case in cases]
    return pytest.mark.parametrize(("accelerator", "case"), on_cpu + on_cuda)


def launch_of(accelerator, case):
    """Cases that agree in this share their processes."""
    is_slow = "[zero" in case or (case.startswith("engine_feature") and not case.endswith(QUICK))
    ranks = 4 if "hybrid]" in case or "[tp-fsdp2]" in case else 1 if "single]" in case else 2
    return accelerator, ranks, is_slow


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    launches = {}

    def run(accelerator, case):
        key = _, ranks, needs_deepspeed = launch_of(accelerator, case)
        if needs_deepspeed and not find_spec("deepspeed"):
            pytest.skip("needs deepspeed")
        if key not in launches:
            planned = [each["case"] for each in selected if launch_of(**each) == key]
            folder = tmp_path_factory.mktemp("engines")
            launches[key] = SharedProcesses(accelerator, folder, planned, reporters=ranks, ranks=ranks)
        return launches[key].outcome(case)

    return run


@on_each_accelerator(CASES)
def test_on_several_ranks(accelerator, case, outcome):
    passed, output = outcome(accelerator, case)
    assert passed, output[-8000:]


@on_each_accelerator([LONE_FAILURE])
def test_a_failure_on_one_rank_ends_the_run_with_its_error(accelerator, case, outcome):
    passed, output = outcome(accelerator, case)
    assert not passed
    assert "RuntimeError: on one rank alone\nThe module's weights are a mixture" in output
