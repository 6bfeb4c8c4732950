"""What `inspect` says of a checkpoint. Most files can tell it without torch, whose import takes seconds."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_kit.checkpoint.formats import read_outline
from lightning_kit.checkpoint.formats.outline import Unread
from lightning_kit.errors import LightningKitError
from lightning_kit.io.formats import FORMAT, KEY, SIBLING, sibling_of, state_key_of
from lightning_kit.io.storage import PathLike, exists, kind_of
from lightning_kit.io.unbuilt import Unbuilt

# Each of the other libraries' layouts has such a key. A false alarm only costs time.
_HINTS_AT_AN_AVERAGE = re.compile(r"(?i)(?<![a-z])ema(?![a-z])|num_updates|shadow_params|n_averaged")
_SHOWN = ("global_step", "epoch", "pytorch-lightning_version", "metadata", "config")


class _NeedsTorch(LightningKitError):
    """The outline does not settle what the file is, or whether it may be read."""


def summary(
    checkpoint: dict[str, Any], evaluated: str | None, updates: dict[str, Any], sizes: dict[str, int]
) -> dict[str, Any]:
    ours = checkpoint.get(KEY, {})
    omitted = (base := ours.get("base", {})).get("tensors", {})
    return {
        "versions": {"lightning": checkpoint.get("pytorch-lightning_version")},
        **ours.get("metadata", {}),
        "step": checkpoint.get("global_step"),
        "epoch": checkpoint.get("epoch"),
        "config": ours.get("config", {}).get("config"),
        "evaluated": evaluated,
        "averages": updates,
        "layout": None,
        "sizes": {name: size for name, size in sizes.items() if size},
        "omitted": {key: record["size"] for key, record in omitted.items()},
        "base_size": sum({record["digest"]: record["size"] for record in omitted.values()}.values()),
        "base_file": base.get("file"),
        "nonfinite": None,
    }


def parts_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning's entries and our sections, side by side."""
    return {str(name): part for name, part in {**checkpoint, KEY: None, **checkpoint.get(KEY, {})}.items()}


def quick_summary(path: PathLike) -> dict[str, Any] | None:
    """What `read_metadata` gives for a sound file of tensors and plain values. None for any other."""
    if kind_of(path) != "file":
        return None
    with suppress(LightningKitError, OSError), read_outline(path) as outline:
        checkpoint = outline.contents
        ours = checkpoint.get(KEY, {"format": FORMAT})
        if not state_key_of(checkpoint) or ours["format"] != FORMAT or "nonfinite" in ours:
            return None
        averages = ours.get("averages")
        if not averages and (str(path).endswith(SIBLING) or exists(sibling_of(path))):
            return None
        parts = parts_of(checkpoint).items()
        tensors = {name: dict(_tensors(name, part, may_hide_average=not averages)) for name, part in parts}
        storages = {place[0] for each in tensors.values() for place in each}
        if any(map(tensors.get, _SHOWN)) or not outline.has_storages(storages):
            return None
        sizes = {name: sum(each.values()) for name, each in tensors.items()}
        progress = averages["progress"] if averages else {}
        updates = {name: each["num_updates"] for name, each in progress.items()}
        return summary(checkpoint, averages["evaluated"] if averages else "training", updates, sizes)
    return None


def _tensors(key: Any, value: Any, *, may_hide_average: bool) -> Iterator[tuple[Any, int]]:
    """The place in the file and the size of each tensor beneath a key."""
    if not isinstance(key, str | int) or (may_hide_average and _HINTS_AT_AN_AVERAGE.search(str(key))):
        raise _NeedsTorch
    if isinstance(value, Unread):
        if value.dtype is None:
            raise _NeedsTorch
        yield (
            (value.storage_key, value.offset, value.shape, value.stride),
            math.prod(value.shape) * value.dtype.size,
        )
    elif isinstance(value, dict | list | tuple) and not isinstance(value, Unbuilt):
        for inner, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(inner, part, may_hide_average=may_hide_average)
    elif not (value is None or isinstance(value, str | int | float)):
        raise _NeedsTorch
