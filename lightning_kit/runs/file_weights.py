"""One set of a checkpoint's weights, to be compared with another's without reading the base."""

import re
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from lightning_kit.checkpoint.formats import open_checkpoint
from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.core.content import digest
from lightning_kit.core.quantized import weight_key
from lightning_kit.core.state import State
from lightning_kit.frozen.base import Omitted
from lightning_kit.frozen.omit import describe_omitted
from lightning_kit.io.storage import PathLike

_CODES = re.compile(r"(^|\.)(q?weight(_packed)?|_packed_params)$")


class FileWeights:
    """`records` describes every entry. `held` has those that the file did not omit, until it is cleared."""

    def __init__(self, path: PathLike, weights: str | None, *, trusted: bool) -> None:
        with open_checkpoint(path, trusted=trusted) as container:
            open_file = partial(CheckpointReader, path, trusted=trusted, downloaded=container.path)
            reader = self.reader = open_file(lazy=True)
            if container.can_be_mapped:
                # A mapping holds on to the pages that were read. This second one lets `held` give them back.
                self.reader = open_file(read_tensors=False)
        self.path = str(path)
        self._weights = weights
        self.held = reader.state(weights, only=())
        base = reader.stored().plain().base.tensors
        self.omitted: dict[str, Omitted] = {key: each for key, each in base.items() if key not in self.held}
        self.records = {key: describe_omitted(x, digest(x)) for key, x in self.held.items()} | self.omitted
        self._tensors = {*self.omitted, *(key for key, x in self.held.items() if isinstance(x, Tensor))}
        self._scaled = {weight_key(key) for key in self.records if weight_key(key) != key}

    @property
    def set_name(self) -> str | None:
        """None for safetensors, which do not say."""
        return self._weights or self.reader.evaluated

    @property
    def step(self) -> int:
        return int(self.reader.checkpoint.get("global_step") or 0)

    def values(self, keys: Collection[str]) -> State:
        """At least these entries. The base file is read only for those that were omitted."""
        lacking = set(keys) - self.held.keys()
        if not lacking:
            return self.held
        state = self.reader.state(self._weights, only=lacking)
        state.update(self.held)
        return state

    def is_quantized(self, key: str) -> bool:
        """Whether an entry holds codes or their scales, or numbers that are not in an ordinary tensor."""
        dtype = self.records[key].dtype
        if weight_key(key) in self._scaled or (dtype or "").startswith(("float8", "float4")):
            return True
        if dtype is None and key in self._tensors:
            return True
        return bool(_CODES.search(key)) and not self.has_floats(key)

    def has_floats(self, key: str) -> bool:
        return (self.records[key].dtype or "").startswith(("float", "bfloat", "complex"))


def in_double(tensor: Tensor) -> Tensor:
    """A copy in float64, or complex128."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64), copy=True)
