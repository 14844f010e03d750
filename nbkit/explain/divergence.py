"""Telling an overflow that training built up, step by step, from one that was there from the start."""

from __future__ import annotations

from nbkit.explain.history import History
from nbkit.explain.optimizers import rate_clues
from nbkit.explain.story import Clue
from nbkit.explain.unrecorded import number_clues
from nbkit.graph.node import Node, Value
from nbkit.graph.structure import leaves
from nbkit.observe.evidence import readable

_GROWTH = 1e4


def divergence(history: History, birth: Node, operand: Value) -> list[Clue]:
    """The update that made the numbers grow, unless they were as large the first time that this line ran."""
    if (update := _last_update(history, birth, operand)) is None:
        return []
    first = next((node for node in history.before(birth) if node.site is birth.site), None)
    then, now = first and _largest(history, first), _largest(history, birth)
    note = "these updates made the numbers grow"
    if then and now:
        if now < _GROWTH * then:
            return []
        note += f", from {then:.3g} on the first pass to {now:.3g}"
    return [*rate_clues(update), Clue(update.site, note), *_rate_by_hand(history, update)]


def _last_update(history: History, birth: Node, operand: Value) -> Node | None:
    if birth not in history.order:
        # Its own step has been forgotten, but the same loop went on.
        steps = (node for node in history.program.nodes if node.op == "step")
        return next((node for node in steps if node.site.run is birth.site.run), None)
    behind = history.upstream([operand, *birth.inputs])
    weights = {value.memory for value in behind if value.requires_grad and value.is_weight}
    for node in reversed(history.before(birth)):
        if (node.op == "step" or node.repeat) and not weights.isdisjoint(node.writes):
            return node
    return None


def _rate_by_hand(history: History, update: Node) -> list[Clue]:
    """In `w -= rate * w.grad`, where `rate` was chosen."""
    nodes = [update, *filter(None, map(history.maker, update.inputs))]
    rates = [number for node in nodes for number in leaves((node.args, node.kwargs), float)]
    return number_clues(rates[0], update.site) if rates else []


def _largest(history: History, node: Node) -> float | None:
    """The largest magnitude among the operands, where that is known."""
    if history.trace.trouble(node):
        return max((sample.largest for sample in history.trace.trouble(node).samples if sample), default=None)
    held = [history.trace.tensor(value) for value in node.tensors if not value.is_weight]
    floats = [t for t in held if t is not None and readable(t) and t.is_floating_point() and t.numel()]
    return max((tensor.abs().max().item() for tensor in floats), default=None)
