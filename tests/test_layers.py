"""Imports point one way, and none is of JAX's private modules."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "jipu").rglob("*.py"))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_those_above_it_in_the_architecture_page():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    layers = [*re.findall(r"`(\w+)`", " ".join(rows)), "__init__", "__main__"]
    upward = [
        (path.name, name)
        for path in SOURCES
        for name in imported(path)
        if name.startswith("jipu.")
        and layers.index(name.split(".")[1])
        > layers.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
    ]

    assert upward == []


def test_nothing_imports_private_jax():
    assert [name for path in SOURCES for name in imported(path) if "._src" in name] == []
