"""A plain replay leaves out the ops that only served a log, if a guard would have to hold for them."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.graph.depend import dependencies
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.graph.trails import Needs, guards_for, sets_number
from nbkit.replay.executable import Executable


class Lean(Executable):
    """In `print(hits / len(y))` the size reaches an op. Nobody gets that op's result, so any size will do."""

    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        super().__init__(_without_logging(program, [*fed, *fetched]), fed, fetched)
        # Reports number the nodes as the whole graph does.
        self.program = program


def _without_logging(program: Program, wanted: Sequence[Value]) -> Program:
    nodes, reach = program.nodes, Needs(program.nodes).reach
    if not reach.sites or program.step is not None:
        return program
    values = [*wanted, *program.names.values()]
    roots = {node for node in nodes if _has_effects(node) and not sets_number(node)}
    guards: set[Node] = set()
    while True:
        needed = set(dependencies(nodes, values, roots | guards))
        found = guards_for(nodes, needed, program.names)
        if found <= guards:
            break
        guards |= found
    if all(node in guards for node in nodes if node.guard):
        return program
    # Other ops that nothing uses still run, since they may fail as they would in the cell.
    gone: set[Value] = set()
    kept = []
    for node in nodes:
        chosen = node.guard is not None or sets_number(node) or node.site in reach.sites
        if node in needed or node.kind is Kind.INPUT or (not chosen and gone.isdisjoint(node.inputs)):
            kept.append(node)
        else:
            gone.update(node.outputs)
    return program.but(nodes=tuple(kept))


def _has_effects(node: Node) -> bool:
    if node.kind in (Kind.INPUT, Kind.GUARD, Kind.SIZE) or node.guard is not None:
        return False
    return node.kind is not Kind.OP or bool(node.writes or node.random or node.opaque or node.sends)
