"""A recording without the middles of its long loops, so that a question costs what it is about.

A few stand-ins take the place of each middle. Between them they make, write, read and draw all that it
did. Pruning works on them as on any node, and a graph that keeps none of them needs nothing of the middle.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator, Sequence

from nbkit.graph import primitives
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Site
from nbkit.graph.past import changed_by
from nbkit.graph.program import Program
from nbkit.graph.prune import LEFT_OUT
from nbkit.graph.startup import is_forward

# How many nodes are kept at each end of a cell, in one try after another.
ENDS = (100, 800, 5000)
# Up to this many nodes, a try that fails costs more than one that works saves.
SHORT = 3000


def excerpts(nodes: list[Node], named: Collection[Value]) -> Iterator[Excerpt]:
    """Longer and longer ones, for as long as they save half of the work."""
    runs, start = [], 0
    while start < len(nodes):
        run = nodes[start].site.run
        stop = bisect.bisect_left(nodes, True, start, key=lambda node: node.site.run is not run)
        runs.append(nodes[start:stop])
        start = stop
    for end in ENDS:
        if len(nodes) <= SHORT or 2 * sum(min(len(run), 2 * end) for run in runs) >= len(nodes):
            return
        yield Excerpt(runs, end, named)


class Excerpt:
    def __init__(self, runs: Sequence[list[Node]], end: int, named: Collection[Value]) -> None:
        self.nodes: list[Node] = []
        self._middles: list[_Middle] = []
        for run in runs:
            if len(run) > 3 * end:
                middle = _Middle(run[end:-end], len(self.nodes) + end)
                self._middles.append(middle)
                run = [*run[:end], *middle.stand_ins, *run[-end:]]
            self.nodes += run
        made = {value for node in self.nodes for value in node.outputs}
        used = dict.fromkeys([*(value for node in self.nodes for value in node.inputs), *named])
        # An input is at hand wherever it is first used.
        missing = [value for value in used if value not in made and (not value.live or value.live.created)]
        for middle in self._middles:
            middle.maker.result += [value for value in missing if value.site in middle.sites]

    def holds_all_of(self, pruned: Program) -> bool:
        """Whether the whole recording, pruned in the same way, gives this graph."""
        identities = {value.tracked for value in pruned.producer}
        # A refusal would name a stand-in's line.
        if any(node.kind is Kind.LOST for node in pruned.nodes):
            return False
        return not any(
            any(value.tracked in identities for value in middle.maker.outputs)
            or any(
                node.live and any(made in node.live.behind for made in middle.made) for node in pruned.nodes
            )
            or self._may_initialise(middle, pruned)
            for middle in self._middles
        )

    def is_last(self, value: Value) -> bool:
        """Whether no middle comes after it, to hold a later call of the same module or function."""
        rest = self.nodes[self._middles[-1].position :] if self._middles else self.nodes
        return any(made.tracked is value.tracked for n in rest if n.op != LEFT_OUT for made in n.outputs)

    def _may_initialise(self, middle: _Middle, pruned: Program) -> bool:
        """Whether the middle could be part of the graph's startup."""
        created = {value.memory for value in pruned.producer if value.live and value.live.created}
        if not created:
            return False
        before, after = self.nodes[: middle.position], self.nodes[middle.position :]
        in_use = {value.memory for node in before if is_forward(node) for value in node.inputs}
        early = {value.memory for node in before for value in node.outputs}
        late = {v.memory for node in after if node.op != LEFT_OUT for v in node.outputs if v.live} - early
        # Once its creation is forgotten, a weight has no startup.
        written = created.intersection(middle.writer.writes) & (early | late)
        return middle.creates or bool(written - in_use) or (middle.draws and not created.isdisjoint(late))


class _Middle:
    def __init__(self, nodes: list[Node], position: int) -> None:
        self.position = position
        # The last node of each line shows what that line does.
        lines: dict[tuple[Site, str], Node] = {}
        written: set[int] = set()
        for node in nodes:
            lines[node.site, node.op] = node
            if node.writes or node.touches:
                written.update(changed_by(node))
        samples = [node for node in lines.values() if node.kind is not Kind.INPUT]
        self.sites = {node.site for node in samples}
        self.made: list[Tracked] = [value.tracked for node in samples for value in node.outputs]
        self.creates = any(value.live and value.live.created for node in samples for value in node.outputs)
        # Those draws come between a seed and the weights that are made later.
        self.draws = any(node.random and not node.inputs for node in samples)
        site = Site(nodes[0].site.frames, nodes[0].site.run)
        unknown = Value((), None, None, False, site)
        self.maker = Node(LEFT_OUT, primitives.nothing, (), {}, [unknown], site)
        self.writer = Node(LEFT_OUT, primitives.nothing, (unknown,), {}, None, site)
        self.writer.kind, self.writer.writes = Kind.UPDATE, tuple(written)
        self.stand_ins = [self.maker, self.writer] + [
            node.with_values(lambda _: unknown).copy(result=None, resets=False, touches=(unknown,))
            for node in samples
        ]
