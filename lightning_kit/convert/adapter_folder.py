"""Writing PEFT adapters as `save_pretrained` does, from what a checkpoint notes of them."""

import json
import posixpath
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from lightning_kit.checkpoint.descriptions.adapters import PEFT_PREFIX
from lightning_kit.checkpoint.foreign.names import STATISTICS
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.convert.rest_of_module import check_rest_of_module
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import join
from lightning_kit.core.state import State
from lightning_kit.errors import ConfigError
from lightning_kit.io.conventions import KEY
from lightning_kit.io.outputs import check_folder, write_folder
from lightning_kit.io.storage import PathLike, absolute
from lightning_kit.io.tensor_file import save_tensors

_WEIGHTS = "adapter_model.safetensors"
_CONFIG = "adapter_config.json"
_COPY = ".modules_to_save."  # An adapter's own copy of a layer, which PEFT does save.
# With an adapter in its folder, a pretrained model no longer loads as itself.
_RIVALS = ("model.safetensors", "pytorch_model", "diffusion_pytorch_model")


def described_adapters(reader: CheckpointReader) -> dict[str, Any]:
    """Each model's adapters, by the names of both."""
    described: dict[str, Any] = reader.checkpoint.get(KEY, {}).get("adapters", {})
    if not described:
        raise ConfigError(
            f"{reader.path} describes no PEFT adapter. A Trainer with the kit's callbacks describes those of "
            "its module. If this file is an export, name the checkpoint that it was made from. Use "
            "format='safetensors' for other files."
        )
    return described


def choose_adapters(reader: CheckpointReader, submodule: str | None) -> dict[str, Any]:
    """The adapters of the one model that has any, or of the one that `submodule` names.

    A PeftModel goes before models with `add_adapter`. If one of those trained, that is refused below.
    """
    described = described_adapters(reader)
    names = [name for name in described if submodule in (None, name)]
    names = [name for name in names if not _is_injected(described[name])] or names
    if len(names) != 1:
        raise ConfigError(
            f"Name one of the PEFT models in {reader.path} with submodule=: {', '.join(described)}."
        )
    prefix = names[0]
    adapters = whole_adapters(reader, prefix, described[prefix])
    first = next(iter(adapters.values()))
    if submodule is None:
        trained = first.get("trained_outside")
        # A file that does not say what trained gets a warning for all the rest.
        check_rest_of_module(prefix, trained or (), reader.stored().plain().state if trained is None else ())
    if library_class(first).startswith("diffusers."):
        warn("A diffusers pipeline loads nothing from a PEFT folder. For one, use format='diffusers'.")
    return adapters


def _is_injected(adapters: dict[str, Any]) -> bool:
    return any(adapter and adapter.get("injected") for adapter in adapters.values())


def library_class(adapter: dict[str, Any]) -> str:
    """That of the adapted model, if it is a whole one. An earlier release has only what PEFT notes of it."""
    noted = json.loads(adapter["config"]).get("auto_mapping")
    earlier = f"{noted['parent_library']}.{noted['base_model_class']}" if noted else ""
    return adapter.get("library_class", earlier) or ""


def whole_adapters(reader: CheckpointReader, prefix: str, adapters: dict[str, Any]) -> dict[str, Any]:
    """One model's adapters, with the keys of all that they need."""
    if unwritable := [name for name, adapter in adapters.items() if adapter is None]:
        raise ConfigError(
            f"PEFT needs the model itself to write the adapter {first_names(unwritable)}. "
            "Call load_weights on the model, and then its save_pretrained."
        )
    keys = list(reader.stored().plain().state)
    return {name: _with_base_tensors(adapter, prefix, keys) for name, adapter in adapters.items()}


def _with_base_tensors(adapter: dict[str, Any], prefix: str, keys: list[str]) -> dict[str, Any]:
    """PEFT saves nothing that moved in the base, but loads what it finds, as it does with `bias="all"`."""
    start = join(prefix, "")
    # Running statistics move in a frozen layer too.
    statistics = [key for key in keys if key.startswith(start) and key.rpartition(".")[2] in STATISTICS]
    moved = [*adapter["left_out"], *(key.removeprefix(start) for key in statistics if _COPY not in key)]
    around = PEFT_PREFIX if adapter.get("injected") else ""
    return {**adapter, "keys": {**{around + name: start + name for name in moved}, **adapter["keys"]}}


def write_adapters(
    adapters: dict[str, Any], state: State, out: PathLike, last_check: Callable[[], None], *, overwrite: bool
) -> None:
    """The adapter called "default" goes into the folder, and any other into a subfolder."""
    folders = {name: _folder_of(name, out) for name in adapters}
    tensors = {name: tensors_of(adapter, state) for name, adapter in adapters.items()}
    for name, adapter in adapters.items():
        check_folder(folders[name], (_WEIGHTS, _CONFIG), _RIVALS, overwrite=overwrite)
        _warn_of_unknown_base(adapter)
    for name, adapter in adapters.items():
        files = {
            _WEIGHTS: partial(_write_tensors, tensors[name], last_check),
            _CONFIG: partial(_write_text, adapter["config"]),
        }
        write_folder(folders[name], files, config=_CONFIG)


def _write_tensors(tensors: State, last_check: Callable[[], None], file: IO[bytes]) -> None:
    save_tensors(file, tensors)
    last_check()


def _write_text(text: str, file: IO[bytes]) -> None:
    file.write(text.encode())


def _folder_of(name: str, out: PathLike) -> PathLike:
    if name in ("", ".", "..") or set(name) & set("/\\:"):
        raise ConfigError(f"The adapter's name {name!r} cannot be a folder's. Use format='safetensors'.")
    return out if name == "default" else posixpath.join(absolute(out), name)


def tensors_of(adapter: dict[str, Any], state: State) -> State:
    """Under PEFT's names."""
    if missing := [key for key in adapter["keys"].values() if key not in state]:
        raise ConfigError(
            f"The module's save hook dropped or renamed {first_names(missing)}. "
            "Call load_weights on the model, and then its save_pretrained."
        )
    return {key: state[own] for key, own in adapter["keys"].items()}


def _warn_of_unknown_base(adapter: dict[str, Any]) -> None:
    if base := adapter.get("unknown_base"):
        warn(
            f"The config of {base} was not on the machine that saved, so the vocabulary is taken to be "
            "unchanged. If it was resized, call load_weights on the model, and then its save_pretrained."
        )
