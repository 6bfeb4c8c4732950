"""import-linter holds the order of the folders. It passes over annotations, and over circles within one."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.helpers import ROOT


def imports_by_module():
    files = {
        ".".join(f.relative_to(ROOT).with_suffix("").parts): f for f in ROOT.glob("lightning_kit/**/*.py")
    }
    graph = {}
    for module, file in files.items():
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        statements = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        named = {each.module for each in statements}
        named |= {f"{each.module}.{alias.name}" for each in statements for alias in each.names}
        graph[module] = named & files.keys()
    return graph


def test_no_modules_import_each_other_in_a_circle_not_even_for_annotations():
    graph = imports_by_module()
    TopologicalSorter(graph).prepare()
    graph["lightning_kit.errors"].add("lightning_kit.pipeline.roles")
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()
