"""Which sizes of an executable's inputs may vary: what was asked for, and what the trace allows."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection

from lightning_kit.core.arguments import suggest
from lightning_kit.core.names import join
from lightning_kit.core.nested import children, tensors_in
from lightning_kit.errors import ConfigError
from lightning_kit.executable.call import Call
from lightning_kit.executable.record import Bounds, Record, Value

BATCH = "batch"
_EXAMPLE = "such as {'input_ids': {1: 'length'}}"


class DynamicSizes:
    """The batch and the user's `dynamic_shapes`. After `read`, `shapes` and `bounds` describe the program."""

    def __init__(self, call: Call, dynamic_shapes: Any) -> None:
        tensors = tensors_in(call.arguments)
        if isinstance(dynamic_shapes, Sequence) and not isinstance(dynamic_shapes, str):
            names = [*call.arguments, *range(len(call.arguments), len(dynamic_shapes))]
            dynamic_shapes = dict(zip(names, dynamic_shapes, strict=False))
        self._asked = _by_dimension(dynamic_shapes, call.arguments, "")
        leading = {name: len(tensor) for name, tensor in tensors.items() if tensor.ndim}
        batch_size = next(iter(leading.values()), None)
        self._batched = [(name, 0) for name, size in leading.items() if size == batch_size]
        specs = dict.fromkeys(self._batched, BATCH) | self._asked
        self._free = {axis: spec for axis, spec in specs.items() if not _is_fixed(spec)}
        self.shapes: dict[str, list[int | str]] = {}
        self.bounds: dict[str, Bounds] = {}

    @classmethod
    def recorded(cls, call: Call, record: Record) -> Self:
        """Those of an executable that has been written."""
        sizes = cls(call, None)
        sizes.shapes = dict(_shapes(record.inputs or {}, ""))
        sizes.bounds = record.sizes
        return sizes

    def traceable(self, call: Call) -> Call:
        """Double each free dimension of size one, which torch would take for a constant."""
        tensors = tensors_in(call.arguments)
        if empty := next((name for name, dim in self._free if not tensors[name].shape[dim]), None):
            raise ConfigError(
                f"Input {empty} is empty, so no export can be checked on it. Give a real example."
            )
        return _resize(call, {(name, dim): max(2, tensors[name].shape[dim]) for name, dim in self._free})

    def for_torch(self, call: Call) -> Any:
        collection = ShapesCollection()
        for name, tensor in tensors_in(call.arguments).items():
            specs = {dim: spec for (owner, dim), spec in self._free.items() if owner == name}
            collection[tensor] = {dim: Dim.AUTO if isinstance(w, str) else w for dim, w in specs.items()}
        return collection

    def read(self, program: ExportedProgram, call: Call) -> None:
        """Name the sizes that stayed free in the trace, and refuse one that had to and did not."""
        own_inputs = program.graph_signature.user_inputs
        traced = [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in own_inputs]
        fakes = [value for value in traced if isinstance(value, Tensor)]
        labels: dict[Any, str] = {}
        for name, fake in zip(tensors_in(call.arguments), fakes, strict=True):
            self.shapes[name] = []
            for dim, size in enumerate(fake.shape):
                if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                    self.shapes[name].append(int(size))
                    continue
                spec = self._free.get((name, dim))
                symbol = size.node.expr
                label = spec if isinstance(spec, str) else getattr(spec, "__name__", f"{name}.shape[{dim}]")
                if not symbol.is_symbol:  # It follows from other sizes, by a rule that the program checks.
                    self.shapes[name].append(f"{name}.shape[{dim}]")
                    continue
                self.shapes[name].append(labels.setdefault(symbol, label))
                self._narrow(labels[symbol], program.range_constraints[symbol], getattr(spec, "min", None))
        self._refuse_fixed()

    def sizes_in(self, call: Call) -> dict[str, int]:
        tensors = tensors_in(call.arguments)
        return {label: tensors[name].shape[dim] for (name, dim), label in self._labelled().items()}

    def resized(self, call: Call, sizes: Mapping[str, int]) -> Call:
        return _resize(call, {axis: sizes[label] for axis, label in self._labelled().items()})

    def blank(self, call: Call, sizes: Mapping[str, int]) -> Call:
        """As `resized`, with tensors that have a shape and no values."""

        def blank(name: str, tensor: Tensor) -> Tensor:
            labels = map(str, self.shapes[name])
            return torch.empty(list(map(sizes.get, labels, tensor.shape)), device="meta")

        return call.map(blank)

    def _labelled(self) -> dict[tuple[str, int], str]:
        return {
            (name, dim): size
            for name, shape in self.shapes.items()
            for dim, size in enumerate(shape)
            if isinstance(size, str) and size in self.bounds
        }

    def _narrow(self, label: str, traced: Any, asked_min: int | None) -> None:
        bounds = self.bounds.setdefault(label, Bounds(min=1))
        # A traced lower bound of two only says that torch never looked at smaller sizes.
        bounds.min = max(bounds.min, asked_min or 1, int(traced.lower) if traced.lower > 2 else 1)
        if traced.upper < (bounds.max or sys.maxsize - 1):
            bounds.max = int(traced.upper)

    def _refuse_fixed(self) -> None:
        fixed = [(name, dim) for name, dim in self._free if isinstance(self.shapes[name][dim], int)]
        needed = [axis for axis in fixed if isinstance(self._asked.get(axis), str)]
        # An input may share the batch's size by chance, so one free batch dimension is enough.
        if all(axis in fixed and axis not in self._asked for axis in self._batched):
            needed += self._batched
        if needed:
            name, dim = needed[0]
            raise ConfigError(
                f"Dimension {dim} of input {name} cannot vary: the model fixes it at "
                f"{self.shapes[name][dim]}, as len(x), int(x.shape[{dim}]), a loop over it or a layer of "
                f"that size does. Use x.shape[{dim}] there, or accept one size with "
                f"dynamic_shapes={{{name!r}: {{{dim}: None}}}}."
            )


def _shapes(values: Mapping[str, Value], prefix: str) -> Iterator[tuple[str, list[int | str]]]:
    for key, value in values.items():
        if value.shape is not None:
            yield join(prefix, key), value.shape
        yield from _shapes(value.items or {}, join(prefix, key))


def _is_fixed(spec: Any) -> bool:
    return spec is None or isinstance(spec, int) or spec == Dim.STATIC


def _by_dimension(shapes: Any, value: Any, name: str) -> dict[tuple[str, int], Any]:
    """Flatten the part of `dynamic_shapes` that describes `value` to (tensor's name, dimension) -> spec."""
    if shapes is None:
        return {}
    where = f"dynamic_shapes for {name}" if name else "dynamic_shapes"
    if isinstance(shapes, str) or not isinstance(shapes, Mapping | Sequence):
        raise ConfigError(f"{where} is {shapes!r}, but must be a mapping or a list, {_EXAMPLE}.")
    entries = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes)
    specs = {}
    if isinstance(value, Tensor):
        dims = {str(dim): dim % value.ndim for dim in range(-value.ndim, value.ndim)}
        for dim, spec in entries:
            if str(dim) not in dims or not isinstance(spec, str | int | Dim | type(Dim.AUTO) | None):
                raise ConfigError(
                    f"{where} has {dim!r}: {spec!r}, but must map dimensions of shape {list(value.shape)} to "
                    f"a name, a torch.export.Dim or None, {_EXAMPLE}."
                )
            specs[name, dims[str(dim)]] = spec
        return specs
    members = {str(key): member for key, member in (children(value) or {}).items()} | tensors_in(value)
    for key, inner in entries:
        if str(key) not in members:
            hint = suggest(key, members)
            raise ConfigError(f"{where} names {key!r}, which is not among the inputs. {hint}")
        specs |= _by_dimension(inner, members[str(key)], join(name, str(key)))
    return specs


def _resize(call: Call, sizes: Mapping[tuple[str, int], int]) -> Call:
    """Cut or repeat the example's own values, which the model is known to accept, into new tensors."""

    def resize(name: str, tensor: Tensor) -> Tensor:
        for dim, old in enumerate(tensor.shape):
            new = sizes.get((name, dim), old)
            if new != old:
                tensor = tensor.index_select(dim, torch.arange(new, device=tensor.device) % old)
        return tensor.clone(memory_format=torch.contiguous_format)

    return call.map(resize)
