"""A program as text, one node to a line."""

from __future__ import annotations

from nbkit.graph.node import Node, type_text
from nbkit.graph.program import Program
from nbkit.graph.spelling import call_text

_WIDEST_CALL = 56


def rows(program: Program) -> list[tuple[Node, str]]:
    """Each shown node with its line of the listing: the call, the type and where it came from."""
    label = program.addresses.labels
    calls = [call_text(node, label) for node in program.shown]
    types = [f"FAILED: {n.error.partition(':')[0]}" if n.error else _types(n) for n in program.shown]
    call_width = min(max(map(len, calls), default=0), _WIDEST_CALL)
    type_width = min(max(map(len, types), default=0), _WIDEST_CALL // 2)
    return [
        (node, f"{call:{call_width}}  {kind:{type_width}}  # {node.source}")
        for node, call, kind in zip(program.shown, calls, types)
    ]


def listing(program: Program) -> str:
    lines = [line for _, line in rows(program)]
    if program.incomplete:
        lines.insert(0, f"# Incomplete: {program.incomplete.splitlines()[0]}")
    return "\n".join(lines) or "(an empty graph)"


def _types(node: Node) -> str:
    types = [type_text(value) for value in node.outputs]
    return ", ".join(types[:2]) + (", ..." if len(types) > 2 else "")
