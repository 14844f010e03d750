"""A program, arranged for drawing: its ops in groups, its inputs, and the links between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from nbkit import compat
from nbkit.draw.choosing import calls_of, needless, worth_drawing
from nbkit.draw.groups import Group, nest, step_loops
from nbkit.draw.options import Options
from nbkit.draw.rolling import is_optimizer_step
from nbkit.draw.tidying import tidy
from nbkit.graph.depend import edges
from nbkit.graph.live import Tracked
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.origin import ModuleInfo
from nbkit.graph.program import Program
from nbkit.graph.step import carry, resume
from nbkit.observe.costs import Cost
from nbkit.observe.trace import Trace

# With more trained leaves than this, those that a function uses are drawn as part of it.
_MOST_LEAVES = 6
_LAST = 2000


@dataclass(frozen=True)
class Notes:
    """What a picture says about nodes, beyond what the program and its trace hold."""

    # Likely mistakes.
    marks: Mapping[Node, str] = field(default_factory=dict)
    # Where the last replay failed, which leaves the node itself as it was.
    failed: Node | None = None
    # The nodes that no longer stand for the notebook's code, each with why and what to do; "" if it only follows.
    outdated: Mapping[Node, str] = field(default_factory=dict)
    costs: Mapping[Node, Cost] = field(default_factory=dict)
    # The program in which addresses should work, if that is a larger one.
    whole: Program | None = None
    # The module was asked for by its address, which means one call: the last in the program.
    one_call: bool = False
    # The memories that anything recorded has written, which may be more than the program writes.
    written: Container[int] = ()


class Link(NamedTuple):
    source: Node
    target: Node
    # None where a gradient is handed on, which is no operand.
    value: Value | None


class Outline:
    """Made once for a program, in linear time. Any number of views can then fold it."""

    def __init__(self, program: Program, trace: Trace, notes: Notes, options: Options) -> None:
        self.program, self.trace, self.notes, self.options = program, trace, notes, options
        # In a trial: what each leaf's `.grad` held before the backward pass that added to it.
        self.held: Mapping[Value, torch.Tensor | None] = {}
        # In a trial: the values that were replaced.
        self.fed: set[Tracked] = set()
        shown = worth_drawing(program, {*notes.marks, notes.failed})
        self.ops = [node for node in shown if not is_source(node) and node.func is not carry]
        outer: set[ModuleInfo] = set()
        if options.module is not None:
            self.ops, outer = calls_of(options.module, self.ops, notes.one_call)
        # The ops that arrows go straight through.
        self.bypassed = self._plumbing()
        self.ops = [node for node in self.ops if node not in self.bypassed]
        self.position = {node: position for position, node in enumerate(self.ops)}
        self.written = {memory for node in program.nodes for memory in node.writes}
        self.root = nest(self.ops, step_loops(self.ops) if program.step else ())
        tidy(self.root, self.ops, lambda group: group.scope is not None and group.scope.module in outer)
        # Every group, parents first, and the innermost group of each op and source.
        self.groups = [self.root]
        self.home: dict[Node, Group] = {}
        for group in self.groups:
            for child in group.children:
                if isinstance(child, int):
                    self.home[self.ops[child]] = group
                else:
                    child.parent = group
                    self.groups.append(child)
        for group in self.groups:
            group.chore = self._chore(group) if group.is_rolled_loop else ""
        # Constructors do not feed one another, so to the right they stand in a column and not in a long row.
        self.constructs = any(group.path and group.scope is None for group in self.groups)
        self.direction = options.direction or ("right" if self.constructs else None)
        # Parameters and buffers that are drawn as part of the ops that use them.
        self.tucked = set() if options.parameters else self._module_state()
        # For a value that goes through plumbing: what it becomes on the way.
        self.becomes: dict[Value, list[Value]] = defaultdict(list)
        self.links = self._links(shown)
        self._place_sources(shown)

    def with_options(self, options: Options) -> Outline:
        return Outline(self.program, self.trace, self.notes, options)

    @property
    def replayed(self) -> bool:
        """Whether it shows a trial, in place of the recording."""
        return bool(self.trace.ran)

    def seen(self, node: Node) -> Node:
        return self.trace.as_run(node) if self.replayed else node

    def error(self, node: Node) -> str | None:
        return self.trace.error(node) or (
            "in the last replay" if node is self.notes.failed and not self.replayed else None
        )

    def is_read_now(self, value: Value) -> bool:
        """State is shown as it is now, which after an update is not what the ops beside it were given."""
        if self.replayed or (tensor := self.trace.tensor(value)) is None:
            return False
        if value.live is None:
            return value.tracked in self._overwritten and tensor is value.tracked.ref()
        return bool(value.memory in self.written or compat.version(tensor))

    @cached_property
    def _overwritten(self) -> set[Tracked]:
        """The results that a later op wrote to. If it did so through a view, the recorder has no copy."""
        used = {value.memory for value in self.program.producer}
        written = {memory for memory in used - self.written if memory in self.notes.written}
        found: set[Tracked] = set()
        for node in reversed(self.program.nodes):
            found.update(value.tracked for value in node.outputs if value.memory in written)
            written.update(node.writes)
        return found

    def result_of(self, nodes: Sequence[Node]) -> Node:
        """Of a box's nodes, the one whose result is used first after them; or else the last with a result."""
        # In a long loop, it is among the last.
        results = [node for node in reversed(nodes[-_LAST:]) if node.outputs] or [nodes[-1]]
        end, never = self.position.get(nodes[-1], -1), len(self.ops)
        return min(results, key=lambda node: next((at for at in self._uses[node] if at > end), never))

    @cached_property
    def _uses(self) -> defaultdict[Node, list[int]]:
        uses = defaultdict(list)
        for source, target, value in self.links:
            if value is not None:
                uses[source].append(self.position[target])
        return uses

    @cached_property
    def sources(self) -> dict[Node, list[tuple[Node, Value]]]:
        return edges(self.program.nodes)

    def address(self, value: Value) -> str:
        whole = self.notes.whole or self.program
        program = whole if whole.own(value) in whole.producer else self.program
        address, node = program.addresses.of(value), program.producer.get(program.own(value))
        # `attn.softmax` says more than `attn.weights#3`.
        return program.addresses.of(value, node.op) if node and "#" in address else address

    @cached_property
    def carried(self) -> list[tuple[Node, Node]]:
        """In a step: each op whose result is handed on, with the node at which the next run finds it."""
        starts = {node.inputs[0].memory: node for node in self.program.nodes if node.func is resume}
        return [
            (self.program.producer[value], starts[state.memory])
            for node in self.program.nodes
            if node.func is carry
            for state, value in zip(*node.args)
            if state.memory in starts
        ]

    @cached_property
    def has_two_optimizers(self) -> bool:
        return len({node.writes for node in self.ops if is_optimizer_step(node)}) > 1

    def _chore(self, loop: Group) -> str:
        """The line of a loop that only clears, updates or hooks one tensor after another."""
        line = ""
        for node in self.ops[loop.start : loop.stop]:
            is_forward = node.ambient.grad and any(value.requires_grad for value in node.outputs)
            if node.scope or node.kind in (Kind.BACKWARD, Kind.UPDATE) or (is_forward and not node.writes):
                return ""
            if any(memory == HOOKS or abs(memory) in self.program.state for memory in node.writes):
                line = line or node.source.text.partition("#")[0].strip()
        return line

    def _plumbing(self) -> set[Node]:
        """A result stays, and so does an op about which there is something to say."""
        passed_on = {value for node in self.ops for value in node.inputs}.difference(self.program.targets)
        noted = {*self.notes.marks, *(node for node, reason in self.notes.outdated.items() if reason)}
        return {
            node
            for node in needless(self.program, self.ops, self.options)
            if node.outputs[0] in passed_on
            if not (node in noted or self.error(node) or self.trace.trouble(node).born)
        }

    def _module_state(self) -> set[Value]:
        marked = {node.result for node in self.notes.marks if node.kind is Kind.INPUT}
        state, leaves = set(), set()
        for node in (*self.ops, *self.bypassed):
            for value in node.inputs:
                if (
                    value.live is not None
                    and node.scope is not None
                    and value.live.role in ("parameter", "buffer")
                ):
                    state.add(value)
                elif value.is_weight and node.ambient.grad and node.outputs and len(node.stack) > 1:
                    leaves.add(value)
        return state.union(leaves if len(leaves) > _MOST_LEAVES else ()).difference(
            marked, self.program.targets
        )

    def _links(self, shown: list[Node]) -> list[Link]:
        links = []
        last_write: dict[int, Node] = {}
        origins: dict[Node, list[tuple[Node, Value]]] = {}
        chores = {node for group in self.groups if group.chore for node in self.ops[group.start : group.stop]}
        for node, direct in edges(shown).items():
            sources = [
                origin for source, value in direct for origin in origins.get(source, [(source, value)])
            ]
            if node in self.bypassed:
                origins[node] = sources[:1]
                for _, value in origins[node]:
                    self.becomes[value] += node.outputs
            if node not in self.position:
                continue
            writers = [last_write[memory] for memory in _gradients_read(node) if memory in last_write]
            # A step or `w.grad` follows from the backward pass; arrows from the weights would only clutter.
            if node.kind is Kind.UPDATE or node in chores or averages_gradients(node):
                sources = [
                    (source, value)
                    for source, value in sources
                    if source in chores or not (value.is_weight or value.memory < 0 or HOOKS in node.writes)
                ]
            if not (writers and node.op == "grad"):
                links += [Link(source, node, value) for source, value in sources if value not in self.tucked]
            links += [Link(writer, node, None) for writer in dict.fromkeys(writers)]
            last_write.update(dict.fromkeys(node.writes, node))
        return links

    def _place_sources(self, shown: list[Node]) -> None:
        """An input goes outside the modules that use it, but stays in a pass that alone uses it."""
        first_use = {source: target for source, target, _ in reversed(self.links)}
        # By value, since after a write the arrows come from the writer.
        last_use = {value: self.position[target] for _, target, value in self.links}
        for node in shown:
            if node in self.position:
                continue
            if node in first_use:
                first = self.position[first_use[node]]
                last = max([first, *(last_use.get(value, first) for value in node.outputs)])
                around = [group for group in self.home[first_use[node]].outward() if last in group]
                if not is_source(node):
                    # It comes from outside the module that was asked for.
                    around = [group for group in around if group.kind in ("pass", "root")]
                elif node.func is resume:
                    around = [group for group in around if group.kind in ("module", "root")]
                elif node.name is not None and node.op not in ("parameter", "buffer"):
                    around = [group for group in around if group.kind in ("pass", "part", "root")]
                home = next(
                    group for group in around if group.kind not in ("roll", "run") and not _is_one_op(group)
                )
            elif (
                self.options.module is None
                and node not in self.bypassed
                and (not self.ops or self._stands_alone(node))
            ):
                home = self.root
            else:
                continue
            self.home[node] = home
            home.sources.append(node)

    def _stands_alone(self, source: Node) -> bool:
        """Whether to draw an input or a piece of state that no op uses."""
        asked_for = (
            self.options.parameters or source in self.notes.marks or source.result in self.program.targets
        )
        is_own = source.op not in ("parameter", "buffer") and source.result not in self.tucked
        return asked_for or (source.name is not None and is_own)


def _gradients_read(node: Node) -> list[int]:
    """The gradients that `w.grad` or an optimizer reads, or a backward pass adds to: none is an operand."""
    if node.op == "grad" and node.kind is Kind.OP:
        return [value.memory for value in node.outputs]
    if (node.kind in (Kind.UPDATE, Kind.BACKWARD) and not node.resets) or averages_gradients(node):
        return [-abs(memory) for memory in node.writes]
    return []


def _is_one_op(group: Group) -> bool:
    return group.kind == "module" and group.stop - group.start == 1


def averages_gradients(node: Node) -> bool:
    """Its operands are the weights, but what it sends and writes are their gradients."""
    return node.sends and any(-value.memory in node.writes and value.is_weight for value in node.inputs)


def is_source(node: Node) -> bool:
    return (
        node.kind is Kind.INPUT or node.func is resume or (node.kind is Kind.LOST and node.result is not None)
    )
