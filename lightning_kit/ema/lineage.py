"""The names of post-hoc snapshots, and a list of them in a size that does not grow with their number."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pydantic import PositiveInt

_NAME = re.compile(r"([0-9a-f]+)-(\d+)-step-(\d+)\.pt")


class Name(NamedTuple):
    run: str
    serial: int
    step: int

    def __str__(self) -> str:
        return f"{self.run}-{self.serial:05}-step-{self.step}.pt"


@lru_cache(2**16)  # Each write meets all the earlier names again.
def parsed(name: str) -> Name | None:
    match = _NAME.fullmatch(name)
    return Name(match[1], int(match[2]), int(match[3])) if match else None


@dataclass
class Series:
    """Names whose serials and steps rise evenly from those of the first."""

    run: str
    serial: int
    step: int
    length: PositiveInt = 1
    serial_gap: PositiveInt = 1
    step_gap: int = 0

    def __contains__(self, text: str) -> bool:
        name = parsed(text)
        index = (name.serial - self.serial) // self.serial_gap if name else -1
        return 0 <= index < self.length and text == str(Name(*self._at(index)))

    def extend(self, name: Name) -> bool:
        """Returns whether the name is the next one. The second name sets the gaps."""
        if self.length == 1 and name.serial > self.serial:
            self.serial_gap = name.serial - self.serial
            self.step_gap = name.step - self.step
        if name != self._at(self.length):
            return False
        self.length += 1
        return True

    def _at(self, index: int) -> tuple[str, int, int]:
        return self.run, self.serial + index * self.serial_gap, self.step + index * self.step_gap


def as_series(names: Iterable[str]) -> list[Series]:
    """Exactly these names. A run that nothing interrupts makes one series, and its end may make another."""
    series: list[Series] = []
    for name in filter(None, map(parsed, names)):
        if not (series and series[-1].extend(name)):
            series.append(Series(*name))
    return series
