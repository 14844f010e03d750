"""Cutting a program down: to some targets, or to what is left to do once values are fed."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from enum import Flag, auto

from nbkit.graph.depend import dependencies
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a
from nbkit.graph.past import Past
from nbkit.graph.program import Program, source_of, with_inputs
from nbkit.graph.trails import ANYTHING, EVERYTHING, Needs, is_unfollowed, number_pairs

# The op of a node that stands for many: see `excerpt`.
LEFT_OUT = "left_out"


def prune(program: Program, targets: Sequence[Value]) -> Program:
    """What the targets depend on, with the guards and random draws that bear on it."""
    past, state = Past(program, targets), program.state
    candidates, sources = past.without_it(targets) if past.cut else (list(program.nodes), {})
    core = set(dependencies(candidates, targets, state=state))
    lineage = _Lineage(program, core, past)
    bearing = _Bearing(program, targets, lineage)
    shown = dependencies(candidates, roots=core | bearing.certain, state=state, guards=bearing)
    if numbers := bearing.numbers():
        again = _Bearing(program, targets, lineage)
        shown = dependencies(candidates, roots=numbers.union(shown), state=state, guards=again)
    nodes = shown
    if draws := lineage.draws().difference(shown):
        again = _Bearing(program, targets, lineage)
        nodes = dependencies(candidates, roots=draws.union(shown), state=state, guards=again)
    nodes = [node for node in nodes if node.op != "past"]
    made = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    alone = [source_of(v, sources.get(v) or program.producer.get(v)) for v in targets if v not in made]
    complete = _with_origins(with_inputs([*nodes, *alone], program.producer | sources), program)
    pruned = program.keeping(complete, targets=tuple(targets), signature=None, incomplete=None)
    used = {value for node in shown for value in (*node.inputs, *node.outputs)}.union(targets)
    silent = set(nodes).difference(shown)
    silent.update(node for node in pruned.nodes if node.kind is Kind.INPUT and node.result not in used)
    return pruned.but(
        silent=frozenset(silent | program.silent.intersection(nodes)),
        names={name: value for name, value in pruned.names.items() if value in used},
    )


def _with_origins(nodes: Sequence[Node], whole: Program) -> list[Node]:
    """An input may stem from values that are pruned away. It must still refuse a feed of what those came from."""
    kept = {value.tracked for node in nodes for value in node.outputs}
    origins: dict[int, tuple[Tracked, ...]] = {}
    found = []
    for node in nodes:
        if (live := node.live) is not None and live.behind:
            if id(live.behind) not in origins:
                values = [value for value in whole.producer if value.tracked in live.behind]
                made = (
                    value
                    for earlier in dependencies(whole.nodes, values, state=whole.state)
                    for value in earlier.outputs
                )
                origins[id(live.behind)] = tuple(value.tracked for value in made if value.tracked in kept)
            if not all(origin in live.behind for origin in origins[id(live.behind)]):
                node = node.copy(live=copy.copy(live))
                node.live.behind = origins[id(live.behind)]  # type: ignore[union-attr]
        found.append(node)
    return found


class _From(Flag):
    """What the nodes behind a value, outside the pruned graph, have to do with that graph."""

    NOTHING = 0
    RELATED = auto()  # they start from one of its values
    EARLIER_PASS = auto()  # they are an earlier pass through its code
    UNAVAILABLE = auto()  # they need a placeholder or a forgotten node that it does not
    CHANGES_STATE = auto()
    SIZED_BY_DATA = auto()


class _Lineage:
    """Tells the guards and draws that belong with the core nodes from those that are history."""

    def __init__(self, program: Program, core: set[Node], past: Past) -> None:
        self.program, self.core, self.past = program, core, past
        self.position = {node: i for i, node in enumerate(program.nodes)}
        self.end = max((self.position.get(node, 0) for node in core), default=0)
        self.last_draw = max((self.position[node] for node in core if node.random), default=-1)
        sites = {node.site for node in core}
        self.runs = {site.run for site in sites}
        self.calls = {scope.outermost for scope in {node.scope for node in core} if scope}
        self.values = {value for node in core for value in (*node.inputs, *node.outputs)}
        self._last = {
            node.site: i for i, node in enumerate(program.nodes[: self.end + 1]) if node.site in sites
        }
        self.of: dict[Node, _From] = {}
        needed = [node for node in program.nodes if node not in core and (node.guard or node.random)]
        of_values: dict[Value, _From] = dict.fromkeys(self.values, _From.RELATED)
        for node in dependencies(program.nodes, roots=set(needed), state=program.state, given=self.values):
            if node not in core and not (node.kind is Kind.INPUT and node.result.memory in program.state):
                own = self._own(node)
                for value in node.inputs:
                    own |= of_values.get(value, _From.NOTHING)
                self.of[node] = own
                of_values.update(dict.fromkeys(node.outputs, own))

    def _own(self, node: Node) -> _From:
        own = _From.NOTHING
        if node.outputs and self._last.get(node.site, -1) > self.position[node]:
            own |= _From.EARLIER_PASS
        if node.kind is Kind.LOST or node.op == "placeholder":
            own |= _From.UNAVAILABLE
        if any(memory in self.program.state or memory < 0 for memory in node.writes):
            own |= _From.CHANGES_STATE
        if node.op == LEFT_OUT or (
            is_a(node, Family.SIZED_BY_DATA) and len(node.inputs) > (node.op == "getitem")
        ):
            own |= _From.SIZED_BY_DATA
        return own

    def is_history(self, node: Node) -> bool:
        """What it read came from earlier weights, an earlier batch or forgotten nodes, and stays as it was."""
        own, position = self.of.get(node, _From.NOTHING), self.position[node]
        if node.guard is not None and node.guard.what != "value" and self.values.issuperset(node.inputs):
            return False
        if (
            node.error
            or _From.UNAVAILABLE in own
            or self.past.expires[position] < max(position, self.past.end)
        ):
            return True
        return _From.EARLIER_PASS in own and _From.RELATED not in own

    def is_near(self, node: Node) -> bool:
        """For a guard that could bear on anything: a size matters only if it is that of the same computation."""
        own = self.of.get(node, _From.NOTHING)
        if node.guard is None or node.guard.what == "value" or self.values.issuperset(node.inputs):
            return True
        elsewhere = node.scope is not None and node.scope.outermost not in self.calls
        return not (elsewhere or _From.EARLIER_PASS in own) and bool(
            own & (_From.RELATED | _From.SIZED_BY_DATA)
        )

    def draws(self) -> set[Node]:
        """A draw that no target uses still moves the stream for all later ones."""
        return {
            node
            for node, own in self.of.items()
            if node.random
            and self.position[node] < self.last_draw
            and node.site.run in self.runs
            and not own & (_From.EARLIER_PASS | _From.CHANGES_STATE)
            # The seeding of a generator has the site of the draw that follows it.
            and self._last.get(node.site, -1) <= self.position[node] + (node.kind is Kind.SETTING)
            and not self.is_history(node)
        }

    def sends(self) -> set[Node]:
        """Other processes wait for these, so the latest of each stays though no target uses it."""
        return set({n.site: n for n in self.program.nodes if n.sends and n.site.run in self.runs}.values())


class _Bearing(Needs):
    """The guards of a pruned graph. `certain` ones stay whichever nodes do."""

    def __init__(self, program: Program, targets: Sequence[Value], lineage: _Lineage) -> None:
        super().__init__(program.nodes)
        self._lineage, nodes = lineage, program.nodes
        self._of_other_calls = Needs(nodes, in_layers=False)
        identities = {value.tracked for value in targets}
        for needs in (self, self._of_other_calls):
            needs.keep_names(name for name, value in program.names.items() if value.tracked in identities)
        if program.signature is not None:
            self.need(self.reach.result)
        apart = program.names_apart({value.memory for value in lineage.values})
        # The graph reads state as it is, but a draw that a branch left out would have moved the stream.
        drawing = [node for node in nodes[: lineage.last_draw + 1] if node.site.run in lineage.runs]
        vague = self.with_effects(nodes, on_state=False, but=apart) | self.with_effects(drawing, but=apart)
        names = {value.name for value in lineage.values} | {ANYTHING}
        for position, node in enumerate(nodes):
            in_run = node.site.run in lineage.runs
            if node.guard is not None and is_unfollowed(node):
                stake = node.guard.at_stake
                if position < lineage.end or EVERYTHING in stake or (in_run and not names.isdisjoint(stake)):
                    vague.add(node)
        lost = (n for n in nodes[: lineage.end] if n.kind is Kind.LOST and n.result is None)
        self.certain = {node for node in vague if lineage.is_near(node) and not lineage.is_history(node)}
        self.certain |= lineage.sends() | {node for node in lost if node.site.run in lineage.runs}

    def wants(self, node: Node) -> bool:
        wanted, gets_out = super().wants(node), self._of_other_calls.wants(node)
        # Each call of a model has a cache of its own, though the code that fills it is the same.
        if wanted and node.quiet and node.scope and node.scope.outermost not in self._lineage.calls:
            wanted = gets_out
        return wanted and not self._lineage.is_history(node)

    def keep(self, node: Node) -> None:
        super().keep(node)
        self._of_other_calls.keep(node)

    def numbers(self) -> set[Node]:
        """The guards on numbers that the kept calls change on their modules, with the nodes that change them."""
        return {
            node
            for pair in number_pairs(self._lineage.program.nodes)
            if self.wanted_later(pair[0]) and pair[0].scope and pair[0].scope.outermost in self._lineage.calls
            for node in pair
        }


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
    roots.update(node for node in program.nodes if node.sends)
    kept = dependencies(program.nodes, fetched, roots, given=fed)
    available = {value for node in kept for value in node.outputs}.union(fed)
    for node in program.nodes:
        if node in checks and available.issuperset(node.inputs):
            kept.append(node)
            available.update(node.outputs)
    running = set(kept)
    return [node for node in program.nodes if node in running or any(v in fed for v in node.outputs)]
