"""Imports point one way: down the table in docs/architecture.md, and never in a circle."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

FILES = {
    ".".join(path.with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(Path("mlxtune").rglob("*.py"))
    if path != Path("mlxtune/__init__.py")  # It only offers the public names.
}


def imports_of(module):
    """Return the package's modules that this one imports, also in functions or only for types."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in FILES else node.module)
    return found & FILES.keys()


def part_of(module):
    return module.split(".")[1]


def levels():
    table = Path("docs/architecture.md").read_text("utf-8").partition("## The code")[2]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: n for n, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


@pytest.mark.parametrize("part", sorted(set(map(part_of, FILES))))
def test_a_part_imports_only_from_those_below_it(part):
    modules = [module for module in FILES if part_of(module) == part]
    imported = {part_of(name) for module in modules for name in imports_of(module)}
    level = levels()
    assert {name for name in imported - {part} if level[name] <= level[part]} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: imports_of(module) for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == FILES.keys()
