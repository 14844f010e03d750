"""A node that failed before its graph was saved, explained where the graph is loaded."""

from __future__ import annotations

import builtins
import contextlib

from nbkit.explain.failures.rules import explain_failure
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Unchecked
from nbkit.explain.report import Report
from nbkit.graph.node import Kind
from nbkit.observe.trace import Failure


def recorded_failure(inquiry: Inquiry) -> Report | None:
    """The last failure among a graph's nodes that its code did not catch."""
    nodes = inquiry.program.nodes
    caught = {node.site for node in nodes if node.guard is not None and node.guard.what == "failure"}
    node = next((node for node in reversed(nodes) if node.error and node.site not in caught), None)
    if node is None or node.error is None:
        return None
    kind, _, said = node.error.partition(": ")
    base = getattr(builtins, kind, None)
    is_plain = base in (TypeError, AttributeError, IndexError, ValueError)
    error = type(kind, (base if is_plain else RuntimeError,), {})(said)  # type: ignore[arg-type]
    operands = {}
    # The contents say which index was out of range. A backward pass is explained from the nodes alone.
    if node.kind is not Kind.BACKWARD:
        with contextlib.suppress(Unchecked):
            operands = dict(zip(node.tensors, inquiry.contents(*node.tensors)))
    mode = "graph mode" if node.deferred else "immediate mode"
    return explain_failure(Failure(inquiry.program, inquiry.trace, node, error, mode, operands))
