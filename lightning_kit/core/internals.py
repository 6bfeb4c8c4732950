"""The private parts of `torch.nn.Module`, autograd and `torch.load` that have no public equal."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, cast

from torch import Tensor, _weights_only_unpickler, nn

from lightning_kit.core.versions import preserving_versions


def registries(module: nn.Module, *, buffers: bool = True) -> list[dict[str, Any]]:
    """The dicts that hold a module's children and tensors. Reading them is 50 times faster than a walk."""
    return [module._modules, module._parameters, *([module._buffers] if buffers else [])]


def all_modules(model: nn.Module) -> list[nn.Module]:
    """As `modules()`, several times faster. Parents come before their children."""
    found = [model]
    seen = {id(model), id(None)}  # A torchmetric's hash reads all that it has gathered.
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(cast(nn.Module, child))
    return found


def versions_preserved(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Tell autograd that the tensors leave the block as they entered it.

    A graph from before the block stays valid. One from inside it fails in backward, as it must.
    """
    counted = tuple(
        tensor for tensor in tensors if not (nn.parameter.is_lazy(tensor) or tensor.is_inference())
    )
    return preserving_versions(counted)


def loads_its_own_way(module: nn.Module) -> bool:
    """Whether the module may rename, reshape or forgive state-dict entries as it loads them."""
    method = type(module)._load_from_state_dict
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    is_torchs = method.__module__.startswith(("torch.nn.modules.", "torch.nn.utils."))
    return bool(hooks) or not is_torchs or "_load_from_state_dict" in vars(module)


def loaded_entries(module: nn.Module) -> dict[str, Tensor | None]:
    """What a load reads for the module itself, which need not be what it saves. None takes any value."""
    tensors = (*module._parameters.items(), *module._buffers.items())
    skipped = getattr(module, "_non_persistent_buffers_set", ())
    entries: dict[str, Tensor | None] = {n: t for n, t in tensors if t is not None and n not in skipped}
    if type(module).set_extra_state is not nn.Module.set_extra_state:
        entries["_extra_state"] = None
    return entries


def count_of_writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def state_dict_hooks(module: nn.Module) -> list[Any]:
    """All that runs for the module itself when a state dict is taken."""
    methods = [module.state_dict, module._save_to_state_dict, module.get_extra_state]
    return [*methods, *module._state_dict_pre_hooks.values(), *module._state_dict_hooks.values()]


def pruned_name(method: Any) -> str:
    """The name of the tensor that one of torch's pruning hooks computes."""
    return str(method._tensor_name)


def removed_children(module: nn.Module) -> list[str]:
    """The children that were set to None. A load skips their entries."""
    return [name for name, child in module._modules.items() if child is None]


def globals_that_torch_loads() -> dict[str, Any]:
    """By dotted name, what `weights_only=True` allows: torch's own list, and what the user has added."""
    added = _weights_only_unpickler._get_user_allowed_globals()
    return {**added, **_weights_only_unpickler._get_allowed_globals()}
