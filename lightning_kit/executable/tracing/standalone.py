"""A copy of a module to export: on the CPU, in eval mode, unsharded, and free of wrappers and observers.

Tracing runs the user's code on fake tensors, which must never reach the module that is being trained.
`copy.deepcopy` cannot make this copy. It refuses sharded modules, locks and non-leaf tensors, would double
the accelerator's memory, and leaves closures pointing at the original.
"""

import copy
import threading
import weakref
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.core.names import named_tensors, own_class, unwrap_model
from lightning_kit.core.rng import isolated_rng
from lightning_kit.errors import ConfigError
from lightning_kit.trainer.backends import Backend, backend_of
from lightning_kit.trainer.modes import Modes

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_ALL_HOOKS = (*_HOOKS, *LOAD_HOOKS, "_state_dict_pre_hooks", "_state_dict_hooks")
# Hooks from these packages watch or gather. Any other hook may be a part of the model, as weight norm's is.
_OBSERVERS = ("lightning_kit.", "wandb.", "torch.distributed.fsdp.", "deepspeed.")


def refuse_tensor_parallel(module: nn.Module) -> None:
    hooks = [
        hook for submodule in module.modules() for name in _HOOKS for hook in vars(submodule)[name].values()
    ]
    if any(_module_name(hook).startswith("torch.distributed.tensor.") for hook in hooks):
        raise ConfigError(
            "A tensor-parallel module cannot be exported, as its code may count on seeing only a part of "
            "each layer. Load a checkpoint into an unsplit module, and call export_executable on that."
        )


def gather_shards(module: nn.Module, backend: Backend) -> dict[int, Tensor]:
    """Gather the sharded tensors to rank zero, one at a time, by `id`. Every rank calls this."""
    refuse_tensor_parallel(module)
    backend.reshard(module)
    sharded = {id(each): each for each in named_tensors(module).values() if backend.layout(each)}
    return {key: _own_copy(backend.gathered(tensor), like=tensor) for key, tensor in sharded.items()}


def standalone_copy(
    module: nn.Module, full_tensors: dict[int, Tensor], load: Callable[[nn.Module], None] | None = None
) -> nn.Module:
    """`full_tensors` is what `gather_shards` returned. `load` gives the copy other weights."""
    copier = _Copier(full_tensors, backend_of(module), for_a_load=load is not None)
    with isolated_rng():  # The user's hooks and eval() may draw random numbers.
        copied: nn.Module = copier.copy(module)
        if load:
            load(copied)
        Modes(copied).to_train()  # What the layers derived in an earlier eval() may be of other weights.
        copied.eval()
    return copied


@contextmanager
def forbidding_calls_to(original: nn.Module) -> Iterator[None]:
    """Stop a copy that reaches the original through a shared object. It may be in train mode."""
    names = {id(module): name for name, module in original.named_modules()}
    thread = threading.current_thread()  # Another may be serving the original.

    def refuse(module: nn.Module, _: Any) -> None:
        if id(module) in names and threading.current_thread() is thread:
            raise ConfigError(
                f"forward calls {names[id(module)] or 'the model'} through a global or an object that is no "
                "nn.Module, where an export cannot put it in eval mode. Reach it through self instead."
            )

    with nn.modules.module.register_module_forward_pre_hook(refuse):
        yield


def _own_copy(tensor: Tensor, like: Tensor) -> Tensor:
    with torch.inference_mode(False):
        data = tensor.detach().to("cpu", copy=True)
        return nn.Parameter(data, requires_grad=False) if isinstance(like, nn.Parameter) else data


def _module_name(hook: Any) -> str:
    return str(getattr(hook.func if isinstance(hook, partial) else hook, "__module__", ""))


def _takes_part_in_loads(value: Any) -> bool:
    """An object with a state of its own, such as torch-ema's, a namespace, or torch's wrapper of a hook."""
    has_state = hasattr(type(value), "load_state_dict") and hasattr(value, "__dict__")
    return (
        has_state or isinstance(value, Namespace | SimpleNamespace) or type(value).__name__ == "_WrappedHook"
    )


class _Copier:
    """Copies modules, tensors and whatever commonly points at them. Other objects are shared.

    `for_a_load` adds what the module's load hooks may write to.
    """

    def __init__(self, full_tensors: dict[int, Tensor], backend: Backend, *, for_a_load: bool) -> None:
        self._backend = backend
        self._for_a_load = for_a_load
        self._copies: dict[int, Any] = dict(full_tensors)

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = self._build(value)
        return self._copies[id(value)]

    def _build(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule | torch.fx.GraphModule):
            # Their mode and code live in C++ or in their class, which a copy of the attributes would share.
            tensors = {id(tensor): self.copy(tensor) for tensor in named_tensors(value).values()}
            return copy.deepcopy(value, tensors).cpu()
        if isinstance(value, nn.Module):
            inner = self._backend.unwrapped(unwrap_model(value))
            return self._module(value) if inner is value else self.copy(inner)
        if isinstance(value, Tensor):
            return _own_copy(value, like=value)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, FunctionType) and value.__closure__:
            return self._closure(value)
        if type(value) is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if type(value) in (tuple, set):
            return type(value)(map(self.copy, value))
        is_hparams = self._for_a_load and type(value).__name__ == "AttributeDict"
        if is_hparams or type(value) in (list, deque, dict, OrderedDict, defaultdict):
            container = self._copies[id(value)] = copy.copy(value)  # Noted first, as it may hold itself.
            for key in value if isinstance(value, dict) else range(len(value)):
                container[key] = self.copy(value[key])
            return container
        if self._for_a_load and type(value) is weakref.ref and isinstance(value(), nn.Module | Tensor):
            return weakref.ref(self.copy(value()))
        if self._for_a_load and _takes_part_in_loads(value):
            kind: Any = type(value)
            copied = self._copies[id(value)] = kind.__new__(kind)
            vars(copied).update(self.copy(vars(value)))
            return copied
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        copied: nn.Module = object.__new__(own_class(module))
        self._copies[id(module)] = copied
        for name, value in vars(module).items():
            if name == "_parameters" and type(value) is not dict:  # An engine's kind gathers as it is read.
                vars(copied)[name] = {key: self.copy(each) for key, each in value.items()}
                continue
            vars(copied)[name] = self._hooks(value) if name in _ALL_HOOKS else self.copy(value)
        if any(kind.__name__ == "LightningModule" for kind in type(module).__mro__):
            vars(copied)["log"] = lambda *args, **kwargs: None  # It would hand fake tensors to the Trainer.
        return copied

    def _hooks(self, hooks: dict[int, Any]) -> dict[int, Any]:
        kept = {key: hook for key, hook in hooks.items() if not _module_name(hook).startswith(_OBSERVERS)}
        return OrderedDict((key, self.copy(hook)) for key, hook in kept.items())

    def _closure(self, function: FunctionType) -> FunctionType:
        originals = function.__closure__ or ()
        cells = tuple(CellType() for _ in originals)
        copied = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        copied.__kwdefaults__ = function.__kwdefaults__
        self._copies[id(function)] = copied
        vars(copied).update(self.copy(vars(function)))
        for cell, original in zip(cells, originals, strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                cell.cell_contents = self.copy(original.cell_contents)
        return copied
