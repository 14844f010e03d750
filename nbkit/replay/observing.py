"""Calling the observers of one run, around the nodes that they want."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Kind, Node
from nbkit.graph.structure import leaves
from nbkit.observe.backward import BackwardPass, Derivative, Gradients
from nbkit.observe.observer import Observer

# For each observed node, the positions of the observers that want it.
Wanted = Mapping[Node, tuple[int, ...]]


def wanted_by(observers: Sequence[Observer], nodes: Sequence[Node]) -> Wanted:
    # To match derivatives to their nodes, all those that autograd may know have to be seen.
    follows = any(o.follows_backward for o in observers) and any(n.kind is Kind.BACKWARD for n in nodes)
    found = {node: tuple(i for i, o in enumerate(observers) if o.wants(node)) for node in nodes}
    return {
        node: positions
        for node, positions in found.items()
        if positions or (follows and node.kind in (Kind.OP, Kind.BACKWARD))
    }


class Observing:
    """Generated code runs an observed node as `call(node, operands, func, *args, **kwargs)`."""

    def __init__(self, observers: Sequence[Observer], wanted: Wanted) -> None:
        self._observers, self._wanted = observers, wanted
        self._followers = [observer for observer in observers if observer.follows_backward]
        # The nodes that gave autograd something to do, each with autograd's counter just after it.
        self._forward: list[tuple[int, Node]] = []

    def __call__(
        self, node: Node, operands: Sequence[Any], func: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        observers = [self._observers[position] for position in self._wanted[node]]
        backward = None
        if self._followers and node.kind is Kind.BACKWARD:
            roots = leaves(args[:1], torch.Tensor)
            backward = BackwardPass(roots, reversed(self._forward), self._after, self._before)
        counter = compat.next_sequence()
        try:
            for observer in observers:
                observer.before(node, operands)
            result = func(*args, **kwargs)
        except Exception as error:
            for observer in reversed(observers):
                observer.failed(node, error)
            raise
        finally:
            if backward is not None:
                backward.close()
        if self._followers and (after := compat.next_sequence()) != counter:
            self._forward.append((after, node))
        for observer in reversed(observers):
            result = observer.after(node, result)
        return result

    def _before(self, derivative: Derivative) -> None:
        for observer in self._followers:
            observer.before_derivative(derivative)

    def _after(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        for observer in reversed(self._followers):
            observer.after_derivative(derivative, incoming, outgoing)
