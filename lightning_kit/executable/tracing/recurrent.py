"""Tracing torch's recurrent layers with a free length.

Their operators take any length, but torch finds the shapes of the results by looping over the steps, which
fixes it. So the trace records operators of ours that only state those shapes, and then gets torch's back.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

_NAMESPACE = "lightning_kit"
_NAMES = {getattr(torch, name): name for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}
_OPTIONS = (
    "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, "
    "bool batch_first"
)


@contextmanager
def free_lengths(model: nn.Module) -> Iterator[None]:
    """For a trace, on each of whose nodes `restore_operator` must then be called."""
    is_recurrent = any(isinstance(submodule, nn.RNNBase) for submodule in model.modules())
    with _ShapesOnly() if is_recurrent else nullcontext(), warnings.catch_warnings():
        # torch takes its own layers' lists of weights for a fault of the model's.
        warnings.filterwarnings("ignore", r"The tensor attributes? (\S*_flat_weights\S* )+w")
        yield


@contextmanager
def lengths_stay_free() -> Iterator[None]:
    """For the translation to ONNX, which traces again, and would declare results of the example's length."""
    with ExitStack() as patches:
        with suppress(ImportError, AttributeError):  # Without these, only the declared shapes are wrong.
            helpers = import_module("torch.export._patches")
            patches.enter_context(helpers.register_lstm_while_loop_decomposition())
            patches.enter_context(helpers.register_gru_while_loop_decomposition())
        yield


def restore_operator(node: fx.Node) -> None:
    for name in _NAMES.values():
        if str(node.target) == f"{_NAMESPACE}.{name}.default":
            node.target = getattr(torch.ops.aten, name).input


class _ShapesOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # For a packed sequence the arguments are others, and `has_biases` comes later.
        if func in _NAMES and len(args) == 9 and isinstance(args[3], bool):
            func = _operator(_NAMES[func])
        return func(*args, **(kwargs or {}))


@cache
def _operator(name: str) -> Callable[..., Any]:
    state, results = ("Tensor[]", "Tensor, Tensor") if name == "lstm" else ("Tensor", "Tensor")
    schema = f"(Tensor input, {state} hx, {_OPTIONS}) -> (Tensor, {results})"
    torch.library.define(f"{_NAMESPACE}::{name}", schema)
    torch.library.register_fake(f"{_NAMESPACE}::{name}", _empty_results)
    operator: Callable[..., Any] = getattr(getattr(torch.ops, _NAMESPACE), name).default
    return operator


def _empty_results(sequence: Tensor, hx: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    _, batch, width = states[0].shape
    length = sequence.shape[1 if batch_first else 0]
    output = sequence.new_empty(length, batch, 2 * width if bidirectional else width)
    if batch_first:  # The strides must be torch's, or the trace would leave out a `contiguous()`.
        output = output.transpose(0, 1)
    return output, *(state.new_empty(state.shape) for state in states)
