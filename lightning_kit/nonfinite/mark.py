"""The mark of a checkpoint whose weights went to NaN or inf, and what such a file is refused for."""

from typing import Any

from torch import nn

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.checkpoint.sections import (
    RESUME_RESTORES_RATE,
    NonfiniteSection,
    describe_mark,
    warn_if_diverged,
)
from lightning_kit.checkpoint.summary import divergence_marks
from lightning_kit.core.content import address
from lightning_kit.core.extremes import nonfinite_values
from lightning_kit.core.messages import warn
from lightning_kit.core.names import is_metric, named_modules, named_parameters
from lightning_kit.core.nested import tensors_in
from lightning_kit.core.parallel_keys import plain_key, with_parallel, without_parallel
from lightning_kit.errors import CheckpointError
from lightning_kit.nonfinite.check import by_weights, entries_of


def mark_of(reader: CheckpointReader) -> NonfiniteSection | None:
    """A file's mark. One that has none may come from Lightning alone, so its tensors are searched for NaN."""
    if reader.sections.nonfinite:
        return reader.sections.nonfinite
    entries = entries_of(reader.checkpoint[reader.state_key], reader.averages)
    stored = set(map(address, entries.values()))
    for name, each in reader.foreign.items():  # Some stand outside the state dict.
        entries |= {(name, k): t for k, t in tensors_in(each.tensors).items() if address(t) not in stored}
    found = nonfinite_values(entries)
    constant = reader.sections.constant_nan
    broken = [entry for entry, values in found.items() if "nan" in values and entry[1] not in constant]
    return NonfiniteSection(step=_step(reader), tensors=by_weights(broken)) if broken else None


def _step(reader: CheckpointReader) -> int | None:
    return step if isinstance(step := reader.checkpoint.get("global_step"), int) else None


def check_export(
    reader: CheckpointReader, weights: str | None, submodule: str | None, *, allow: bool
) -> dict[str, Any]:
    """Refuse weights that are not finite, unless allowed. Return the sections for a checkpoint of them."""
    sections = reader.sections
    mark = sections.nonfinite
    which = reader.name_of(weights)
    notes: dict[str, Any] = {"constant_nan": sections.constant_nan} if sections.constant_nan else {}
    divergence = sections.divergence
    if marks := divergence_marks(reader.checkpoint):
        notes["divergence"] = marks
    good_file = divergence.good_file or "an earlier checkpoint"
    warn_if_diverged(divergence.diverged_at, str(reader.path), f"Export {good_file} for those from before.")
    if marks.keys() == {"suspect_from"}:
        warn(
            f"The weights of {reader.path} are from within a rise of the loss, which began at step "
            f"{divergence.suspect_from} and may have passed. If it was a divergence, export {good_file}."
        )
    prefix = f"{plain_key(submodule, sections.parallel)}." if submodule else ""
    # No mark names a post-hoc or another library's average, so the chosen tensors are searched as well.
    marked = {key for keys in mark.tensors.values() for key in keys} if mark else set()
    keys = [*mark.tensors.get(which, [])] if mark else []
    for (_, plain), values in nonfinite_values(entries_of(reader.state(weights, only=()))).items():
        key = with_parallel(plain, sections.parallel)
        if key not in keys and (key in marked or ("nan" in values and key not in sections.constant_nan)):
            keys.append(key)
    keys = [key for key in keys if without_parallel(key, sections.parallel).startswith(prefix)]
    if not keys:
        return notes
    own = NonfiniteSection(step=mark.step if mark else _step(reader), tensors={which: keys})
    if not allow:
        good = (mark and mark.last_finite) or "an earlier checkpoint"
        raise CheckpointError(
            f"{reader.path} is not exported: it has {describe_mark(own)}. Export {good} instead, or pass "
            "allow_nonfinite=True (on the command line: --allow-nonfinite)."
        )
    return {**notes, "nonfinite": own.model_dump()}


def refuse_nonfinite(mark: NonfiniteSection, path: str, last_finite: str | None, module: nn.Module) -> None:
    """A score that the module or a metric keeps beside the weights may be NaN in a healthy run."""
    bookkeepers = {name for name, part in named_modules(module) if not name or is_metric(part)}
    weights = dict(named_parameters(module))
    keys = {key for each in mark.tensors.values() for key in each}
    if all(key.rpartition(".")[0] in bookkeepers and key not in weights for key in keys):
        return
    remedy = f"Resume from {last_finite}, the last good checkpoint"
    raise CheckpointError(
        f"{path} is marked: it has {describe_mark(mark)}. "
        f"{remedy if last_finite else 'No finite checkpoint is known. Resume from an earlier one'}. "
        f"{RESUME_RESTORES_RATE} That also works for the marked file, if you want its weights all the same."
    )
