"""Reads whose variable is only ever logged, as in `acc = hits.mean().item()` and then `print(acc)`."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence

from nbkit.graph.node import Node
from nbkit.source import syntax
from nbkit.source.files import FUNCTIONS, Spot, notebook
from nbkit.source.stack import Place


def without_logged_reads(nodes: Sequence[Node]) -> list[Node]:
    """This is asked when a graph is made, because a later cell can still put the variable to use."""
    verdicts: dict[Spot, bool] = {}

    def is_logged(node: Node) -> bool:
        spot = node.site.stretch.caller if isinstance(node.site, Place) else None
        if spot is None or spot.source.library:
            return False
        if spot not in verdicts:
            verdicts[spot] = _is_only_logged(spot)
        return verdicts[spot]

    return [node for node in nodes if not (node.guard and node.op == "item" and is_logged(node))]


def _is_only_logged(spot: Spot) -> bool:
    path = syntax.statement(spot)
    # Only `name = ....item()` itself: any more around it could pass the number on.
    if len(path) != 2 or not isinstance(name := syntax.target(spot), str) or name == syntax.RETURNED:
        return False
    # A cell that is not in the history could have used it unseen.
    if spot.source.cell is None and spot.source.file.startswith("<"):
        return False
    function = next((node for node in reversed(spot.path) if isinstance(node, FUNCTIONS)), None)
    trees = [function] if function else [spot.source.tree, *_cells_with(name)]
    uses = [use for tree in trees for use in _uses(tree, name, logging=False)]
    return len(getattr(path[0], "targets", ())) == 1 and bool(uses) and all(uses)


def _cells_with(name: str) -> Iterator[ast.AST]:
    for cell in notebook.history:
        if name in cell:
            # A cell that does not parse did not run.
            with contextlib.suppress(SyntaxError):
                yield ast.parse(cell)


def _uses(node: ast.AST, name: str, logging: bool) -> Iterator[bool]:
    """For each use of the variable, whether it goes straight into text or a list."""
    if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
        yield logging
    elif _uses_unseen(node, name):
        yield False
    logs = isinstance(node, ast.FormattedValue) or (
        isinstance(node, ast.Call) and syntax.callee(node) in ("print", "append", "format")
    )
    for child in ast.iter_child_nodes(node):
        yield from _uses(child, name, logs)


def _uses_unseen(node: ast.AST, name: str) -> bool:
    """Uses with no `Name` that loads it. Code under a magic such as `%%time` is a string."""
    if isinstance(node, ast.Call) and syntax.callee(node) in ("run_cell_magic", "run_line_magic"):
        return name in re.findall(r"\w+", " ".join(str(getattr(arg, "value", "")) for arg in node.args))
    if isinstance(node, ast.AugAssign):
        return getattr(node.target, "id", None) == name
    return isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names
