"""Choosing the nodes that a picture shows. The listing has the others."""

from __future__ import annotations

import difflib
from collections.abc import Container

from nbkit.draw.options import Options
from nbkit.draw.runs import is_plumbing
from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, type_text
from nbkit.graph.ops import Family, is_a
from nbkit.graph.origin import ModuleInfo, Scope
from nbkit.graph.program import Program


def worth_drawing(program: Program, marked: Container[Node | None]) -> list[Node]:
    nodes = _without_fed_examples(program, _without_size_checks(program, marked))
    return nodes if program.step is None else _without_bookkeeping(program, nodes, marked)


def needless(program: Program, ops: list[Node], options: Options) -> list[Node]:
    """The plumbing that arrows may go straight through."""
    if not options.plumbing:
        # The last view in a layer gives the shape that the layer's box should have.
        layers = {node.scope for node in ops if not is_plumbing(node)} - _callers(ops)
        return [
            node for node in ops if is_plumbing(node) and not (node.scope in layers and _is_returned(node))
        ]
    # What a framework does to the loss, and a library's model to a tensor, although it changes nothing.
    callers = _callers(ops) if options.depth is None else set()
    return [
        node
        for node in ops
        if (node.scope in callers if node.scope else program.step is not None) and node.stack[-1].library
        if is_plumbing(node) and _keeps_its_type(node)
    ]


def _callers(ops: list[Node]) -> set[Scope]:
    """The module calls that call other modules."""
    scopes = {node.scope for node in ops if node.scope}
    return {outer.parent for scope in scopes for outer in scope.outward() if outer.parent}


def _is_returned(node: Node) -> bool:
    return node.scope is not None and node.scope.result is node.outputs[0].tracked


def _keeps_its_type(node: Node) -> bool:
    """A square matrix keeps its shape when it is transposed, too."""
    return not is_a(node, Family.MOVE) and type_text(node.outputs[0]) == type_text(node.inputs[0])


def _is_frameworks(node: Node) -> bool:
    """Whether a library ran it outside any module."""
    return node.scope is None and bool(node.stack) and node.stack[-1].library


def _without_bookkeeping(program: Program, nodes: list[Node], marked: Container[Node | None]) -> list[Node]:
    """A framework's running totals and checks are part of a step, and have no bearing on the weights."""
    trained = {value.memory for value in program.producer if value.is_weight and value.requires_grad}
    trained |= {-memory for memory in trained}
    roots = {
        node
        for node in nodes
        if node in marked
        or node.error
        or not trained.isdisjoint(node.writes)
        or (node.kind is not Kind.INPUT and not _is_frameworks(node))
        or node.kind in (Kind.BACKWARD, Kind.UPDATE, Kind.LOST)
    }
    return dependencies(nodes, program.targets, roots)


def _without_size_checks(program: Program, marked: Container[Node | None]) -> list[Node]:
    """Reads of sizes are many and dull. A branch on a value is drawn."""
    return [
        node
        for node in program.shown
        if node in marked
        or node.error
        or not (node.kind is Kind.SIZE or (node.guard is not None and node.guard.what != "value"))
    ]


def _without_fed_examples(program: Program, nodes: list[Node]) -> list[Node]:
    """In `feed("x", torch.randn(3))` the `randn` leads nowhere: the input stands for what it made."""

    def line(node: Node) -> tuple[object, str, int]:
        return node.site.run, node.source.file, node.source.line

    lines = {line(node) for node in nodes if node.kind is Kind.INPUT and node.result.declared}
    used = set(program.targets)
    kept = []
    for node in reversed(nodes):
        is_idle = node.kind is Kind.OP and not (node.name or node.writes or node.error)
        if not (is_idle and line(node) in lines and used.isdisjoint(node.outputs)):
            kept.append(node)
            used.update(node.inputs)
    return kept[::-1]


def calls_of(path: str, ops: list[Node], only_last: bool) -> tuple[list[Node], set[ModuleInfo]]:
    """The ops inside a module, and the modules around it. Its path may leave out its first variable."""
    scopes: dict[Scope | None, list[Scope]] = {n.scope: list(n.scope.outward()) for n in ops if n.scope}
    called = list(dict.fromkeys(scope.module for chain in scopes.values() for scope in reversed(chain)))
    for spell in (str, lambda full: full.partition(".")[2]):
        # By prefix, because a ModuleList holds modules and is never called itself.
        if named := {module for module in called if f"{spell(module.path)}.".startswith(f"{path}.")}:
            chains = {scope: [s.module for s in chain] for scope, chain in scopes.items()}
            inside = {scope: chain for scope, chain in chains.items() if not named.isdisjoint(chain)}
            outer = {
                m
                for chain in inside.values()
                for m in chain[max(map(chain.index, named.intersection(chain))) + 1 :]
            }
            nodes = [node for node in ops if node.scope in inside]
            if only_last:
                call = next(scope for scope in scopes[nodes[-1].scope][::-1] if scope.module in named)
                nodes = [node for node in nodes if call in scopes[node.scope]]
            return nodes, outer
    known = [module.path for module in called]
    some = list(dict.fromkeys(difflib.get_close_matches(path, known) + known))[:8]
    listed = f"It has {', '.join(f'`{name}`' for name in some)}." if some else "It calls no module."
    raise Refusal(f"There is no module `{path}` in this graph. {listed}")
