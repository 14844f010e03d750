"""Comparing what Python would read now with what it read, and saying so when they differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value, shape_text
from nbkit.graph.program import Program

_ADVICE = {
    "value": "Python used that value, so the nodes after it hold for it alone. Record again with this input,\n"
    "or keep the computation in tensors: `torch.where` for a branch, and no `.item()` or `.numpy()`.",
    "size": "Python used that size, so the nodes after it hold for it alone. Record again at this size,\n"
    'or declare it free, as in `x = nbkit.feed("x", x, dynamic={0: "batch"})`, and read it with\n'
    "`.size(0)` or `.shape[0]`; `len`, `int`, `range` and comparisons fix it again.",
    "layout": "Python used that, so the nodes after it hold for it alone.\n"
    "Feed a tensor like the recorded one, or record again with this input.",
    "gradient": "Python could branch on that. Record a step whose gradients start as they will in the replay;\n"
    "`zero_grad()` and `w.grad = None` work either way.",
    "failure": "The code caught that error and went on, and might not now. Record again with this input.",
}


class Differs(Exception):
    """Raised inside generated code; `refusal` turns it into words."""


def same(actual: Any, expected: Any) -> bool:
    """Equality in which a NaN equals a NaN.

    >>> same([1.0, float("nan")], [1.0, float("nan")])
    True
    """
    if isinstance(expected, np.ndarray):
        return actual.dtype == expected.dtype and np.array_equal(actual, expected, equal_nan=True)
    if isinstance(expected, list):
        return isinstance(actual, list) and len(actual) == len(expected) and all(map(same, actual, expected))
    return bool(actual == expected or (actual != actual and expected != expected))


def check(actual: Any, expected: Any) -> None:
    if not same(actual, expected):
        raise Differs(actual)


def counted(results: Any, count: int) -> Any:
    """Python looped over these results or unpacked them, so their number is as good as read."""
    if len(results) != count:
        raise Differs(len(results))
    return results


def refusal(program: Program, nodes: Sequence[Node], node: Node, actual: Any, trial: bool) -> Refusal:
    subject = _called(node.inputs[0]) if node.inputs else "a tensor"
    if node.guard is None:
        what, change = "size", f"`{node.op}` gave {len(node.result)} tensors when recorded, and now {actual}"
    else:
        what, expected = node.guard.what, node.guard.expected
        if what == "failure":
            change = "It failed when recorded, and now it does not"
        elif what == "gradient":
            change = f"{subject} had {'a' if expected else 'no'} gradient when recorded, and now it has "
            change += "one" if actual else "none"
        else:
            read = {"value": "value", "size": "size"}.get(what, node.op)
            change = (
                f"The {read} of {subject} was {_brief(expected)} when recorded, and is {_brief(actual)} now"
            )
    inner = node.stack[-1] if node.stack else node.source
    through = f"\n  which called {inner}: {inner.text.strip()}" if inner != node.source else ""
    return Refusal(
        f"The replay cannot follow {node.site.quote()}{through}\n{change}.\n{_ADVICE[what]}\n"
        f"{_applied(program, nodes[: nodes.index(node)], trial)}"
    )


def _called(value: Value) -> str:
    """A value's name, or else the expression that made it."""
    source = value.site.source
    direct = source.columns and value.site.frames[-1] == source and value.live is None
    text = value.name or value.label or (source.text[slice(*source.columns or ())] if direct else None)
    return f"`{text}`" if text else "a tensor"


def _applied(program: Program, done: Sequence[Node], trial: bool) -> str:
    def updates(node: Node) -> bool:
        return node.kind in (Kind.UPDATE, Kind.BACKWARD) or not program.state.isdisjoint(node.writes)

    applied = [node for node in done if updates(node) and not node.error]
    if trial or not applied:
        return "No update had been applied." if not trial else "This was a trial: no update was applied."
    ops = ", ".join(dict.fromkeys(f"`{node.op}`" for node in applied))
    return f"Updates had already been applied: {ops}, the last at {applied[-1].source}."


def _brief(read: Any) -> str:
    if isinstance(read, tuple):
        return str(read[0]) if len(read) == 1 else shape_text(read)
    text = " ".join(str(read).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
