"""An example made from a checkpoint's record, for an export that sees no batch."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_kit.errors import ConfigError
from lightning_kit.executable.call import Call
from lightning_kit.executable.record import Input, Value

_PLAIN: dict[str, type] = {kind.__name__: kind for kind in (str, int, float, list, tuple, dict)}


class _Fields(dict[str, Any]):
    """A dataclass is recorded as a dict."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def made_up(name: str, shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.rand(shape, generator=generator).to(dtype)
    tensor = torch.zeros(shape, dtype=dtype)  # Any table has a row zero.
    if "mask" in name and shape:  # Whichever value hides a position, not all are hidden.
        tensor[..., ::2] = 1
    return tensor


def rebuilt_call(inputs: dict[str, Input] | None) -> Call:
    """A trace depends on no tensor's values. Plain values are not recorded, so it may read none of them."""
    if not inputs:
        raise ConfigError("The inputs of forward are unknown.")
    unknown: set[str] = set()
    generator = torch.Generator().manual_seed(0)

    def build(name: str, value: Value) -> Any:
        if value.shape is not None:
            return made_up(name, list(map(int, value.shape)), getattr(torch, str(value.dtype)), generator)
        if value.items is not None:
            members = {key: build(f"{name}.{key}", member) for key, member in value.items.items()}
            return _Fields(members) if value.type == "dict" else _PLAIN[value.type](members.values())
        if value.type == "NoneType" or value.value is not None:
            return value.value
        if value.type not in _PLAIN:
            raise ConfigError(f"The checkpoint does not have the value of the input {name}.")
        unknown.add(name)
        return _PLAIN[value.type]()

    arguments = {name: build(name, value) for name, value in inputs.items()}
    positions = {name: value.position for name, value in inputs.items() if value.position is not None}
    return Call(arguments, sum(not value.keyword for value in inputs.values()), positions, frozenset(unknown))
