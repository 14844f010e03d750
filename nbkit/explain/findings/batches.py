"""Inputs and targets that were shuffled apart, so that no sample has its own target any more."""

from __future__ import annotations

from collections.abc import Iterator

from nbkit.explain.explanation import Clue, Explanation, mistake
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.history import History
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Family, arguments, is_a


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    for training in inquiry.trainings:
        history, criterion = training.history, training.criterion
        if criterion is None or criterion.target is None:
            continue
        sides = [list(history.upstream([value])) for value in (criterion.prediction, criterion.target)]
        inputs, targets = (_draws(history, side) for side in sides)
        if not inputs.keys().isdisjoint(targets):
            continue
        for draws, others in ((inputs, sides[1]), (targets, sides[0])):
            for draw, pick in draws.items():
                if other := _left_behind(history, draw, pick.inputs[0], others):
                    yield _apart(history, criterion.node, pick, other, [*inputs.values(), *targets.values()])
                    return


def _draws(history: History, values: list[Value]) -> dict[Node, Node]:
    """Each random draw that chose some rows of the data, with the op that took those rows."""
    found: dict[Node, Node] = {}
    for node in filter(None, map(history.maker, values)):
        index = arguments(node).get("index") if is_a(node, Family.INDEX) else None
        rows = index[0] if isinstance(index, tuple) and index else index
        if isinstance(rows, Value) and len(rows.shape) == 1 and not node.inputs[0].requires_grad:
            makers = map(history.maker, history.upstream([rows]))
            found |= {draw: node for draw in makers if draw and draw.random and not draw.tensors}
    return found


def _left_behind(history: History, draw: Node, shuffled: Value, others: list[Value]) -> Value | None:
    """Data with a row for each of those samples, which was there before the draw and knows nothing of it."""
    if any(history.maker(value) is draw for value in others):
        return None
    older = (v for v in others if history.order[history.program.producer[v]] < history.order[draw])
    return next((v for v in older if v.shape[:1] == shuffled.shape[:1] and not v.requires_grad), None)


def _apart(history: History, loss: Node, pick: Node, other: Value, picks: list[Node]) -> Explanation:
    shuffled, other_name = history.name(pick.inputs[0]), history.name(other)
    return mistake(
        "the inputs and the targets are shuffled apart",
        loss,
        "shuffled apart",
        [
            Clue(node.site, f"this takes rows of {history.code(node.inputs[0])} in a random order")
            for node in picks
        ],
        f"`{other_name}` is not put in the same order as `{shuffled}`, so each input meets another sample's target.",
        "Draw one order, and use it for both, so that each input stays paired with its own target: "
        "`order = torch.randperm(len(x)); x, y = x[order], y[order]`.",
    )
