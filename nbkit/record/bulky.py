"""Nodes that hold data of their own: arrays, long lists, and what a function closes over.

That data counts against the budget. When its turn comes, the node gives way to one that has none.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import ModuleType

import numpy as np
import torch

from nbkit.graph.live import Live
from nbkit.graph.node import Kind, Node, Value, input_node
from nbkit.graph.structure import leaves
from nbkit.record.closures import Rebuilt
from nbkit.record.holders import only_ours, size_of
from nbkit.record.tracker import Tracker

# Less than this is not worth counting: the limit on nodes bounds it well enough.
_LITTLE = 512
# The list of nodes is gone through once for this many bytes.
_BATCH = 4 << 20
# A function's variables are taken to be still the user's until this many more such nodes are made.
_LATELY = 2
_REASON = (
    "the recording let go of the data that this call was given, to stay within "
    "`nbkit.workspace().budget`. Feed its result, or raise the budget and record again"
)


class Bulky:
    def __init__(self, nodes: list[Node], tracker: Tracker) -> None:
        self._nodes, self._tracker = nodes, tracker
        self._with_functions: deque[Node] = deque()
        self._given_up: weakref.WeakSet[Node] = weakref.WeakSet()
        self._waiting = 0

    def count(self, node: Node) -> None:
        """The node has been appended."""
        self._hold(node, sum(_sizes((node.args, node.kwargs))))
        if node.opaque and any(size > _LITTLE for size in _sizes(_closed_over(node), depth=3)):
            self._with_functions.append(node)
            self.settle(_LATELY)

    def settle(self, but: int = 0) -> None:
        """Count what the functions alone still hold, but for the latest few."""
        while len(self._with_functions) > but:
            node = self._with_functions.popleft()
            self._hold(node, sum(map(size_of, only_ours([*_functions(node)]).values())))

    def _hold(self, node: Node, size: int) -> None:
        if size > _LITTLE:
            self._tracker.budget.hold(size, partial(self._give_up, weakref.ref(node), size))

    def _give_up(self, ref: weakref.ref[Node], size: int) -> None:
        if (node := ref()) is None:
            return
        self._given_up.add(node)
        self._waiting += size
        if self._waiting > min(_BATCH, self._tracker.budget.size):
            going = set(self._given_up)
            self._nodes[:] = [self._lighter(node) if node in going else node for node in self._nodes]
            self._given_up.clear()
            self._waiting = 0

    def _lighter(self, node: Node) -> Node:
        value, tracker = node.result, self._tracker
        if type(value) is Value and not node.inputs and value.memory not in tracker.written:
            # Made from data alone, as by `torch.tensor(rows)`: an input, for as long as the user has it.
            if value.live is not None:
                return input_node(value, value.live)
            if (tensor := value.tracked.ref()) is not None and value.tracked.unchanged() is not None:
                live = tracker.constants[value.memory] = Live("input", tensor)
                live.constant = True
                live.release()
                return input_node(value, live)
        return node.copy(
            kind=Kind.LOST,
            reason=_REASON,
            func=None,
            args=node.inputs,
            kwargs={},
            touches=(),
            guard=None,
            opaque=False,
        )


def _sizes(item: object, depth: int = 8) -> Iterator[int]:
    if isinstance(item, (torch.Tensor, np.ndarray)):
        yield size_of(item)
    elif isinstance(item, list) and item and isinstance(item[0], (int, float)):
        yield sys.getsizeof(item) + sys.getsizeof(item[0]) * len(item)
    elif isinstance(item, (list, tuple, dict)) and depth:
        for inner in item.values() if isinstance(item, dict) else item:
            yield from _sizes(inner, depth - 1)


def _functions(node: Node) -> list[Rebuilt]:
    return leaves((node.args, node.kwargs), Rebuilt)


def _closed_over(node: Node) -> list[object]:
    """One level down in objects too, since a hook is often a closure over one that holds the data."""
    items = [item for function in _functions(node) for item in function.frozen.values()]
    plain = [item for item in items if not callable(item) and not isinstance(item, ModuleType)]
    return [*items, *(getattr(item, "__dict__", None) for item in plain)]
