"""The way to watch a replay, or to step in. Any number of observers can watch one run."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from nbkit.graph.node import Node
from nbkit.observe.backward import Derivative, Gradients


class Observer:
    """Override what you need. Generated code pays only for the nodes that some observer wants.

    Observers are called in their order before a node, and in reverse after it.
    """

    # Set this to be called for each derivative of a backward pass.
    follows_backward = False
    # Observers with equal selections want the same nodes, so `wants` need not be asked on every run.
    selection: Hashable | None = None

    def wants(self, node: Node) -> bool:
        return True

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        """`operands` are the real `node.inputs`; there are none if the node's result is fed."""

    def after(self, node: Node, result: Any) -> Any:
        """Returns the result that the run goes on with."""
        return result

    def failed(self, node: Node, error: Exception) -> None:
        """In place of `after`, if the node raised."""

    def before_derivative(self, derivative: Derivative) -> None:
        """On a GPU this and the next are called on autograd's thread."""

    def after_derivative(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        """`incoming` are the gradients of its results, and `outgoing` those that it passes back."""

    def close(self) -> None:
        """The run is over, whether or not it failed. A trial has not been undone yet."""
