"""A trial as a list of steps, for `Graph.steps`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nbkit.api import workspaces
from nbkit.graph.node import Node, type_text
from nbkit.graph.program import Program
from nbkit.observe.chain import ChainRule, Derivation
from nbkit.observe.trace import Stopped, Trace
from nbkit.replay import stepping
from nbkit.replay.replayer import Replayer


class Trial(NamedTuple):
    trace: Trace
    # What stopped it, if it did not reach the end.
    error: Exception | None
    chain: ChainRule


def stepped(replayer: Replayer, feed: Mapping[str, Any]) -> Trial:
    """A trial that keeps what each node made, and what each op of a backward pass passed back."""
    chain = ChainRule(stepping.LARGEST, stepping.BUDGET // 2)
    incidents = workspaces.current()._incidents
    with workspaces.own_work():
        trace, stop = stepping.step_through(*replayer.bound(feed), chain)
        if not isinstance(stop, Stopped):
            if incidents.replay is not None and incidents.replay.report is not None:
                # That failure is no longer the last replay.
                incidents.replay = None
            return Trial(trace, stop, chain)
        error = incidents.error_for(stop.failure)
        error.__cause__ = stop.__cause__
        return Trial(trace, error, chain)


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
    # For a backward pass: the turn of each op in it, in order.
    chain: tuple[Derivation, ...] = ()

    def __repr__(self) -> str:
        node = self.node
        result = "failed" if self.error else ", ".join(map(type_text, node.outputs))
        call = f"{node.name} = {node.op}" if node.name else node.op
        return f"<Step {call}{f': {result}' if result else ''} at {node.source}>"


def steps_of(program: Program, trace: Trace, error: Exception | None, chain: ChainRule) -> list[Step]:
    shown = set(program.shown)
    last = next(reversed(trace.ran), None)
    return [
        Step(
            trace.as_run(node),
            _unpacked([trace.tensor(value) for value in node.outputs]),
            _unpacked([trace.gradient(value) for value in node.outputs]),
            error if node is last else None,
            tuple(chain.passes.get(node, {}).values()),
        )
        for node in trace.ran
        if node in shown or (node is last and error)
    ]


def _unpacked(tensors: list[torch.Tensor | None]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)
