"""Choosing checkpoints, and writing their mean as a checkpoint."""

import math
import posixpath
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_kit.checkpoint.descriptions import scores
from lightning_kit.checkpoint.formats import folder_format
from lightning_kit.checkpoint.hyperparameters.stand_ins import OPTIMIZATION
from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.checkpoint.summary import divergence_marks
from lightning_kit.checkpoint.weight_sets import label_of
from lightning_kit.core.arguments import flag, one_or_several
from lightning_kit.core.content import digest
from lightning_kit.core.messages import first_names, progress, warn
from lightning_kit.core.parallel_keys import with_parallel
from lightning_kit.core.state import renamed
from lightning_kit.errors import CheckpointError, ConfigError, without_passwords
from lightning_kit.frozen.base import BaseSection
from lightning_kit.frozen.base_file import BaseFiles, base_paths
from lightning_kit.io.conventions import FORMAT, KEY
from lightning_kit.io.outputs import check_file, refuse_inputs
from lightning_kit.io.storage import (
    PathLike,
    copy_file,
    folder_of,
    kind_of,
    make_folder,
)
from lightning_kit.io.torch_file import write_file
from lightning_kit.runs.file_weights import FileWeights
from lightning_kit.runs.listing import AVERAGED_FROM, SELECTED, Entry, Listing
from lightning_kit.runs.mean import Mean, check_same_set, unaveraged

# What belongs to one file's weights, and not to a mean.
_DROPPED = (*OPTIMIZATION, "callbacks", "current_model_state", "averaging_state", "state_dict_ema")


def average_checkpoints(
    paths: Iterable[PathLike],
    out: PathLike,
    *,
    weights: str | None = None,
    overwrite: bool = False,
    trusted: bool = False,
) -> None:
    """Write the uniform mean of checkpoints' weights as a weights-only checkpoint, with its base beside it.

    Args:
        paths: Checkpoints or sharded folders of one architecture and one base. The same weights never count
            twice.
        out: The checkpoint to write.
        weights: None for the weights that were evaluated, "training", or an average's name.
        overwrite: Replace whatever is at `out`. Otherwise only an earlier export or mean is replaced.
        trusted: Allow files with pickled objects, which can run code as they load.

    Floating-point weights and normalisation statistics are summed in float64, and stored in the widest dtype
    among the inputs. LoRA's two matrices are averaged each by itself. Quantised and sparse entries must be
    equal in all files. Different frozen weights are refused only where a file omits them, and are otherwise
    averaged. Hyperparameters, integers and other buffers come from the file with the highest step, unless the
    buffer was averaged in the run. Files saved without the kit do not tell floating-point buffers from
    weights, so there those get the mean too.

    Memory holds about the result's size, however many files there are. The sums wait under `TMPDIR`, in at
    most 12 bytes for each fp32 weight. Sharded folders are read whole, two at a time.
    """
    average_files(
        [*map(str, one_or_several(paths))], out, weights=weights, overwrite=overwrite, trusted=trusted
    )


def average_folders(
    folders: Sequence[str], out: PathLike, count: int, *, by_score: bool, monitor: str | None, **options: Any
) -> Mean:
    """Average the best or the last checkpoints beneath the folders."""
    listing = Listing(*folders)
    if unread := [entry.path for entry in listing.entries if entry.problem]:
        warn(f"Passing over what cannot be read: {first_names(unread)}. `lightning-kit ls` says why.")
    entries = [e for e in listing.entries if e.step is not None]
    entries = [e for e in entries if not (e.nonfinite or e.is_average or e.is_companion)]
    entries = [e for e in entries if e.diverged_at is None and e.suspect_from is None]
    # Of two files with the same weights, the one that keeps its name is reported.
    entries.sort(key=lambda entry: (-(entry.step or 0), "last" in posixpath.basename(entry.path), entry.path))
    if by_score:
        entries = _ranked(entries, listing.monitors(monitor)[: 1 if monitor else None])
    return average_files([entry.path for entry in entries], out, count=count, **options)


def _ranked(entries: list[Entry], monitors: list[str]) -> list[Entry]:
    kinds = {f"{s.monitor} ({s.mode})" for entry in entries for s in entry.scores if s.monitor in monitors}
    if not kinds:
        raise ConfigError(
            "No checkpoint has a score. That takes a ModelCheckpoint with a monitor. Use --last, or name the "
            "files."
        )
    if len(kinds) > 1:
        raise ConfigError(
            f"The checkpoints are ranked in several ways: {', '.join(sorted(kinds))}. Name one metric with "
            "--monitor, or name the files."
        )
    return sorted((e for e in entries if e.rank(monitors[0]) < math.inf), key=lambda e: e.rank(monitors[0]))


def average_files(
    paths: Sequence[str],
    out: PathLike,
    *,
    weights: str | None,
    overwrite: bool,
    trusted: bool,
    count: int | None = None,
) -> Mean:
    """Average all the files, or the first `count` with distinct weights."""
    for path in paths:
        if kind_of(path) == "directory" and not folder_format(path):
            raise ConfigError(
                f"{path} is a folder. Name its files, or on the command line add --best or --last."
            )
    refuse_inputs(out, paths)
    check_file(out, "lightning", overwrite=flag("overwrite", overwrite))
    paths_by_content: dict[str, str] = {}
    base_files = []
    marks: dict[str, int] = {}  # One bad file spoils the mean.
    with tempfile.TemporaryFile() as scratch:
        # Among equal steps, the newest is the last that was named, or the first that was chosen.
        mean = Mean(scratch, later_is_newer=count is None)
        for path in progress(paths, "Averaging"):
            file = _open(path, weights, trusted=trusted)
            refuse_inputs(out, file.reader.files)
            content = _digest_of_weights(file)
            if content not in paths_by_content:
                paths_by_content[content] = path
                base_files += base_paths(file.reader.sections.base, path)
                if mean.paths:
                    check_same_set(mean.newest, file)
                mean.add(file)
                marks |= divergence_marks(file.reader.checkpoint)
            elif count is None:
                warn(f"{path} holds the same weights as {paths_by_content[content]}, so they count once.")
            file.held.clear()  # before the next is opened
            del file
            if len(mean.paths) == count:
                break
        needed = count or 1
        if len(mean.paths) < needed:
            raise ConfigError(
                f"Too few distinct checkpoints qualify: {len(mean.paths)}, and {needed} are needed. "
                "Copies, links, earlier means, marked files and, for --best, files without a score "
                "do not count. Ask for fewer."
            )
        checkpoint = as_checkpoint(mean, weights)
    if marks:
        checkpoint[KEY]["divergence"] = marks
    write_with_base(checkpoint, base_files, out)
    return mean


def write_with_base(checkpoint: Checkpoint, base_files: list[str], out: PathLike) -> None:
    make_folder(folder_of(out))
    if base := checkpoint[KEY].get("base"):
        _bring_base(BaseSection(**base), base_files, out)
    write_file(checkpoint, out, is_output=True)


def _open(path: str, weights: str | None, *, trusted: bool) -> FileWeights:
    file = FileWeights(path, weights, trusted=trusted)
    if file.reader.sections.nonfinite:
        raise CheckpointError(f"{path} was saved with weights that are not finite. Leave it out.")
    return file


def _digest_of_weights(file: FileWeights) -> str:
    return digest([(key, file.records[key].digest) for key in sorted(file.records.keys() - unaveraged(file))])


def as_checkpoint(mean: Mean, weights: str | None) -> Checkpoint:
    """The newest file as a weights-only save would have written it, with the mean as its weights."""
    reader = mean.newest.reader
    state = renamed(mean.finish(), lambda key: with_parallel(key, reader.sections.parallel))
    ours = {"format": FORMAT, **reader.checkpoint.get(KEY, {}), AVERAGED_FROM: [*map(_public, mean.paths)]}
    ours.pop(scores.SECTION, None)
    ours.pop(SELECTED, None)
    ours["averages"] = label_of(reader.name_of(weights)).model_dump()
    if reader.sections.has_base:
        tensors = {key: record for key, record in reader.sections.base.tensors.items() if key not in state}
        file = reader.sections.base.file if tensors else None
        ours["base"] = BaseSection(tensors=tensors, file=file).model_dump()
    if stored := ours.get("stored_values"):
        ours["stored_values"] = {
            "values": [each for each in stored["values"] if each["where"][0] not in OPTIMIZATION],
            "moved": {key: value for key, value in stored["moved"].items() if key not in OPTIMIZATION},
        }
    kept = {key: value for key, value in reader.with_state(state).items() if key not in _DROPPED}
    holders = {where[0] for each in reader.foreign_within.values() for where in each.locations}
    if left := [str(key) for key in kept if key in holders and kept[key] is not state]:
        warn(
            f"The average under {first_names(left)} is that of {reader.path} alone, and no mean. A module "
            "that restores and evaluates it would not be evaluating the mean. "
            "Evaluate the module's own weights: --weights ema makes them the mean of those averages."
        )
    return {**kept, KEY: ours}


def _public(path: str) -> str:
    """A URL may hold a password."""
    return without_passwords(path.partition("?")[0]) if "://" in path else path


def _bring_base(base: BaseSection, base_files: list[str], out: PathLike) -> None:
    """Copy a sound base file to the result's folder, unless one is there."""
    if base.file is None:
        return
    target = base_paths(base, out)[0]
    digests = base.digests()
    for place in dict.fromkeys([target, *base_files]):
        is_namesake = posixpath.basename(place) == posixpath.basename(target)
        if is_namesake and BaseFiles().is_sound(place, digests):
            if place != target:
                copy_file(place, target)
            return
    warn(
        f"The base file {base.file} is missing or damaged, so {out} loads only into a model that has the "
        "same frozen weights. Put that file beside it."
    )
