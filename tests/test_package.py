"""The shape of the package, and the places where it has to run."""

import ast
import subprocess
import sys
from pathlib import Path

import sparsemme

PACKAGE = Path(sparsemme.__file__).parent
LAYERS = [
    "cli",
    "api",
    "results",
    "inference",
    "io",
    "model",
    "relationships",
    "estimation",
    "covariance",
    "equations",
    "linalg",
]
LAYERS += ["progress", "control", "errors", "arrays", "lazy"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                [node.module] if isinstance(node, ast.ImportFrom) else (a.name for a in node.names)
            )


def test_imports_point_down_and_labels_stop_at_relationships():
    paths = [path for path in PACKAGE.rglob("*.py") if not path.stem.startswith("__")]
    assert len(paths) > 50
    for path in paths:
        level = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for module in imports(path):
            if module.startswith("sparsemme."):
                assert LAYERS.index(module.split(".")[1]) >= level, f"{path.name} imports {module}"
            assert not module.startswith("pandas") or level <= LAYERS.index("relationships")


def test_every_public_name_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    assert [
        name for name in sparsemme.__all__ if getattr(sparsemme, name) and name not in reference
    ] == []


def test_it_runs_where_no_folder_is_writable():
    """Numba is left with a locator that never finds a folder, as in a read-only install."""
    code = (
        "import sparsemme; "
        "print(sparsemme.pedigree({'id': [3, 4], 'sire': 1, 'dam': [2, 3]}).inbreeding['4'])"
    )
    hook = "import numba.core.caching as c; c.CacheImpl._locator_classes = []; "
    done = subprocess.run([sys.executable, "-c", hook + code], capture_output=True, text=True)
    assert done.stdout.strip() == "0.25"
    assert "compiling" in done.stderr
