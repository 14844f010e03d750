"""The observer that follows the chain rule: what each op of a backward pass gets, and what it passes back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from nbkit import compat
from nbkit.graph.node import Kind, Node, Value, paired
from nbkit.observe import local
from nbkit.observe.backward import Derivative, Gradients
from nbkit.observe.evidence import readable
from nbkit.observe.observer import Observer

# Where autograd gathers a tensor's gradient: one output of a `grad_fn`, or a leaf by its identity.
Edge = tuple[torch.autograd.graph.Node, int] | int


@dataclass(eq=False, repr=False)
class Path:
    """The share of a value's gradient that came back through one op."""

    through: Derivation
    to: Value
    # None if it was too large to keep.
    gradient: torch.Tensor | None
    # All the shares that this backward pass brings to that value, in order. This is one of them.
    joined: list[Path]

    @property
    def so_far(self) -> list[Path]:
        return self.joined[: self.joined.index(self) + 1]

    @property
    def total(self) -> torch.Tensor | None:
        """This share and those before it, added up."""
        shares = [path.gradient for path in self.so_far if path.gradient is not None]
        return sum(shares[1:], shares[0]) if len(shares) == len(self.so_far) else None

    @cached_property
    def local(self) -> torch.Tensor | None:
        """The Jacobian of the op's result by this operand, flattened to a matrix, if that is small."""
        step = self.through
        if len(step.incoming) != 1 or self.gradient is None:
            return None
        ((result, incoming),) = step.incoming.items()
        if incoming is None:
            return None
        return local.jacobian(step.node, step.operands, result, self.to, incoming, self.gradient)

    def __repr__(self) -> str:
        return f"<Path from {self.through.node.op} to {self.to}>"


@dataclass(eq=False, repr=False)
class Derivation:
    """One op's turn in a backward pass."""

    node: Node
    backward: Node
    # What its operands held when it ran, if they are small.
    operands: dict[Value, Any]
    # The gradient of each result; None if that was too large to keep.
    incoming: dict[Value, torch.Tensor | None] = field(default_factory=dict)
    paths: dict[Value, Path] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Derivation of {self.node.op} at {self.node.source}>"


class _Call(NamedTuple):
    operands: dict[Edge, Value]
    results: dict[Edge, Value]
    contents: dict[Value, Any]


class ChainRule(Observer):
    """Keeps no gradient over `largest` bytes, and stops keeping them after `budget` bytes."""

    follows_backward = True

    def __init__(self, largest: float, budget: float) -> None:
        self._largest, self._room = largest, budget
        # For each backward pass, its ops in the order that autograd took them.
        self.passes: dict[Node, dict[Node, Derivation]] = {}
        # For each value, the shares of its gradient from all passes, in order.
        self.arrivals: dict[Value, list[Path]] = defaultdict(list)
        # For each backward pass, what the leaves' `.grad` held before it, unless that was all zeros.
        self.held: dict[Node, dict[Value, torch.Tensor | None]] = {}
        self._calls: dict[Node, _Call] = {}
        # An op such as `contiguous` can return its operand, so several values can share an edge.
        self._values: dict[Edge, list[Value]] = defaultdict(list)
        self._leaves: dict[Value, torch.Tensor] = {}
        self._joined: dict[Edge, list[Path]] = defaultdict(list)
        self._first = compat.next_sequence()

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        if node.kind is Kind.BACKWARD:
            self._begin_pass(node)
        elif node.kind is Kind.OP and node.ambient.grad:
            real = dict(zip(node.inputs, operands))
            if edges := _edges(real):
                self._calls[node] = _Call(edges, {}, local.copies(real))

    def after(self, node: Node, result: Any) -> Any:
        real = dict(paired(node.result, result))
        edges = _edges(real)
        for edge, value in edges.items():
            self._values[edge].append(value)
            if isinstance(edge, int):
                self._leaves[value] = real[value]
        if node in self._calls:
            self._calls[node].results.update(edges)
        return result

    def _begin_pass(self, backward: Node) -> None:
        self.passes[backward] = {}
        self._joined.clear()
        self.held[backward] = {
            value: self._copy(leaf.grad)
            for value, leaf in self._leaves.items()
            if -value.memory in backward.writes and leaf.grad is not None and leaf.grad.any()
        }

    def after_derivative(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        node, grad_fn = derivative.node, derivative.grad_fn
        # An input can bring a history of its own, which is no part of this graph.
        if node is None or node not in self._calls or compat.sequence_of(grad_fn) < self._first:
            return
        call = self._calls[node]
        backward, steps = next(reversed(self.passes.items()))
        step = steps.setdefault(node, Derivation(node, backward, call.contents))
        for number, gradient in enumerate(incoming):
            if gradient is not None and (grad_fn, number) in call.results:
                step.incoming[call.results[grad_fn, number]] = self._copy(gradient)
        for (following, number), gradient in zip(grad_fn.next_functions, outgoing):
            if following is not None and gradient is not None:
                leaf = getattr(following, "variable", None)
                self._pass_back(step, call, (following, number) if leaf is None else id(leaf), gradient)

    def _pass_back(self, step: Derivation, call: _Call, edge: Edge, gradient: torch.Tensor) -> None:
        # A write to a view passes its gradient to the view's base, which is no operand.
        known = [] if edge in call.results else self._values.get(edge, [])
        operand = call.operands.get(edge, known[0] if known else None)
        if operand is None:
            # It goes to another of the derivatives that make up this op.
            return
        if (path := step.paths.get(operand)) is not None:
            # As in `a * a`.
            path.gradient = None if path.gradient is None else path.gradient + gradient.detach()
            return
        path = step.paths[operand] = Path(step, operand, self._copy(gradient), self._joined[edge])
        path.joined.append(path)
        for value in known or [operand]:
            self.arrivals[value].append(path)

    def _copy(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """A copy, because autograd may go on to add to it."""
        if not readable(gradient) or gradient.nbytes > min(self._largest, self._room):
            return None
        self._room -= gradient.nbytes
        return gradient.detach().clone()

    def close(self) -> None:
        # These hold autograd's whole graph.
        for table in (self._calls, self._values, self._leaves, self._joined):
            table.clear()


def _edges(real: dict[Value, Any]) -> dict[Edge, Value]:
    return {
        id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr): value
        for value, tensor in real.items()
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad
    }
