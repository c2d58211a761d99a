"""Imports point one way: down the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

SOURCES = [path for path in sorted(Path("mlxtune").rglob("*.py")) if path.name != "__init__.py"]


def levels():
    table = Path("docs/architecture.md").read_text("utf-8").partition("## The code")[2]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: n for n, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


@pytest.mark.parametrize("part", sorted({Path(path.parts[1]).stem for path in SOURCES}))
def test_a_part_imports_only_from_those_below_it(part):
    imported = set()
    for path in (path for path in SOURCES if Path(path.parts[1]).stem == part):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mlxtune"):
                imported |= {f"{node.module}.{a.name}".split(".")[1] for a in node.names}
    level = levels()
    assert {name for name in imported - {part} if level[name] <= level[part]} == set()
