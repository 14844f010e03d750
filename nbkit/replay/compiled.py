"""Running a program through `torch.compile`.

Each unbroken stretch of ops becomes one compiled function; backward passes, updates and guards on
values run between them as usual. If a compiled stretch fails, it runs again op by op to name the node.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Ambient, Kind, Node, Value
from nbkit.graph.passes import takes_gradient_of
from nbkit.graph.program import Program
from nbkit.replay import codegen
from nbkit.replay.plan import Plan
from nbkit.replay.replayer import Replayer
from nbkit.replay.runner import Runner


class CompiledRunner(Runner):
    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        super().__init__(program, fed, fetched)
        # Checking the result for NaNs can take a third as long as a compiled graph does.
        self.last = None
        # Compiled functions cannot be differentiated twice.
        if not any(node.kwargs.get("create_graph") for node in self.plan.nodes):
            self.running = self.plan.with_nodes(list(_fused(self.plan)))


class CompiledReplayer(Replayer):
    runner = CompiledRunner

    def __init__(self, program: Program) -> None:
        on_cpu = any(value.device is not None and value.device.type == "cpu" for value in program.producer)
        if on_cpu and not compat.has_compiler():
            raise Refusal(
                "`torch.compile` needs a C++ compiler, and none was found. Install one (g++, clang or MSVC), "
                "or name it in the CXX environment variable. The graph runs as it is without one."
            )
        super().__init__(program)


def _fused(plan: Plan) -> Iterator[Node]:
    last_use = {value: i for i, node in enumerate(plan.nodes) for value in node.inputs}
    last_use.update(dict.fromkeys(plan.fetched, len(plan.nodes)))
    # Inside a compiled function these would have no gradient of their own.
    singled_out = {value for node in plan.nodes if takes_gradient_of(node) for value in node.inputs}
    stretch: list[Node] = []
    ambient = Ambient()

    def close(end: int) -> Iterator[Node]:
        if stretch:
            # A draw that nothing uses must still be made.
            results = [v for n in stretch for v in n.outputs if last_use.get(v, -1) >= end or n.random]
            yield _Stretch(plan, stretch.copy(), results).node(ambient)
            stretch.clear()

    for position, (node, now) in enumerate(codegen.with_ambients(plan.nodes)):
        if node.kind is Kind.INPUT:
            yield node
        elif _can_compile(node, plan):
            if now != ambient:
                yield from close(position)
            ambient = now
            stretch.append(node)
            if not singled_out.isdisjoint(node.outputs):
                yield from close(position + 1)
        else:
            yield from close(position)
            yield node
    yield from close(len(plan.nodes))


def _can_compile(node: Node, plan: Plan) -> bool:
    if node.guard is not None:
        return node.guard.what in ("size", "layout")
    touches_gradients = (
        any(v.memory < 0 for v in (*node.inputs, *node.outputs)) or min(node.writes, default=1) <= 0
    )
    special = node.opaque or node.op.startswith("set_") or any(v in plan.fed or v.live for v in node.outputs)
    return node.kind in (Kind.OP, Kind.SIZE) and not special and not touches_gradients


class _Stretch:
    def __init__(self, plan: Plan, nodes: list[Node], results: list[Value]) -> None:
        made = {value for node in nodes for value in node.outputs}
        self.operands = list(dict.fromkeys(v for node in nodes for v in node.inputs if v not in made))
        self.plan, self.nodes, self.results = plan, nodes, results
        # The node that stands for the stretch sets grad mode and autocast for all of it.
        bare = [node.copy(ambient=Ambient()) for node in nodes]
        function = codegen.generate(bare, self.operands, results, tuned=False).function
        # Torch's own random ops, so that a seed gives what it gives eagerly.
        self.compiled = torch.compile(function, options={"fallback_random": True})

    def node(self, ambient: Ambient) -> Node:
        node = Node("compiled", self, tuple(self.operands), {}, tuple(self.results), self.nodes[0].site)
        node.ambient = ambient
        node.writes = tuple(memory for inner in self.nodes for memory in inner.writes)
        return node

    def __call__(self, *operands: Any) -> Any:
        try:
            return self.compiled(None, *operands)
        except Exception as error:
            failure = error
        plan = copy.copy(self.plan)
        plan.fed = tuple(self.operands)
        plan.execute(codegen.generate(self.nodes, self.operands, self.results), operands, None, trial=False)
        raise Refusal(
            f"`torch.compile` could not compile the ops from {self.nodes[0].site.quote()}\n"
            f"It said: {str(failure).strip().splitlines()[0]}\nThe graph runs as it is without `compile()`."
        ) from failure
