"""How the weights of two checkpoints differ."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.linalg import vector_norm

from lightning_kit.core.messages import progress
from lightning_kit.core.state import State
from lightning_kit.errors import BaseMismatchError
from lightning_kit.runs.file_weights import FileWeights, in_double


def compare_weights(a: FileWeights, b: FileWeights) -> dict[str, Any]:
    """`moved` has the layers by |b - a| / |a|. What changed and has no such distance is `unmeasured`."""
    shared = [key for key in a.records if key in b.records]
    shapes = {key: [a.records[key].shape, b.records[key].shape] for key in shared}
    reshaped = {key: pair for key, pair in shapes.items() if pair[0] != pair[1]}
    changed = {key for key in shared if a.records[key].digest != b.records[key].digest} - reshaped.keys()
    layers = defaultdict(list)
    for key in shared:
        if key not in reshaped and _is_measurable(a, key) and _is_measurable(b, key):
            layers[key.rpartition(".")[0] or key].append(key)
    moved = {name: keys for name, keys in layers.items() if not changed.isdisjoint(keys)}
    needed = {key for keys in moved.values() for key in keys}
    before = _at_hand(a, needed)
    after = _at_hand(b, needed & changed)
    measured = needed & changed & before.keys() & after.keys()

    rows: list[dict[str, Any]] = []
    for name in progress(moved, "Comparing"):
        keys = [key for key in moved[name] if key in measured or (key in before and key not in changed)]
        norm = math.hypot(*(_norm(before[key]) for key in keys))
        distance = math.hypot(*(_distance(before[key], after[key]) for key in keys if key in measured))
        if distance:
            relative = distance / norm if norm else math.inf
            rows.append({"layer": name, "relative": relative, "distance": distance, "norm": norm})
    # NaN comes first. Layers that start from zero, as LoRA's do, are told apart by their distance.
    rows.sort(key=lambda row: (not math.isnan(row["distance"]), -row["relative"], -row["distance"]))
    return {
        "added": [key for key in b.records if key not in a.records],
        "removed": [key for key in a.records if key not in b.records],
        "reshaped": reshaped,
        "different_base": [key for key in shared if key in changed and key in a.omitted and key in b.omitted],
        "unmeasured": [key for key in shared if key in changed and key not in measured],
        "unchanged": len(shared) - len(changed) - len(reshaped),
        "moved": rows,
    }


def _is_measurable(side: FileWeights, key: str) -> bool:
    return side.has_floats(key) and not side.is_quantized(key)


def _norm(tensor: Tensor) -> float:
    tensor = in_double(tensor)
    return float(vector_norm(tensor[tensor.isfinite()]))  # A mask's -inf is no weight.


def _distance(old: Tensor, new: Tensor) -> float:
    old, new = in_double(old), in_double(new)
    return float(vector_norm((new - old)[new != old]))


def _at_hand(side: FileWeights, keys: set[str]) -> State:
    with suppress(BaseMismatchError):
        return side.values(keys)
    return side.held
