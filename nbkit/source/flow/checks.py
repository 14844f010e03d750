"""Reads whose number is only compared with constants, as in `if not math.isfinite(loss.item()):`.

Any other number with the same outcomes leads the same way, so the guard need not ask for more.
"""

from __future__ import annotations

import ast
import math
from typing import NamedTuple

from nbkit.graph.primitives import Test
from nbkit.source.flow.activations import Activation
from nbkit.source.flow.points import Move, Passed, Point

_CLASSIFYING = (math.isfinite, math.isnan, math.isinf)


class Uses(NamedTuple):
    tests: list[Test]
    # The other points of the piece that hold the very number.
    others: set[Point]


def uses_of(activation: Activation, read: ast.AST) -> Uses | None:
    """None unless the read is a call whose value is the number, or a test of it."""
    assert activation.piece is not None
    if not isinstance(read, ast.Call) or activation.library:
        return None
    if test := _classifies(activation, read):
        return Uses([test], set())
    callee = activation.meaning(read.func)
    if getattr(read.func, "attr", None) != "item" and not (callee and callee.get() is float):
        return None
    uses, todo = Uses([], set()), list(activation.piece.read_at[read])
    for point in todo:
        calls = (
            e.call.syntax for e in point.events if isinstance(e, Passed) and e.operand in e.call.arguments
        )
        if test := activation.piece.compared.get(point) or next(
            (_classifies(activation, c) for c in calls), None
        ):
            uses.tests.append(test)
        elif point not in uses.others:
            uses.others.add(point)
            todo += [edge.target for edge in point.edges if edge.move is Move.COPY]
    return uses if uses.tests else None


def _classifies(activation: Activation, call: ast.Call) -> Test | None:
    callee = activation.meaning(call.func)
    function = callee and callee.get()
    return next(((known.__name__,) for known in _CLASSIFYING if function is known), None)
