"""The report on a node that raised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbkit.explain.report import Report
from nbkit.graph.node import Node, Value, type_text
from nbkit.graph.program import Program


@dataclass(frozen=True)
class Failure:
    """All that is known at the moment a node raises. The tensors must not outlive the report's making."""

    program: Program
    node: Node
    error: Exception
    mode: str  # "immediate mode", "graph mode" or "graph replay"
    # The real operands; none in graph mode.
    operands: Mapping[Value, Any] = field(default_factory=dict)
    # In a replay: what was fed.
    fed: Mapping[Value, Any] = field(default_factory=dict)
    # For a backward pass in immediate mode: the forward node whose backward raised.
    stopped_at: Node | None = None


def explain_failure(failure: Failure) -> Report:
    node = failure.node
    kind = "NodeError" if failure.mode == "graph replay" else type(failure.error).__name__
    lines = [f"{kind} in {failure.mode}: {node.op} failed", "", "Recorded at"]
    own = [frame for frame in node.stack if not frame.library]
    lines += [f"  #{number} {frame}  {frame.text.strip()}" for number, frame in enumerate(own)]
    lines += [f"  {v.name or 'operand'}  {type_text(v)}  from {v.site.quote()}" for v in node.inputs]
    lines += ["", f"torch said: {failure.error}"]
    return Report("\n".join(lines), node)
