"""The observer that finds where a replay's NaNs and infinities are born."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Kind, Node, Value, paired
from nbkit.observe import evidence
from nbkit.observe.backward import Derivative, Gradients
from nbkit.observe.finite import all_finite
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Trace


class NaNs(Observer):
    """With `Values` on the same trace, it can also say what an operand held when it was overwritten."""

    follows_backward = True

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._operands: dict[Value, Any] = {}
        self._suspects: list[tuple[Node, Gradients, Gradients]] = []

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self._operands = {v: real for v, real in zip(node.inputs, operands) if v.memory not in node.writes}

    def after(self, node: Node, result: Any) -> Any:
        with compat.without_overrides():
            for value, tensor in paired(node.result, result):
                if not all_finite([tensor]):
                    evidence.note_result(self.trace, node, value, tensor.detach(), self._held)
            if node.kind is Kind.BACKWARD:
                self._note_gradients(node)
        self._operands = {}
        return result

    def after_derivative(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        if derivative.node is not None and not all_finite(outgoing) and all_finite(incoming):
            # Copies, because autograd may go on to add to these.
            copies = [[g if g is None else g.detach().clone() for g in side] for side in (incoming, outgoing)]
            self._suspects.append((derivative.node, *copies))  # type: ignore[arg-type]

    def _note_gradients(self, backward: Node) -> None:
        for node, incoming, outgoing in self._suspects:
            evidence.note_gradient(self.trace, node, backward, incoming, outgoing, self.trace.tensor)
        self._suspects.clear()

    def _held(self, operand: Value) -> torch.Tensor | None:
        return self._operands[operand] if operand in self._operands else self.trace.tensor(operand)
