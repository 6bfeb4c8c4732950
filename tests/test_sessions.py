"""noxfile.py, the workflows and the table in CONTRIBUTING.md agree on the sessions."""

import ast
import re

import yaml

from tests.helpers import ROOT


def sessions():
    tree = ast.parse((ROOT / "noxfile.py").read_text(encoding="utf-8"))
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    return {each.name for each in functions if "nox.session" in ast.unparse(each)}


def run_by(workflow):
    text = (ROOT / ".github/workflows" / workflow).read_text(encoding="utf-8")
    matrix = yaml.safe_load(text)["jobs"]["nox"]["strategy"]["matrix"]
    return {*matrix.get("session", []), *(each["session"] for each in matrix["include"])}


def table():
    """For each session, when CI runs it and when a contributor should."""
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \| (.*) \|$", text, re.MULTILINE)
    return {name: (in_ci, by_hand) for name, in_ci, by_hand in rows}


def test_the_table_has_every_session_and_says_when_to_run_it():
    assert table().keys() == sessions()
    assert all(by_hand.strip() for _, by_hand in table().values())


def test_the_table_says_which_sessions_the_workflows_run():
    expected = dict.fromkeys(sessions(), "No")
    expected |= dict.fromkeys(run_by("upcoming.yml"), "Weekly")
    expected |= dict.fromkeys(run_by("ci.yml"), "Each push")
    assert {name: in_ci for name, (in_ci, _) in table().items()} == expected
