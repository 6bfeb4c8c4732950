"""Dotted names of modules, tensors and classes, without the prefixes that wrappers add."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_kit.core.internals import registries
from lightning_kit.errors import ConfigError

T = TypeVar("T")

# What torch.compile and activation checkpointing call the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
# FSDP's wrapper has no place in a name, but is never taken off: without it, the module has only flat parts.
_IN_FSDP = "_fsdp_wrapped_module"
# Averages of a Fabric module that earlier releases saved have the last of these in their names.
_UNNAMED = (*_WRAPPED, _IN_FSDP, "_forward_module")
DEEPSPEED = "DeepSpeedEngine"


def is_parallel(model: nn.Module) -> bool:
    """Whether this is a wrapper that calls its model `module`."""
    kinds = nn.parallel.DistributedDataParallel, nn.DataParallel
    return isinstance(model, kinds) or type(model).__name__ == DEEPSPEED


def is_metric(module: nn.Module) -> bool:
    return hasattr(type(module), "add_state")  # torchmetrics is not imported for this.


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any nesting of `torch.compile`, DDP, DataParallel, DeepSpeed and Fabric.

    Args:
        model: A module, wrapped or not.
    """
    if type(model).__name__ == "_FabricModule":  # Each of Lightning's two namespaces has its own class.
        return unwrap_model(model.get_submodule("_original_module"))
    children = registries(model)[0]
    if children:
        for name in ("module",) if is_parallel(model) else _WRAPPED:
            if name in children:
                return unwrap_model(children[name])
    return model


def clean_key(key: str) -> str:
    """Make a key or a name canonical: without `_orig_mod.` and its like, at any depth."""
    if "_mod" not in key:  # All of those names have it.
        return key
    return ".".join(name for name in key.split(".") if name not in _UNNAMED)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module under each of its clean names, wrappers left out. The root's name is ""."""
    names: dict[str, str] = {}
    wrappers: set[str] = set()
    seen: set[str] = set()  # Fabric's wrapper holds its module twice.
    for path, module in model.named_modules(remove_duplicate=False):
        parent, _, leaf = path.rpartition(".")
        prefix = names.get(parent, "")
        names[path] = prefix if parent in wrappers else join(prefix, leaf)
        if unwrap_model(module) is not module or _IN_FSDP in registries(module)[0]:
            wrappers.add(path)
        elif names[path] not in seen:
            seen.add(names[path])
            yield names[path], module


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield each parameter under each of its clean names, so a tied one comes several times."""
    return _members(named_modules(model), 1)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Map every clean name of a parameter or a buffer to its tensor."""
    modules = list(named_modules(model))
    return dict(chain(_members(modules, 1), _members(modules, 2)))


def _members(modules: Iterable[tuple[str, nn.Module]], registry: int) -> Iterator[tuple[str, Any]]:
    for prefix, module in modules:
        for leaf, tensor in registries(module)[registry].items():
            if tensor is not None:
                yield join(prefix, leaf), tensor


def untied(tensors: Mapping[str, T]) -> dict[str, T]:
    """Keep each tensor under the first of its names alone."""
    first = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    return {name: tensor for name, tensor in tensors.items() if first[id(tensor)] == name}


def dotted_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def own_class(instance: object) -> type:
    """`fully_shard` swaps a module's class for a subclass. Return the class that it had before."""
    return next(k for k in type(instance).__mro__ if all(base.__name__ != "FSDPModule" for base in k.__mro__))


def class_name(instance: object) -> str:
    """The name of the class that the user wrote, under any wrappers and `fully_shard`."""
    return dotted_name(own_class(unwrap_model(instance) if isinstance(instance, nn.Module) else instance))


def join(prefix: str, leaf: str) -> str:
    return f"{prefix}.{leaf}" if prefix else leaf


def matching(patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """Return the names that a pattern matches, or that lie beneath a module that it matches."""
    globs = [clean_key(pattern) + suffix for pattern in patterns for suffix in ("", ".*")]
    return {name for name in names if any(fnmatchcase(name, glob) for glob in globs)}


def select(argument: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """As `matching`, but a pattern that selects nothing is an error that names its `argument`."""
    selected: set[str] = set()
    for pattern in patterns:
        found = matching([pattern], names)
        if not found:
            known = dict.fromkeys([*names, *(name.rpartition(".")[0] for name in names)])
            near = difflib.get_close_matches(pattern, filter(None, known), n=3, cutoff=0)
            raise ConfigError(
                f"{argument}={pattern!r} matches nothing in the model. "
                f"Nearest names: {', '.join(near) or 'none'}. "
                "Check it against named_parameters() or named_buffers()."
            )
        selected |= found
    return selected
