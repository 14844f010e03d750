"""NaNs and infinities that training made: built up step by step, or by one update."""

from __future__ import annotations

import torch

from nbkit.explain.clues import cast_clue
from nbkit.explain.explanation import Clue, Explanation, row_of
from nbkit.explain.history import History
from nbkit.explain.nans import births as finding
from nbkit.explain.optimizers import is_step, optimizer_clues, rate_clues
from nbkit.graph.node import Node, Value, dtype_text
from nbkit.observe.evidence import readable
from nbkit.observe.monitor import optimizer_of

_GROWTH = 1e4
SPOILED = "The weights are spoiled for good: run the line that makes the model again, and then the training."


def of_update(history: History, birth: Node, weight: Value) -> Explanation | None:
    """An optimizer whose own arithmetic made a weight NaN, although the gradients were finite."""
    writers = (node for node in reversed(history.before(birth)) if weight.memory in node.writes)
    step = next(writers, None) if weight.is_weight else None
    optimizer = optimizer_of(step) if step else None
    if step is None or optimizer is None or weight.dtype is None or finding.behind_state(history, weight):
        return None
    eps, kind = optimizer.defaults.get("eps"), dtype_text(weight.dtype)
    if not isinstance(eps, float) or torch.tensor(eps, dtype=weight.dtype) != 0:
        return None
    clues = [cast_clue(history, weight)] if eps else []
    clues += optimizer_clues(step, f"its `eps` is {eps:g}")
    fact = (
        f"The gradients were finite. {type(optimizer).__name__} divides by their size plus `eps`, and in {kind} "
        f"both can round to 0. That spoiled {history.code(weight)}."
    )
    advice = (
        "Make the model again in float32, and use `torch.autocast` for speed."
        if eps
        else "Use an `eps` above 0."
    )
    headline = f"NaN was born in the update: {type(optimizer).__name__} divides by zero in {kind}"
    return Explanation(
        headline, step, [row_of(history, weight)], clues, [fact, advice], mark="NaN starts here"
    )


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
    return [*rate_clues(history, update), Clue(update.site, note)]


def _last_update(history: History, birth: Node, operand: Value) -> Node | None:
    if birth not in history.order:
        # Its own step has been forgotten, but the same loop went on.
        steps = (node for node in history.program.nodes if is_step(node))
        return next((node for node in steps if node.site.run is birth.site.run), None)
    behind = history.upstream([operand, *birth.inputs])
    weights = {value.memory for value in behind if value.requires_grad and value.is_weight}
    for node in reversed(history.before(birth)):
        if (is_step(node) or node.repeat) and not weights.isdisjoint(node.writes):
            return node
    return None


def _largest(history: History, node: Node) -> float | None:
    """The largest magnitude among the operands, where that is known."""
    if history.trace.trouble(node):
        return max((sample.largest for sample in history.trace.trouble(node).samples if sample), default=None)
    held = [history.trace.tensor(value) for value in node.tensors if not value.is_weight]
    floats = [t for t in held if t is not None and readable(t) and t.is_floating_point() and t.numel()]
    return max((tensor.abs().max().item() for tensor in floats), default=None)
