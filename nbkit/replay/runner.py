"""Running a program by names, again and again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbkit.explain.incidents import Incident, replays
from nbkit.explain.watch import Watch, all_finite
from nbkit.graph.depend import dependencies
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program, with_inputs
from nbkit.replay import streams
from nbkit.replay.initialise import start_waiting
from nbkit.replay.plan import Plan
from nbkit.replay.stepping import step_through


class Runner:
    """Runs one plan, and notices when that starts to make NaNs.

    A replay watches no single node, to be fast. It checks its last result and its gradients, and if
    one is not finite, repeats the step with every node watched, before an update changes the weights.
    """

    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        self.plan = Plan(program, fed, fetched)
        # What a run executes; a trial always goes node by node.
        self.running = self.plan
        nodes = self.plan.nodes
        start_waiting(program, [n.result for n in nodes if n.kind is Kind.INPUT and n.result not in fed])
        self.streams = streams.of_nodes(nodes)
        order = {value: position for position, node in enumerate(nodes) for value in node.outputs}
        floats = [i for i, value in enumerate(fetched) if value.dtype and value.dtype.is_floating_point]
        self.last = max(floats, key=lambda i: order.get(fetched[i], -1), default=None)
        self.leaves = {n.result.memory: n.live for n in nodes if n.live and n.result.requires_grad}
        self.healthy = True

    def run(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        plan = self.running
        tensors = plan.prepare(tensors)
        if self.last is None and not plan.differentiates:
            replays.last = None
            return plan.execute(plan.code(_is_backward), tensors, None, trial=False)
        step = _Step(self, tensors)
        results = plan.execute(plan.code(_is_backward), tensors, step.backward, trial=False)
        if self.last is not None and not step.troubled and not all_finite((results[self.last],)):
            step.diagnose(values=[plan.fetched[self.last]])
        self._settle(step.troubled)
        return results

    def trial(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        results = self.plan.trial(tensors)
        troubled = not all_finite(results)
        if troubled and not any(node.opaque for node in self.plan.nodes):
            stepped = step_through(self.plan, tensors, Watch(every_pass=True))
            replays.last = Incident(stepped.program, births=stepped.births)
        if not troubled:
            replays.last = None
        return results

    def _settle(self, troubled: bool) -> None:
        self.healthy = not troubled
        if not troubled:
            replays.last = None


class _Step:
    """One run: what is needed to repeat its current training step."""

    def __init__(self, runner: Runner, tensors: Sequence[torch.Tensor]) -> None:
        self.runner, self.tensors = runner, tensors
        self.streams = streams.save(runner.streams)
        self.troubled = False

    def backward(self, node: Node, operands: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not self.troubled:
            lives = (self.runner.leaves.get(-memory) for memory in node.writes)
            gradients = result or [getattr(live.get(), "grad", None) for live in lives if live]
            if not all_finite((*operands[:1], *gradients)):
                self.diagnose(root=node)
            self.streams = streams.save(self.runner.streams)
        return result

    def diagnose(self, values: Sequence[Value] = (), root: Node | None = None) -> None:
        self.troubled = True
        # Once the weights are NaN every run makes NaNs, and only the first says why.
        if not self.runner.healthy:
            return
        plan = self.runner.plan
        fed: Mapping[Value, torch.Tensor] = dict(zip(plan.fed, self.tensors))
        needed = dependencies(plan.nodes, values, [root] if root else [], plan.program.state, fed)
        # Draws that nothing uses still moved the stream.
        start, end = (plan.nodes.index(needed[at]) if needed else 0 for at in (0, -1))
        start = max((i for i in range(start) if plan.nodes[i].kind is Kind.BACKWARD), default=0)
        roots = {*needed, *(node for node in plan.nodes[start:end] if node.random)}
        nodes = with_inputs(
            dependencies(plan.nodes, values, roots, plan.program.state, fed), plan.program.producer
        )
        part = plan.program.keeping(nodes, flags=())
        # The user's hooks and functions must not run an extra time.
        if any(node.opaque for node in nodes):
            replays.last = Incident(part)
            return
        fed = {value: tensor for value, tensor in fed.items() if value in part.producer}
        with streams.untouched(self.runner.streams):
            streams.restore(self.streams)
            stepped = step_through(
                Plan(part, list(fed), ()), list(fed.values()), Watch(every_pass=True), repeat=False
            )
        replays.last = Incident(stepped.program, births=stepped.births)


def _is_backward(node: Node) -> bool:
    return node.kind is Kind.BACKWARD
