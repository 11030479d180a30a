"""Imports point down the list of packages in docs/architecture.md."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/tokenleap"
ORDER = ["cli", "server", "daemon", "training", "bench", "engine", "drafters", "models", "checkpoints", "backends"]


def test_no_package_imports_from_one_above_it():
    upward = []
    for path in SOURCE.glob("*/**/*.py"):
        package = path.relative_to(SOURCE).parts[0]
        above = {f"tokenleap.{name}" for name in ORDER[: ORDER.index(package)]}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                names = [f"{module}.{alias.name}" if module else alias.name for alias in node.names]
                upward += [(path.name, name) for name in names if ".".join(name.split(".")[:2]) in above]
    assert upward == []
