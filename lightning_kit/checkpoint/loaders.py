"""Loading a model's weights without a Trainer."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn

from lightning_kit.checkpoint.hyperparameters.entries import opened_entries, opened_entry
from lightning_kit.checkpoint.hyperparameters.init_arguments import init_arguments, restored_values
from lightning_kit.checkpoint.load_plan import LoadPlan
from lightning_kit.checkpoint.model_state import backend_to_load, load_state, only_copies
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import describe_mark
from lightning_kit.core.arguments import choice, flag
from lightning_kit.core.attached import attached
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import unwrap_model
from lightning_kit.core.state import State
from lightning_kit.ema.averages import Averages
from lightning_kit.errors import CheckpointError
from lightning_kit.frozen.restore import BaseOptions
from lightning_kit.io.storage import PathLike

M = TypeVar("M")

_LIGHTNING = ("pytorch_lightning.", "lightning.")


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
        module: Any module, plain, compiled or wrapped. A LightningModule's `on_load_checkpoint` and
            `strict_loading` are respected.
        path: A checkpoint of ours or of plain Lightning, a sharded folder, a `save_model_checkpoint` file, or
            safetensors, which has only one set of weights and calls no `on_load_checkpoint`.
        weights: None for the weights that were evaluated, "training", or an average's name. Another library's
            average is called "ema".
        submodule: Load only the part with this dotted name, with the prefix stripped.
        on_base_mismatch: "error", or "warn" to go on with the module's own frozen weights.
        averages: Bring the file's averages and training weights along, for `use_weights`. A new fit goes on
            from the training weights with a fresh optimizer, and continues the averages of the same names
            with no new warm-up.
        trusted: Open the file's pickled objects, which can run code as they load. The weights need none.

    The file is mapped, so it needs no second copy of the weights in memory, unless it is compressed or the
    module has load hooks of its own.
    """
    choice("on_base_mismatch", on_base_mismatch, ("error", "warn"))
    averages = flag("averages", averages)
    with backend_to_load(module).parts_as_state(module):
        module = unwrap_model(module)
        reader = _open(path, trusted=trusted, lazy=only_copies(module))
        load_from_reader(module, reader, weights, submodule, on_base_mismatch, with_averages=averages)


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
    """Build a module from a checkpoint's hyperparameters, and load its weights as `load_weights` does.

    Args:
        cls: The module's class. It may also be a LightningDataModule, which gets its saved state.
        path: The checkpoint.
        weights: None for the weights that were evaluated, "training", or an average's name.
        init_args: Arguments that override the hyperparameters, or supply those that the file cannot give.
        map_location: The device to move the module to.
        averages: Bring the file's averages and training weights along.
        trusted: Open hyperparameters that are no plain values, which can run code as they load.

    Plain values are numbers, texts, tensors, paths, dates and the like, their containers, NumPy's arrays, and
    enums and named tuples whose class has been imported. A config comes back with its values and
    interpolations. Its dataclass and any resolver but `oc.env` and `oc.select` need `trusted`, as do
    LightningCLI's import paths.
    """
    averages = flag("averages", averages)
    reader = _open(path, trusted=trusted)
    module = build(cls, init_arguments(cls, reader, init_args or {}))
    if not isinstance(module, nn.Module):
        key = cls.__qualname__
        if key in reader.checkpoint:
            module.load_state_dict(opened_entry(key, reader.checkpoint[key], path))
        return cast(M, module)
    load_built(module, reader, weights, with_averages=averages)
    if map_location is not None:
        with attached(module, Averages).suspended():
            module = module.to(map_location)
    return cast(M, module)


def build(cls: type, arguments: Mapping[str, Any]) -> Any:
    """An instance with the layers that it can have without a Trainer."""
    module = cls(**arguments)
    configure_model = getattr(module, "configure_model", None)
    if isinstance(module, nn.Module) and callable(configure_model):
        configure_model()
    return module


def load_built(
    module: nn.Module, reader: CheckpointReader, weights: str | None, *, with_averages: bool = False
) -> list[str]:
    """Load into a module from `build`, which lacks any layers that its `setup` would make."""
    keys: list[str] = []
    try:
        return load_from_reader(module, reader, weights, with_averages=with_averages, before_load=keys.extend)
    except CheckpointError as error:
        own = module.state_dict()
        absent = [key for key in keys if key not in own]
        setup = getattr(type(module), "setup", None)
        if not (absent and callable(setup)) or setup.__module__.startswith(_LIGHTNING):
            raise
        raise CheckpointError(
            f"{reader.path} does not fit this {type(module).__name__}, which lacks {first_names(absent)}. "
            "Only a Trainer calls its setup(): build layers in configure_model() or __init__, as they were "
            "when the file was saved."
        ) from error


def _open(path: PathLike, *, trusted: bool, lazy: bool = False) -> CheckpointReader:
    reader = CheckpointReader(path, trusted=trusted, lazy=lazy)
    if mark := reader.sections.nonfinite:
        warn(f"{path} is marked: it has {describe_mark(mark)}. Load {mark.last_finite or 'an earlier file'}.")
    return reader


def load_from_reader(
    module: nn.Module,
    reader: CheckpointReader,
    weights: str | None = None,
    submodule: str | None = None,
    on_base_mismatch: str = "error",
    *,
    with_averages: bool = False,
    before_load: Callable[[State], None] | None = None,
) -> list[str]:
    """With the averages, this loads as a Trainer resumes, and then leaves the wanted set in the module.

    `before_load` is shown what is about to be loaded. The base in it is the module's own tensors.
    Returns the module's keys that a lenient load did not find.
    """
    averages = attached(module, Averages)
    if with_averages:
        reader.check_name(weights)
        stored = reader.all_sets(module, submodule)
        averages.drop_stale()
    else:
        stored = reader.one_set(weights, module, submodule)
    plan = LoadPlan(module, str(reader.path), submodule)
    with averages.suspended() if with_averages else averages.loading():
        state = plan.prepare(stored, BaseOptions(on_base_mismatch))
        with plan.loading(reader.checkpoint):
            if not submodule:
                state = _after_hook(module, reader, state)
            if before_load:
                before_load(state)
            missing = load_state(
                module, state, str(reader.path), strict=getattr(module, "strict_loading", True)
            )
            if with_averages:
                plan.bring_averages(reader.checkpoint)
    if with_averages:
        averages.set_default(reader.name_of(weights), is_chosen=True)
    return missing


def _after_hook(module: nn.Module, reader: CheckpointReader, state: State) -> State:
    """The state dict that the module's own `on_load_checkpoint` leaves."""
    hook = getattr(module, "on_load_checkpoint", None)
    if not callable(hook) or reader.state_key != "state_dict":
        return state
    hyperparameters = restored_values(reader, with_weights=False).hyperparameters()
    checkpoint = opened_entries({**reader.checkpoint, **hyperparameters}, reader.path, needed=())
    checkpoint["state_dict"] = state
    hook(checkpoint)
    return cast(State, checkpoint["state_dict"])
