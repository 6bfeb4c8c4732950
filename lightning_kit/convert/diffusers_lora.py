"""Writing LoRAs as a diffusers pipeline's `save_lora_weights` does, from what a checkpoint notes of them."""

import json
import posixpath
from typing import Any

from lightning_kit.checkpoint.descriptions.adapters import PEFT_PREFIX, adapter_keys
from lightning_kit.checkpoint.descriptions.pretrained import from_json
from lightning_kit.checkpoint.descriptions.trained import outside
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.convert.adapter_folder import (
    described_adapters,
    library_class,
    tensors_of,
    whole_adapters,
)
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import join
from lightning_kit.errors import ConfigError
from lightning_kit.io.outputs import OUTPUT_MARK, check_file, refuse_file
from lightning_kit.io.storage import PathLike, absolute, atomic_write, make_folder
from lightning_kit.io.tensor_file import save_tensors

_WEIGHTS = "pytorch_lora_weights.safetensors"
# The parts into which pipelines load a LoRA, by where their classes are. They pass over any other in silence.
_PARTS = {
    "diffusers.models.unets.": "unet",
    "diffusers.models.transformers.": "transformer",
    "transformers.models.clip.modeling_clip.CLIPText": "text_encoder",
}
# Only its name tells which of a pipeline's encoders one is: as in a pipeline, or in diffusers' scripts.
_ENCODERS = {
    "text_encoder": "text_encoder",
    "text_encoder_1": "text_encoder",
    "text_encoder_one": "text_encoder",
    "text_encoder_2": "text_encoder_2",
    "text_encoder_two": "text_encoder_2",
}
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its like rewrite it.
_NOT_FOR_A_PIPELINE = ("auto_mapping", "peft_version", "init_lora_weights", "eva_config", "lora_dropout")


def write_lora(
    reader: CheckpointReader, weights: str | None, submodule: str | None, out: PathLike, *, overwrite: bool
) -> None:
    """Write the active adapter of each model, or of those at or beneath `submodule`, into one file."""
    adapters = _by_part(_active_adapters(reader, submodule))
    path = posixpath.join(absolute(out), _WEIGHTS)
    refuse_file(out)
    check_file(path, "safetensors", overwrite=overwrite)
    state = reader.state(weights, only=adapter_keys(adapters))
    tensors = {}
    configs = {}
    for part, adapter in adapters.items():
        for key, tensor in tensors_of(adapter, state).items():
            tensors[join(part, key.removeprefix(PEFT_PREFIX))] = tensor
        for field, value in from_json(adapter["config"]).items():
            # An older PEFT refuses a field that it does not know, even if that is unset.
            if not (value is None or value is False or field in _NOT_FOR_A_PIPELINE):
                configs[join(part, field)] = value
    make_folder(out)
    with atomic_write(path) as file:
        save_tensors(file, tensors, made_as=OUTPUT_MARK, lora_adapter_metadata=json.dumps(configs, indent=2))
        reader.check_unchanged()


def _active_adapters(reader: CheckpointReader, submodule: str | None) -> dict[str, Any]:
    """By the names of their models."""
    described = described_adapters(reader)
    within = join(submodule or "", "")
    chosen = {}
    for model in (name for name in described if f"{name}.".startswith(within)):
        adapters = whole_adapters(reader, model, described[model])
        active = [name for name, adapter in adapters.items() if adapter.get("active", True)]
        if len(active) > 1:
            raise _refusal(model, f"the file holds one adapter, and {first_names(active)} are active")
        if active:
            chosen[model] = adapters[active[0]]
            _check_lora(model, chosen[model])
    if not chosen:
        raise ConfigError(
            f"No adapter was active in {submodule or 'the module'} when {reader.path} was saved. These "
            f"models have adapters: {', '.join(described)}. Name an active one with submodule=."
        )
    trained = next(iter(chosen.values())).get("trained_outside", [])
    for model in chosen:
        trained = outside(model, trained)
    if trained := [name for name in trained if name.startswith(within)]:
        raise ConfigError(
            f"A pipeline's LoRA can hold only {', '.join(chosen)}, and {first_names(trained)} trained "
            "outside. Export to a .safetensors file, which has every weight, or name one model with "
            "submodule=."
        )
    return chosen


def _check_lora(model: str, adapter: dict[str, Any]) -> None:
    config = json.loads(adapter["config"])
    if config["peft_type"] != "LORA":
        raise _refusal(model, f"its adapter is {config['peft_type']}, and no LoRA")
    if config["init_lora_weights"] not in _LEAVE_THE_BASE:
        raise _refusal(model, f"init_lora_weights={config['init_lora_weights']!r} has changed its base")
    if others := [own for key, own in adapter["keys"].items() if ".lora_" not in key]:
        raise _refusal(model, f"it needs {first_names(others)}, and a pipeline loads only LoRA's own tensors")


def _by_part(adapters: dict[str, Any]) -> dict[str, Any]:
    """From the module's names for the models to a pipeline's."""
    models: dict[str, str] = {}
    for model, adapter in adapters.items():
        part = _part_of(model, adapter)
        if models.setdefault(part, model) != model:
            raise _refusal(model, f"both it and {models[part]} would be the pipeline's {part}")
    return {part: adapters[model] for part, model in models.items()}


def _part_of(model: str, adapter: dict[str, Any]) -> str:
    part = next((part for home, part in _PARTS.items() if library_class(adapter).startswith(home)), None)
    if part is None:
        raise _refusal(
            model,
            "it is no UNet or transformer of diffusers', and no CLIP text encoder. For a part of one, add "
            "the adapter to the whole model, and name the part in target_modules",
        )
    if part != "text_encoder":
        return part
    if json.loads(adapter["config"]).get("use_dora"):
        raise _refusal(model, "a pipeline loads a text encoder's DoRA without its magnitudes")
    name = model.rpartition(".")[2]
    if name not in _ENCODERS:
        raise _refusal(
            model,
            "its name does not say which of a pipeline's text encoders it is. Save the module with it under "
            f"one of these: {', '.join(_ENCODERS)}",
        )
    return _ENCODERS[name]


def _refusal(model: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{model or 'The module'} cannot be written for load_lora_weights: {cause}. Name another model with "
        "submodule=, or use format='pretrained', which merges adapters in."
    )
