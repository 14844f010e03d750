"""A program: nodes in the order they run, and the names of their values."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value, input_node, lost_node
from nbkit.graph.origin import Scope
from nbkit.graph.step import LoopStep

_LISTED = 12


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """The plain data behind a `Graph`. Every value that a node uses is made by an earlier node."""

    nodes: tuple[Node, ...]
    # The variables of the notebook or script. A function's own variables are only on `Value.name`.
    names: Mapping[str, Value] = field(default_factory=dict)
    # The memories of parameters, buffers and trained leaves.
    state: frozenset[int] = frozenset()
    # The startup of the whole recording; None if this is a startup.
    startup: Program | None = None
    # Nodes that run only to keep the random stream in step.
    silent: frozenset[Node] = frozenset()
    # What it was pruned to.
    targets: tuple[Value, ...] = ()
    # The `training` flags that must hold, each with a call that had it; see `graph.training`.
    flags: tuple[Scope, ...] = ()
    # If set, the reason why it cannot run.
    incomplete: str | None = None
    # For a traced call: its arguments and its result, with a value for each tensor.
    signature: tuple[Any, Any] | None = None
    # Values that stand for several since `merge_repeats`, so that feeding one would feed them all.
    merged: frozenset[Value] = frozenset()
    # Set if this is one step of a training loop.
    step: LoopStep | None = None

    def but(self, **changes: Any) -> Program:
        return dataclasses.replace(self, **changes)

    def keeping(self, nodes: Iterable[Node], **changes: Any) -> Program:
        """This program with other nodes, and with the names that still have a value."""
        kept = with_inputs(nodes, self.producer)
        made = {value for node in kept for value in node.outputs}
        names = {name: value for name, value in self.names.items() if value in made}
        called = {s for scope in {node.scope for node in kept} if scope for s in scope.outward()}
        flags = tuple(scope for scope in self.flags if scope in called)
        return self.but(nodes=kept, **{"names": names, "flags": flags, **changes})

    @cached_property
    def producer(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def shown(self) -> tuple[Node, ...]:
        """The nodes that belong in a listing or a picture."""
        return tuple(node for node in self.nodes if not node.quiet and node not in self.silent)

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes of the inputs and placeholders; state is not among them."""
        given = (node for node in self.shown if node.kind is Kind.INPUT and node.op != "constant")
        return tuple(node for node in given if node.result.memory not in self.state)

    @cached_property
    def _by_identity(self) -> dict[Tracked, Value]:
        return {value.tracked: value for value in self.producer}

    def own(self, value: Value) -> Value:
        """This program's copy of a value that another program, or the recording, has under another name."""
        return self._by_identity.get(value.tracked, value)

    def renamed(self, names: Mapping[Value, str]) -> Program:
        """This program with other names on some values. Programs that share those are not touched."""
        values = {value: value.copy(name=name) for value, name in names.items()}
        copies: dict[Node, Node] = {}

        def change(value: Value) -> Value:
            return values.get(value, value)

        def convert(program: Program) -> Program:
            for node in program.nodes:
                if node not in copies and not values.keys().isdisjoint((*node.inputs, *node.outputs)):
                    copies[node] = node.with_values(change)
            return program.but(
                nodes=tuple(copies.get(node, node) for node in program.nodes),
                names={name: change(value) for name, value in program.names.items()},
                silent=frozenset(copies.get(node, node) for node in program.silent),
                targets=tuple(map(change, program.targets)),
                startup=program.startup and convert(program.startup),
            )

        return convert(self) if names else self

    def is_state(self, value: Value) -> bool:
        """Whether this is a parameter, a buffer or a trained leaf itself, rather than a view of one."""
        return value.live is not None and value.memory in self.state

    def results(self) -> dict[str, Value]:
        """The named values that this program computes."""
        return {
            name: value
            for name, value in self.names.items()
            if value in self.targets
            or (self.producer[value].kind not in (Kind.INPUT, Kind.LOST) and not self.is_state(value))
        }

    def find(self, name: str) -> Value:
        """The latest value of a variable. A module's own variable can be qualified: `model.block.h`."""
        if name in self.names:
            return self.names[name]
        latest: dict[tuple[str | None, str], Value] = {}
        for node in self.shown:
            for value in node.outputs:
                if value.name and name in (value.name, f"{node.module}.{value.name}"):
                    latest[node.module, node.source.function] = value
        if len(latest) == 1:
            return latest.popitem()[1]
        if latest:
            places = [
                f"`{module}.{value.name}`" if module else f"`{name}` at {value.site.source}"
                for (module, _), value in latest.items()
            ]
            raise Refusal(f"The name `{name}` is ambiguous. It could be {_some(places)}.")
        raise Refusal(self._unknown(name))

    def find_fed(self, name: str) -> tuple[Value, ...]:
        """What feeding a name replaces: the input of that name or, failing that, the named value."""
        nodes = [node for node in self.nodes if node.kind is Kind.INPUT and node.result.name == name]
        if nodes and self.is_state(nodes[0].result):
            return tuple(node.result for node in nodes if node.live is nodes[0].live)
        # A placeholder is its name, however often the cell that declares it ran.
        if len(nodes) > 1 and not all(node.op == "placeholder" for node in nodes):
            places = list(dict.fromkeys(str(node.source) for node in nodes))
            raise Refusal(
                f"The name `{name}` is ambiguous: {len(nodes)} inputs have it, used at {_some(places)}.\n"
                "Prune the graph to one result, or name the input that you mean with `nbkit.feed`."
            )
        if not nodes and self.find(name) in self.merged:
            raise Refusal(
                f"`{name}` was merged with an equal value. Feed it to the graph from before `simplify`."
            )
        return tuple(node.result for node in nodes) or (self.find(name),)

    def with_gradients(self, names: Iterable[str]) -> Program:
        """Let names such as `w.grad` be found, by reading those gradients at the end."""
        program = self
        for name in names:
            if name.endswith(".grad") and name not in program.names:
                of = program.find(name.removesuffix(".grad"))
                value = Value(of.shape, of.dtype, of.device, False, of.site)
                value.name, value.memory = name, -of.memory
                node = Node("grad", torch.Tensor.grad.__get__, (of,), {}, value, of.site)  # type: ignore
                program = program.but(nodes=(*program.nodes, node), names={**program.names, name: value})
        return program

    def lint(self) -> None:
        """Check the invariants that every pass must keep."""
        made: set[Value] = set()
        for node in self.nodes:
            assert made.issuperset(node.inputs), f"{node} uses a value before it is made"
            assert made.isdisjoint(node.outputs), f"{node} makes a value again"
            made.update(node.outputs)
        assert made.issuperset(self.names.values()), "a name has no value"

    def _unknown(self, name: str) -> str:
        inputs = [node.name for node in self.inputs if node.name]
        known = list(dict.fromkeys([*inputs, *self.results(), *self.names]))
        if self.startup and name in self.startup.names:
            return f"`{name}` only initialises state, so it is in `graph.startup` and not in this graph."
        if not known:
            return f"There is no value named `{name}`, and nothing named has been recorded."
        close = difflib.get_close_matches(name, known)
        listed = _some([f"`{other}`" for other in dict.fromkeys(close + known)])
        return f"There is no value named `{name}` in this graph. It has {listed}."


def with_inputs(nodes: Iterable[Node], known: Mapping[Value, Node] | None = None) -> tuple[Node, ...]:
    """Put an input node before the first use of each value that none of `nodes` makes."""
    made: set[Value] = set()
    complete = []
    for node in nodes:
        for value in node.inputs:
            if value not in made:
                made.add(value)
                complete.append(source_of(value, known.get(value) if known else None))
        made.update(node.outputs)
        complete.append(node)
    return tuple(complete)


def source_of(value: Value, known: Node | None = None) -> Node:
    """The node that stands for a value made elsewhere."""
    if known is not None and known.kind in (Kind.INPUT, Kind.LOST):
        return known
    if value.live is not None:
        return input_node(value, value.live)
    loop = value.site.loop()
    return lost_node(
        value,
        value.site,
        f"the node that made {f'`{value.name}`' if value.name else 'this value'} has been forgotten"
        f"{f', with the oldest passes of the loop at {loop}' if loop else ''}. "
        "Feed it, or raise `nbkit.workspace().limit` and record again",
    )


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
