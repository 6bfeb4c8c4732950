"""How the weights of two checkpoints differ."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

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
        if key not in reshaped and all(
            side.has_floats(key) and not side.is_quantized(key) for side in (a, b)
        ):
            layers[key.rpartition(".")[0] or key].append(key)
    moved = {name: keys for name, keys in layers.items() if not changed.isdisjoint(keys)}
    needed = {key for keys in moved.values() for key in keys}
    before, after = _at_hand(a, needed), _at_hand(b, needed & changed)

    rows: list[dict[str, Any]] = []
    measured = set()
    for name in progress(moved, "Comparing"):
        norms, distances = [], []
        for key in moved[name]:
            if key in before and (key in after or key not in changed):
                old = in_double(before[key])
                norms.append(float(vector_norm(old[old.isfinite()])))  # A mask's -inf is no weight.
                if key in changed:
                    new = in_double(after[key])
                    distances.append(float(vector_norm((new - old)[new != old])))
                    measured.add(key)
        norm, distance = math.hypot(*norms), math.hypot(*distances)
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


def _at_hand(side: FileWeights, keys: set[str]) -> State:
    with suppress(BaseMismatchError):
        return side.values(keys)
    return side.held
