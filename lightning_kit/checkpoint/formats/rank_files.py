"""The files in which each rank keeps its parts of the averages, inside a folder of FSDP's or DeepSpeed's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_kit.errors import CheckpointError
from lightning_kit.io.archive import load_file, verify_archive, write_file
from lightning_kit.io.formats import FORMAT, KEY
from lightning_kit.io.storage import PathLike
from lightning_kit.trainer.backends.flat import shaped

_NAME = "averages-{}.pt"


class Part(NamedTuple):
    """The elements of a tensor of this shape from `start` on, with its dimensions in `order`."""

    shape: list[int]
    start: int
    values: Tensor
    order: tuple[int, ...] | None = None  # None for row-major


def write_parts(folder: Path, rank: int, parts: Mapping[str, Mapping[str, Part]]) -> None:
    plain = {which: {name: part._asdict() for name, part in each.items()} for which, each in parts.items()}
    write_file({KEY: {"format": FORMAT, "parts": plain}}, folder / _NAME.format(rank))


class PartFiles:
    """Reads this rank's own file, and the others' only for what that lacks."""

    def __init__(self, folder: Path, shown: PathLike, rank: int = 0, *, verify: bool = True) -> None:
        own = folder / _NAME.format(rank)
        self._paths = sorted(folder.glob(_NAME.format("*")), key=lambda path: (path != own, path))
        self._shown, self._verify = shown, verify
        self._opened: dict[Path, Any] = {}

    def shape(self, which: str, name: str) -> torch.Size:
        return torch.Size(self._first(which, name).shape)

    def own(self, which: str, name: str, layout: Any) -> Tensor:
        """A rank's part, however the ranks that wrote the tensor had split it."""
        if self._first(which, name).order == layout.order:
            return self._read(which, name, layout.start, layout.stop)
        part: Tensor = layout.cut(self.whole(which, name))
        return part.clone()

    def whole(self, which: str, name: str) -> Tensor:
        shape, _, _, order = self._first(which, name)
        return shaped(self._read(which, name, 0, math.prod(shape)), shape, order)

    def _first(self, which: str, name: str) -> Part:
        for path in self._paths:
            if part := self._part(path, which, name):
                return part
        raise self._incomplete(name)

    def _read(self, which: str, name: str, start: int, stop: int) -> Tensor:
        pieces: dict[int, Tensor] = {}
        for path in self._paths:
            part = self._part(path, which, name)
            if part is None:
                continue
            first = max(start, part.start)
            piece = part.values[first - part.start : max(stop - part.start, 0)]
            if len(piece) or start == stop:
                pieces.setdefault(first, piece)  # Several ranks may hold the same stretch.
            if sum(map(len, pieces.values())) == stop - start:
                return torch.cat([pieces[at] for at in sorted(pieces)])
        raise self._incomplete(name)

    def _part(self, path: Path, which: str, name: str) -> Part | None:
        if path not in self._opened:
            shown = f"{self._shown}/{path.name}"
            verify_archive(path, shown, contents=self._verify)
            self._opened[path] = load_file(path, shown, trusted=False, verify=False)[KEY]["parts"]
        stored = self._opened[path].get(which, {}).get(name)
        return stored and Part(**stored)

    def _incomplete(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self._shown} is incomplete: its {_NAME.format('*')} files lack a part of {name}. Each rank "
            "wrote one. Copy it from its node."
        )
