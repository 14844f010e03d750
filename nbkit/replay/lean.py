"""A plain replay leaves out the ops that only served a log, if a guard would have to hold for them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nbkit.graph.depend import dependencies
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.graph.trails import Needs, guards_for, sets_number
from nbkit.replay.executable import Executable


class Lean(Executable):
    """In `print(hits / len(y))` the size reaches an op. Nobody gets that op's result, so any size will do."""

    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        super().__init__(_without_logging(program, {*fed, *fetched}), fed, fetched)
        # Reports number the nodes as the whole graph does.
        self.program = program


def _without_logging(program: Program, wanted: Collection[Value]) -> Program:
    nodes, reach = program.nodes, Needs(program.nodes).reach
    # What a library's layer reads of sizes and types is for its own ops.
    if program.step is not None or not reach.sites or all(n.quiet and n.scope for n in nodes if n.guard):
        return program
    names = [name for name, value in program.names.items() if value in wanted]
    outer = program.state.union(node.result.memory for node in nodes if node.kind is Kind.INPUT)
    outer |= {value.memory for value in wanted}
    roots = {node for node in nodes if _has_effects(node, outer) and not sets_number(node)}
    guards: set[Node] = set()
    while True:
        needed = set(dependencies(nodes, wanted, roots | guards, guards=Needs(nodes)))
        used = outer.union(value.memory for node in needed for value in node.inputs)
        found = guards_for(nodes, needed, names, but=program.names_apart(used))
        if found <= needed:
            break
        guards |= found
    if all(node in needed for node in nodes if node.guard):
        return program
    # Other ops that nothing uses still run, since they may fail as they would in the cell.
    gone: set[Value] = set()
    unwritten: set[int] = set()
    kept = []
    for node in nodes:
        chosen = node.guard is not None or sets_number(node) or node.site in reach.sites
        whole = not any(value in gone or value.memory in unwritten for value in node.inputs)
        if node in needed or node.kind is Kind.INPUT or (whole and not chosen):
            kept.append(node)
        else:
            gone.update(node.outputs)
            unwritten.update(node.writes)
    return program.but(nodes=tuple(kept))


def _has_effects(node: Node, outer: Collection[int]) -> bool:
    """Whether it changes anything that outlasts the replay, as the memories in `outer` do."""
    if node.kind in (Kind.INPUT, Kind.GUARD, Kind.SIZE) or node.guard is not None:
        return False
    writes = any(memory <= HOOKS or memory in outer for memory in node.writes)
    return node.kind is not Kind.OP or writes or node.random or node.opaque or node.sends
