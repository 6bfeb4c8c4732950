"""bitsandbytes' 4-bit and 8-bit layers, whose weights hold codes, with the scales beside them."""

import re
import sys
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_kit.core.content import digest
from lightning_kit.core.internals import loads_its_own_way
from lightning_kit.core.names import clean_key, join

_SCALES = re.compile(r"\b(weight\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)|SCB)$")


def weight_key(key: str) -> str:
    """For an entry with scales, the key of the weight that they belong to. Any other key stays."""
    return _SCALES.sub("weight", key)


def true_shape(parameter: Tensor) -> torch.Size:
    """A 4-bit weight is stored as one column of packed codes."""
    return torch.Size(getattr(getattr(parameter, "quant_state", None), "shape", parameter.shape))


def bitsandbytes_layers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each such layer, under each name that the module has for it."""
    bnb = sys.modules.get("bitsandbytes")
    if bnb is not None:
        for name, layer in module.named_modules(remove_duplicate=False):
            if any(isinstance(p, bnb.nn.Params4bit | bnb.nn.Int8Params) for p in layer.parameters(False)):
                yield name, layer


def is_quantized(weight: Any) -> bool:
    """A layer holds plain numbers until it is first moved to a device."""
    return getattr(weight, "quant_state", None) is not None or weight.dtype == torch.int8


def dequantized(layer: Any) -> Tensor:
    """The numbers that a quantised layer's weight stands for."""
    functional = sys.modules["bitsandbytes"].functional
    weight = layer.weight
    if weight.dtype == torch.int8 and not hasattr(weight, "quant_state"):
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        return cast(Tensor, functional.int8_vectorwise_dequant(weight.data, scales))
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        # Evaluation on some CPUs reorders the codes, and `state_dict` puts them back.
        (twin := deepcopy(layer)).state_dict()
        weight = twin.weight
    return cast(Tensor, functional.dequantize_4bit(weight.data, weight.quant_state))


def quantize_as_saved(module: nn.Module, keys: Collection[str], device: torch.device | None = None) -> None:
    """Quantise the layers that a file holds quantised. Lightning's move would do it, but after the load."""
    layers = dict(bitsandbytes_layers(module))
    saved = {weight_key(key) for key in keys if _SCALES.search(key)} if layers else ()
    for name, layer in layers.items():
        if join(clean_key(name), "weight") in saved and not is_quantized(layer.weight):
            layer.to(device or layer.weight.device)


def pop_scales(module: nn.Module, state: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """Take out the scales that each 4-bit layer saves, and that its `load_state_dict` would refuse."""
    layers = {join(name, "weight"): layer for name, layer in bitsandbytes_layers(module)}
    scales: dict[Any, dict[str, Any]] = {}
    for key in list(state) if layers else ():
        weight = weight_key(key)
        if key.startswith(f"{weight}.") and weight in layers and not loads_its_own_way(layers[weight]):
            scales.setdefault(layers[weight], {})[key.removeprefix(f"{weight}.")] = state.pop(key)
    return scales


def load_scales(module: nn.Module, scales: dict[Any, dict[str, Any]]) -> None:
    """Give 4-bit layers the scales that go with the codes about to be loaded, and let 8-bit ones load."""
    for layer, saved in scales.items():
        weight = layer.weight
        if digest(sorted(saved.items())) != digest(sorted(weight.quant_state.as_dict(packed=True).items())):
            copies = {name: tensor.clone() for name, tensor in saved.items()}
            weight.quant_state = layer.quant_state = weight.quant_state.from_dict(copies, weight.device)
    for _, layer in bitsandbytes_layers(module):
        if getattr(layer.weight, "SCB", True) is None and hasattr(layer, "state"):
            layer.weight.SCB = layer.state.SCB  # A forward pass moves them to where the load does not look.
