"""Forward hooks that the compiler, copies of the model and torch's fast paths do not notice."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch._dynamo.callback import callback_handler
from torch.utils.hooks import RemovableHandle

from lightning_kit.core.names import is_metric, untied, unwrap_model


class OutputHooks:
    """Calls `observe(name, output)` after each uncompiled call of a named module, until `close`.

    Modules that are known to be compiled get no hook. A compiled function may call any other, but it does not
    check for hooks that it was traced without, so they are off while the compiler traces. It would check for
    a global hook, and compile again.
    """

    def __init__(
        self,
        roots: Iterable[nn.Module],
        modules: Mapping[str, nn.Module],
        observe: Callable[[str, Any], None],
    ) -> None:
        # A score is no activation. And a metric's hash follows its state, so a dict would find it by chance.
        self._names = {module: name for name, module in untied(modules).items() if not is_metric(module)}
        everything = dict.fromkeys(module for root in roots for module in root.modules())
        compiled = {inner for module in everything for inner in _compiled_within(module)}
        self._modules = [module for module in everything if module not in compiled]
        self._observe = observe
        self._undo: dict[nn.Module, ExitStack] = {}
        self._thread = threading.current_thread()
        self._attach()
        callback_handler.register_start_callback(self._before_compiling)
        callback_handler.register_end_callback(self._after_compiling)

    def close(self) -> None:
        with suppress(ValueError):  # torch.compiler.reset() has removed them.
            callback_handler.remove_start_callback(self._before_compiling)
            callback_handler.remove_end_callback(self._after_compiling)
        self._detach()

    def _before_compiling(self, *_: Any) -> None:
        if threading.current_thread() is self._thread:  # The compiler calls this in every thread.
            self._detach()

    def _after_compiling(self, *_: Any) -> None:
        if threading.current_thread() is self._thread:
            self._attach()

    def _attach(self) -> None:
        before, after = map(torch.compiler.disable, (self._keep_fast_path, self._after_forward))
        for module in self._modules:
            undo = self._undo.setdefault(module, ExitStack())
            # A wrapper stands for its module. If both are seen, all sums double, which changes no result.
            if unwrap_model(module) in self._names:
                # Not the module's own method, which a ScriptModule blocks.
                _hide(undo, module._forward_hooks, nn.Module.register_forward_hook(module, after))
            if isinstance(module, nn.TransformerEncoderLayer) and module.self_attn.batch_first:
                _hide(undo, module._forward_pre_hooks, module.register_forward_pre_hook(before))

    def _detach(self) -> None:
        while self._undo:
            self._undo.popitem()[1].close()

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if name := self._names.get(unwrap_model(module)):
            self._observe(name, output)

    def _keep_fast_path(self, layer: nn.Module, inputs: Any) -> None:
        """A hook anywhere in the layer would turn off its fused kernel, and change the rounding."""
        if layer.training:
            return
        if not (torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())):
            for each in filter(self._undo.__contains__, layer.modules()):
                self._undo.pop(each).close()


def _compiled_within(module: nn.Module) -> list[nn.Module]:
    """What is known to run under the compiler because of this module."""
    methods = (getattr(module, name, None) for name in ("forward", "training_step"))
    wrapped = [method for method in methods if hasattr(method, "_torchdynamo_orig_callable")]
    is_compiled = any(not getattr(method, "_torchdynamo_disable", False) for method in wrapped)
    if not (is_compiled or module._compiled_call_impl):
        return []
    # After `module.compile()`, a class of torch's is compiled only if it has a hook.
    is_torchs = type(module).__module__.startswith(("torch.nn.", "torch.ao."))
    within = list(module.modules())
    return within if module._compiled_call_impl and is_torchs else within[1:]


def _hide(undo: ExitStack, hooks: dict[int, Any], handle: RemovableHandle) -> None:
    """Leave a hook out of copies and pickles of the module. Another WatchCallback may have one there too."""

    def others() -> dict[int, Any]:
        return {key: hook for key, hook in hooks.items() if getattr(hook, "__module__", None) != __name__}

    def remove() -> None:
        handle.remove()
        if len(others()) == len(hooks):
            vars(hooks).pop("__reduce_ex__", None)

    vars(hooks)["__reduce_ex__"] = lambda protocol: (OrderedDict, (), None, None, iter(others().items()))
    undo.callback(remove)
