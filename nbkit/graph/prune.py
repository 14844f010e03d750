"""Cutting a program down: to some targets, or to what is left to do once values are fed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nbkit.graph.depend import dependencies
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import SIZED_BY_DATA
from nbkit.graph.program import Program, source_of

# Marks in `Guard.at_stake`: a branch could return early, or could call something.
ANYTHING, EFFECTS = "*", "()"


def prune(program: Program, targets: Sequence[Value]) -> Program:
    """What the targets depend on, with the guards and random draws that bear on it."""
    core = set(dependencies(program.nodes, targets, state=program.state))
    guards, draws = _bystanders(program, core)
    shown = dependencies(program.nodes, roots=core | guards, state=program.state)
    nodes = dependencies(program.nodes, roots={*shown, *draws}, state=program.state)
    made = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    alone = [source_of(value, program.producer.get(value)) for value in targets if value not in made]
    pruned = program.keeping([*nodes, *alone], targets=tuple(targets), signature=None, incomplete=None)
    used = {value for node in shown for value in (*node.inputs, *node.outputs)}.union(targets)
    silent = set(nodes).difference(shown)
    silent.update(node for node in pruned.nodes if node.kind is Kind.INPUT and node.result not in used)
    return pruned.but(
        silent=frozenset(silent | program.silent.intersection(nodes)),
        names={name: value for name, value in pruned.names.items() if value in used},
    )


@dataclass(frozen=True)
class _Lineage:
    """What the nodes behind a value, outside the pruned graph, have to do with that graph."""

    related: bool = False  # they start from one of its values
    outdated: int | None = None  # the position of the first update to state that they read
    earlier_pass: bool = False  # they are an earlier pass through its code
    unavailable: bool = False  # they need a placeholder or a forgotten node that it does not
    changes_state: bool = False
    sized_by_data: bool = False

    def __or__(self, other: _Lineage) -> _Lineage:
        if other is _NOTHING or other is self:
            return self
        updates = [at for at in (self.outdated, other.outdated) if at is not None]
        return _Lineage(
            self.related or other.related,
            min(updates, default=None),
            self.earlier_pass or other.earlier_pass,
            self.unavailable or other.unavailable,
            self.changes_state or other.changes_state,
            self.sized_by_data or other.sized_by_data,
        )


_NOTHING = _Lineage()


def _bystanders(program: Program, core: set[Node]) -> tuple[set[Node], set[Node]]:
    """The guards and the random draws that no target uses, but that decide what the targets are.

    A guard holds for all that was recorded after it, and a draw moves the stream for all later
    draws. Both are left out once they belong to an earlier step of a loop: that is history.
    """
    nodes, state = program.nodes, program.state
    positions = [i for i, node in enumerate(nodes) if node in core]
    if not positions:
        return set(), set()
    end = positions[-1]
    last_draw = max((i for i in positions if nodes[i].random), default=-1)
    sites = {node.site for node in core}
    calls = {scope.outermost for scope in {node.scope for node in core} if scope}
    runs = {site.run for site in sites}
    names = {value.name for node in core for value in node.outputs} | {ANYTHING}
    used = {value for node in core for value in node.inputs}
    last_site = {node.site: i for i, node in enumerate(nodes[: end + 1])}
    next_update = _next_updates(nodes, state)
    lineage: dict[Value, _Lineage] = {}
    guards, draws = set(), set()
    for i, node in enumerate(nodes):
        own = _Lineage(outdated=next_update[i])
        for value in node.inputs:
            own |= lineage.get(value, _NOTHING)
        if node in core:
            # These are computed anyway; only a guard at the very end asks whether they are outdated.
            later = own.outdated if own.outdated is not None and own.outdated > end else None
            own = _Lineage(related=True, outdated=later)
        elif node.kind is Kind.INPUT and node.result.memory in state:
            own = _NOTHING
        else:
            own |= _Lineage(
                earlier_pass=node.site in sites and last_site[node.site] > i and bool(node.outputs),
                unavailable=(node.kind is Kind.LOST or node.op == "placeholder") and node.result not in used,
                changes_state=any(memory in state or memory < 0 for memory in node.writes),
                sized_by_data=node.op in SIZED_BY_DATA and len(node.inputs) > (node.op == "getitem"),
            )
        lineage.update(dict.fromkeys(node.outputs, own))
        if node in core or node.error or own.unavailable:
            continue
        history = own.outdated is not None and own.outdated < max(i, end)
        if node.guard is not None:
            applies = i < end or (node.site.run in runs and not names.isdisjoint(node.guard.at_stake))
            if node.guard.what == "value":
                history = history or (own.earlier_pass and not own.related)
            elif all(value in used or program.producer[value] in core for value in node.inputs):
                history = False
            else:
                # Nor does a size matter that was read inside another call of a model.
                elsewhere = node.scope is not None and node.scope.outermost not in calls
                history = history or own.earlier_pass or elsewhere or not (own.related or own.sized_by_data)
            if applies and not history:
                guards.add(node)
        elif node.kind is Kind.LOST:
            if i < end and node.result is None and node.site.run in runs:
                guards.add(node)
        elif node.random and i < last_draw and node.site.run in runs:
            repeated = own.earlier_pass or (node.site in sites and last_site[node.site] > i)
            if not (history or repeated or own.changes_state):
                draws.add(node)
    return guards, draws


def _next_updates(nodes: Sequence[Node], state: Collection[int]) -> list[int | None]:
    """For each node, the position of the next write to some state that it reads."""
    upcoming: dict[int, int] = {}
    found: list[int | None] = []
    for i in range(len(nodes) - 1, -1, -1):
        node = nodes[i]
        found.append(min((upcoming[v.memory] for v in node.inputs if v.memory in upcoming), default=None))
        upcoming.update((memory, i) for memory in node.writes if memory in state)
    return found[::-1]


def skip_producers(program: Program, fed: Collection[Value], fetched: Collection[Value]) -> list[Node]:
    """The nodes that still run when `fed` values are given: those that served only them do not."""
    upstream = set(dependencies(program.nodes, fed, state=program.state))
    # A write that comes after the fed value was made applies to what is fed.
    made_at = {v.memory: i for i, node in enumerate(program.nodes) for v in node.outputs if v in fed}
    for i, node in enumerate(program.nodes):
        if any(made_at.get(memory, i) < i for memory in node.writes):
            upstream.discard(node)
    checks = {n for n in program.nodes if n.kind is Kind.SIZE or (n.guard and n.guard.what != "value")}
    roots = set(program.nodes) - upstream - checks - program.silent
    kept = dependencies(program.nodes, fetched, roots, given=fed)
    available = {value for node in kept for value in node.outputs}.union(fed)
    for node in program.nodes:
        if node in checks and available.issuperset(node.inputs):
            kept.append(node)
            available.update(node.outputs)
    running = set(kept)
    return [node for node in program.nodes if node in running or any(v in fed for v in node.outputs)]
