"""Saving a model's weights without a Trainer, however the model is wrapped or sharded."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, distributed, nn

from lightning_kit.checkpoint.model_state import derived_entries
from lightning_kit.core.attached import attached
from lightning_kit.core.content import is_dtensor
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import named_parameters, unwrap_model
from lightning_kit.core.nested import leaves, map_leaves
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State, renamed
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.frozen.base import Base, BaseSection
from lightning_kit.frozen.omit import describe_omitted
from lightning_kit.io.conventions import FORMAT, KEY
from lightning_kit.io.outputs import check_suffix
from lightning_kit.io.storage import PathLike
from lightning_kit.io.torch_file import write_file
from lightning_kit.trainer.backends import Backend, supported_backend
from lightning_kit.trainer.modes import Modes, unmerged
from lightning_kit.trainer.ranks import gather_from_ranks


def get_state_dict(model: nn.Module, drop_untrained_params: bool = True) -> State:
    """Return the model's state dict with no wrapper prefixes and, by default, no frozen parameters.

    Args:
        model: The model. What FSDP's first version or ZeRO 3 has split is gathered on the host of every rank,
            so all ranks must call this. DTensors stay as they are.
        drop_untrained_params: Leave out frozen parameters, under all their tied names, even those that
            trained before they were frozen. Buffers stay.
    """
    backend = supported_backend(model, "get_state_dict")
    state, _ = _kept_and_dropped(model, backend, drop_untrained_params)
    if backend.hides_weights and any(map(backend.layout, state.values())):
        gather_from_ranks("get_state_dict")
        split = [key for key, value in state.items() if backend.layout(value)]
        state.update({key: backend.gathered(state[key], distributed.get_rank()) for key in split})
    return state


def save_model_checkpoint(
    model: nn.Module, save_path: PathLike, *, drop_untrained_params: bool = False, **objects_to_save: Any
) -> None:
    """Write `{"model": state_dict, **objects_to_save}` atomically.

    Args:
        model: The model. If it is sharded, all ranks must call this, and one writes the whole tensors.
        save_path: The file to write. Its folder must exist.
        drop_untrained_params: Leave out frozen parameters, even those that trained before they were frozen.
            No base file is written, so `load_weights` needs a module that has them, and checks that by
            digest.
        **objects_to_save: More entries, such as `epoch=3`.
    """
    check_suffix(save_path, "lightning")
    backend = supported_backend(model, "save_model_checkpoint")
    with unmerged(model) as was_merged:
        state, dropped = _kept_and_dropped(model, backend, drop_untrained_params)
        is_split = any(map(backend.layout, (*state.values(), *dropped.values())))
        paths = gather_from_ranks("save_model_checkpoint", str(save_path)) if is_split else []
        ours: dict[str, Any] = {}
        if dropped:
            digests = attached(model, Base).digests_of(dropped, backend)
            tensors = {key: describe_omitted(dropped[key], found) for key, found in digests.items()}
            ours["base"] = BaseSection(tensors=tensors).model_dump()
        if was_merged or (ours and Modes(model).layers):
            ours["unmerged"] = True
        contents = {"model": state, **objects_to_save}
        if ours:
            contents[KEY] = {"format": FORMAT, **ours}
        if is_split:
            _write_together(contents, save_path, paths, backend)
        else:
            write_file(contents, save_path)


def _kept_and_dropped(model: nn.Module, backend: Backend, drop_frozen: bool) -> tuple[State, State]:
    """Each entry has its whole shape, and none has been gathered."""
    model = unwrap_model(model)
    if derived := derived_entries(model, backend):
        raise ConfigError(
            f"The model's state_dict makes {first_names(derived)} from tensors of which this rank holds a "
            "flat part. Save it through its engine, or shard it with fully_shard."
        )
    frozen = {name for name, p in named_parameters(model) if drop_frozen and not p.requires_grad}
    state = renamed(backend.state_dict(model), partial(without_parallel, parts=parallel_parts(model)))
    kept = renamed(state, lambda key: None if key in frozen else key)
    return kept, {key: value for key, value in state.items() if key not in kept}


def _write_together(contents: dict[str, Any], path: PathLike, paths: list[Any], backend: Backend) -> None:
    """Write a sharded model's file. Of the ranks that name the same path, the first writes it for all."""
    if backend.hides_weights and len(set(paths)) < len(paths):
        _refuse_an_optimizers_part(contents)
    writer = paths.index(str(path))

    def whole(_: str, value: Tensor) -> Tensor:
        return backend.gathered(value, writer) if is_dtensor(value) else value

    for name, value in contents.items():
        if any(is_dtensor(leaf) for _, leaf in leaves(value)):
            contents[name] = map_leaves(value, Tensor, whole)
    failure = None
    try:
        if distributed.get_rank() == writer:
            write_file(contents, path)
    except Exception as error:
        failure = f"Rank {writer} could not write {path}: {error}"
        raise
    finally:
        failures = gather_from_ranks("save_model_checkpoint", failure)
    for failure in failures:
        if failure:
            raise CheckpointError(failure)


def _refuse_an_optimizers_part(contents: dict[str, Any]) -> None:
    for name, value in contents.items():
        is_mapping = isinstance(value, Mapping)
        groups = value.get("param_groups", ()) if is_mapping else ()
        # FSDP's gathered state has names where an optimizer's own has numbers.
        is_numbered = any(isinstance(key, int) for group in groups for key in group["params"])
        if is_numbered or (is_mapping and "zero_stage" in value):
            raise ConfigError(
                f"{name} holds only this rank's part of an optimizer's state. Save that with fabric.save or "
                "the engine's own method, or give each rank a path of its own."
            )
