"""PEFT adapters: noting at save time how to write one, and writing it later without PEFT or the model."""

import json
import posixpath
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_kit.core.content import is_dtensor
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key, join, named_modules, named_parameters, own_class, unwrap_model
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State
from lightning_kit.errors import ConfigError
from lightning_kit.io.storage import PathLike, absolute, atomic_write, make_folder
from lightning_kit.io.tensor_file import save_tensors


def describe_adapters(module: nn.Module) -> dict[str, Any]:
    """For each PeftModel in the module, by name: its adapters' configs, and what PEFT calls each tensor."""
    if (peft := sys.modules.get("peft")) is None:
        return {}
    models = {name: model for name, model in named_modules(module) if isinstance(model, peft.PeftModel)}
    return {
        prefix: {adapter: _describe(peft, model, prefix, adapter) for adapter in model.peft_config}
        for prefix, model in models.items()
    }


def _describe(peft: Any, model: Any, prefix: str, adapter: str) -> dict[str, Any] | None:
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
    parameters = dict(named_parameters(model))
    in_adapter = {id(parameters.get(key)) for key in keys.values()}
    return {
        "config": json.dumps(_config(model, config), indent=2, default=jsonable),
        "keys": {key: join(prefix, own) for key, own in keys.items()},
        "left_out": [
            name
            for name, parameter in parameters.items()
            if parameter.requires_grad
            and id(parameter) not in in_adapter
            and not model.peft_config.keys() & name.split(".")
        ],
        "unknown_base": config.base_model_name_or_path if is_resized is None else None,
    }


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


def choose_model(described: dict[str, Any], submodule: str | None, path: PathLike) -> dict[str, Any]:
    """The adapters of the one PeftModel, or of the one that `submodule` names."""
    names = [name for name in described if submodule in (None, name)]
    if len(names) != 1:
        raise ConfigError(
            f"Name one of the PEFT models in {path} with submodule=: {', '.join(described)}."
            if described
            else f"{path} describes no PEFT adapter. That takes a module with a PeftModel in it, and a "
            "Trainer with TrainableOnlyCheckpoint. Use format='safetensors' for other files."
        )
    adapters: dict[str, Any] = described[names[0]]
    if unwritable := [name for name, adapter in adapters.items() if adapter is None]:
        raise ConfigError(
            f"PEFT needs the model itself to write the adapter {first_names(unwritable)}. "
            "Call load_weights on the model, and then its save_pretrained."
        )
    return adapters


def write_adapters(adapters: dict[str, Any], state: State, out: PathLike) -> None:
    """Lay them out as `save_pretrained` does: "default" in the folder, any other in a subfolder."""
    for name, adapter in adapters.items():
        if missing := [key for key in adapter["keys"].values() if key not in state]:
            raise ConfigError(
                f"The module's save hook dropped or renamed {first_names(missing)}. "
                "Call load_weights on the model, and then its save_pretrained."
            )
        if adapter["left_out"]:
            warn(f"{first_names(adapter['left_out'])} trained outside the adapter, which will not hold them.")
        if base := adapter.get("unknown_base"):
            warn(
                f"The config of {base} was not on the machine that saved, so the vocabulary is taken to be "
                "unchanged. If it was resized, call load_weights on the model, and then its save_pretrained."
            )
        if name in ("", ".", "..") or set(name) & set("/\\:"):
            raise ConfigError(f"The adapter's name {name!r} cannot be a folder's. Use format='safetensors'.")
        folder = absolute(out) if name == "default" else posixpath.join(absolute(out), name)
        make_folder(folder)
        with atomic_write(posixpath.join(folder, "adapter_model.safetensors")) as file:
            save_tensors(file, {key: state[own] for key, own in adapter["keys"].items()})
        with atomic_write(posixpath.join(folder, "adapter_config.json")) as file:
            file.write(adapter["config"].encode())
