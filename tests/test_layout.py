"""The rules of docs/architecture.md that import-linter's layers do not hold."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import grimp

from support.paths import ROOT

SOURCES = [path for top in ("flows", "pipeline", "schemas") for path in (ROOT / top).rglob("*.py")]


def test_no_file_imports_itself_through_others():
    """Imports inside functions and for type checkers count too."""
    graph = grimp.build_graph("rollmill", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > len(SOURCES)


def test_no_two_classes_have_one_name():
    files = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(path.name)
    assert files and {name: own for name, own in files.items() if len(own) > 1} == {}


def test_the_architecture_page_names_files_and_definitions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`([\w/]+(?:/|\.py))(?::(\w+))?`", page)
    assert len(named) > 40
    for name, definition in named:
        path = next(
            (top / name for top in (ROOT / "pipeline", ROOT) if (top / name).exists()), None
        )
        assert path, name
        assert not definition or re.search(rf"\b{definition}\b", path.read_text()), definition
