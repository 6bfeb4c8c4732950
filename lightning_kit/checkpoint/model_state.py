"""Putting a state dict into a model that may be sharded, where no strategy does it."""

from torch import Tensor, nn

from lightning_kit.core.internals import all_modules, loads_its_own_way
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import named_modules, named_tensors, unwrap_model
from lightning_kit.core.state import State, canonical, loadable, own_entries
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import Backend, backend_of, supported_backend
from lightning_kit.trainer.ranks import gather_from_ranks

_LIBRARIES = ("torch.nn.", "pytorch_lightning.", "lightning.")


def derived_entries(module: nn.Module, backend: Backend) -> list[str]:
    """The entries that the module's own code computes, where its parameters show only flat parts."""
    if not backend.hides_weights:
        return []
    with backend.parts_as_state(module):
        if all(backend.shape(each) == each.shape for each in module.parameters()):
            return []
        state = own_entries(module)
        own = set(map(id, named_tensors(module).values()))
    return [
        key
        for key, value in state.items()
        if isinstance(value, Tensor) and id(value) not in own and not key.endswith("_extra_state")
    ]


def load_state(module: nn.Module, state: State, source: str, *, strict: bool) -> list[str]:
    """Check a state dict against the module, and load this rank's parts of it. Returns the missing keys."""
    backend = backend_of(module)
    if not backend.hides_weights:
        state = backend.sharded_state(module, loadable(module, state, source, strict=strict))
        return _load(module, state, strict=strict)
    state = canonical(state)  # A load hook may have added keys.
    hidden = _split_keys(module, backend)
    with backend.parts_as_state(module):
        own = own_entries(module)
        split = {key: tensor for key, tensor in own.items() if key in state and backend.layout(tensor)}
        parts = {key: backend.own_part(state[key], tensor) for key, tensor in split.items()}
        # The module's load takes only what it shows whole, and knows nothing of an engine's masters.
        state.update({key: split[key].detach() for key in hidden & split.keys()})
        missing = _load(module, loadable(module, state, source, strict=strict), strict=strict)
    for key, tensor in split.items():
        backend.write(tensor, parts[key])
    if hidden:
        backend.publish(module, [tensor for key, tensor in split.items() if key in hidden])
    return missing


def _load(module: nn.Module, state: State, *, strict: bool) -> list[str]:
    result = module.load_state_dict(state, strict=strict)
    if hasattr(result, "missing_keys"):
        return list(result.missing_keys)
    # An override may return nothing.
    return [] if strict else [key for key in module.state_dict() if key not in state]


def only_copies(module: nn.Module) -> bool:
    """Whether the module has no code of its own that sees a load, and so could keep a tensor of the file."""
    for name in ("load_state_dict", "on_load_checkpoint"):
        method = getattr(module, name, None)
        if method and not str(getattr(method, "__module__", None)).startswith(_LIBRARIES):
            return False
    return not any(
        loads_its_own_way(layer) or type(layer).set_extra_state is not nn.Module.set_extra_state
        for layer in all_modules(module)
    )


def _split_keys(module: nn.Module, backend: Backend) -> set[str]:
    return {key for key, value in backend.state_dict(module).items() if backend.layout(value)}


def backend_to_load(model: nn.Module) -> Backend:
    """The model's backend, unless a load would go wrong on it."""
    backend = supported_backend(model, "load_weights", writes_masters=True)
    if type(backend) is not Backend and _split_keys(unwrap_model(model), backend):
        gather_from_ranks("load_weights")
    if not backend.hides_weights:
        return backend
    with backend.parts_as_state(model):
        hooked = [
            name or type(layer).__name__
            for name, layer in named_modules(model)
            if loads_its_own_way(layer) and any(map(backend.layout, layer.parameters()))
        ]
    hooked = hooked or derived_entries(unwrap_model(model), backend)
    if hooked:
        raise ConfigError(
            f"The model has code of its own to load {first_names(hooked)}, which would not see the weights "
            "that FSDP or DeepSpeed has split. Call load_weights before the model is wrapped."
        )
    return backend
