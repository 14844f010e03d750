"""A saved failure, made to fail again."""

from __future__ import annotations

from nbkit.graph.node import Kind
from nbkit.graph.program import Program


def failing_again(program: Program) -> Program | None:
    """The program with its failed node put back to run, if it ends with one. A replay skips such nodes."""
    node = next((node for node in reversed(program.nodes) if node.kind is not Kind.INPUT), None)
    if node is None or node.error is None:
        return None
    if node.func is None:
        return program.but(
            incomplete=f"it failed in Python code when it was recorded, at {node.site.quote()}\n"
            "`nbkit.why(graph)` explains that failure"
        )
    return program.but(nodes=tuple(node.copy(error=None) if old is node else old for old in program.nodes))
