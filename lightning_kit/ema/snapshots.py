"""A folder of post-hoc EMA snapshots. docs/formats.md defines it.

No snapshot is ever overwritten. Each lists those that led up to it, so the newest decides which belong to
the run. A future that a resume abandoned drops out, and so does any other run in the folder. A rollback hides
the future that it leaves: those files end no run, but keep their names and serve any lineage that lists them.
"""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from lightning_kit.core.arguments import whole_number
from lightning_kit.core.messages import first_names, progress, warn
from lightning_kit.core.names import named_tensors
from lightning_kit.ema.combination import Combination
from lightning_kit.ema.lineage import Name, Series, as_series, parsed
from lightning_kit.ema.posthoc import Width
from lightning_kit.ema.schedule import Progress
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.io.conventions import KEY, validated
from lightning_kit.io.storage import (
    PathLike,
    absolute,
    is_local,
    local_copy,
    make_folder,
    move_aside,
    names_in,
    scratch_folder,
)
from lightning_kit.io.tensor_file import is_native, load_tensors, stream_tensors, unpacked
from lightning_kit.io.torch_file import load_file, write_file

ByExponent = dict[float, dict[str, Tensor]]

_FORMAT = 2  # A reader of format 1 knows no series.
_LARGEST_PROFILE_ERROR = 0.1


class _Snapshot(BaseModel):
    averages: dict[float, dict[str, Any]]
    series: list[Series] = []
    lineage: list[str] = []  # Format 1 spells out each name.


class _Entry(BaseModel):
    snapshot: _Snapshot


def _listing(dirpath: PathLike) -> dict[str, Name]:
    """The folder's snapshots, oldest first."""
    found = {text: name for text in names_in(dirpath) if (name := parsed(text))}
    return dict(sorted(found.items(), key=lambda item: item[1].serial))


def all_snapshots(dirpath: PathLike) -> set[str]:
    """The names of the folder's snapshots, hidden or not."""
    names = (name.removeprefix(".").removesuffix(".old") for name in names_in(dirpath))
    return set(filter(parsed, names))


def hide_other_branches(dirpath: PathLike, at: Progress) -> None:
    """Hide the run's snapshots that did not lead up to this point."""
    lineage = set(at.snapshots)
    for text, name in _listing(dirpath).items():
        if name.run == at.run and text not in lineage:
            path = posixpath.join(absolute(dirpath), text)
            move_aside(path, path)


def other_runs(dirpath: PathLike, run: str) -> list[str]:
    """The newest snapshot of each run in the folder but this one, newest first."""
    listing = _listing(dirpath)
    newest = {name.run: text for text, name in listing.items() if name.run != run}
    return sorted(newest.values(), key=lambda text: -listing[text].serial)


def _newest(dirpath: PathLike) -> str:
    listing = _listing(dirpath)
    if not listing:
        raise CheckpointError(f"{dirpath} holds no snapshots. Pass the dirpath of a PostHocEMACallback.")
    newest, name = listing.popitem()
    if others := other_runs(dirpath, name.run):
        warn(
            f"{dirpath} holds snapshots of another run as well. Reading the run that wrote last, which ends "
            f"with {newest}. To choose, pass the path of a run's last snapshot in place of the "
            f"folder: that one, or {first_names(others)}."
        )
    return newest


def run_of(name: str) -> str:
    return name.partition("-")[0]


def step_of(name: str) -> int:
    return int(name.removesuffix(".pt").rpartition("-")[2])


def write_snapshot(dirpath: PathLike, at: Progress, averages: ByExponent) -> tuple[str, ...]:
    """Write each exponent's average, and return the run's snapshots so far."""
    # Another process may have written here since the last time, so the folder is asked anew.
    taken = filter(None, map(parsed, all_snapshots(dirpath).union(at.snapshots)))
    serial = max((name.serial for name in taken), default=0) + 1
    lineage = (*at.snapshots, str(Name(at.run, serial, at.averaged_steps)))
    series = [asdict(each) for each in as_series(lineage)]
    contents = {KEY: {"format": _FORMAT, "snapshot": {"series": series, "averages": averages}}}
    make_folder(dirpath)
    write_file(contents, posixpath.join(absolute(dirpath), lineage[-1]))
    return lineage


def write_gathered(
    dirpath: PathLike, at: Progress, averages: ByExponent, full_tensors: Iterator[Tensor]
) -> tuple[str, ...]:
    """As `write_snapshot` for split averages, of which `full_tensors` supplies one whole tensor at a time.

    torch.save needs them all at once, so they go to a file first, which is mapped.
    """
    values = {f"{exponent} {name}": t for exponent, each in averages.items() for name, t in each.items()}
    make_folder(dirpath)
    with scratch_folder(absolute(dirpath) if is_local(dirpath) else None) as folder:
        with (staged := folder / "tensors").open("wb") as file:
            stream_tensors(file, values, {}, full_tensors)
        mapped = load_tensors(staged, staged)
        whole = {key: mapped[key] if is_native(t) else unpacked(mapped[key]) for key, t in values.items()}
        return write_snapshot(
            dirpath, at, {e: {name: whole[f"{e} {name}"] for name in each} for e, each in averages.items()}
        )


def _read(dirpath: PathLike, name: str) -> _Snapshot:
    path = posixpath.join(absolute(dirpath), name)
    with local_copy(path) as local_path:
        contents = load_file(local_path, path, trusted=False, verify=True, mapped=True)
    return validated(_Entry, contents.get(KEY), _FORMAT, path).snapshot


def last_snapshots(paths: Iterable[str]) -> list[str]:
    """Of these paths, those of the snapshots that end a run."""
    names = {path: name for path in paths if (name := parsed(posixpath.basename(path)))}
    in_order = sorted(names, key=lambda path: names[path].serial)
    return list({(posixpath.dirname(path), names[path].run): path for path in in_order}.values())


def last_snapshot(dirpath: PathLike) -> str:
    """The path of the snapshot that ends the run to read. It may be given in place of its folder."""
    path = absolute(dirpath)
    return path if parsed(posixpath.basename(path)) else posixpath.join(path, _newest(dirpath))


def reconstruct_ema(
    dirpath: PathLike,
    sigma_rel: float | None = None,
    *,
    decay: float | None = None,
    step: int | None = None,
    model: nn.Module | None = None,
) -> dict[str, Tensor]:
    """Make an average of any width from the snapshots of `PostHocEMACallback`.

    Args:
        dirpath: The snapshots' folder. Of several runs in it, the one that wrote last is read, with a
            warning. To choose another, pass the path of its last snapshot.
        sigma_rel: The width, relative to the length of the run. Give this or `decay`.
        decay: The decay of a classic exponential average. The initial weights have no share in it, as with
            `warmup="debias"`.
        step: The step at which the average ends. By default, the last.
        model: A module to check the names against, and to spell them as it does, compiled or wrapped.

    Returns:
        The averaged tensors alone, by name. Load them with `load_state_dict(..., strict=False)`.

    With 16 snapshots or more and a width from 0.04 to 0.25, the tests hold the error under 5% of the distance
    between the true average and the last weights. A request whose profile is over 10% off warns.
    """
    width = Width.of(sigma_rel, decay)
    snapshots = Snapshots(dirpath)
    last = snapshots.steps[-1]
    step = last if step is None else whole_number("step", step, 1)
    if step > last:
        raise ConfigError(f"step={step} is not valid: it must be at most {last}, the last snapshot's step.")
    average, error = snapshots.average(width, step)
    if error > _LARGEST_PROFILE_ERROR:
        warn(
            f"The snapshots cannot represent {width} at step {step}: the nearest profile is {error:.0%} "
            "off. Ask for a snapshot's step and a width near those kept, or take more snapshots."
        )
    return average if model is None else _spelled_for(model, average)


class Snapshots:
    """Those of one run, given by their folder or by the last one's path."""

    def __init__(self, dirpath: PathLike) -> None:
        self._folder, newest = posixpath.split(last_snapshot(dirpath))
        last = _read(self._folder, newest)
        present = all_snapshots(self._folder)
        lineage = present.intersection(last.lineage)
        lineage.update(name for name in present if any(name in each for each in last.series))
        self._names = sorted(lineage, key=step_of)
        self.steps = [step_of(name) for name in self._names]

    def average(self, width: Width, step: int) -> tuple[dict[str, Tensor], float]:
        """The nearest average that they can make, and the relative error of its profile."""
        combination = Combination(width.at(step))
        for name in progress(self._names[::-1], "Reading snapshots"):
            combination.add(step_of(name), _read(self._folder, name).averages)
        return combination.result()


def _spelled_for(model: nn.Module, average: dict[str, Tensor]) -> dict[str, Tensor]:
    keys = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
    spelling = {name: keys[id(t)] for name, t in named_tensors(model).items() if id(t) in keys}
    if unknown := [name for name in average if name not in spelling]:
        raise ConfigError(
            f"The snapshots have {first_names(unknown)}, which this {type(model).__name__} lacks. Pass the "
            "module that was trained, or one that is built like it."
        )
    return {spelling[name]: tensor for name, tensor in average.items()}
