"""docs/serving.md. `nox -s serving` has the packages that it needs."""

import re
from pathlib import Path

import pytest

import lightning_kit as kit
from tests.cli.folders import run
from tests.test_docs import blocks, read, reader
from tests.versions import needs

pytest.importorskip("onnxruntime")
pytest.importorskip("diffusers")
pytestmark = needs("torch", "2.9")


@pytest.mark.filterwarnings("ignore:A diffusers pipeline loads nothing")
def test_the_page_goes_as_told_and_each_command_of_its_table_runs():
    page = read("serving.md")
    with reader(with_model=True) as person:
        person.follow(blocks(page))
        assert kit.read_metadata("converted.onnx")["weights"] == "ema"
        assert Path("lora/pytorch_lora_weights.safetensors").is_file()
        commands = re.findall(r"^\|.*\| `lightning-kit (.*?)` \|", page, re.MULTILINE)
        assert len(commands) == 8
        for command in commands:
            checkpoint = "tuned.ckpt" if "--format" in command else "best.ckpt"
            command = command.replace("best.ckpt", checkpoint).replace("package.module:Class", "model:Model")
            assert run(command).endswith(f"Wrote {command.split()[2]}\n")
