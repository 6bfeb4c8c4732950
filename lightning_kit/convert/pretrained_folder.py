"""Writing a folder for `from_pretrained`. The model's own library builds it, saves it and reads it back."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import torch
from pydantic import BaseModel

from lightning_kit.checkpoint.descriptions.pretrained import Pretrained, from_json, model_classes, owner_of
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.convert.merge import inject_adapters, merge_adapters
from lightning_kit.convert.rest_of_module import check_rest_of_module
from lightning_kit.core.content import digest
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import join
from lightning_kit.core.parallel_keys import plain_key
from lightning_kit.core.state import State, misfits
from lightning_kit.core.versions import require
from lightning_kit.errors import BaseMismatchError, ConfigError
from lightning_kit.io.conventions import FORMAT, KEY, validated
from lightning_kit.io.outputs import check_folder, scratch_near, write_folder
from lightning_kit.io.storage import (
    PathLike,
    absolute,
    is_local,
    is_same,
    make_folder,
    names_in,
    scratch_folder,
)

_CONFIG = "config.json"
# Left from another export, any of these would be loaded with the new files, or in their place.
_RIVALS = (
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors",
    "diffusion_pytorch_model.safe",
)


class _Entry(BaseModel):
    pretrained_models: dict[str, Pretrained] = {}


class PretrainedExport:
    """The one transformers or diffusers model of a checkpoint, or the one at or beneath `submodule`."""

    def __init__(self, reader: CheckpointReader, submodule: str | None) -> None:
        path = reader.path
        self.reader = reader
        self._stored = reader.stored().plain()
        entry = reader.checkpoint.get(KEY, {"format": FORMAT})
        models = validated(_Entry, entry, FORMAT, path).pretrained_models
        if not models:
            raise ConfigError(
                f"{path} records no transformers or diffusers model. If the module has one, the file is "
                "from an earlier release or a Trainer without the kit: call load_weights on the module, and "
                "then the model's save_pretrained, after merge_and_unload if it has an adapter."
            )
        prefix = join(plain_key(submodule or "", reader.sections.parallel), "")
        names = [name for name in models if f"{name}.".startswith(prefix)]
        if len(names) != 1:
            raise ConfigError(
                f"Name one of the pretrained models in {path} with submodule=: {', '.join(models)}."
            )
        self.name = names[0]
        self.record = models[self.name]
        if self.record.obstacle:
            raise self._refusal(self.record.obstacle)
        if self.record.config_kind:
            require("A folder for transformers")
        if not submodule:
            check_rest_of_module(owner_of(self.name), self.record.trained_outside, self._stored.state)

    def _is_used(self, key: str) -> bool:
        return not key.startswith(tuple(f"{name}." for name in self.record.unused))

    def _refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self.name or 'The module'} in {self.reader.path} cannot be written for from_pretrained: "
            f"{cause}. Export an adapter with format='peft'. Or build the module, call load_weights on it, "
            "and use the model's own merge_and_unload and save_pretrained."
        )

    @contextmanager
    def _library_at_work(self) -> Iterator[None]:
        """Its warnings are about our scratch model, and its random numbers must not be the caller's."""
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
            try:
                yield
            except (OSError, ImportError, ConfigError):
                raise
            except Exception as error:
                raise self._refusal(" ".join(str(error).split()).rstrip(".") or repr(error)) from error

    def _state(self, weights: str | None) -> State:
        """The model's tensors. A base that no base file has is taken from where the model was loaded."""
        omitted = (key.removeprefix(join(self.name, "")) for key in self._stored.base.tensors)
        only = set(filter(self._is_used, omitted))
        try:
            return self.reader.state(weights, self.name, only=only)
        except BaseMismatchError as error:
            if not self.record.source:
                raise
            # A pipeline's parts do not know their subfolders. Digests decide, so a guess does no harm.
            for subfolder in ("", self.name.removesuffix(".base_model.model").rpartition(".")[2]):
                with suppress(OSError, BaseMismatchError):
                    with self._library_at_work():
                        source = self._load(self.record.source, subfolder=subfolder)
                    return self.reader.state(weights, self.name, only=only, base_from=source)
            raise BaseMismatchError(
                f"{error} They were also looked for in {self.record.source}, on this machine alone. "
                "Download that model, or put its folder back. A relative path counts from the working folder."
            ) from error

    def _load(self, folder: str, **options: Any) -> Any:
        return _find_class(self.record.kind).from_pretrained(folder, local_files_only=True, **options)

    def write(self, weights: str | None, out: PathLike, *, overwrite: bool) -> None:
        state = self._state(weights)
        source = self.record.source  # It may be an earlier export.
        if source and not overwrite and is_same(out, os.path.abspath(source)) and names_in(out):
            raise ConfigError(
                f"Exporting onto {out} would replace the pretrained weights. Choose another folder, or pass "
                "overwrite=True (--overwrite)."
            )
        check_folder(out, [_CONFIG], (), overwrite=overwrite)  # Before the work.
        with scratch_near(out) as scratch:
            self._write(state, scratch, out, overwrite=overwrite)

    def _write(self, state: State, scratch: Path, out: PathLike, *, overwrite: bool) -> None:
        with self._library_at_work():
            model = self._build(state, scratch)
            expected = model.state_dict()
            if self.record.config_kind:
                _tie_if_equal(model)
        make_folder(out)
        with scratch_folder(absolute(out) if is_local(out) else None) as staged:
            with self._library_at_work():
                model.save_pretrained(str(staged))
                if self.record.generation_config:  # The library would refuse to save one that it doubts.
                    (staged / "generation_config.json").write_bytes(self.record.generation_config.encode())
                self._check_read_back(str(staged), expected)
            self.reader.check_unchanged()
            files = {file.name: partial(_copy, file) for file in staged.iterdir()}
            check_folder(out, files, _RIVALS, overwrite=overwrite)
            write_folder(out, files, config=_CONFIG)

    def _build(self, state: State, scratch: Path) -> Any:
        """The model with these tensors, and its adapters merged."""
        kind = _find_class(self.record.kind)
        config = from_json(self.record.config)
        with torch.device("meta"):
            if self.record.config_kind:
                model = kind(_find_class(self.record.config_kind, is_config=True).from_dict(config))
            else:
                model = kind.from_config(config)
        for name in dict(model.named_children()).keys() & self.record.unset:
            setattr(model, name, None)
        bare = model.to_empty(device="cpu").state_dict().keys()  # Memory that is never touched costs nothing.
        for buffer in model.buffers():
            buffer.fill_(1)  # Those that no file holds, such as an embedding's scale, take part in the check.
        if self.record.adapters:
            inject_adapters(model, self.record)
        state = {key: value for key, value in state.items() if self._is_used(key)}
        own = {key: value for key, value in model.state_dict().items() if self._is_used(key)}
        if found := misfits(own, state, "the config"):
            raise ValueError(f"its config does not describe its tensors: {found}")
        # Equal tensors of the base share their memory, which `save_pretrained` would take for tying.
        first = {value.untyped_storage().data_ptr(): key for key, value in state.items()}
        apart = {k: v if first[v.untyped_storage().data_ptr()] == k else v.clone() for k, v in state.items()}
        model.requires_grad_(False).load_state_dict(apart, strict=False, assign=True)
        if self.record.adapters:
            merge_adapters(model, self.record, scratch)
            vars(model).pop("peft_config")
        if changed := sorted(bare ^ model.state_dict().keys()):
            raise ValueError(f"its adapter adds or removes {first_names(changed)}")
        return model

    def _check_read_back(self, folder: str, expected: State) -> None:
        """The library renames, fuses and ties tensors as it saves and loads."""
        loaded = self._load(folder).state_dict()
        if wrong := [k for k, t in expected.items() if digest(t.to(loaded[k].dtype)) != digest(loaded[k])]:
            raise ValueError(f"from_pretrained reads other values for {first_names(wrong)}")


def _find_class(name: str, *, is_config: bool = False) -> Any:
    """A file can have only the two libraries' models imported. Any other class must be there already."""
    home, _, leaf = name.rpartition(".")
    if home.startswith(("transformers.models.", "diffusers.models.")):
        import_module(home)
    found = getattr(sys.modules.get(home), leaf, None)
    bases = getattr(sys.modules.get("transformers"), "PreTrainedConfig", ()) if is_config else model_classes()
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise ConfigError(
            f"The class {name} is not one of transformers' or diffusers' own. Import it, and then call "
            "export_weights in that process. No other code that a file names is imported."
        )
    return found


def _tie_if_equal(model: Any) -> None:
    """An adapter on one of two tied weights has set them apart."""
    state = model.state_dict()
    pairs = [(state[a], state[b]) for a, b in model.all_tied_weights_keys.items() if {a, b} <= state.keys()]
    if all(digest(one) == digest(other) for one, other in pairs):
        model.tie_weights()
    elif not model.config.is_encoder_decoder:  # Some of those scale their outputs by this setting.
        for layer in model.modules():
            if getattr(vars(layer).get("config"), "tie_word_embeddings", False):
                layer.config.tie_word_embeddings = False


def _copy(source: Path, file: IO[bytes]) -> None:
    with source.open("rb") as whole:
        shutil.copyfileobj(whole, file, 2**20)
