import inspect
import os

import pytest

from lightning_kit import get_pylogger
from tests.helpers import run_python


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


IMPORT_ALL = """
import importlib, logging, os, pkgutil, signal, sys, warnings
import hydra, lightning.pytorch, pytorch_lightning, torch, torch._dynamo, torch.export, tqdm.auto

def process():
    loggers = [each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)]
    return (
        {each.name: (each.level, each.handlers[:]) for each in loggers if each.level or each.handlers},
        logging.root.handlers[:],
        [signal.getsignal(number) for number in signal.valid_signals()],
        (dict(os.environ), sys.meta_path[:], sys.path[:], warnings.filters[:]),
        torch.get_rng_state().tolist(),
    )

before = process()
import lightning_kit
for module in pkgutil.walk_packages(lightning_kit.__path__, "lightning_kit."):
    importlib.import_module(module.name)
assert "lightning_kit.callbacks.ema" in sys.modules
assert process() == before

from lightning_kit.trainer.log import KitLogger
log = KitLogger("lightning_kit.feature")
log.info("100% shown without any set-up")
logging.basicConfig(format="root: %(message)s")
log.info("shown once")
logging.getLogger("lightning_kit").setLevel(logging.WARNING)
log.info("silenced")
"""


def test_importing_changes_nothing_and_the_kits_lines_still_show_once():
    lines = run_python("-c", IMPORT_ALL).stderr.splitlines()
    assert lines[-2:] == ["100% shown without any set-up", "root: shown once"]
