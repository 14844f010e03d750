"""Likely mistakes that raise nothing."""

from __future__ import annotations

from collections.abc import Mapping

from nbkit.graph.node import Node
from nbkit.graph.program import Program


def marks(program: Program) -> Mapping[Node, str]:
    """A short label for each node that looks like a mistake."""
    found = {}
    for node in program.nodes:
        if node.op == "cross_entropy" and node.inputs and program.producer[node.inputs[0]].op == "softmax":
            found[node] = "softmax applied twice"
    return found
