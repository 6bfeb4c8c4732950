"""The modules that run during a stretch of training, with their output shapes and parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_kit.core.names import clean_key, unwrap_model
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.quantized import true_shape


class GraphRecorder:
    """Records from its creation until `stop`. Its one hook is global, so the model itself carries none."""

    def __init__(self, modules: Mapping[str, nn.Module], criterion: nn.Module | None) -> None:
        self._criterion = None if criterion is None else unwrap_model(criterion)
        self._names = {} if self._criterion is None else {id(self._criterion): "criterion"}
        self._names |= {id(module): name for name, module in reversed(list(modules.items()))}
        self._ran: dict[int, tuple[nn.Module, list[list[int]]]] = {}
        self._handle = nn.modules.module.register_module_forward_hook(self._record)

    def stop(self) -> list[dict[str, Any]]:
        """Describe the modules, in the order in which they first finished, by the fields of W&B's nodes."""
        self._handle.remove()
        if self._criterion is not None:
            self._ran.setdefault(id(self._criterion), (self._criterion, []))
        return [_node(self._names[key], module, shapes) for key, (module, shapes) in self._ran.items()]

    def _record(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():  # Recording would split the compiled graph.
            return
        module = unwrap_model(module)
        if id(module) in self._names and id(module) not in self._ran:
            shapes = [list(tensor.shape) for tensor in tensors_in(output).values() if not tensor.is_nested]
            self._ran[id(module)] = module, shapes


def _node(name: str, module: nn.Module, output_shapes: list[list[int]]) -> dict[str, Any]:
    built = [(leaf, p) for leaf, p in module.named_parameters() if not nn.parameter.is_lazy(p)]
    return {
        "name": name,
        "class_name": f"{type(module).__name__}({module.extra_repr()})",
        "output_shape": output_shapes,
        "parameters": [(clean_key(leaf), list(true_shape(parameter))) for leaf, parameter in built],
        "num_parameters": [true_shape(parameter).numel() for _, parameter in built],
    }
