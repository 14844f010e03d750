"""Running a program through `torch.compile`.

Each unbroken block of ops becomes one compiled function; backward passes, updates and guards on
values run between them as usual. If a compiled block fails, it runs again op by op to name the node.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.node import Ambient, Kind, Node, Value, input_node
from nbkit.graph.passes import takes_gradient_of
from nbkit.graph.program import Program
from nbkit.observe.trace import Stopped
from nbkit.replay import codegen
from nbkit.replay.executable import Executable


class Compiled(Executable):
    # Checking the result for NaNs can take a third as long as a compiled graph does.
    checks_result = False

    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        super().__init__(program, fed, fetched)
        # Compiled functions cannot be differentiated twice.
        twice = any(node.kwargs.get("create_graph") for node in self.nodes)
        self._fused = self.nodes if twice else list(_fused(self))

    def nodes_to_run(self, trial: bool) -> Sequence[Node]:
        return self.nodes if trial else self._fused


def check_compiler(program: Program) -> None:
    on_cpu = any(value.device is not None and value.device.type == "cpu" for value in program.producer)
    if on_cpu and not compat.has_compiler():
        raise Refusal(
            "`torch.compile` needs a C++ compiler, and none was found. Install one (g++, clang or MSVC), "
            "or name it in the CXX environment variable. The graph runs as it is without one."
        )


def _fused(whole: Executable) -> Iterator[Node]:
    last_use = {value: i for i, node in enumerate(whole.nodes) for value in node.inputs}
    last_use.update(dict.fromkeys(whole.fetched, len(whole.nodes)))
    # Inside a compiled function these would have no gradient of their own.
    singled_out = {value for node in whole.nodes if takes_gradient_of(node) for value in node.inputs}
    block: list[Node] = []
    ambient = Ambient()

    def close(end: int) -> Iterator[Node]:
        if block:
            # A draw that nothing uses must still be made.
            results = [v for n in block for v in n.outputs if last_use.get(v, -1) >= end or n.random]
            yield _Fused(whole, block.copy(), results).node(ambient)
            block.clear()

    for position, (node, now) in enumerate(codegen.with_ambients(whole.nodes)):
        if node.kind is Kind.INPUT:
            yield node
        elif _can_compile(node, whole):
            if now != ambient:
                yield from close(position)
            ambient = now
            block.append(node)
            if not singled_out.isdisjoint(node.outputs):
                yield from close(position + 1)
        else:
            yield from close(position)
            yield node
    yield from close(len(whole.nodes))


def _can_compile(node: Node, whole: Executable) -> bool:
    if node.guard is not None:
        return node.guard.what in ("size", "layout")
    touches_gradients = (
        any(v.memory < 0 for v in (*node.inputs, *node.outputs)) or min(node.writes, default=1) <= 0
    )
    special = node.opaque or node.op.startswith("set_") or any(v in whole.fed or v.live for v in node.outputs)
    return node.kind in (Kind.OP, Kind.SIZE) and not special and not touches_gradients


class _Fused:
    def __init__(self, whole: Executable, nodes: list[Node], results: list[Value]) -> None:
        made = {value for node in nodes for value in node.outputs}
        self.operands = list(dict.fromkeys(v for node in nodes for v in node.inputs if v not in made))
        self.whole, self.nodes, self.results = whole, nodes, results
        # The node that stands for the block sets grad mode and autocast for all of it.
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
        sources = [input_node(value, Live("input", None)) for value in self.operands]
        part = self.whole.program.but(nodes=(*sources, *self.nodes), flags=(), startup=None)
        try:
            Executable(part, self.operands, self.results).run(operands)
        except Stopped as stop:
            raise Stopped(dataclasses.replace(stop.failure, program=self.whole.program)) from stop.__cause__
        raise Refusal(
            f"`torch.compile` could not compile the ops from {self.nodes[0].site.quote()}\n"
            f"It said: {str(failure).strip().splitlines()[0]}\nThe graph runs as it is without `compile()`."
        ) from failure
