"""Deciding where in a random stream each of graph mode's nodes draws."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Collection
from typing import Any

import torch

from nbkit.graph.node import Node, Value, fill
from nbkit.record.deferred.index import Index
from nbkit.record.deferred.tensors import first_meta
from nbkit.replay import streams

# A draw of more elements than this is not made just to keep the stream in step.
_LARGEST_SKIPPED_DRAW = 1 << 24


def settle(index: Index, waiting: list[int], in_graph_mode: bool) -> None:
    """Settle the nodes at these positions, by going through the draws before them in their order.

    Only sizes move a stream, so ones can stand in for the operands.
    """
    # With no seed in play and no promise to leave the stream alone, these are simply its next draws.
    apart = in_graph_mode or (index.first_seed is not None and index.first_seed < waiting[-1])
    wanted = {index.nodes[position] for position in waiting}
    positions: set[int] = set()
    for stream in streams.of_nodes(wanted):
        drawing = index.draws[stream]
        start, end = bisect.bisect_left(drawing, waiting[0]), bisect.bisect(drawing, waiting[-1])
        # The last node that has been settled knows where the stream stood.
        while start > 0 and not (start < len(drawing) and _is_settled(index.nodes[drawing[start]])):
            start -= 1
        positions.update(drawing[start:end])
    nodes = [index.nodes[position] for position in sorted(positions)]
    with streams.untouched(streams.of_nodes(nodes)) if apart else contextlib.nullcontext():
        for node in nodes:
            if not node.deferred or (node.draws and not apart) or not (_is_cheap(node) or node in wanted):
                continue
            if streams.draws(node):
                streams.repeat(node)
            with contextlib.suppress(Exception), torch.no_grad():
                node.func(*fill(node.args, _stand_in), **fill(node.kwargs, _stand_in))


def go_on_from_settled(index: Index, startup: Collection[Node]) -> None:
    """Graph mode leaves the stream alone, so a second model would draw just what the first one drew."""
    own, seen = set(startup), False
    for position, node in enumerate(index.nodes):
        if node.deferred and streams.draws(node):
            if seen and not node.draws and node in own and _is_cheap(node):
                return settle(index, [position], in_graph_mode=True)
            seen = seen or bool(node.draws)


def _is_settled(node: Node) -> bool:
    return node.deferred and bool(node.draws) and _is_cheap(node)


def _is_cheap(node: Node) -> bool:
    shapes: list[Any] = [value.shape for value in node.outputs]
    known = all(isinstance(size, int) for shape in shapes for size in shape)
    return known and not (node.opaque or node.sends) and sum(map(math.prod, shapes)) <= _LARGEST_SKIPPED_DRAW


def _stand_in(value: Value) -> Any:
    if value.dtype is None:
        return first_meta(value)
    shape: Any = first_meta(value).shape if value.tracked.examples else value.shape
    return torch.ones(shape, dtype=value.dtype, device=value.device)
