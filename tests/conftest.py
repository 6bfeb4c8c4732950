import argparse
import functools
import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path

# Set before anything imports the libraries that read them; subprocesses inherit them.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(
        filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    ),
)

# Nothing here imports torch: xdist's controller would, while its workers wait to be started.
import pytest
from click.testing import CliRunner, Result
from hydra.core.hydra_config import HydraConfig
from hypothesis import settings

from lightning_kit.core.versions import is_at_least
from tests.systems import CANNOT_RUN

# Python 3.14 needs both: the line of docs/how-to/projects.md, and workers that do not each import torch anew.
argparse.ArgumentParser._check_help = lambda *_: None
multiprocessing.set_forkserver_preload(
    ["pytest", "tests.resume_helpers", "lightning_kit.callbacks.exact_resume"]
)

if not is_at_least("click", "8.2"):  # Its runner gives either both streams as one, or each alone.
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)
    Result.output = property(lambda result: result.stderr + result.stdout)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="also run the tests that are marked matrix")


def pytest_collection_modifyitems(config, items):
    """The matrix of strategies runs on request. Naming a file or a folder asks for all of its tests."""
    if config.getoption("--matrix") or config.args_source is pytest.Config.ArgsSource.ARGS:
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("matrix")])
    items[:] = [item for item in items if not item.get_closest_marker("matrix")]


def pytest_collection_finish():
    # The suite builds thousands of Trainers, and each would search all installed packages for callbacks.
    for package in ("lightning_fabric", "lightning.fabric"):
        if hasattr(registry := sys.modules.get(f"{package}.utilities.registry"), "entry_points"):
            registry.entry_points = functools.cache(registry.entry_points)
    gc.set_threshold(10_000)  # Lower than at startup, as finished Trainers hold memory and workers.


def pytest_runtest_setup(item):
    import torch

    if item.nodeid.startswith(CANNOT_RUN):
        pytest.skip(f"cannot run on {sys.platform}")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """On an older stack, a test ends at a feature that needs a newer one."""
    from tests.versions import missing_feature

    report = yield
    if report.failed and (reason := missing_feature(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], reason)
    return report


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Spares each collection a walk through all that is imported by now, also after a `gc.unfreeze`."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder, and leaves the environment as it was."""
    monkeypatch.chdir(tmp_path)
    # Lightning leaves Ctrl-C ignored after one, and so does a shell for its background jobs.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # TensorBoard reads a second's files in the order of their numbers as text, so 100 would come before 99.
    if events := sys.modules.get("tensorboard.summary.writer.event_file_writer"):
        monkeypatch.setattr(events, "_global_uid", events.AtomicCounter(0))
    environment = dict(os.environ)
    yield
    HydraConfig.instance().cfg = None  # A multirun leaves it set.
    os.environ.clear()
    os.environ.update(environment)
