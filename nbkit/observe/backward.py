"""Following a backward pass op by op: autograd's own nodes, each matched to the node that made it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from nbkit import compat
from nbkit.graph.node import Node

Gradients = Sequence[torch.Tensor | None]
# Looked up now, since the recorder patches it to notice the user's hooks.
_remove = RemovableHandle.remove


@dataclass(slots=True)
class Derivative:
    """One of autograd's nodes. An op such as `linear` makes several."""

    # The forward node; None if that was not recorded, or is not in this graph.
    node: Node | None
    # Whether this is the one that receives the gradient of that node's result.
    receives: bool
    grad_fn: torch.autograd.graph.Node


class BackwardPass:
    """Calls `after(derivative, incoming, outgoing)` as each derivative is taken, until it is closed.

    Autograd numbers its nodes as it makes them. `forward` gives, newest first, each node that takes
    part in autograd with that counter just after it ran.
    """

    def __init__(
        self,
        roots: Sequence[torch.Tensor],
        forward: Iterable[tuple[int, Node]],
        after: Callable[[Derivative, Gradients, Gradients], None],
        before: Callable[[Derivative], None] | None = None,
    ) -> None:
        self.leaves = [root for root in roots if root.requires_grad and root.is_leaf]
        self._after = after
        self._handles = []
        found = self._walk(roots)
        oldest = min(found.values(), default=0)
        counters, nodes = [], []
        for counter, node in forward if found else ():
            if counter <= oldest:
                break
            counters.append(counter)
            nodes.append(node)
        counters.reverse()
        nodes.reverse()
        self._waiting: dict[int, Derivative] = {}
        for grad_fn, number in found.items():
            at = bisect_right(counters, number)
            known = at < len(nodes)
            derivative = Derivative(
                nodes[at] if known else None, known and counters[at] == number + 1, grad_fn
            )
            self._waiting[number] = derivative
            self._handles.append(grad_fn.register_hook(partial(self._taken, number, derivative)))
            if before is not None:
                self._handles.append(grad_fn.register_prehook(partial(_begun, before, derivative)))

    def _walk(self, roots: Sequence[torch.Tensor]) -> dict[torch.autograd.graph.Node, int]:
        found, seen = {}, set()
        todo = [root.grad_fn for root in roots]
        while todo:
            grad_fn = todo.pop()
            if grad_fn is None or grad_fn in seen:
                continue
            seen.add(grad_fn)
            following = grad_fn.next_functions
            if not following and (leaf := getattr(grad_fn, "variable", None)) is not None:
                self.leaves.append(leaf)
            else:
                found[grad_fn] = compat.sequence_of(grad_fn)
                for next_fn, _ in following:
                    todo.append(next_fn)
        return found

    def _taken(self, number: int, derivative: Derivative, outgoing: Gradients, incoming: Gradients) -> None:
        self._waiting.pop(number, None)
        self._after(derivative, incoming, outgoing)

    def stopped_at(self) -> Node | None:
        """After an error: the forward node whose derivative failed. Autograd runs the newest first."""
        return self._waiting[max(self._waiting)].node if self._waiting else None

    def close(self) -> None:
        for handle in self._handles:
            _remove(handle)
        self._handles.clear()
        self._waiting.clear()


def _begun(before: Callable[[Derivative], None], derivative: Derivative, incoming: Gradients) -> None:
    before(derivative)
