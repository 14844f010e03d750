"""Comparing what Python would read now with what it read, and saying so when they differ."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value, shape_text
from nbkit.graph.program import Program
from nbkit.observe.observer import Observer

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
    "attribute": "The module's own code changes that number, so each call starts from another one.\n"
    "Keep it in a buffer, and compute with that as a tensor.",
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


class Assumed(Observer):
    """Takes a replay past the guards that fail. It goes on with the numbers and branches that were recorded."""

    selection = "guards"

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}

    def wants(self, node: Node) -> bool:
        return node.guard is not None

    def after(self, node: Node, result: Any) -> Any:
        assert node.guard is not None
        if not same(result, node.guard.expected):
            self.lines[node.site.quote()] = None
        return node.guard.expected

    def warn(self, stacklevel: int = 3) -> None:
        if self.lines:
            quoted = "".join(f"\n  {line}" for line in self.lines)
            warnings.warn(
                f"The replay went past these lines, where Python would now read something else:{quoted}\n"
                "Its results are those of the recorded numbers and branches.",
                stacklevel=stacklevel,
            )


def counted(results: Any, count: int) -> Any:
    """Python looped over these results or unpacked them, so their number is as good as read."""
    if len(results) != count:
        raise Differs(len(results))
    return results


def refusal(
    program: Program, nodes: Sequence[Node], node: Node, actual: Any, trial: bool, advice: str | None = None
) -> Refusal:
    subject = _called(node.inputs[0]) if node.inputs else "a tensor"
    if node.guard is None:
        what, change = "size", f"`{node.op}` gave {len(node.result)} tensors when recorded, and now {actual}"
    else:
        what, expected = node.guard.what, node.guard.expected
        if what == "failure":
            change = "It failed when recorded, and now it does not"
        elif what == "attribute":
            owner = (
                node.scope.module.path if node.scope and node.scope.module.get() is node.args[0] else "self"
            )
            change = f"`{owner}.{node.args[1]}` was {expected} when recorded, and is {actual} now"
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
        f"The replay cannot follow {node.site.quote()}{through}\n{change}.\n{advice or _ADVICE[what]}\n"
        f"{_applied(program, nodes[: nodes.index(node)], trial)}"
    )


def _called(value: Value) -> str:
    """A value's name, or else the expression that made it."""
    source = value.site.source
    direct = source.columns and value.site.frames[-1] == source and value.live is None
    text = value.name or value.label or (source.text[slice(*source.columns or ())] if direct else None)
    return f"`{text}`" if text else "a tensor"


def checked_early(program: Program, nodes: Sequence[Node]) -> Sequence[Node]:
    """The nodes, with each guard moved ahead of the updates that have no bearing on what it reads."""
    updates = [i for i, node in enumerate(nodes) if _updates(program, node)]
    if not updates or not any(node.guard for node in nodes[updates[0] :]):
        return nodes
    # For each node, the position after which it could run.
    after: list[int] = []
    made: dict[Value, int] = {}
    written: dict[int, int] = {}
    setting = -1
    for position, node in enumerate(nodes):
        # A write changes no size, unless it is to an input or state, which is one value for good.
        reads = node.guard is None or node.guard.what == "value"
        needs = [after[made[value]] for value in node.inputs if value in made]
        needs += [written.get(value.memory, -1) for value in node.inputs if reads or value.live]
        on_module = bool(node.live and node.live.slot) or bool(node.guard and not node.inputs)
        after.append(max([setting if on_module else -1, *needs]) if _can_move(node) else position)
        made.update(dict.fromkeys(node.outputs, position))
        written.update(dict.fromkeys(node.writes, position))
        setting = position if node.func is primitives.set_attribute else setting
    places = list(range(len(nodes)))
    for position in reversed(range(len(nodes))):
        following = bisect.bisect_right(updates, after[position])
        if nodes[position].guard and following < len(updates) and updates[following] < position:
            places[position] = updates[following] - 1
        # What it reads has to be there in time.
        for value in nodes[position].inputs:
            if value in made:
                places[made[value]] = min(places[made[value]], places[position])
    return [nodes[position] for position in sorted(range(len(nodes)), key=places.__getitem__)]


def _can_move(node: Node) -> bool:
    if node.guard is not None:
        return node.guard.what not in ("failure", "gradient")
    pure = node.kind in (Kind.OP, Kind.SIZE) and not (node.writes or node.random or node.opaque or node.sends)
    own = all(value.memory > 0 and not value.requires_grad for value in node.outputs)
    return node.kind is Kind.INPUT or (pure and own)


def _updates(program: Program, node: Node) -> bool:
    return node.kind in (Kind.UPDATE, Kind.BACKWARD) or not program.state.isdisjoint(node.writes)


def _applied(program: Program, done: Sequence[Node], trial: bool) -> str:
    applied = [node for node in done if _updates(program, node) and not node.error]
    if trial or not applied:
        return "No update had been applied." if not trial else "This was a trial: no update was applied."
    ops = ", ".join(dict.fromkeys(f"`{node.op}`" for node in applied))
    return f"Updates had already been applied: {ops}, the last at {applied[-1].source}."


def _brief(read: Any) -> str:
    if isinstance(read, tuple):
        return str(read[0]) if len(read) == 1 else shape_text(read)
    text = " ".join(str(read).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
