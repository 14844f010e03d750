"""A trial as a list of steps, for `Graph.steps` and the explorer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nbkit.explain.watch import Watch
from nbkit.graph.node import Node, type_text
from nbkit.replay import feeds
from nbkit.replay.replayer import Replayer
from nbkit.replay.stepping import Stepped, step_through

# Every step's result is a copy, so there are limits: for one result, and for all together.
LARGEST = 32 << 20
BUDGET = 512 << 20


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


def watched_trial(replayer: Replayer, feed: Mapping[str, Any]) -> Stepped:
    if not isinstance(feed, Mapping):
        raise TypeError(f'`feed` maps names to tensors, like {{"x": batch}}; got a {type(feed).__name__}.')
    program, fed, fetched = replayer.resolve(tuple(feed), None)
    # Making a runner starts any state that was made in graph mode.
    plan = Replayer.runner(program, [value for _, value in fed], list(fetched.values())).plan
    tensors = [feeds.as_tensor(name, feed[name], value) for name, value in fed]
    stepped = step_through(plan, tensors, Watch(BUDGET, LARGEST, every_pass=True))
    for node, copy in stepped.copies.items():
        if copy.error:
            copy.failed_name = node.name
    return stepped


def steps(replayer: Replayer, feed: Mapping[str, Any]) -> list[Step]:
    stepped = watched_trial(replayer, feed)
    shown = set(replayer.program.shown)
    last = next(reversed(stepped.copies), None)
    return [
        Step(
            copy,
            _unpacked([value.kept for value in copy.outputs]),
            _unpacked([value.gradient for value in copy.outputs]),
            stepped.error if node is last else None,
        )
        for node, copy in stepped.copies.items()
        if node in shown or (node is last and stepped.error)
    ]


def _unpacked(tensors: list[torch.Tensor | None]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)
