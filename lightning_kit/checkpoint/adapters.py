"""PEFT adapters: noting at save time how to write one, and writing it later without PEFT or the model."""

import json
import posixpath
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import clean_key, join, named_modules, named_parameters
from lightning_kit.core.state import State
from lightning_kit.errors import ConfigError
from lightning_kit.io.storage import PathLike, absolute, atomic_write, make_folder
from lightning_kit.io.tensor_file import write_tensors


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
    state = {clean_key(key): value for key, value in model.state_dict(keep_vars=True).items()}
    own_keys = {id(value): key for key, value in state.items()}
    # With "auto", PEFT would ask the Hub about the embeddings.
    saved = peft.get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=False)
    if not all(id(value) in own_keys for value in saved.values()):
        return None
    in_adapter = {id(value) for value in saved.values()}
    return {
        "config": json.dumps({**config.to_dict(), "inference_mode": True}, indent=2, default=_jsonable),
        "keys": {key: join(prefix, own_keys[id(value)]) for key, value in saved.items()},
        "left_out": [
            name
            for name, parameter in named_parameters(model)
            if parameter.requires_grad
            and id(parameter) not in in_adapter
            and not model.peft_config.keys() & name.split(".")
        ],
    }


def _jsonable(value: Any) -> Any:
    is_several = isinstance(value, Iterable)
    return sorted(value) if isinstance(value, set) else list(value) if is_several else str(value)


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
        if name in ("", ".", "..") or set(name) & set("/\\:"):
            raise ConfigError(f"The adapter's name {name!r} cannot be a folder's. Use format='safetensors'.")
        folder = absolute(out) if name == "default" else posixpath.join(absolute(out), name)
        make_folder(folder)
        with atomic_write(posixpath.join(folder, "adapter_model.safetensors")) as file:
            write_tensors(file, {key: state[own] for key, own in adapter["keys"].items()}, {"format": "pt"})
        with atomic_write(posixpath.join(folder, "adapter_config.json")) as file:
            file.write(adapter["config"].encode())
