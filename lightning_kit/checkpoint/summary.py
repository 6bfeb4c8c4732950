"""What `inspect` says of a checkpoint. Most files can tell it without torch, whose import takes seconds."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_kit.checkpoint.formats import read_outline
from lightning_kit.checkpoint.formats.outline import Outline, Unread
from lightning_kit.errors import LightningKitError
from lightning_kit.io.conventions import FORMAT, KEY, SIBLING, sibling_of, state_key_of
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
    base = ours.get("base", {})
    omitted = base.get("tensors", {})
    return {
        "versions": {"lightning": checkpoint.get("pytorch-lightning_version")},
        **ours.get("metadata", {}),
        "step": checkpoint.get("global_step"),
        "epoch": checkpoint.get("epoch"),
        "config": ours.get("config", {}).get("config"),
        "evaluated": evaluated,
        "averages": updates,
        **({"selected": ours["selected"]} if "selected" in ours else {}),
        **divergence_marks(checkpoint),
        "layout": None,
        "sizes": {name: size for name, size in sizes.items() if size},
        "omitted": {key: record["size"] for key, record in omitted.items()},
        "base_size": sum({record["digest"]: record["size"] for record in omitted.values()}.values()),
        "base_file": base.get("file"),
        "nonfinite": None,
    }


def divergence_marks(checkpoint: dict[str, Any]) -> dict[str, int]:
    """What `DivergenceGuard` has noted against a file's weights. Empty for a good file."""
    section = checkpoint.get(KEY, {}).get("divergence", {})
    return {key: section[key] for key in ("diverged_at", "suspect_from") if section.get(key) is not None}


def entries_and_sections(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning's entries and our sections, side by side."""
    merged = {**checkpoint, KEY: None, **checkpoint.get(KEY, {})}
    return {str(name): entry for name, entry in merged.items()}


def quick_summary(path: PathLike) -> dict[str, Any] | None:
    """What `read_metadata` gives for a sound file of tensors and plain values. None for any other."""
    with suppress(LightningKitError, OSError):
        if kind_of(path) == "file":
            with read_outline(path) as outline:
                return _summary_of_outline(outline, path)
    return None


def _summary_of_outline(outline: Outline, path: PathLike) -> dict[str, Any]:
    checkpoint = outline.contents
    ours = checkpoint.get(KEY, {"format": FORMAT})
    averages = ours.get("averages")
    if not state_key_of(checkpoint) or ours["format"] != FORMAT or "nonfinite" in ours:
        raise _NeedsTorch
    if not averages and (str(path).endswith(SIBLING) or exists(sibling_of(path))):
        raise _NeedsTorch
    sizes = {}
    for name, entry in entries_and_sections(checkpoint).items():
        tensors = list(_tensors(name, entry, may_hide_average=not averages))
        if (tensors and name in _SHOWN) or not outline.has_storages(each.storage_key for each in tensors):
            raise _NeedsTorch
        distinct = {(each.storage_key, each.offset, each.shape, each.stride): each for each in tensors}
        sizes[name] = sum(each.nbytes for each in distinct.values())
    if not averages:
        return summary(checkpoint, "training", {}, sizes)
    updates = {name: each["num_updates"] for name, each in averages["progress"].items()}
    return summary(checkpoint, averages["evaluated"], updates, sizes)


def _tensors(key: Any, value: Any, *, may_hide_average: bool) -> Iterator[Unread]:
    if not isinstance(key, str | int) or (may_hide_average and _HINTS_AT_AN_AVERAGE.search(str(key))):
        raise _NeedsTorch
    if isinstance(value, Unread):
        if value.dtype is None:
            raise _NeedsTorch
        yield value
    elif isinstance(value, dict | list | tuple) and not isinstance(value, Unbuilt):
        for inner, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(inner, child, may_hide_average=may_hide_average)
    elif not (value is None or isinstance(value, str | int | float)):
        raise _NeedsTorch
