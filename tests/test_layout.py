"""Imports point one way, in the order that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXCEPTIONS = {("result", "io")}  # Result.save


def test_each_module_imports_only_from_those_before_it():
    rows = [
        line.split("|")[1]
        for line in (ROOT / "docs/architecture.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    order = re.findall(r"`(\w+)/?`", " ".join(rows))
    for path in (ROOT / "cbct_splat").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if not own.startswith("__") else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cbct_splat."):
                other = node.module.split(".")[1]
                assert order.index(other) <= order.index(own) or (own, other) in EXCEPTIONS, f"{path} imports {other}"
