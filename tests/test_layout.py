"""The package's own shape: imports point toward `graph`, and private names stay in `compat`."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbkit

ROOT = Path(nbkit.__file__).parent
# Each subpackage, and the others that it may import. `compat` is open to all.
MAY_IMPORT = {
    "graph": set(),
    "data": set(),
    "source": {"graph"},
    "observe": {"graph"},
    "replay": {"graph", "observe"},
    "record": {"graph", "source", "observe", "replay"},
    "draw": {"graph", "observe"},
    "explain": {"graph", "source", "observe", "replay", "draw"},
    "store": {"graph", "observe", "replay"},
    "parallel": {"graph", "observe", "replay", "store", "data", "explain"},
    "export": {"graph", "replay", "store"},
}
FILES = sorted(ROOT.rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_subpackage_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == {*MAY_IMPORT, "api", "notebook"}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_toward_graph(package):
    names = {name for path in (ROOT / package).rglob("*.py") for name in imports(path)}
    ours = {(f"{name}.").split(".")[1] for name in names if name.split(".")[0] == "nbkit"}
    assert ours <= {package, "compat", *MAY_IMPORT[package]}


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for type checkers count too."""
    files = {".".join(p.relative_to(ROOT.parent).with_suffix("").parts): p for p in FILES}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    needs = {
        name: {used if used in files else used.rpartition(".")[0] for used in imports(path)} & files.keys()
        for name, path in files.items()
    }
    # The notebook's entry point loads this layer on demand, which offers `nbkit` itself to the user.
    needs["nbkit"] -= {name for name in files if name.startswith("nbkit.notebook")}
    graphlib.TopologicalSorter(needs).prepare()


def test_only_the_notebook_layer_imports_ipython():
    users = {
        p.relative_to(ROOT).parts[0]
        for p in FILES
        for name in imports(p)
        if name.startswith(("IPython", "ipyw", "anyw"))
    }
    assert users == {"notebook"}


def test_private_torch_names_are_only_in_compat():
    def uses_one(path):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        names = [*imports(path), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
        return any(re.match(r"torch(\.\w+)*\._[a-zA-Z]", name) for name in names)

    assert [path.relative_to(ROOT).as_posix() for path in FILES if uses_one(path)] == ["compat.py"]


def test_importing_nbkit_imports_nothing_heavy():
    heavy = ["IPython", "ipywidgets", "graphviz", "pygraphviz", "safetensors", "sympy", "torch._dynamo"]
    code = f"import sys, nbkit; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"
