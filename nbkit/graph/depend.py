"""What depends on what: through arguments, and through writes to shared memory."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence

from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.trails import Needs


def dependencies(
    nodes: Sequence[Node],
    values: Iterable[Value] = (),
    roots: Container[Node] = (),
    state: Collection[int] = (),
    given: Container[Value] = (),
    guards: Needs | None = None,
) -> list[Node]:
    """The `roots`, and the nodes that they and the final contents of `values` depend on, in order.

    Memories in `state` are read as they are now, so nothing depends on a write to them.
    Values that are `given` need no node. With `guards`, the guards that the nodes need come too.
    This is one walk backwards, with no recursion.
    """
    needed: set[Value] = set()
    wanted: set[int] = set()  # memories whose contents something later reads

    def need(value: Value, contents: bool) -> None:
        if value.live is None or value.memory not in state:
            needed.add(value)
        if contents and value.memory not in state:
            wanted.add(value.memory)

    for value in values:
        need(value, contents=True)
    kept = []
    for node in reversed(nodes):
        outputs = node.outputs
        makes = any(value in needed and value not in given for value in outputs)
        if guards is not None and guards.wants(node):
            makes = True
        if given and not makes and (replaced := [value for value in outputs if value in given]):
            # Whatever was written before this moment went into the value that is now replaced.
            wanted.difference_update(v.memory for v in replaced if v.memory in node.writes)
            continue
        if not (makes or node in roots or (node.writes and not wanted.isdisjoint(node.writes))):
            if node.kind is Kind.BACKWARD:
                wanted.discard(HOOKS)
            continue
        kept.append(node)
        if guards is not None:
            guards.keep(node)
        for value in node.inputs:
            # A view of a gradient does not read it: `w.grad.data.zero_()` needs no earlier backward.
            need(value, contents=not (node.op == "grad" or (value.memory < 0 and is_view(node))))
        if node.kind is Kind.BACKWARD and HOOKS not in state:
            wanted.add(HOOKS)
        if node.resets:
            wanted.difference_update(node.writes)
    return kept[::-1]


def descendants(nodes: Iterable[Node], sources: Iterable[Value]) -> dict[Value, Value]:
    """Each value that is computed from one of `sources`, with that source."""
    origin = {value: value for value in sources}
    found: dict[Value, Value] = {}
    for node in nodes:
        if source := next((origin[value] for value in node.inputs if value in origin), None):
            made = dict.fromkeys(node.outputs, source)
            origin.update(made)
            found.update(made)
    return found


def is_view(node: Node) -> bool:
    outputs, inputs = node.outputs, node.inputs
    return bool(outputs and inputs and not node.writes) and abs(outputs[0].memory) == abs(inputs[0].memory)


def edges(nodes: Iterable[Node]) -> dict[Node, list[tuple[Node, Value]]]:
    """For each node and each of its operands, the node that made or last changed that operand."""
    made: dict[Value, tuple[int, Node]] = {}
    written: dict[int, tuple[int, Node]] = {}
    found = {}
    for position, node in enumerate(nodes):
        sources = []
        for value in node.inputs:
            if value in made:
                latest = max(made[value], written.get(value.memory, (-1, node)), key=lambda pair: pair[0])
                sources.append((latest[1], value))
        found[node] = sources
        made.update(dict.fromkeys(node.outputs, (position, node)))
        written.update(dict.fromkeys(node.writes, (position, node)))
    return found
