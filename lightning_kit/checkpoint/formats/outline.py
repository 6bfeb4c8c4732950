"""What a file holds, but for its tensors' elements.

An outline runs no code and needs no torch. `torch.load` takes a hundred times as long, and a local file.
"""

import math
import struct
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

from lightning_kit.io.unbuilt import InertUnpickler


class Dtype(NamedTuple):
    name: str
    size: int
    code: str  # struct's, for a number that ends with an element's bytes

    def number(self, element: bytes) -> float:
        padding = bytes(struct.calcsize(f"<{self.code}") - self.size)
        return float(struct.unpack(f"<{self.code}", padding + element)[0])


_DTYPES = {
    "FloatStorage": Dtype("float32", 4, "f"),
    "DoubleStorage": Dtype("float64", 8, "d"),
    "HalfStorage": Dtype("float16", 2, "e"),
    "BFloat16Storage": Dtype("bfloat16", 2, "f"),
    "LongStorage": Dtype("int64", 8, "q"),
    "IntStorage": Dtype("int32", 4, "i"),
    "CharStorage": Dtype("int8", 1, "b"),
    "ByteStorage": Dtype("uint8", 1, "B"),
    "BoolStorage": Dtype("bool", 1, "?"),
}


class Unread(tuple[Any, ...]):
    """In place of a tensor: what it would have been built from. A tuple is the fastest to make."""

    __slots__ = ()
    storage = property(itemgetter(0))
    offset = property(itemgetter(1))
    shape = property(itemgetter(2))
    stride = property(itemgetter(3))

    @property
    def dtype(self) -> Dtype | None:
        return _DTYPES.get(self.storage[1].__name__) if self.storage else None

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.size) if self.dtype else 0

    @property
    def storage_key(self) -> str:
        return str(self.storage[2])


class OutlineUnpickler(InertUnpickler):
    """Reads a pickle of torch's."""

    persistent_load = tuple

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: Unread(arguments)  # A pickle could set attributes on the class itself.
        return super().find_class(module, name)


class Outline:
    """`contents` has an `Unread` for each tensor, and an `Unbuilt` for each object."""

    has_only_weights = False  # as its container says

    def __init__(self, contents: Any, records: Any = None) -> None:
        """`records` is the reader of a zip of torch's, in which a tensor can be looked up."""
        self.contents = contents
        self._records = records

    def has_storages(self, keys: Iterable[str]) -> bool:
        """Whether the file is known to have these. It may be cut short."""
        return self._records is not None and all(self._records.has_record(f"data/{key}") for key in keys)

    def number(self, value: Any) -> float | None:
        """Read a number, or a tensor of one element."""
        if not isinstance(value, Unread):
            return value if isinstance(value, int | float) else None
        if self._records is None or value.dtype is None:
            return None
        start = value.offset * value.dtype.size
        data = self._records.get_record(f"data/{value.storage_key}")
        return value.dtype.number(data[start : start + value.dtype.size])
