"""Noticing that a replay has begun to make NaNs.

A replay watches no single node, to be fast. It checks its last result and its gradients, and if one
is not finite, repeats the step with every node watched, before an update changes the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nbkit.graph.depend import dependencies
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program, with_inputs
from nbkit.observe.finite import all_finite
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Trace
from nbkit.replay import streams
from nbkit.replay.executable import Executable, Results
from nbkit.replay.stepping import step_through


class Spoiled(NamedTuple):
    """The part of a program that made a NaN, and what was seen when it ran again."""

    program: Program
    trace: Trace


class Sentinel(Observer):
    """Runs one executable, again and again. `spoiled` says what went wrong in the last run, if anything."""

    selection = "backward passes"

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.spoiled: Spoiled | None = None
        nodes, fetched = executable.nodes, executable.fetched
        order = {value: position for position, node in enumerate(nodes) for value in node.outputs}
        floats = [i for i, value in enumerate(fetched) if value.dtype and value.dtype.is_floating_point]
        # The position of the result that is checked.
        self.last = max(floats, key=lambda i: order.get(fetched[i], -1), default=None)
        if not executable.checks_result:
            self.last = None
        self._streams = streams.of_nodes(nodes)
        self._leaves = {n.result.memory: n.live for n in nodes if n.live and n.result.requires_grad}
        # What it takes to repeat the current training step, and whether that has been done.
        self._tensors: Sequence[torch.Tensor] = ()
        self._drawn_from: streams.Streams = []
        self._root: Sequence[Any] = ()
        self._troubled = False

    def run(self, tensors: Sequence[torch.Tensor], *observers: Observer) -> Results:
        executable = self.executable
        self._tensors, self._troubled = tensors, False
        if self._streams:
            self._drawn_from = streams.save(self._streams)
        try:
            results = executable.run(tensors, *observers, *([self] if executable.differentiates else ()))
            if self.last is not None and not self._troubled and not all_finite((results[self.last],)):
                self._diagnose(values=[executable.fetched[self.last]])
        finally:
            self._tensors = self._root = ()
        if not self._troubled:
            self.spoiled = None
        return results

    def trial(self, tensors: Sequence[torch.Tensor], *observers: Observer) -> Results:
        executable = self.executable
        results = executable.trial(tensors, *observers)
        self.spoiled = None
        if not all_finite(results):
            # The user's hooks and functions must not run an extra time.
            opaque = any(node.opaque for node in executable.nodes)
            self.spoiled = Spoiled(
                executable.program, Trace() if opaque else step_through(executable, tensors)[0]
            )
        return results

    def wants(self, node: Node) -> bool:
        return node.kind is Kind.BACKWARD

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self._root = operands[:1]

    def after(self, node: Node, result: Any) -> Any:
        if not self._troubled:
            lives = (self._leaves.get(-memory) for memory in node.writes)
            gradients = result or [getattr(live.get(), "grad", None) for live in lives if live]
            if not all_finite((*self._root, *gradients)):
                self._diagnose(root=node)
            self._drawn_from = streams.save(self._streams)
        return result

    def _diagnose(self, values: Sequence[Value] = (), root: Node | None = None) -> None:
        self._troubled = True
        executable = self.executable
        # Once the weights are NaN every run makes NaNs, and only the first says why.
        if self.spoiled is not None and executable.effects:
            return
        program, all_nodes = executable.program, executable.nodes
        fed = dict(zip(executable.fed, self._tensors))
        needed = dependencies(all_nodes, values, [root] if root else [], program.state, fed)
        # Draws that nothing uses still moved the stream.
        start, end = (all_nodes.index(needed[at]) if needed else 0 for at in (0, -1))
        start = max((i for i in range(start) if all_nodes[i].kind is Kind.BACKWARD), default=0)
        roots = {*needed, *(node for node in all_nodes[start:end] if node.random)}
        nodes = with_inputs(dependencies(all_nodes, values, roots, program.state, fed), program.producer)
        part, trace = program.keeping(nodes, flags=()), Trace()
        if not any(node.opaque or node.sends for node in nodes):
            fed = {value: tensor for value, tensor in fed.items() if value in part.producer}
            with streams.untouched(self._streams):
                streams.restore(self._drawn_from)
                trace, _ = step_through(Executable(part, list(fed), ()), list(fed.values()), same_draws=False)
        self.spoiled = Spoiled(part, trace)
