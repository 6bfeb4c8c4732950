"""Hooks that note each point in a forward and a backward pass at which there is NaN or inf."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_kit.core.internals import registries
from lightning_kit.core.names import named_modules, own_class, untied
from lightning_kit.core.nested import tensors_in
from lightning_kit.guard.buffers import VARIANCE
from lightning_kit.guard.diagnosis.batches import nonfinite_kind

LOSS = "the loss"
STATISTICS = "the running variance"


class Sighting(NamedTuple):
    where: str
    kind: str  # "NaN", "inf" or "-inf"


class Trace(ExitStack):
    """Its hooks last as long as the `with` block."""

    def __init__(self, model: nn.Module, local: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.found: dict[Sighting, None] = {}  # in the order of time
        self._local = local
        self._running: list[str] = []
        self._nodes: set[Any] = set()
        self._spoiled_before: set[str] = set()  # These layers' statistics say nothing of this pass.
        for name, module in untied(dict(named_modules(model))).items():
            if not (isinstance(module, torch.jit.ScriptModule) or _is_metric(module)):
                label = f"{name or 'the module'} ({own_class(module).__name__})"
                if any(nonfinite_kind(local(each)) for each in tensors_in(_variance_of(module)).values()):
                    self._spoiled_before.add(label)
                before = module.register_forward_pre_hook(partial(self._enter, label), with_kwargs=True)
                after = module.register_forward_hook(partial(self._leave, label), always_call=True)
                self.callback(before.remove)
                self.callback(after.remove)

    def note_loss(self, loss: Tensor) -> None:
        self._note(LOSS, loss)
        self._follow(LOSS, loss)

    def _enter(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        caller = self._running[-1] if self._running else None
        self._running.append(label)
        where = f"the forward of {caller}" if caller else "training_step"
        self._note(f"{where}, before it calls {label}", (args, kwargs))
        self._follow(caller or "training_step", (args, kwargs))

    def _leave(self, label: str, module: nn.Module, args: Any, output: Any) -> None:
        del self._running[-1:]
        is_loss = any(kind.__name__.endswith("Loss") for kind in type(module).__mro__)
        # A model of transformers returns its loss beside its logits, and has computed it from them.
        for name, each in sorted(tensors_in(output).items(), key=lambda item: item[0].endswith("loss")):
            where = f"{LOSS}, {label}" if is_loss or name.endswith("loss") else f"the forward of {label}"
            self._note(where, each)
        if label not in self._spoiled_before:
            self._note(f"{STATISTICS} of {label}", _variance_of(module))
        self._follow(label, output)

    def _note(self, where: str, value: Any) -> None:
        for tensor in tensors_in(value).values():
            if kind := nonfinite_kind(self._local(tensor)):
                self.found[Sighting(where, kind)] = None

    def _follow(self, label: str, value: Any) -> None:
        """The operations behind a value that no inner module has claimed belong to `label`."""
        nodes = [tensor.grad_fn for tensor in tensors_in(value).values()]
        for node in nodes:
            if node is not None and node not in self._nodes and node.next_functions:
                self._nodes.add(node)
                where = f"the backward of {label}, in {node.name()}"
                self.callback(node.register_hook(partial(self._note_gradients, where)).remove)
                nodes += [earlier for earlier, _ in node.next_functions]

    def _note_gradients(self, where: str, of_inputs: Any, of_outputs: Any) -> None:
        self._note(where, of_inputs)


def _variance_of(module: nn.Module) -> Any:
    *_, buffers = registries(module)
    return buffers.get(VARIANCE)


def _is_metric(module: nn.Module) -> bool:
    """A score may well be NaN, and no gradient comes of it."""
    return type(module).__module__.startswith("torchmetrics.")
