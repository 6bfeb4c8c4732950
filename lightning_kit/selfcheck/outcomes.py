"""How a case can end, and its row in the table."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\'\"`:,()\n]+)+[/\\]")
_LONGEST_CAUSE = 240


class Mismatch(Exception):
    """The kit's result is not the oracle's."""


class Skipped(Exception):
    """The machine lacks something, with or without the kit."""


class Outcome(NamedTuple):
    result: Literal["passed", "measured", "skipped", "FAILED"]
    details: str


def cause(error: Exception) -> str:
    """One short line for a table's cell. It has no folders, whose names may be private."""
    text = str(error) if isinstance(error, Mismatch | Skipped) else f"{type(error).__name__}: {error}"
    return " ".join(_FOLDERS.sub("", text).replace("|", "/").split())[:_LONGEST_CAUSE]


def outcome_of(error: Exception) -> Outcome:
    traceback.print_exception(error)
    return Outcome("skipped" if isinstance(error, Skipped) else "FAILED", cause(error))


@contextmanager
def skipping_on_error(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Skipped(f"{reason}: {cause(error)}") from error
