"""A trial as a list of steps, for `Graph.steps`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from nbkit.graph.node import Node, type_text
from nbkit.graph.program import Program
from nbkit.observe.trace import Trace


@dataclass(frozen=True, repr=False)
class Step:
    """One node of a trial, with what it made.

    >>> import nbkit
    >>> graph = nbkit.trace(lambda x: (x - 1).log(), torch.ones(1))
    >>> [(step.node.op, step.value) for step in graph.steps({"x": torch.zeros(1)})]
    [('input', tensor([0.])), ('sub', tensor([-1.])), ('log', tensor([nan]))]
    """

    node: Node
    # A tuple if the node has several results. None if it has none, or the result was too large to keep.
    value: Any
    # The gradient of that value, if a later backward pass reached it.
    gradient: Any
    # On the last step, if the trial stopped there: the `NodeError` or `Refusal`.
    error: Exception | None = None

    def __repr__(self) -> str:
        node = self.node
        result = "failed" if self.error else ", ".join(map(type_text, node.outputs))
        call = f"{node.name} = {node.op}" if node.name else node.op
        return f"<Step {call}{f': {result}' if result else ''} at {node.source}>"


def steps_of(program: Program, trace: Trace, error: Exception | None) -> list[Step]:
    shown = set(program.shown)
    last = next(reversed(trace.ran), None)
    return [
        Step(
            trace.as_run(node),
            _unpacked([trace.tensor(value) for value in node.outputs]),
            _unpacked([trace.gradient(value) for value in node.outputs]),
            error if node is last else None,
        )
        for node in trace.ran
        if node in shown or (node is last and error)
    ]


def _unpacked(tensors: list[torch.Tensor | None]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)
