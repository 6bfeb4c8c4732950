"""Noting at save time what it takes to build the module's transformers and diffusers models again."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from torch import nn
from torch.optim import Optimizer

from lightning_kit.checkpoint.descriptions.adapters import jsonable
from lightning_kit.checkpoint.descriptions.trained import Trained, outside
from lightning_kit.core.attached import attached
from lightning_kit.core.internals import removed_children
from lightning_kit.core.names import class_name, join, unwrap_model
from lightning_kit.core.secret_keys import looks_secret
from lightning_kit.errors import without_passwords

# Where the model was loaded from, and choices of kernels, which may be fetched from the Hub.
_LOCAL = re.compile(r"_?((base_model_)?name_or_path|(attn|experts)_implementation(_internal)?)")


class AdaptedLayer(BaseModel):
    """What a PEFT layer's output depends on, besides its tensors and the adapters' configs."""

    active: list[str]
    scaling: dict[str, float] = {}


class Pretrained(BaseModel):
    """One model. Configs are JSON."""

    obstacle: str = ""  # why it cannot be exported, in which case the rest is empty
    kind: str = ""
    config_kind: str = ""  # diffusers' configs have no class
    config: str = "{}"
    generation_config: str = ""
    source: str = ""  # the folder or the name on the Hub that it was loaded from
    unset: list[str] = []  # attributes that are None, such as a pooler that was left out
    adapters: dict[str, str] = {}
    layers: dict[str, AdaptedLayer] = {}
    unused: list[str] = []  # the parts for which an adapter has a copy that stands in
    trained_outside: list[str] = []  # the rest of the module's trained parameters


def model_classes() -> tuple[type, ...]:
    """The base classes of the libraries that this process has imported."""
    homes = {
        "transformers.modeling_utils": "PreTrainedModel",
        "diffusers.models.modeling_utils": "ModelMixin",
    }
    return tuple(getattr(sys.modules[home], name) for home, name in homes.items() if home in sys.modules)


def describe_pretrained(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> dict[str, Any]:
    """Each outermost such model, by name."""
    classes = model_classes()
    found = list(_find(module, "", {}, classes)) if classes else []
    trained = attached(module, Trained).note(optimizers) if found else ()
    described = {}
    for name, model, adapters in found:
        try:
            record = _describe(model, adapters)
            record.trained_outside = outside(owner_of(name), trained)
        except Exception as error:  # Nothing that an export needs is worth a lost save.
            record = Pretrained(obstacle=f"its config could not be recorded ({type(error).__name__})")
        described[name] = record.model_dump(exclude_defaults=True)
    return described


def owner_of(name: str) -> str:
    """The name of the PeftModel around a model, which has tensors too, or else the model's own."""
    return name.removesuffix("base_model.model").removesuffix(".")


def _find(
    module: nn.Module, name: str, adapters: dict[str, Any], classes: tuple[type, ...]
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each model comes with the configs of the adapters that were put into it, or around it."""
    module = unwrap_model(module)
    peft = sys.modules.get("peft")
    is_peft_model = peft and isinstance(module, peft.PeftModel)
    own = module.peft_config if is_peft_model else vars(module).get("peft_config")
    if peft and isinstance(own, dict) and all(isinstance(each, peft.PeftConfig) for each in own.values()):
        adapters = {**adapters, **own}
    if isinstance(module, classes) and hasattr(module, "config"):
        yield name, module, adapters
    else:
        for leaf, child in module.named_children():
            yield from _find(child, join(name, leaf), adapters, classes)


def _describe(model: Any, adapters: dict[str, Any]) -> Pretrained:
    is_diffusers = isinstance(model.config, dict)
    config = dict(model.config) if is_diffusers else model.config.to_dict()
    config.pop("_use_default_values", None)  # It would undo what `register_to_config` has changed since.
    if config.get("quantization_config"):
        return Pretrained(obstacle="it is quantised")
    if any(each.is_prompt_learning for each in adapters.values()):
        return Pretrained(obstacle="its adapter learns a prompt, which no weight can hold")
    layers = dict(adapted_layers(model)) if adapters else {}
    if any(getattr(layer, "merged", False) for layer in layers.values()):
        return Pretrained(obstacle="its adapter was merged into the base when the file was saved")
    generation = getattr(model, "generation_config", None)
    states = {name: _state_of(layer) for name, layer in layers.items()}
    return Pretrained(
        kind=class_name(model),
        config_kind="" if is_diffusers else class_name(model.config),
        config=_as_json(config),
        generation_config=_as_json(json.loads(generation.to_json_string())) if generation else "",
        source=str(config.get("_name_or_path") or ""),
        unset=[name for name, value in vars(model).items() if value is None] + removed_children(model),
        adapters={name: _as_json(each.to_dict()) for name, each in adapters.items() if layers},
        layers=states,
        unused=[
            f"{name}.original_module"
            for name, state in states.items()
            if any(each in getattr(layers[name], "modules_to_save", ()) for each in state.active)
        ],
    )


def adapted_layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """PEFT's outermost layers."""
    peft = sys.modules["peft"]
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    module = unwrap_model(module)
    if isinstance(module, kinds):
        yield name, module
    else:
        for leaf, child in module.named_children():
            yield from adapted_layers(child, join(name, leaf))


def _state_of(layer: Any) -> AdaptedLayer:
    scaling = vars(layer).get("scaling")
    return AdaptedLayer(
        active=[] if layer.disable_adapters else list(layer.active_adapters),
        scaling=scaling if isinstance(scaling, dict) else {},
    )


def _as_json(config: dict[str, Any]) -> str:
    return json.dumps(from_json(json.dumps(config, default=jsonable)), indent=2)


def from_json(text: str) -> Any:
    """A config without secrets and local names, at any depth. A label called "password" has a number."""

    def public(entries: dict[str, Any]) -> dict[str, Any]:
        return {
            key: without_passwords(value) if isinstance(value, str) else value
            for key, value in entries.items()
            if not (_LOCAL.fullmatch(key) or (isinstance(value, str) and looks_secret(key, value)))
        }

    return json.loads(text, object_hook=public)
