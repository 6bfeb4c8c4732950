"""Noting at save time how to write each PEFT adapter, so that an export needs neither PEFT nor the model."""

import json
import math
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_kit.checkpoint.descriptions.trained import Trained, outside
from lightning_kit.core.attached import attached
from lightning_kit.core.content import is_dtensor
from lightning_kit.core.names import dotted_name, join, named_modules, own_class, unwrap_model
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State, own_entries

PEFT_PREFIX = "base_model.model."  # What a PeftModel calls the model inside it.
_MODEL_BASES = ("transformers.modeling_utils.PreTrainedModel", "diffusers.models.modeling_utils.ModelMixin")


def describe_adapters(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> dict[str, Any]:
    """For each model that has adapters, by name: their configs, and what PEFT calls each tensor."""
    peft = sys.modules.get("peft")
    if peft is None:
        return {}
    models = _adapted_models(peft, module)
    trained = attached(module, Trained).note(optimizers) if models else ()
    described = {}
    for prefix, model in models.items():
        try:
            described[prefix] = _describe(peft, model, prefix, trained, is_part=_is_part(module, prefix))
        except Exception:  # Nothing that an export needs is worth a lost save.
            described[prefix] = dict.fromkeys(model.peft_config)
    return described


def _adapted_models(peft: Any, module: nn.Module) -> dict[str, Any]:
    """Each PeftModel, and each other model into which `add_adapter` or PEFT itself has put layers."""
    models: dict[str, Any] = {}
    for name, model in named_modules(module):
        if isinstance(model, peft.PeftModel):
            models[name] = model
        elif _has_configs(peft, model):
            is_inside = any(name.startswith(join(outer, "")) for outer in models)
            is_tuner = isinstance(model, peft.tuners.tuners_utils.BaseTuner)
            if not (is_inside or is_tuner) and _layers(peft, model):  # A merge may leave the configs behind.
                models[name] = model
    return models


def _has_configs(peft: Any, model: nn.Module) -> bool:
    """A user's module may keep its own settings under the same name."""
    configs = vars(model).get("peft_config")
    values = configs.values() if isinstance(configs, dict) else ()
    return bool(values) and all(isinstance(each, peft.PeftConfig) for each in values)


def _layers(peft: Any, model: nn.Module) -> dict[str, Any]:
    """PEFT's layers, by the names that a config's patterns see."""
    kind = peft.tuners.tuners_utils.BaseTunerLayer
    parallel = parallel_parts(model)
    return {
        without_parallel(name, parallel): each
        for name, each in named_modules(model)
        if isinstance(each, kind)
    }


def _describe(
    peft: Any, model: Any, prefix: str, trained: Collection[str], *, is_part: bool
) -> dict[str, Any]:
    """An adapter is None if PEFT computes what it saves, where LoRA and most others only rename it."""
    is_injected = not isinstance(model, peft.PeftModel)
    base = model if is_injected else unwrap_model(model.get_base_model())
    start = PEFT_PREFIX if is_injected else ""
    layers = _layers(peft, base)
    active = {name for each in layers.values() if not each.disable_adapters for name in each.active_adapters}
    # PEFT would gather shards, of which only the names are wanted.
    state = {
        key: torch.empty(value.shape, device="meta") if is_dtensor(value) else value
        for key, value in own_entries(model).items()
    }
    parallel = parallel_parts(model)
    identities = {without_parallel(key, parallel): id(value) for key, value in state.items()}
    names = {identity: name for name, identity in identities.items()}
    described: dict[str, Any] = dict.fromkeys(model.peft_config)
    held: dict[str, set[int]] = {}
    for adapter, config in model.peft_config.items():
        if config.is_prompt_learning:
            continue
        is_resized = _is_resized(model, config.base_model_name_or_path)
        saved = _saved_by_peft(peft, model, state, adapter, is_resized=bool(is_resized))
        if all(id(value) in names for value in saved.values()):
            held[adapter] = set(map(id, saved.values()))
            fields = _config(base, config) | _changed_scales(layers, adapter, config)
            described[adapter] = {
                "config": json.dumps(fields, indent=2, default=jsonable),
                "keys": {start + key: join(prefix, names[id(value)]) for key, value in saved.items()},
                "injected": is_injected,
                "active": adapter in active,
                "library_class": None if is_part else _library_class(base),
                "trained_outside": outside(prefix, trained),
                "unknown_base": config.base_model_name_or_path if is_resized is None else None,
            }
    # What an adapter saves without its name is the base's, such as a bias.
    of_adapters = {each for adapter in held for each in held[adapter] if adapter in names[each].split(".")}
    moved = set(trained)
    in_base = [n for n, each in identities.items() if join(prefix, n) in moved and each not in of_adapters]
    for adapter in held:
        described[adapter]["left_out"] = [name for name in in_base if identities[name] not in held[adapter]]
    return described


def _is_resized(model: Any, base: str | None) -> bool | None:
    """Whether the vocabulary differs from the pretrained model's. None if its config is not at hand."""
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not (size and base):
        return False
    try:
        file = sys.modules["transformers"].utils.cached_file(base, "config.json", local_files_only=True)
        return bool(size != type(model.config).from_pretrained(file).vocab_size) if file else None
    except OSError:
        return None


def _saved_by_peft(peft: Any, model: Any, state: State, adapter: str, *, is_resized: bool) -> State:
    config = model.peft_config[adapter]
    # With the base's name PEFT would ask the Hub. Without it, "auto" still finds targeted embeddings.
    base = config.base_model_name_or_path
    config.base_model_name_or_path = None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            saved: State = peft.get_peft_model_state_dict(
                model, dict(state), adapter, save_embedding_layers=is_resized or "auto"
            )
            return saved
    finally:
        config.base_model_name_or_path = base


def _config(base: nn.Module, config: Any) -> dict[str, Any]:
    """The config as `save_pretrained` completes it."""
    fields = {**config.to_dict(), "inference_mode": True}
    if config.base_model_name_or_path is None:
        fields["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        kind = own_class(base)
        fields["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return fields


def _changed_scales(layers: Mapping[str, Any], adapter: str, config: Any) -> dict[str, Any]:
    """The field that gives a LoRA's layers the scales that `set_adapters` has left in them, if it has."""
    alphas = {}
    for name, layer in layers.items():
        if config.peft_type == "LORA" and adapter in getattr(layer, "scaling", ()):
            rank = layer.r[adapter]
            alpha = float(layer.scaling[adapter]) * (math.sqrt(rank) if config.use_rslora else rank)
            if not math.isclose(alpha, layer.lora_alpha[adapter]):
                alphas[f"^{re.escape(name)}"] = alpha
    if not alphas:
        return {}
    rest = {pattern: alpha for pattern, alpha in config.alpha_pattern.items() if pattern not in alphas}
    return {"alpha_pattern": alphas | rest}  # The first match counts.


def _library_class(model: nn.Module) -> str | None:
    """The model class of transformers' or diffusers' that it is, or derives from. A block has none."""
    names = [dotted_name(kind) for kind in type(model).__mro__]
    if set(names).isdisjoint(_MODEL_BASES):
        return None
    return next(name for name in names if name.startswith(("transformers.", "diffusers.")))


def _is_part(module: nn.Module, prefix: str) -> bool:
    """Whether it is inside one of the libraries' own models, as a UNet's transformers are."""
    around = (
        each for name, each in named_modules(module) if name != prefix and prefix.startswith(join(name, ""))
    )
    return any(_library_class(each) not in (None, *_MODEL_BASES) for each in around)


def jsonable(value: Any) -> Any:
    """For what `json.dumps` does not know. A config may hold sets, arrays and OmegaConf's containers."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set):
        return sorted(value)
    return list(value) if isinstance(value, Iterable) else str(value)


def adapter_keys(*models: dict[str, Any]) -> set[str]:
    """Our names for the tensors that these models' adapters hold."""
    return {key for model in models for each in model.values() if each for key in each["keys"].values()}
