"""experiment=lora under trainer=fsdp and trainer=deepspeed. It is slow, so `nox -s deepspeed` names it."""

import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lightning_kit import ConfigError, export_weights, read_metadata
from tests.distributed.launch import launch
from tests.examples.script import example, run_here
from tests.helpers import assert_identical


def weights_of(run, which):
    export_weights(run / "checkpoints/last.ckpt", run / which, weights=which, format="peft")
    return load_file(run / which / "adapter_model.safetensors")


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_killed_run_resumes_to_the_same_end_and_exports_the_average(accelerator, engine):
    if engine != "fsdp":
        pytest.importorskip("deepspeed")
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 CUDA devices")
    whole, killed = Path("outputs/whole"), Path("outputs/killed")
    _, output = launch(accelerator, [f"example_checks.check_one_run_ends_and_one_is_killed[{engine}]"], ".")
    assert "Traceback" not in output, output[-8000:]
    assert read_metadata(killed / "checkpoints/last.ckpt")["step"] == 3
    passed, output = launch(accelerator, [f"example_checks.check_the_killed_run_continues[{engine}]"], ".")
    assert list(map(len, passed)) == [1, 1], output[-8000:]

    for which in ("training", "ema"):
        assert_identical(weights_of(killed, which), weights_of(whole, which))
    assert_identical(load_file(killed / "adapter/adapter_model.safetensors"), weights_of(whole, "ema"))

    # PEFT alone gives the score that the ranks found for the average.
    scores = dict(re.findall(r"^Test, (averaged|training).* loss ([\d.]+)", output, re.MULTILINE))
    tokens = example("lora").Text("gpt2", None, "utf-8", length=16, batch_size=4, held_out=4).test
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("gpt2"), killed / "adapter")
    assert tuned(tokens, labels=tokens).loss.item() == pytest.approx(float(scores["averaged"]), abs=2e-4)
    assert abs(float(scores["averaged"]) - float(scores["training"])) > 4e-4


def test_a_model_that_fsdp_could_not_test_after_its_fit_is_refused_before_it():
    patched = "trainer.strategy._target_=tests.distributed.engines.CpuFSDP"
    with pytest.raises(ConfigError, match="wraps its layers in configure_model"):
        run_here("trainer=fsdp", patched, "trainer.accelerator=cpu", "logger=csv")
