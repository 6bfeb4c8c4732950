"""A model's state dict outside a Trainer, however the model is wrapped or sharded: out, and back in."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, distributed, nn

from lightning_kit.core.content import is_dtensor
from lightning_kit.core.internals import all_modules, loads_its_own_way
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import clean_key, named_modules, named_parameters, named_tensors, unwrap_model
from lightning_kit.core.nested import leaves, map_leaves
from lightning_kit.core.parallel_keys import parallel_parts, without_parallel
from lightning_kit.core.state import State, loadable, renamed
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.io.archive import write_file
from lightning_kit.io.storage import PathLike
from lightning_kit.trainer.backends import Backend, backend_of, supported_backend
from lightning_kit.trainer.ranks import gather_from_ranks


def get_state_dict(model: nn.Module, drop_untrained_params: bool = True) -> State:
    """Return the model's state dict with no wrapper prefixes and, by default, no frozen parameters.

    A frozen parameter goes under all its tied names. Buffers stay, and so do DTensors. What FSDP's first
    version or ZeRO 3 has split is gathered on the host of every rank, so all ranks must call this.
    """
    backend = supported_backend(model, "get_state_dict")
    state = ungathered_state(model, backend, drop_untrained_params)[0]
    if backend.hides_weights and (split := [key for key, value in state.items() if backend.layout(value)]):
        gather_from_ranks("get_state_dict")
        state.update({key: backend.full_tensor(state[key]).cpu() for key in split})
    return state


def ungathered_state(model: nn.Module, backend: Backend, drop_frozen: bool) -> tuple[State, State]:
    """The entries to keep and those to drop, each with its whole shape."""
    model = unwrap_model(model)
    if derived := derived_entries(model, backend):
        raise ConfigError(
            f"The model's state_dict makes {first_names(derived)} from tensors of which this rank holds a "
            "flat part. Save it through its engine, or shard it with fully_shard."
        )
    frozen = {name for name, p in named_parameters(model) if drop_frozen and not p.requires_grad}
    parts = parallel_parts(model)
    state = renamed(backend.state_dict(model), lambda key: without_parallel(clean_key(key), parts))
    kept = renamed(state, lambda key: None if key in frozen else key)
    return kept, {key: value for key, value in state.items() if key not in kept}


def derived_entries(module: nn.Module, backend: Backend) -> list[str]:
    """The entries that the module's own code computes, where its parameters show only flat parts."""
    if not backend.hides_weights:
        return []
    with backend.parts_as_state(module):
        if all(backend.shape(each) == each.shape for each in module.parameters()):
            return []
        state, own = module.state_dict(keep_vars=True), set(map(id, named_tensors(module).values()))
    return [
        clean_key(key)
        for key, value in state.items()
        if isinstance(value, Tensor) and id(value) not in own and not key.endswith("_extra_state")
    ]


def write_together(contents: dict[str, Any], path: PathLike, paths: list[Any], backend: Backend) -> None:
    """Write a sharded model's file. Of the ranks that name the same path, the first writes it for all."""
    if backend.hides_weights and len(set(paths)) < len(paths):
        _refuse_an_optimizers_part(contents)
    is_writer = paths.index(str(path)) == distributed.get_rank()

    def whole(_: str, value: Tensor) -> Tensor:
        if not is_dtensor(value):
            return value
        full: Tensor = backend.full_tensor(value)
        return full.cpu() if is_writer else value

    for name, value in contents.items():
        if any(is_dtensor(leaf) for _, leaf in leaves(value)):
            contents[name] = map_leaves(value, Tensor, whole)
    failure = None
    try:
        if is_writer:
            write_file(contents, path)
    except Exception as error:
        failure = f"Rank {distributed.get_rank()} could not write {path}: {error}"
        raise
    finally:
        failures = gather_from_ranks("save_model_checkpoint", failure)
    if failure := next(filter(None, failures), None):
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


def load_state(module: nn.Module, state: State, source: str, *, strict: bool) -> None:
    """Check a state dict of whole tensors against the module, and then load this rank's parts of it."""
    backend = backend_of(module)
    if not backend.hides_weights:
        state = backend.sharded_state(module, loadable(module, state, source, strict=strict))
        module.load_state_dict(state, strict=strict)
        return
    state, hidden = renamed(state, clean_key), _split_keys(module, backend)
    with backend.parts_as_state(module):
        own = renamed(module.state_dict(keep_vars=True), clean_key)
        split = {key: tensor for key, tensor in own.items() if key in state and backend.layout(tensor)}
        parts = {key: backend.own_part(state[key], tensor) for key, tensor in split.items()}
        # The module's load takes only what it shows whole, and knows nothing of an engine's masters.
        state.update({key: split[key].detach() for key in hidden & split.keys()})
        module.load_state_dict(loadable(module, state, source, strict=strict), strict=strict)
    for key, tensor in split.items():
        backend.write(tensor, parts[key])
    if hidden:
        backend.publish(module, [tensor for key, tensor in split.items() if key in hidden])


def only_copies(module: nn.Module) -> bool:
    """Whether the module has no code of its own that sees a load, and so could keep a tensor of the file."""
    hooks = (getattr(module, name, None) for name in ("load_state_dict", "on_load_checkpoint"))
    homes = (str(getattr(hook, "__module__", None)) for hook in hooks if hook)
    return all(
        home.startswith(("torch.nn.", "pytorch_lightning.", "lightning.")) for home in homes
    ) and not any(
        loads_its_own_way(part) or type(part).set_extra_state is not nn.Module.set_extra_state
        for part in all_modules(module)
    )


def _split_keys(module: nn.Module, backend: Backend) -> set[str]:
    return {clean_key(key) for key, value in backend.state_dict(module).items() if backend.layout(value)}


def backend_to_load(model: nn.Module) -> Backend:
    """The model's backend, unless a load would go wrong on it."""
    backend = supported_backend(model, "load_weights", writes_masters=True)
    if type(backend) is not Backend and _split_keys(unwrap_model(model), backend):
        gather_from_ranks("load_weights")
    if not backend.hides_weights:
        return backend
    with backend.parts_as_state(model):
        hooked = [
            name or type(part).__name__
            for name, part in named_modules(model)
            if loads_its_own_way(part) and any(map(backend.layout, part.parameters()))
        ]
    if hooked := hooked or derived_entries(unwrap_model(model), backend):
        raise ConfigError(
            f"The model has code of its own to load {first_names(hooked)}, which would not see the weights "
            "that FSDP or DeepSpeed has split. Call load_weights before the model is wrapped."
        )
    return backend
