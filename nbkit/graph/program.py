"""A program: nodes in the order they run, and the names of their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from nbkit.graph.addresses import Address, Addresses, Located, Unknown, some
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value, input_node, lost_node
from nbkit.graph.origin import ModuleInfo, Scope
from nbkit.graph.step import LoopStep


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
    def addresses(self) -> Addresses:
        # Data that was drawn before the weights is in the startup too, but only to move the random stream.
        made = {value for node in self.startup.shown for value in node.outputs} if self.startup else set()
        initial = (
            [name for name, value in self.startup.names.items() if value in made] if self.startup else []
        )
        pruned = bool(self.targets and self.state) and all(n.kind is not Kind.BACKWARD for n in self.nodes)
        return Addresses(self.nodes, self.silent, self.names, initial, pruned)

    def own(self, value: Value) -> Value:
        """This program's copy of a value that another program, or the recording, has under another name."""
        return self.addresses.index.by_identity.get(value.tracked, value)

    def renamed(self, names: Mapping[Value, str]) -> Program:
        """This program with other names on some values. Programs that share those are not touched."""
        values = {value: value.copy(name=name) for value, name in names.items()}

        def change(value: Value) -> Value:
            return values.get(value, value)

        @cache
        def convert(node: Node) -> Node:
            return (
                node if values.keys().isdisjoint((*node.inputs, *node.outputs)) else node.with_values(change)
            )

        return self._converted(convert, change, lambda scope: scope) if names else self

    def with_modules(self, change: Callable[[ModuleInfo], ModuleInfo]) -> Program:
        """The same for modules."""

        @cache
        def moved(scope: Scope) -> Scope:
            module, parent = change(scope.module), scope.parent and moved(scope.parent)
            if module is scope.module and parent is scope.parent:
                return scope
            copies.append(dataclasses.replace(scope, module=module, parent=parent))
            return copies[-1]

        @cache
        def convert(node: Node) -> Node:
            return (
                node.copy(scope=moved(node.scope))
                if node.scope and moved(node.scope) is not node.scope
                else node
            )

        copies: list[Scope] = []
        program = self._converted(convert, lambda value: value, moved)
        for scope in copies:
            scope.passing = tuple(map(moved, scope.passing))
        return program

    def _converted(
        self, node: Callable[[Node], Node], value: Callable[[Value], Value], scope: Callable[[Scope], Scope]
    ) -> Program:
        return self.but(
            nodes=tuple(map(node, self.nodes)),
            names={name: value(named) for name, named in self.names.items()},
            silent=frozenset(map(node, self.silent)),
            targets=tuple(map(value, self.targets)),
            flags=tuple(map(scope, self.flags)),
            startup=self.startup and self.startup._converted(node, value, scope),
        )

    def is_state(self, value: Value) -> bool:
        """Whether this is a parameter, a buffer or a trained leaf itself, rather than a view of one."""
        return value.live is not None and value.memory in self.state

    def names_apart(self, memories: Container[int]) -> set[str]:
        """The variables that never held a tensor in one of these memories."""
        named = [(value.name, value) for value in self.producer if value.name] + [*self.names.items()]
        return {name for name, _ in named} - {name for name, value in named if value.memory in memories}

    def results(self) -> dict[str, Value]:
        """The named values that this program computes."""
        return {
            name: value
            for name, value in self.names.items()
            if value in self.targets
            or (self.producer[value].kind not in (Kind.INPUT, Kind.LOST) and not self.is_state(value))
        }

    def resolve(self, address: Address) -> Value:
        """The value that an address stands for, or whose gradient it stands for."""
        return self.locate(address).value

    find = resolve

    def locate(self, address: Address) -> Located:
        """That value, with the moment at which it is meant. `graph.reach` makes it something to fetch."""
        return self.addresses.locate(address)

    def address(self, of: Value | Node) -> str | None:
        """What to type for a value or a node's first result, in this program."""
        values = of.outputs if isinstance(of, Node) else (of,)
        return self.addresses.of(values[0]) if values else None

    def locate_fed(self, address: Address) -> list[Located]:
        """What feeding an address replaces: the input of that name or, failing that, the value."""
        nodes = [node for node in self.nodes if node.kind is Kind.INPUT and node.result.name == address]
        if nodes and self.is_state(nodes[0].result):
            nodes = [node for node in nodes if node.live is nodes[0].live]
        # A placeholder is its name, however often the cell that declares it ran.
        elif len(nodes) > 1 and not all(node.op == "placeholder" for node in nodes):
            labels = some(f"`{self.addresses.labels.get(node.result, address)}`" for node in nodes)
            raise Refusal(
                f"The name `{address}` is ambiguous: {len(nodes)} inputs have it, used at "
                f"{some(str(node.source) for node in nodes)}.\n"
                f"Feed one of {labels}, or prune the graph to one result."
            )
        if nodes:
            return [Located(node.result) for node in nodes]
        try:
            located = self.addresses.locate(address, gradients=False)
        except Unknown:
            self.locate(address)
            raise Refusal(f"`{address}` is a gradient, which can be fetched but not fed.") from None
        if located.value in self.merged:
            raise Refusal(
                f"`{address}` was merged with an equal value. Feed it to the graph from before `simplify`."
            )
        return [located]

    def lint(self) -> None:
        """Check the invariants that every pass must keep."""
        made: set[Value] = set()
        for node in self.nodes:
            assert made.issuperset(node.inputs), f"{node} uses a value before it is made"
            assert made.isdisjoint(node.outputs), f"{node} makes a value again"
            made.update(node.outputs)
        assert made.issuperset(self.names.values()), "a name has no value"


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
