"""The mark of a checkpoint whose weights went to NaN or inf, and what such a file is refused for."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from lightning_kit.checkpoint.sections import AveragesSection, NonfiniteSection
from lightning_kit.core.extremes import nonfinite_values
from lightning_kit.core.messages import first_names
from lightning_kit.core.names import clean_key
from lightning_kit.core.parallel_keys import without_parallel
from lightning_kit.core.quantized import weight_key
from lightning_kit.core.state import State
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError

if TYPE_CHECKING:
    from lightning_kit.checkpoint.reader import CheckpointReader

Entries = dict[tuple[str, str], Any]  # by the name of a set of weights, and the key


def entries_of(state: State, averages: AveragesSection | None = None) -> Entries:
    """Each set of weights that a checkpoint holds, whole. They share most of their tensors."""
    # A quantised layer may pack its codes into floats, which then look like NaN.
    codes = {weight_key(key) for key in state if weight_key(key) != key}
    state = {clean_key(key): value for key, value in state.items() if key not in codes}
    sets = {averages.evaluated if averages else TRAINING: state}
    if averages:
        for which, own in averages.weights.items():
            tensors = {**averages.weights[TRAINING], **own}
            tensors |= {key: tensors[name] for key, name in averages.names.items()}
            sets[which] = state | {key: each for key, each in tensors.items() if not isinstance(each, str)}
    return {(which, key): value for which, each in sets.items() for key, value in each.items()}


def by_weights(found: Collection[tuple[str, str]]) -> dict[str, list[str]]:
    return {which: [key for other, key in found if other == which] for which in dict(found)}


def describe_mark(mark: NonfiniteSection) -> str:
    keys = dict.fromkeys(key for each in mark.tensors.values() for key in each)
    step = "" if mark.step is None else f" by step {mark.step}"
    return f"NaN or inf{step} in {first_names(keys)} (weights: {', '.join(mark.tensors)})"


def mark_of(reader: "CheckpointReader") -> NonfiniteSection | None:
    """A file's mark. One that has none may come from Lightning alone, so its tensors are searched for NaN."""
    if reader.sections.nonfinite:
        return reader.sections.nonfinite
    found = nonfinite_values(entries_of(reader.checkpoint[reader.state_key], reader.averages))
    constant = reader.sections.constant_nan
    broken = [entry for entry, values in found.items() if "nan" in values and entry[1] not in constant]
    step = reader.checkpoint.get("global_step")
    step = step if isinstance(step, int) else None
    return NonfiniteSection(step=step, tensors=by_weights(broken)) if broken else None


def check_export(
    reader: "CheckpointReader", weights: str | None, submodule: str | None, *, allow: bool
) -> dict[str, Any]:
    """Refuse weights that are not finite, unless allowed. Return the sections for a checkpoint of them."""
    sections, mark = reader.sections, mark_of(reader)
    notes: dict[str, Any] = {"constant_nan": sections.constant_nan} if sections.constant_nan else {}
    which = weights or (reader.averages.evaluated if reader.averages else TRAINING)
    prefix = f"{without_parallel(clean_key(submodule), sections.parallel)}." if submodule else ""
    keys = mark.tensors.get(which, []) if mark else []
    keys = [key for key in keys if without_parallel(key, sections.parallel).startswith(prefix)]
    if not (mark and keys):
        return notes
    own = NonfiniteSection(step=mark.step, tensors={which: keys})
    if not allow:
        raise CheckpointError(
            f"{reader.path} is not exported: it has {describe_mark(own)}. Export "
            f"{mark.last_finite or 'an earlier checkpoint'} instead, or pass allow_nonfinite=True (on the "
            "command line: --allow-nonfinite)."
        )
    return {**notes, "nonfinite": own.model_dump()}
