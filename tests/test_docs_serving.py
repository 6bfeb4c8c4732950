"""The how-to recipes that need ONNX Runtime or diffusers. `nox -s serving` has those packages."""

import re
from pathlib import Path

import pytest

import lightning_kit as kit
from tests.cli.folders import run
from tests.test_docs import blocks, read, reader, recipe
from tests.versions import needs

pytest.importorskip("onnxruntime")
pytest.importorskip("diffusers")
pytestmark = needs("torch", "2.9")


def test_the_page_goes_as_told_and_each_command_of_its_table_runs():
    page = read("how-to/serving.md")
    with reader(with_model=True) as person:
        person.follow(blocks(page))
        commands = re.findall(r"^\|.*\| `lightning-kit (.*?)` \|", page, re.MULTILINE)
        assert len(commands) == 4
        for command in commands:
            assert run(command).endswith(f"Wrote {command.split()[2]}\n")
    for path in ("model.onnx", "model.pt2", "converted.onnx"):
        assert kit.read_metadata(path)["weights"] == "ema"


def test_a_lora_for_a_diffusers_pipeline():
    with reader(with_model=False) as person:
        person.follow(recipe("lora.md", "Publish a LoRA for a diffusers pipeline"))
    assert Path("lora/pytorch_lora_weights.safetensors").is_file()
