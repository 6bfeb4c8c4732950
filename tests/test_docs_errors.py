"""Each message on docs/errors.md is one that the package has."""

import ast
import re

from tests.helpers import ROOT

HOLE = "\0"  # In place of an f-string's field.


def texts_in(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else HOLE for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # A docstring.
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def texts():
    files = [*ROOT.glob("lightning_kit/**/*.py"), *ROOT.glob("configs/**/*.py")]
    return {text for file in files for text in texts_in(ast.parse(file.read_text(encoding="utf-8")))}


def documented():
    page = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\|([^|]*)\|[^|]*\|[^|]*\|$", page, re.MULTILINE)
    return [start for cell in cells for start in re.findall(r"`(.*?)`", cell)]


def pattern(start):
    """A leading `…` may be another string of the source, and so may the space after it."""
    return ".*".join(map(re.escape, start.replace("… ", "…", start.startswith("… ")).split("…")))


def missing(starts):
    known = texts()
    return [start for start in starts if not any(re.match(pattern(start), text) for text in known)]


def test_each_message_starts_as_the_page_says():
    assert len(documented()) > 100
    assert not missing(documented())


def test_a_message_that_starts_otherwise_is_noticed():
    wrong = ["Two averages are named", "averages are called", "… is schedule-bound"]
    assert missing(["Two averages are called", "… is schedule-free", *wrong]) == wrong
