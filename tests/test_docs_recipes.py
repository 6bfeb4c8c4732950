"""The how-to pages, with stand-ins for the template, the cluster, the bucket and the pretrained model.

The rest is followed by test_docs.py (runs.md), test_docs_serving.py (what needs ONNX or diffusers),
tests/examples/ (examples.md and the Hydra app), tests/downstream/ (the libraries' samples) and
tests/callbacks/test_momentum_teacher.py.
"""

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
from tests.examples.script import example
from tests.helpers import ROOT, assert_identical
from tests.test_docs import finish, put_on_path, reader, recipe, shell
from tests.versions import weights_only


@pytest.fixture
def person():
    with reader(with_model=True) as made:
        yield made


def test_lightning_hydra_template(person, monkeypatch):
    (_, added), command, evaluation, resumable = recipe("projects.md", "Add it to lightning-hydra-template")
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

    person.follow([resumable])
    assert sorted(path.name for path in Path("outputs/first").rglob("*.ckpt")) == ["best.ckpt", "last.ckpt"]


def test_lightnings_cli(person):
    person.follow(recipe("projects.md", "Add it to LightningCLI"))
    facts = kit.read_metadata("run/last.ckpt")
    assert (facts["averages"], list(facts["omitted"])) == ({"ema": 200}, ["base.0.weight"])
    assert kit.read_metadata("run/model.pt2")["step"] == 200


def test_the_same_command_starts_a_run_and_continues_it(person):
    script, command = recipe("training.md", "Resume after a kill")
    stopped_early = (script[0], script[1].replace("max_epochs=5", "max_steps=130"))
    person.follow([stopped_early, command])
    person.follow([script, command, ("text", "Restoring states from .../runs/first/last.ckpt")])
    person.follow([("bash", "python train.py runs/whole")])
    continued, whole = (torch.load(f"runs/{run}/last.ckpt") for run in ("first", "whole"))
    assert_identical(continued["state_dict"], whole["state_dict"])


def test_slurm_requeues_the_job_which_ends_as_if_it_had_not_stopped(person):
    person.follow(recipe("training.md", "Resume on SLURM"))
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
    script, _ = recipe("training.md", "Resume after a kill")
    steps = [script, *recipe("training.md", "Keep checkpoints on S3")]
    with server(None) as bucket:
        person.follow([(language, body.replace("s3://my-bucket", bucket)) for language, body in steps])
        Path("train.py").write_text(Path("train.py").read_text().replace("max_epochs=5", "max_epochs=6"))
        command = f"python train.py {bucket}/first"
        person.follow([("bash", command), ("text", "Restoring states from .../first/last.ckpt")])
        assert kit.read_metadata(f"{bucket}/first/last.ckpt")["averages"] == {"ema": 600}


def test_the_adapter_and_the_merged_model_give_the_averages_results(person):
    example("random_gpt2").save_random_gpt2("tiny", vocab_size=257, n_embd=64, n_layer=1, n_head=2)
    steps = recipe("lora.md", "Fine-tune a language model and publish the adapter")
    steps += recipe("lora.md", "Publish a merged model")
    person.follow([(language, body.replace("distilbert/distilgpt2", "tiny")) for language, body in steps])

    model, tokens = person.namespace["model"].eval(), torch.arange(8)[None]
    with kit.use_weights(model, "ema"), torch.no_grad():
        averaged = model.net(tokens).logits
    with kit.use_weights(model, "training"), torch.no_grad():
        assert not torch.allclose(model.net(tokens).logits, averaged, atol=1e-4)
    for name in ("loaded", "merged"):
        torch.testing.assert_close(person.namespace[name](tokens).logits, averaged)


def test_another_librarys_average_goes_on(person):
    person.follow(recipe("libraries.md", "Keep the average of a run that is under way"))
    assert kit.read_metadata("theirs.ckpt")["layout"] == "ema-pytorch"
    assert person.namespace["average"].num_updates > kit.read_metadata("ours.ckpt")["averages"]["ema"] > 0
