"""docs/recipes.md, with stand-ins for the template, the cluster and the bucket."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import hydra
import pytest
import torch
import yaml

import lightning_kit as kit
from tests import servers
from tests.helpers import ROOT, assert_identical
from tests.test_docs import blocks, finish, put_on_path, read, reader, shell
from tests.versions import weights_only


def recipe(heading):
    return blocks(read("recipes.md").partition(f"\n## {heading}\n")[2].partition("\n## ")[0])


@pytest.fixture
def person():
    with reader(with_model=True) as made:
        yield made


def test_lightning_hydra_template(person, monkeypatch):
    (_, added), command, evaluation = recipe("lightning-hydra-template")
    shutil.copytree(ROOT / "tests/projects/template", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend("src")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    added, config = yaml.safe_load(added), yaml.safe_load(Path("configs/train.yaml").read_text())
    quiet = [{"override hydra/job_logging": "none"}, {"override hydra/hydra_logging": "none"}]
    config["defaults"] = ["_self_", {"model": "mlp"}, {"callbacks": "default"}, *added["defaults"], *quiet]
    config["hydra"] = {"run": {"dir": "run"}, **added["hydra"]}
    config["callbacks"] = {"ema": {"start_step": 2}}  # The page says that this has no effect here.
    Path("configs/train.yaml").write_text(yaml.safe_dump(config))
    person.follow([command])

    facts = kit.read_metadata("run/epoch=0.ckpt")
    assert (facts["averages"], list(facts["omitted"])) == ({"ema": 4}, ["net.0.weight"])
    assert facts["config"]["callbacks"]["ema"]["decay"] == 0.99
    assert "watch" not in facts["config"]["callbacks"]

    with hydra.initialize_config_dir(str(Path("configs").resolve()), version_base="1.3"):
        cfg = hydra.compose("train")
    model = hydra.utils.instantiate(cfg.model)
    del sys.modules["module"]
    model.test_step = lambda batch: None
    arguments = {"model": model, "dataloaders": model.train_dataloader(), "ckpt_path": "run/epoch=0.ckpt"}
    with pytest.raises(RuntimeError, match="Missing key"):
        hydra.utils.instantiate(cfg.trainer, logger=False).test(**arguments, **weights_only(False))
    person.namespace.update(hydra=hydra, cfg=cfg, logger=False)  # What eval.py has at that line.
    person.follow([evaluation])
    person.namespace["trainer"].test(**arguments)
    assert_identical(
        model.net[2].bias, torch.load("run/epoch=0.ckpt", weights_only=False)["state_dict"]["net.2.bias"]
    )


def test_lightnings_cli(person):
    person.follow(recipe("Lightning's CLI"))
    facts = kit.read_metadata("run/last.ckpt")
    assert (facts["averages"], list(facts["omitted"])) == ({"ema": 200}, ["base.0.weight"])
    assert kit.read_metadata("run/model.pt2")["step"] == 200


def test_slurm_requeues_the_job_which_ends_as_if_it_had_not_stopped(person):
    person.follow(recipe("SLURM"))
    put_on_path("srun", 'echo $$ > task.pid; exec "$@"')
    put_on_path("scontrol", 'echo "$@" > requeued; kill -TERM "$(cat task.pid)"')
    sizes = dict.fromkeys(["SLURM_NNODES", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"], "1")
    ranks = dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")
    os.environ.update(sizes | ranks, SLURM_JOB_NAME="job.sh", SLURM_JOB_ID="7")

    with shell("bash job.sh") as job:
        deadline = time.monotonic() + 240
        while not Path("runs/7/last.ckpt").exists():
            assert job.poll() is None, job.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        os.kill(int(Path("task.pid").read_text()), signal.SIGUSR1)
        finish(job)
    assert Path("requeued").read_text() == "requeue 7\n"
    steps = [kit.read_metadata(f"runs/7/{name}.ckpt")["step"] for name in ("hpc_ckpt_1", "last")]
    assert 50 <= steps[0] <= steps[1] < 500

    person.follow([("bash", "python train.py"), ("text", "Restoring states from .../runs/7/last.ckpt")])
    os.environ["SLURM_JOB_ID"] = "8"
    person.follow([("bash", "python train.py")])
    requeued, whole = (torch.load(f"runs/{job}/last.ckpt") for job in (7, 8))
    assert requeued["global_step"] == 500
    assert_identical(requeued["state_dict"], whole["state_dict"])


@pytest.mark.parametrize("server", [servers.memory, servers.s3])
def test_s3(person, server):
    with server(None) as bucket:
        person.follow([(language, body.replace("s3://my-bucket", bucket)) for language, body in recipe("S3")])
        Path("train.py").write_text(Path("train.py").read_text().replace("max_epochs=1", "max_epochs=2"))
        person.follow([("bash", "python train.py"), ("text", "Restoring states from .../first/last.ckpt")])
        assert kit.read_metadata(f"{bucket}/first/last.ckpt")["averages"] == {"ema": 200}


def test_a_folder_for_from_pretrained(person):
    person.follow(recipe("A folder for from_pretrained"))
    model, tokens = person.namespace["model"].eval(), torch.arange(8)[None]
    with kit.use_weights(model, "ema"):
        torch.testing.assert_close(person.namespace["merged"](tokens).logits, model.net(tokens).logits)
