import gc
import sys
from pathlib import Path

import hydra
import pytest

from lightning_kit import LightningKitWarning
from lightning_kit.hparams.provenance import hydra_job_config


@pytest.fixture
def run_job(monkeypatch):
    Path("app.yaml").write_text("a: 0\nb: ${a}\n")
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", ["app.py", "hydra.run.dir=same", *quiet])
    return lambda job: hydra.main(str(Path.cwd()), "app", version_base="1.3")(job)()


def test_an_interrupted_job_with_the_same_settings_is_not_taken_for_the_running_one(run_job):
    def job(config):
        gc.collect()
        found.append(hydra_job_config() is config)
        raise KeyboardInterrupt

    found, kept = [], []
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt) as interrupt:
            run_job(job)
        kept.append(interrupt)  # As a notebook keeps it.
    assert found == [True] * 3
    assert hydra_job_config() is None


def test_a_job_that_froze_the_collector_gets_the_composed_config_and_a_warning(run_job):
    def job(config):
        gc.freeze()
        with pytest.warns(LightningKitWarning, match="without the job's own changes"):
            found.append(dict(hydra_job_config()))

    found = []
    run_job(job)
    assert found == [{"a": 0, "b": 0}]
