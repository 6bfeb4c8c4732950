"""Putting a model's recorded adapters into it, and merging them by PEFT's own code, one layer at a time."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_kit.checkpoint.descriptions.pretrained import (
    AdaptedLayer,
    Pretrained,
    adapted_layers,
    from_json,
)
from lightning_kit.core.messages import progress
from lightning_kit.io.torch_file import load_file, write_file

_TOLERANCE = 1e-4  # of a layer's output, relative to its norm. Rounding in fp32 stays near 1e-6.


def inject_adapters(model: nn.Module, record: Pretrained) -> None:
    import peft

    for name, text in record.adapters.items():
        fields = from_json(text)
        if isinstance(fields.get("init_lora_weights"), str):  # PiSSA and its like have done their work.
            fields["init_lora_weights"] = True
        config = peft.PeftConfig.from_peft_type(**fields)
        peft.PEFT_TYPE_TO_TUNER_MAPPING[peft.PeftType(config.peft_type)](model, config, name)


def merge_adapters(model: nn.Module, record: Pretrained, scratch: Path) -> None:
    """Each merged layer moves to a mapped file in the `scratch` folder, so that memory holds only one."""
    # The caller may have asked for fast and rough products.
    with torch.autocast("cpu", enabled=False), torch.backends.mkldnn.flags(enabled=False):
        names = [name for name, _ in adapted_layers(model)]
        for number, name in enumerate(progress(names, "Merging")):
            merged = _merged(name, model.get_submodule(name), record.layers[name])
            path = scratch / str(number)
            write_file(merged.state_dict(), path)
            merged.load_state_dict(load_file(path, path, trusted=False, verify=False), assign=True)
            model.set_submodule(name, merged)


def _merged(name: str, layer: Any, state: AdaptedLayer) -> nn.Module:
    """A copy takes the merge, so that a weight that is tied to this one stays as it is."""
    layer = deepcopy(layer).eval()
    base = None
    inputs = None
    if hasattr(type(layer), "get_base_layer"):
        base = layer.get_base_layer()
        dtype = next(base.parameters()).dtype
        exact = torch.promote_types(dtype, torch.float32)
        layer.to(exact)  # So the sum is rounded once.
        layer.set_adapter(state.active)
        for adapter, scaling in state.scaling.items():
            layer.scaling[adapter] = scaling
        inputs = _inputs_for(base, exact)
    expected = None if inputs is None else layer(inputs)
    if not state.active and hasattr(layer, "original_module"):
        merged = layer.original_module  # An older PEFT would give the disabled copy.
    elif hasattr(type(layer), "unload_and_optionally_merge_module"):
        merged = layer.unload_and_optionally_merge_module(bool(state.active), False, state.active)
    else:
        layer.merge(adapter_names=state.active)
        merged = layer.get_base_layer()  # Some adapters put another in its place.
    if expected is not None and (merged(inputs) - expected).norm() > _TOLERANCE * expected.norm():
        raise ValueError(f"merging {' and '.join(state.active)} into {name} changes that layer's output")
    result: nn.Module = merged if base is None else merged.to(dtype)
    return result


def _inputs_for(base: Any, dtype: torch.dtype) -> Tensor | None:
    """Random inputs, for the kinds of layer that take one tensor."""
    if isinstance(base, nn.Embedding):
        return torch.randint(base.num_embeddings, (1, 64))
    if isinstance(base, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        sizes = [size * step + 2 for size, step in zip(base.kernel_size, base.dilation, strict=True)]
        return torch.randn(2, base.in_channels, *sizes, dtype=dtype)
    if isinstance(base, nn.Linear):
        return torch.randn(1, 8, base.in_features, dtype=dtype)
    is_transposed = type(base).__name__ == "Conv1D"  # GPT-2's linear layer
    return torch.randn(1, 8, base.weight.shape[0], dtype=dtype) if is_transposed else None
