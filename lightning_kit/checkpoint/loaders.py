"""Saving and loading a model's weights without a Trainer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import nn

from lightning_kit.checkpoint.descriptions.trained import Trained
from lightning_kit.checkpoint.hyperparameters.entries import opened_entries, opened_entry
from lightning_kit.checkpoint.hyperparameters.init_arguments import init_arguments, restored_values
from lightning_kit.checkpoint.model_state import (
    backend_to_load,
    load_state,
    only_copies,
    ungathered_state,
    write_together,
)
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.restore_averages import bring_averages
from lightning_kit.checkpoint.sections import describe_mark, is_unmerged
from lightning_kit.checkpoint.weight_sets import SavedWeightSets
from lightning_kit.core.arguments import choice, flag
from lightning_kit.core.attached import attached
from lightning_kit.core.collector import without_collections
from lightning_kit.core.messages import warn
from lightning_kit.core.names import unwrap_model
from lightning_kit.core.state import State, fitted_to
from lightning_kit.ema.averages import Averages
from lightning_kit.frozen.base import Base, BaseSection
from lightning_kit.frozen.omit import describe_omitted
from lightning_kit.io.archive import write_file
from lightning_kit.io.formats import FORMAT, KEY
from lightning_kit.io.outputs import check_suffix
from lightning_kit.io.storage import PathLike
from lightning_kit.trainer.backends import backend_of, supported_backend
from lightning_kit.trainer.modes import Modes, reloading, unmerged
from lightning_kit.trainer.ranks import gather_from_ranks

M = TypeVar("M")


def save_model_checkpoint(
    model: nn.Module, save_path: PathLike, *, drop_untrained_params: bool = False, **objects_to_save: Any
) -> None:
    """Write `{"model": state_dict, **objects_to_save}` atomically. The folder must exist.

    With `drop_untrained_params`, frozen parameters are left out and `load_weights` checks them by digest.
    For a sharded model all ranks must call this, and one of them writes the whole tensors.
    """
    check_suffix(save_path, "lightning")
    backend = supported_backend(model, "save_model_checkpoint")
    with unmerged(model) as was_merged:
        state, dropped = ungathered_state(model, backend, drop_untrained_params)
        is_split = any(map(backend.layout, (*state.values(), *dropped.values())))
        paths = gather_from_ranks("save_model_checkpoint", str(save_path)) if is_split else []
        ours: dict[str, Any] = {}
        if dropped:
            digests = attached(model, Base).digests_of(dropped, backend)
            tensors = {key: describe_omitted(dropped[key], found) for key, found in digests.items()}
            ours["base"] = BaseSection(tensors=tensors).model_dump()
        if was_merged or (ours and Modes(model).layers):
            ours["unmerged"] = True
        entry = {KEY: {"format": FORMAT, **ours}} if ours else {}
        contents = {"model": state, **objects_to_save, **entry}
        if is_split:
            write_together(contents, save_path, paths, backend)
        else:
            write_file(contents, save_path)


def load_weights(
    module: nn.Module,
    path: PathLike,
    *,
    weights: str | None = None,
    submodule: str | None = None,
    on_base_mismatch: str = "error",
    averages: bool = False,
    trusted: bool = False,
) -> None:
    """Load a checkpoint's weights into a module, strictly, with the base checked.

    Args:
        module: Any module. A LightningModule's `on_load_checkpoint` and `strict_loading` are respected.
        path: A checkpoint of ours or of plain Lightning, a sharded folder, a `save_model_checkpoint` file, or
            safetensors.
        weights: None for the weights that were evaluated, "training", or an average's name. Another library's
            average is called "ema".
        submodule: Load only the part with this dotted name, with the prefix stripped.
        on_base_mismatch: "error", or "warn" to go on with the module's own frozen weights.
        averages: Bring the file's averages and training weights along, for `use_weights` and a new fit.
        trusted: Open the file's pickled objects, which can run code as they load. The weights need none.
    """
    choice("on_base_mismatch", on_base_mismatch, ("error", "warn"))
    load = _load_with_averages if flag("averages", averages) else load_from_reader
    with without_collections(), backend_to_load(module).parts_as_state(module):
        module = unwrap_model(module)
        load(
            module,
            _open(path, trusted=trusted, lazy=only_copies(module)),
            weights,
            submodule,
            on_base_mismatch,
        )


def load_from_checkpoint(
    cls: type[M],
    path: PathLike,
    *,
    weights: str | None = None,
    init_args: Mapping[str, Any] | None = None,
    map_location: str | torch.device | None = None,
    averages: bool = False,
    trusted: bool = False,
) -> M:
    """Build a module from a checkpoint's hyperparameters, load its weights, and move it to `map_location`.

    `init_args` overrides hyperparameters, and supplies those that could not be stored.
    `trusted` opens those that are no plain values. `cls` may also be a LightningDataModule, which gets its
    saved state. `weights` and `averages` are those of `load_weights`.
    """
    load = _load_with_averages if flag("averages", averages) else load_from_reader
    reader = _open(path, trusted=trusted)
    module: Any = cls(**init_arguments(cls, reader, init_args or {}))
    if not isinstance(module, nn.Module):
        key = cls.__qualname__
        if key in reader.checkpoint:
            module.load_state_dict(opened_entry(key, reader.checkpoint[key], path))
        return cast(M, module)
    configure_model = getattr(module, "configure_model", None)
    if callable(configure_model):
        configure_model()
    load(module, reader, weights, None, "error")
    if map_location is not None:
        with attached(module, Averages).suspended():
            module = module.to(map_location)
    return cast(M, module)


def _open(path: PathLike, *, trusted: bool, lazy: bool = False) -> CheckpointReader:
    reader = CheckpointReader(path, trusted=trusted, lazy=lazy)
    if mark := reader.sections.nonfinite:
        warn(f"{path} is marked: it has {describe_mark(mark)}. Load {mark.last_finite or 'an earlier file'}.")
    return reader


def load_from_reader(
    module: nn.Module, reader: CheckpointReader, weights: str | None, submodule: str | None, on_mismatch: str
) -> None:
    with attached(module, Averages).loading(), _as_saved(module, reader, submodule):
        state = reader.state(weights, submodule, module, on_base_mismatch=on_mismatch)
        _put(module, reader, _hooked(module, reader, state, submodule))


def _load_with_averages(
    module: nn.Module, reader: CheckpointReader, weights: str | None, submodule: str | None, on_mismatch: str
) -> None:
    """Load as a Trainer resumes, and then leave the wanted weights in the module."""
    reader.check_name(weights)
    averages = attached(module, Averages)
    averages.drop_stale()
    with averages.suspended(), _as_saved(module, reader, submodule):
        state, section = reader.state_with_averages(submodule, module, on_mismatch)
        saved = SavedWeightSets(section, state, module)
        _put(module, reader, _hooked(module, reader, state, submodule))
        bring_averages(saved, str(reader.path))
    averages.set_default(reader.name_of(weights), is_chosen=True)


@contextmanager
def _as_saved(module: nn.Module, reader: CheckpointReader, submodule: str | None) -> Iterator[None]:
    with reloading(module) if is_unmerged(reader.checkpoint) else nullcontext():
        if not submodule:
            attached(module, Trained).adopt(reader.checkpoint)
        if reader.sections.has_base and not submodule:
            attached(module, Base).adopt(reader.sections.base.digests(), reader.sections.base.file)
        yield


def _hooked(module: nn.Module, reader: CheckpointReader, state: State, submodule: str | None) -> State:
    """The state dict to load, after the module's own hook."""
    hook = getattr(module, "on_load_checkpoint", None)
    if callable(hook) and reader.state_key == "state_dict" and not submodule:
        hyperparameters = restored_values(reader, with_weights=False).hyperparameters()
        # An engine's wrappers are in no key that a hook expects.
        state = state if backend_of(module).hides_weights else fitted_to(module, state)
        entries = opened_entries({**reader.checkpoint, **hyperparameters}, reader.path, needed=())
        checkpoint = {**entries, "state_dict": state}
        hook(checkpoint)
        state = checkpoint["state_dict"]
    return state


def _put(module: nn.Module, reader: CheckpointReader, state: State) -> None:
    load_state(module, state, str(reader.path), strict=getattr(module, "strict_loading", True))
