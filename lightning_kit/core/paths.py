"""Comparing paths as text, whichever system wrote them."""

import operator
import re
from itertools import takewhile


def path_parts(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]


def shared_length(a: list[str], b: list[str]) -> int:
    """How many parts two paths start with alike."""
    return sum(takewhile(bool, map(operator.eq, a, b)))
