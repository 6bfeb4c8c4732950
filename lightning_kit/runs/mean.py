"""The uniform mean of checkpoints' weights, taken one file and one tensor at a time."""

import json
import os
import re
from io import BufferedRandom
from typing import Any

import torch
from torch import Tensor

from lightning_kit.checkpoint.sections import is_unmerged
from lightning_kit.core.content import address, raw_bytes
from lightning_kit.core.messages import first_names, warn
from lightning_kit.core.names import join
from lightning_kit.core.parallel_keys import without_parallel
from lightning_kit.core.state import State, renamed
from lightning_kit.errors import BaseMismatchError, CheckpointError, ConfigError
from lightning_kit.io.conventions import KEY
from lightning_kit.runs.file_weights import FileWeights, in_double

# For files that do not list their buffers: an entry's last name, and a neighbour that shows what it is.
_STATE = (
    # Spectral norm's vectors: torch's two spellings, and that of many GANs.
    (re.compile(r"\b_[uv]$"), "_u"),
    (re.compile(r"_[uv]$"), "_orig"),
    (re.compile(r"_[uv]$"), "_bar"),
    (re.compile(r"\b(scale|min_val|max_val)$"), "zero_point"),  # Fake quantisation, and its observers.
    (re.compile(r"\b(min_val|max_val|histogram)$"), "min_val"),
)
# The fields of a PEFT config that do not change what the adapter's tensors compute.
_HARMLESS = re.compile(r"dropout|^init_|_version$|_path$|^revision$|^auto_mapping$|^target_modules$")


class _OnDisk:
    """Tensors in a temporary file. In float64 the sums would take two to four times the weights' memory."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        self.places: dict[str, tuple[int, torch.dtype, torch.Size]] = {}

    def put(self, key: str, tensor: Tensor) -> None:
        if key not in self.places or self.places[key][1] != tensor.dtype:
            self.places[key] = self._file.seek(0, os.SEEK_END), tensor.dtype, tensor.shape
        self._file.seek(self.places[key][0])
        self._file.write(raw_bytes(tensor))

    def get(self, key: str) -> Tensor:
        offset, dtype, shape = self.places[key]
        data = torch.empty(shape.numel() * dtype.itemsize, dtype=torch.uint8, device="cpu")
        self._file.seek(offset)
        self._file.readinto(data.numpy().data)
        return data.view(dtype).view(shape)


class Mean:
    """Keeps in `scratch` the first file's tensors, and a float64 sum for each that is not the same in all."""

    newest: FileWeights  # the file with the highest step

    def __init__(self, scratch: BufferedRandom, *, later_is_newer: bool) -> None:
        """`later_is_newer` decides among equal steps."""
        self.paths: list[str] = []
        self.from_newest: dict[str, None] = {}  # The keys that differ, and are no weights.
        self._later_is_newer = later_is_newer
        self._stored = _OnDisk(scratch)
        self._dtypes: dict[str, torch.dtype] = {}  # Those of the means, for each key that has a sum.
        self._bases: dict[str, tuple[str, str]] = {}  # key -> the digest and path of the first to omit it
        self._unaveraged: set[str] = set()

    def add(self, file: FileWeights) -> None:
        self._unaveraged |= unaveraged(file)
        for key, record in file.omitted.items():
            self._bases.setdefault(key, (record.digest, file.path))
        if self.paths:
            self._add_to_sums(file)
        else:
            for key, value in file.held.items():
                if key not in self._unaveraged and not file.is_quantized(key):
                    self._stored.put(key, value)
        if not self.paths or self._is_newer(file):
            self.newest = file
        self.paths.append(file.path)

    def _is_newer(self, file: FileWeights) -> bool:
        return self._later_is_newer if file.step == self.newest.step else file.step > self.newest.step

    def _add_to_sums(self, file: FileWeights) -> None:
        so_far = self.newest
        check_architecture(so_far, file)
        self._check_base(file)
        changed = [key for key, record in file.records.items() if record.digest != so_far.records[key].digest]
        if codes := [key for key in changed if file.is_quantized(key)]:
            raise CheckpointError(
                f"{so_far.path} and {file.path} differ in quantised or sparse entries, which have no mean: "
                f"{first_names(codes)}. Average checkpoints from before the quantisation."
            )
        self.from_newest |= dict.fromkeys(key for key in changed if key in self._unaveraged)
        keys = [key for key in dict.fromkeys([*self._dtypes, *changed]) if key not in self._unaveraged]
        omitted = so_far.values(keys - self._stored.places.keys())
        values = file.values(keys)
        for key in keys:
            total = self._stored.get(key) if key in self._stored.places else omitted[key]
            if key not in self._dtypes:  # It was the same in all files so far.
                self._dtypes[key] = total.dtype
                total = in_double(total).mul_(len(self.paths))
            value = values[key]
            were_infinite = total.isinf()
            total += value
            if not total.isfinite().all() and (total.isnan().any() or (were_infinite != value.isinf()).any()):
                raise CheckpointError(
                    f"{key} has NaN or unequal infinities in {file.path} or in {first_names(self.paths)}. "
                    "Leave out the checkpoint that diverged."
                )
            self._dtypes[key] = torch.promote_types(self._dtypes[key], value.dtype)
            self._stored.put(key, total)

    def finish(self) -> State:
        """The newest file's entries, with the means in their places. Tied weights share memory again."""
        newest = self.newest
        state = renamed(newest.values(newest.records.keys() - newest.omitted.keys()), str)
        tied: dict[Any, Tensor] = {}
        for key, dtype in self._dtypes.items():
            if key not in self._unaveraged:
                mean = self._stored.get(key).div_(len(self.paths)).to(dtype)
                twin = tied.setdefault(address(state[key]) if key in state else key, mean)
                state[key] = twin if twin is mean or torch.equal(twin, mean) else mean
        built_so = newest.reader.checkpoint.get(KEY, {}).get("constant_nan", ())
        floats = (key for key in state if newest.has_floats(key) and not newest.is_quantized(key))
        if nans := [key for key in floats if key not in built_so and state[key].isnan().any()]:
            warn(
                f"The average has NaN in {first_names(nans)}, as {newest.path} has. "
                "If that run diverged, leave its file out."
            )
        return state

    def _check_base(self, file: FileWeights) -> None:
        """A file of ours holds what was unfrozen. In one that records no base, it may be another base."""
        for side in (self.newest, file):
            frozen = side.omitted if side.reader.sections.has_base else self._bases
            if keys := [key for key in frozen if side.records[key].digest != self._bases[key][0]]:
                raise BaseMismatchError(
                    f"{self._bases[keys[0]][1]} and {side.path} were trained on different frozen weights: "
                    f"{first_names(keys)}. Average only runs that began from the same base."
                )


def unaveraged(file: FileWeights) -> set[str]:
    """The keys whose values come from the newest file."""
    reader = file.reader
    keys = file.records
    asked_for = reader.averages.names if reader.averages else {}  # as by EMACallback(buffers=...)
    noted = (
        key for key in reader.checkpoint.get(KEY, {}).get("unaveraged_buffers", ()) if key not in asked_for
    )
    by_name = (
        key for key in keys for name, other in _STATE if name.search(key) and name.sub(other, key) in keys
    )
    found = {
        *(without_parallel(key, reader.sections.parallel) for key in noted),
        *(key for key in keys if not file.has_floats(key) or key.endswith("_extra_state")),
        *(key for key in by_name if key not in asked_for),
    }
    return {key for key in found if key in keys and not file.is_quantized(key)}


def check_same_set(a: FileWeights, b: FileWeights) -> None:
    if a.set_name and b.set_name and a.set_name != b.set_name:
        raise ConfigError(
            f"{a.path} evaluated its {a.set_name!r} weights, and {b.path} its {b.set_name!r} weights. "
            "Choose one set for all with weights= (--weights)."
        )


def check_architecture(a: FileWeights, b: FileWeights) -> None:
    forms = [
        {key: (record.shape, side.has_floats(key)) for key, record in side.records.items()} | _layout(side)
        for side in (a, b)
    ]
    if keys := [key for key in forms[0] | forms[1] if forms[0].get(key) != forms[1].get(key)]:
        raise CheckpointError(
            f"{a.path} and {b.path} hold different architectures: they differ in {first_names(keys)}. "
            "Average only checkpoints of one model. `lightning-kit diff` compares two."
        )


def _layout(file: FileWeights) -> dict[str, Any]:
    """What gives equal tensors another meaning, such as LoRA's alpha."""
    checkpoint = file.reader.checkpoint
    is_merged = {"whether adapters are merged": is_unmerged(checkpoint) or None}
    return is_merged | adapter_settings(checkpoint.get(KEY, {}).get("adapters", {}))


def adapter_settings(described: dict[str, Any]) -> dict[str, Any]:
    layout = {}
    for model, adapters in described.items():
        for name, adapter in adapters.items():
            for field, value in json.loads(adapter["config"] if adapter else "{}").items():
                if not _HARMLESS.search(field):  # A later PEFT has more fields, which are then unset.
                    layout[f"{field} of the adapter {join(model, name)}"] = value or None
    return layout
