"""Exporting a post-hoc average, as one more set of weights of a checkpoint of its run."""

import posixpath
from contextlib import suppress
from functools import partial

from lightning_kit.checkpoint.reader import CheckpointReader
from lightning_kit.convert.export import Export
from lightning_kit.core.messages import first_names
from lightning_kit.ema.posthoc import Width
from lightning_kit.ema.schedule import Progress
from lightning_kit.ema.snapshots import last_snapshot, reconstruct_ema, run_of, step_of
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.io.storage import PathLike, folder_of, scratch_folder
from lightning_kit.io.torch_file import write_file
from lightning_kit.runs.listing import Listing


def export_posthoc(
    dirpath: PathLike,
    out: PathLike,
    *,
    sigma_rel: float | None,
    decay: float | None,
    step: int | None,
    submodule: str | None,
    format: str | None,
    overwrite: bool,
    checkpoint: PathLike | None,
    allow_nonfinite: bool,
    trusted: bool,
) -> None:
    width = Width.of(sigma_rel, decay)
    export = Export.checked(out, format, submodule, overwrite, allow_nonfinite)
    snapshot = last_snapshot(dirpath)
    reconstruct = partial(reconstruct_ema, snapshot, sigma_rel, decay=decay, step=step)
    name = posixpath.basename(snapshot)
    if checkpoint is None and export.format != "safetensors":
        checkpoint = _nearest(folder_of(folder_of(snapshot)), run_of(name), step or step_of(name), trusted)
    if checkpoint is None:
        with scratch_folder() as folder:
            alone = folder / "average.ckpt"
            write_file({"state_dict": reconstruct()}, alone)
            reader = CheckpointReader(snapshot, trusted=False, mapped=True, downloaded=alone)
            export.write(reader, None)
        return

    reader = CheckpointReader(checkpoint, trusted=trusted, mapped=True)
    kept = _averages_of(reader, run_of(name))
    if not (reader.averages and kept):
        raise ConfigError(
            f"{checkpoint} is not a full checkpoint of the run that wrote {name}. Pass one that its "
            "Trainer saved without weights_only."
        )
    average = reconstruct()
    other, progress = kept.popitem()
    if unmatched := sorted(average.keys() ^ reader.averages.weights[other].keys()):
        raise ConfigError(
            f"{checkpoint} and the snapshots differ in what was trained: {first_names(unmatched)}. Pass a "
            "checkpoint from the time of the last snapshot."
        )
    weights = f"posthoc, {width}"
    reader.averages.weights[weights] = dict(average)
    reader.averages.progress[weights] = progress
    export.write(reader, weights)


def _averages_of(reader: CheckpointReader, run: str) -> dict[str, Progress]:
    progress = reader.averages.progress if reader.averages else {}
    return {name: each for name, each in progress.items() if each.run == run and each.num_updates}


def _nearest(folder: str, run: str, step: int, trusted: bool) -> str:
    """The run's checkpoint in or beneath the folder whose step is nearest. A marked one comes last."""
    distances: dict[str, tuple[bool, int]] = {}
    for entry in Listing(folder).entries:
        if entry.averages:
            with suppress(CheckpointError, OSError):  # It may be anybody's.
                reader = CheckpointReader(entry.path, trusted=trusted, read_tensors=False)
                for each in _averages_of(reader, run).values():
                    distances[entry.path] = entry.nonfinite, abs(each.averaged_steps - step)
    if not distances:
        raise ConfigError(
            f"Snapshots hold only the averaged tensors, and no full checkpoint of their run is in "
            f"{folder}. Name one with --checkpoint."
        )
    return min(distances, key=distances.__getitem__)
