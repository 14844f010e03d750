"""Inputs and targets that were shuffled apart, so that no sample has its own target any more."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nbkit.explain.explanation import Clue, Explanation, mistake
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.history import History, only_rearranges
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, is_a


class _Order(NamedTuple):
    """Where the rows of a batch were taken from."""

    data: Value
    # Each random draw that chose them, with the op that took them.
    draws: dict[Node, Node]


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    for training in inquiry.trainings:
        history, criterion = training.history, training.criterion
        if criterion is None or criterion.target is None:
            continue
        batches = set(history.inputs_of_layers([criterion.prediction]))
        if len(batches) != 1:
            continue
        inputs, targets = _order_of(history, batches.pop()), _order_of(history, criterion.target)
        if inputs is None or targets is None or not _are_apart(history, inputs, targets):
            continue
        yield mistake(
            "the inputs and the targets are shuffled apart",
            criterion.node,
            "shuffled apart",
            [
                Clue(pick.site, f"this takes rows of {history.code(order.data)} in a random order")
                for order in (inputs, targets)
                for pick in order.draws.values()
            ],
            f"{history.code(inputs.data)} and {history.code(targets.data)} are not put in the same order, so "
            "each input meets another sample's target.",
            "Draw one order, and use it for both, so that each input stays paired with its own target: "
            "`order = torch.randperm(len(x)); x, y = x[order], y[order]`.",
        )


def _order_of(history: History, batch: Value) -> _Order | None:
    """None if its rows were chosen in a way that the recording does not show, as by a list."""
    draws: dict[Node, Node] = {}
    while (node := history.maker(batch)) and only_rearranges(node):
        index = arguments(node).get("index") if is_a(node, Family.INDEX) else slice(None)
        rows = index[0] if isinstance(index, tuple) and index else index
        if node.writes or not isinstance(rows, (slice, Value)):
            return None
        if isinstance(rows, Value):
            makers = map(history.maker, history.upstream([rows]))
            if not (found := {draw: node for draw in makers if draw and draw.random and not draw.tensors}):
                return None
            draws |= found
        batch = node.inputs[0]
    return _Order(batch, draws)


def _are_apart(history: History, inputs: _Order, targets: _Order) -> bool:
    draws = sorted({*inputs.draws, *targets.draws}, key=history.order.__getitem__)
    if inputs.draws.keys() == targets.draws.keys() or inputs.data.shape[:1] != targets.data.shape[:1]:
        return False
    # Data that was made after a draw may be in that order already, and two draws under one seed agree.
    first, last = history.order[draws[0]], history.order[draws[-1]]
    if any(history.order[history.program.producer[order.data]] > first for order in (inputs, targets)):
        return False
    if any(node.kind is Kind.SETTING and "seed" in node.op for node in history.program.nodes[first:last]):
        return False
    held = history.trace.tensor(targets.data)
    return held is not None and len(held.unique()) > 1
