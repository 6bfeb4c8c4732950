"""The files in which each rank keeps its parts of the averages, inside a folder of FSDP's or DeepSpeed's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_kit.checkpoint.sections import Checkpoint
from lightning_kit.core.names import clean_key
from lightning_kit.core.state import renamed
from lightning_kit.ema.averages import TRAINING
from lightning_kit.errors import CheckpointError
from lightning_kit.io.conventions import FORMAT, KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.io.torch_file import load_file, write_file
from lightning_kit.trainer.backends.flat import shaped

_NAME = "averages-{}.pt"


def sharded_key(which: str, name: str) -> str:
    """What stands in our section for a tensor that every rank has saved a piece of."""
    return f"{KEY}.averages.{which}.{name}"


class Stretch(NamedTuple):
    """The elements of a tensor of this shape from `start` on, with its dimensions in `order`."""

    shape: list[int]
    start: int
    values: Tensor
    order: tuple[int, ...] | None = None  # None for row-major


def write_rank_file(folder: Path, rank: int, sets: Mapping[str, Mapping[str, Stretch]]) -> None:
    plain = {which: {name: each[name]._asdict() for name in each} for which, each in sets.items()}
    write_file({KEY: {"format": FORMAT, "parts": plain}}, folder / _NAME.format(rank))


def add_rank_files(checkpoint: Checkpoint, folder: Path, shown: PathLike, *, read_tensors: bool) -> None:
    """Put the whole tensors of these files into a folder's section of averages, and into its state dict."""
    section = checkpoint.get(KEY, {}).get("averages", {})
    files = RankFiles(folder, shown, verify=read_tensors)
    found = {}
    for which, entries in section.get("weights", {}).items():
        for name, entry in entries.items():
            if isinstance(entry, str) and entry == sharded_key(which, name):
                blank = torch.empty(files.shape(which, name), device="meta")
                entries[name] = found[which, name] = files.whole(which, name) if read_tensors else blank
    if not found:
        return
    # The engine's own copy may have another rank's running statistics.
    state = checkpoint["state_dict"] = renamed(checkpoint["state_dict"], clean_key)
    for key, name in section["names"].items():
        if key in state:
            evaluated = found.get((section["evaluated"], name), found[TRAINING, name])
            state[key] = evaluated.to(state[key].dtype)


class RankFiles:
    """Reads this rank's own file, and the others' only for what that lacks."""

    def __init__(self, folder: Path, shown: PathLike, rank: int = 0, *, verify: bool = True) -> None:
        own = folder / _NAME.format(rank)
        self._paths = sorted(folder.glob(_NAME.format("*")), key=lambda path: (path != own, path))
        self._shown = shown
        self._verify = verify
        self._opened: dict[Path, Any] = {}

    def shape(self, which: str, name: str) -> torch.Size:
        return torch.Size(self._first(which, name).shape)

    def own(self, which: str, name: str, layout: Any) -> Tensor:
        """A rank's elements, however the ranks that wrote the tensor had split it."""
        if self._first(which, name).order == layout.order:
            return self._read(which, name, layout.start, layout.stop)
        own: Tensor = layout.cut(self.whole(which, name))
        return own.clone()

    def whole(self, which: str, name: str) -> Tensor:
        first = self._first(which, name)
        return shaped(self._read(which, name, 0, math.prod(first.shape)), first.shape, first.order)

    def _first(self, which: str, name: str) -> Stretch:
        for path in self._paths:
            if stretch := self._stretch(path, which, name):
                return stretch
        raise self._incomplete(name)

    def _read(self, which: str, name: str, start: int, stop: int) -> Tensor:
        pieces: dict[int, Tensor] = {}
        for path in self._paths:
            stretch = self._stretch(path, which, name)
            if stretch is None:
                continue
            first = max(start, stretch.start)
            piece = stretch.values[first - stretch.start : max(stop - stretch.start, 0)]
            if len(piece) or start == stop:
                pieces.setdefault(first, piece)  # Several ranks may hold the same stretch.
            if sum(map(len, pieces.values())) == stop - start:
                return torch.cat([pieces[at] for at in sorted(pieces)])
        raise self._incomplete(name)

    def _stretch(self, path: Path, which: str, name: str) -> Stretch | None:
        if path not in self._opened:
            shown = f"{self._shown}/{path.name}"
            contents = load_file(path, shown, trusted=False, verify=self._verify, mapped=True)
            self._opened[path] = contents[KEY]["parts"]
        stored = self._opened[path].get(which, {}).get(name)
        return Stretch(**stored) if stored else None

    def _incomplete(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self._shown} is incomplete: its {_NAME.format('*')} files lack a part of {name}. Each rank "
            "wrote one. Copy it from its node."
        )
