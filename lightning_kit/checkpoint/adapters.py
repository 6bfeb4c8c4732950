"""Noting at save time how to write each PEFT adapter, so that an export needs neither PEFT nor the model."""

import json
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_kit.checkpoint.trained import outside, trained_names
from lightning_kit.core.content import is_dtensor
from lightning_kit.core.names import clean_key, join, named_modules, own_class, unwrap_model
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State


def describe_adapters(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> dict[str, Any]:
    """For each PeftModel in the module, by name: its adapters' configs, and what PEFT calls each tensor."""
    if (peft := sys.modules.get("peft")) is None:
        return {}
    models = {name: model for name, model in named_modules(module) if isinstance(model, peft.PeftModel)}
    trained = trained_names(module, optimizers) if models else ()
    return {
        prefix: {name: _describe(peft, model, prefix, name, trained) for name in model.peft_config}
        for prefix, model in models.items()
    }


def _describe(
    peft: Any, model: Any, prefix: str, adapter: str, trained: Collection[str]
) -> dict[str, Any] | None:
    """None if PEFT computes what it saves, where LoRA and most others only rename it."""
    config = model.peft_config[adapter]
    if config.is_prompt_learning:
        return None
    # PEFT would gather shards, of which only the names are wanted.
    state = {
        clean_key(key): torch.empty(value.shape, device="meta") if is_dtensor(value) else value
        for key, value in model.state_dict(keep_vars=True).items()
    }
    parallel = parallel_parts(model)
    own_keys = {id(value): without_parallel(key, parallel) for key, value in state.items()}
    is_resized = _is_resized(model, config.base_model_name_or_path)
    saved = _saved_by_peft(peft, model, state, adapter, is_resized=bool(is_resized))
    if not all(id(value) in own_keys for value in saved.values()):
        return None
    keys = {key: own_keys[id(value)] for key, value in saved.items()}
    in_adapter = set(map(id, saved.values()))
    return {
        "config": json.dumps(_config(model, config), indent=2, default=jsonable),
        "keys": {key: join(prefix, own) for key, own in keys.items()},
        "left_out": [
            name
            for identity, name in own_keys.items()
            if join(prefix, name) in trained
            and identity not in in_adapter
            and not _belongs_to_an_adapter(name, model.peft_config)
        ],
        "trained_outside": outside(prefix, trained),
        "unknown_base": config.base_model_name_or_path if is_resized is None else None,
    }


def _belongs_to_an_adapter(name: str, adapters: Collection[str]) -> bool:
    """`original_module` is the idle twin of a layer that `modules_to_save` has copied."""
    return not {*adapters, "original_module"}.isdisjoint(name.split("."))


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
    base, config.base_model_name_or_path = config.base_model_name_or_path, None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            saved: State = peft.get_peft_model_state_dict(
                model, dict(state), adapter, save_embedding_layers=is_resized or "auto"
            )
            return saved
    finally:
        config.base_model_name_or_path = base


def _config(model: Any, config: Any) -> dict[str, Any]:
    """The config as `save_pretrained` completes it."""
    base, fields = unwrap_model(model.get_base_model()), {**config.to_dict(), "inference_mode": True}
    if config.base_model_name_or_path is None:
        fields["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        kind = own_class(base)
        fields["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return fields


def jsonable(value: Any) -> Any:
    """For what `json.dumps` does not know. A config may hold sets, arrays and OmegaConf's containers."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    is_several = isinstance(value, Iterable)
    return sorted(value) if isinstance(value, set) else list(value) if is_several else str(value)


def adapter_keys(*models: dict[str, Any]) -> set[str]:
    """Our names for the tensors that these models' adapters hold."""
    return {key for model in models for each in model.values() if each for key in each["keys"].values()}
