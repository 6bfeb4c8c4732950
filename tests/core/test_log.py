import inspect
import os

import pytest

from lightning_kit import get_pylogger


def test_rank_is_decided_at_each_call_and_the_caller_is_reported(caplog):
    log = get_pylogger("example")
    os.environ["RANK"] = "1"
    log.warning("from rank one")
    os.environ["RANK"] = "0"
    line = inspect.currentframe().f_lineno + 1
    log.warning("from rank %s", "zero")
    assert [(r.message, r.pathname, r.lineno) for r in caplog.records] == [("from rank zero", __file__, line)]


@pytest.mark.parametrize(
    "environment", [{"LOCAL_RANK": "1"}, {"LOCAL_RANK": "0", "NODE_RANK": "1"}, {"SLURM_PROCID": "2"}]
)
def test_other_launchers_ranks_are_silent(environment, caplog):
    os.environ.update(environment)
    get_pylogger("example").error("not from rank zero")
    assert not caplog.records
