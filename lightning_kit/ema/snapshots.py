"""A folder of post-hoc EMA snapshots. docs/formats.md defines it.

No snapshot is ever overwritten. Each lists those that led up to it, so the newest decides which belong to
the run. A future that a resume abandoned drops out, and so does any other run in the folder. A rollback hides
the future that it leaves: those files end no run, but keep their names and serve any lineage that lists them.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from lightning_kit.core.arguments import whole_number
from lightning_kit.core.messages import first_names, progress, warn
from lightning_kit.core.names import named_tensors
from lightning_kit.core.norms import block_size
from lightning_kit.ema.posthoc import Profile, Width, combine
from lightning_kit.ema.schedule import Progress
from lightning_kit.errors import CheckpointError, ConfigError
from lightning_kit.io.conventions import FORMAT, KEY, validated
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

_NAME = re.compile(r"(?P<run>[0-9a-f]+)-(?P<serial>\d+)-step-(?P<step>\d+)\.pt")
_LARGEST_PROFILE_ERROR = 0.1


class _Entry(BaseModel):
    snapshot: dict[str, Any]


def _listing(dirpath: PathLike) -> list[re.Match[str]]:
    """The folder's snapshots, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, names_in(dirpath)))
    return sorted(matches, key=lambda match: int(match["serial"]))


def all_snapshots(dirpath: PathLike) -> set[str]:
    """The names of the folder's snapshots, hidden or not."""
    names = (name.removeprefix(".").removesuffix(".old") for name in names_in(dirpath))
    return set(filter(_NAME.fullmatch, names))


def hide_other_branches(dirpath: PathLike, at: Progress) -> None:
    """Hide the run's snapshots that did not lead up to this point."""
    for match in _listing(dirpath):
        if match["run"] == at.run and match.string not in at.snapshots:
            path = posixpath.join(absolute(dirpath), match.string)
            move_aside(path, path)


def other_runs(dirpath: PathLike, run: str) -> list[str]:
    """The newest snapshot of each run in the folder but this one, newest first."""
    newest = {match["run"]: match for match in _listing(dirpath) if match["run"] != run}
    return [match.string for match in sorted(newest.values(), key=lambda match: -int(match["serial"]))]


def _newest(dirpath: PathLike) -> str:
    listing = _listing(dirpath)
    if not listing:
        raise CheckpointError(f"{dirpath} holds no snapshots. Pass the dirpath of a PostHocEMACallback.")
    if others := other_runs(dirpath, listing[-1]["run"]):
        warn(
            f"{dirpath} holds snapshots of another run as well. Reading the run that wrote last, which ends "
            f"with {listing[-1].string}. To choose, pass the path of a run's last snapshot in place of the "
            f"folder: that one, or {first_names(others)}."
        )
    return listing[-1].string


def run_of(name: str) -> str:
    return name.partition("-")[0]


def step_of(name: str) -> int:
    return int(name.removesuffix(".pt").rpartition("-")[2])


def write_snapshot(dirpath: PathLike, at: Progress, averages: ByExponent) -> tuple[str, ...]:
    """Write each exponent's average, and return the run's snapshots so far."""
    taken = filter(None, map(_NAME.fullmatch, (*all_snapshots(dirpath), *at.snapshots)))
    serial = max((int(match["serial"]) for match in taken), default=0) + 1
    lineage = (*at.snapshots, f"{at.run}-{serial:05}-step-{at.averaged_steps}.pt")
    contents = {KEY: {"format": FORMAT, "snapshot": {"lineage": list(lineage), "averages": averages}}}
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


def _read(dirpath: PathLike, name: str, *, verify: bool) -> Any:
    path = posixpath.join(absolute(dirpath), name)
    with local_copy(path) as local_path:
        contents = load_file(local_path, path, trusted=False, verify=verify, mapped=True)
    return validated(_Entry, contents.get(KEY), FORMAT, path).snapshot


def last_snapshots(paths: Iterable[str]) -> list[str]:
    """Of these paths, those of the snapshots that end a run."""
    matches = {path: match for path in paths if (match := _NAME.fullmatch(posixpath.basename(path)))}
    in_order = sorted(matches, key=lambda path: int(matches[path]["serial"]))
    return list({(posixpath.dirname(path), matches[path]["run"]): path for path in in_order}.values())


def last_snapshot(dirpath: PathLike) -> str:
    """The path of the snapshot that ends the run to read. It may be given in place of its folder."""
    path = absolute(dirpath)
    return path if _NAME.fullmatch(posixpath.basename(path)) else posixpath.join(path, _newest(dirpath))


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
        present = all_snapshots(self._folder)
        lineage = _read(self._folder, newest, verify=False)["lineage"]
        self._names = [name for name in lineage if name in present]
        self.steps = [step_of(name) for name in self._names]

    @cached_property
    def _profiles(self) -> dict[str, tuple[Profile, ...]]:
        """Those that are stored of each tensor. A layer that was unfrozen later is in fewer snapshots."""
        profiles: dict[str, list[Profile]] = defaultdict(list)
        for name in self._names:
            for exponent, tensors in _read(self._folder, name, verify=False)["averages"].items():
                profile = Profile(step_of(name), exponent)
                for key in tensors:
                    profiles[key].append(profile)
        return {key: tuple(each) for key, each in profiles.items()}

    def average(self, width: Width, step: int) -> tuple[dict[str, Tensor], float]:
        """The nearest average that they can make, and the relative error of its profile."""
        solutions = {group: combine(group, width.at(step)) for group in set(self._profiles.values())}
        by_group = {group: dict(zip(group, each, strict=True)) for group, (each, _) in solutions.items()}
        shares = {key: by_group[group] for key, group in self._profiles.items()}
        # The shares add up to one, so the sum can run over each tensor's distances from its newest value.
        # Those are small, and need no wider dtype.
        newest: dict[str, Tensor] = {}
        sums: dict[str, Tensor] = {}
        for name in progress(self._names[::-1], "Reading snapshots"):
            for exponent, tensors in _read(self._folder, name, verify=True)["averages"].items():
                profile = Profile(step_of(name), exponent)
                for key, tensor in tensors.items():
                    if key not in newest:
                        newest[key] = tensor
                        sums[key] = tensor.new_zeros(tensor.shape)
                    _add_distance(sums[key], tensor, newest[key], shares[key][profile])
        error = max((error for _, error in solutions.values()), default=0)
        return {key: sums[key].add_(newest[key]) for key in shares}, error


def _add_distance(total: Tensor, tensor: Tensor, origin: Tensor, share: float) -> None:
    blocks = (each.reshape(-1).split(block_size(total)) for each in (total, tensor, origin))
    for running, block, start in zip(*blocks, strict=True):
        distance = (block - start).nan_to_num_(0, 0, 0)  # A mask's -inf is no distance from itself.
        running.add_(distance, alpha=share)


def _spelled_for(model: nn.Module, average: dict[str, Tensor]) -> dict[str, Tensor]:
    keys = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
    spelling = {name: keys[id(t)] for name, t in named_tensors(model).items() if id(t) in keys}
    if unknown := [name for name in average if name not in spelling]:
        raise ConfigError(
            f"The snapshots have {first_names(unknown)}, which this {type(model).__name__} lacks. Pass the "
            "module that was trained, or one that is built like it."
        )
    return {spelling[name]: tensor for name, tensor in average.items()}
