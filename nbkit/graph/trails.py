"""Which guards a node needs: the ones whose number Python could have carried to it.

`source.flow` works out the trails that numbers take through the code. This walks them backwards.
"""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbkit.graph.node import Guard, Kind, Node, lost_node
from nbkit.graph.origin import Site

# Marks in `Guard.at_stake`, for a guard whose trail is unknown, as in a file. It could change
# any result of its own cell, or any result at all.
ANYTHING, EVERYTHING = "*", "**"


class Loop(NamedTuple):
    file: str
    first: int
    last: int

    def holds(self, site: Site) -> bool:
        return any(frame.file == self.file and self.first <= frame.line <= self.last for frame in site.frames)


class Way(NamedTuple):
    """How a number gets from one point of the code to the next."""

    # Through a loop or an object, so that every earlier read may arrive, and not just the latest.
    many: bool = False
    # Through a framework's own state, as its logs do.
    bookkeeping: bool = False
    # Only by deciding whether this loop goes on.
    ends: Loop | None = None
    # Through the objects of a library's layer, such as a cache of keys.
    in_layer: bool = False


class Trail:
    """A point in the code that some number can get to, and the points that it can come from."""

    __slots__ = ("is_read", "sources")

    def __init__(self, is_read: bool = False) -> None:
        self.is_read = is_read
        self.sources: list[tuple[Trail, Way]] = []


@dataclass(eq=False)
class Reach:
    """Where the numbers of one recording can end up."""

    sites: dict[Site, Trail] = field(default_factory=dict)
    names: dict[str, Trail] = field(default_factory=dict)
    # Code that did not have to run, and that can change any tensor; or only state and random streams.
    tensors: Trail = field(default_factory=Trail)
    state: Trail = field(default_factory=Trail)
    library_state: Trail = field(default_factory=Trail)
    # The same, where the tensor is known to be the one in this variable.
    written: dict[str, Trail] = field(default_factory=dict)
    # What a traced function returns.
    result: Trail = field(default_factory=Trail)


@dataclass(frozen=True)
class Followed(Guard):
    """A guard with its trail. A plain `Guard` holds for everything after it."""

    reach: Reach = field(default_factory=Reach, compare=False, repr=False)
    trail: Trail = field(default_factory=Trail, compare=False, repr=False)


class Contents:
    """An array or a list that Python read, for as long as the recording's budget lasts."""

    def __init__(self, data: np.ndarray | bytes) -> None:
        self._data: np.ndarray | bytes | None = data
        self.size = len(data) if isinstance(data, bytes) else data.nbytes

    def release(self) -> None:
        self._data = None

    def get(self) -> object:
        return pickle.loads(self._data) if isinstance(self._data, bytes) else self._data


def with_contents(node: Node) -> Node:
    """A guard as a program has it: with its own hold on what was read, or lost if that is gone."""
    if node.guard is None or not isinstance(node.guard.expected, Contents):
        return node
    if (expected := node.guard.expected.get()) is not None:
        return node.copy(guard=dataclasses.replace(node.guard, expected=expected))
    reason = "what Python read there was let go to stay within `nbkit.workspace().budget`. Raise it, and record again"
    return lost_node(None, node.site, reason).copy(
        touches=node.inputs, guard=dataclasses.replace(node.guard, expected=None)
    )


class Needs:
    """Told the nodes that stay, from last to first, this says which guards must stay with them.

    With a `step`, the nodes are one pass of a loop, and what only goes on around that pass is ignored.
    Without `in_layers`, so is what a library's layers hand on among themselves.
    """

    def __init__(self, nodes: Sequence[Node], step: Collection[Node] = (), in_layers: bool = True) -> None:
        self._in_layers = in_layers
        guards = (node.guard for node in nodes if isinstance(node.guard, Followed))
        self.reach = next((guard.reach for guard in guards), None) or Reach()
        self._step = {node.site for node in step if node.kind is not Kind.INPUT}
        self._around: dict[Loop, bool] = {}
        # The reads of which every earlier one is needed, and those of which the next one met is.
        self._every: set[Trail] = set()
        self._latest = 0
        # Sets of reads are bits in a number: each read's own, and those that get directly to each point.
        self._bits: dict[Trail | None, int] = {}
        self._direct: dict[Trail, int] = {}
        self._taken: Trail | None = None

    def keep(self, node: Node) -> None:
        # An input's site is merely where it was first used.
        if node.kind is not Kind.INPUT and (trail := self.reach.sites.get(node.site)):
            # A read is at its own site, and needs no earlier read for that.
            own = node.guard.trail if isinstance(node.guard, Followed) else None
            self._latest |= self._reads_of(trail) & ~self._bits.get(own, 0)

    def keep_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.reach.names:
                self.need(self.reach.names[name])

    def need(self, trail: Trail) -> None:
        self._latest |= self._reads_of(trail)

    def _reads_of(self, end: Trail) -> int:
        """The reads that get here directly. Each point is looked at once, however many ends lie beyond it."""
        direct = self._direct
        new: list[tuple[Trail, list[Trail]]] = []
        todo: list[tuple[Trail, list[Trail] | None]] = [(end, None)]
        while todo:
            trail, near = todo.pop()
            if near is not None:
                new.append((trail, near))
            elif trail not in direct:
                direct[trail] = self._bits.setdefault(trail, 1 << len(self._bits)) if trail.is_read else 0
                ways = [(source, way) for source, way in trail.sources if self._counts(way)]
                self._behind([source for source, way in ways if way.many], self._every)
                near = [source for source, way in ways if not way.many]
                todo += [(trail, near), *((source, None) for source in near)]
        # Sources come first, so it takes a further round only where the code is recursive.
        while new:
            before = [direct[trail] for trail, _ in new]
            for trail, near in new:
                for source in near:
                    direct[trail] |= direct[source]
            if before == [direct[trail] for trail, _ in new]:
                break
        return direct[end]

    def wants(self, node: Node) -> bool:
        """Ask once for each node, before `keep`."""
        trail = node.guard.trail if isinstance(node.guard, Followed) else None
        bit = self._bits.get(trail, 0)
        # One read can make several guards in a row, such as of a dtype and of a device.
        self._taken = trail if self._latest & bit or trail is self._taken else None
        if trail is None:
            return False
        self._latest &= ~bit
        return self._taken is trail or trail in self._every

    def wanted_later(self, node: Node) -> bool:
        """Whether a node that stays, even one recorded before this guard, can be reached from it."""
        return isinstance(node.guard, Followed) and node.guard.trail in self._every

    def reaching(self, *ends: Trail) -> set[Trail]:
        return self._behind(ends, set())

    def with_effects(
        self, nodes: Iterable[Node], on_state: bool = True, but: Container[str] = ()
    ) -> set[Node]:
        """The guards that decided whether code ran which changes state, or tensors `but` those with these names."""
        reach = self.reach
        written = [trail for name, trail in reach.written.items() if name not in but]
        found = self.reaching(reach.tensors, *written, *([reach.state] if on_state else []))
        # A library branches on sizes and types all the time, but updates nothing because of them.
        by_value = self.reaching(reach.library_state) if on_state else set()
        return {
            node
            for node in nodes
            if isinstance(guard := node.guard, Followed)
            and (guard.trail in found or (guard.what == "value" and guard.trail in by_value))
        }

    def _behind(self, ends: Iterable[Trail], seen: set[Trail]) -> set[Trail]:
        todo = list(ends)
        while todo:
            if (trail := todo.pop()) not in seen:
                seen.add(trail)
                todo += [at for at, way in trail.sources if self._counts(way)]
        return seen

    def _counts(self, way: Way) -> bool:
        if way.in_layer:
            return self._in_layers
        if not self._step or not (way.bookkeeping or way.ends):
            return True
        if way.ends is not None and way.ends not in self._around:
            self._around[way.ends] = all(map(way.ends.holds, self._step))
        return not (way.bookkeeping or (way.ends is not None and self._around[way.ends]))


def is_unfollowed(node: Node) -> bool:
    return node.guard is not None and not isinstance(node.guard, Followed)


def sets_number(node: Node) -> bool:
    """Whether this changes a number on a module. It follows the guard on the old one, and stays if that does."""
    return node.op == "set_number"


def number_pairs(nodes: Sequence[Node]) -> list[tuple[Node, Node]]:
    return [(guard, node) for guard, node in itertools.pairwise(nodes) if sets_number(node) and guard.guard]


def guards_for(
    nodes: Sequence[Node],
    core: Collection[Node],
    names: Iterable[str] = (),
    repeated: bool = False,
    but: Container[str] = (),
) -> set[Node]:
    """The guards among `nodes` that bear on the `core` nodes, on `names`, or on the state that they leave.

    `repeated` nodes are one pass of a loop. A number that reaches the next pass is then a guard, and
    one that only decides whether there is a next pass is none.
    What is written to the variables in `but` does not matter.
    """
    needs = Needs(nodes, core if repeated else ())
    needs.keep_names(names)
    needs.need(needs.reach.result)
    end = len(nodes) if repeated else max((i for i, node in enumerate(nodes) if node in core), default=0)
    found = needs.with_effects(nodes, but=but) | {
        node
        for i, node in enumerate(nodes)
        if node.guard and is_unfollowed(node) and (i < end or node.guard.at_stake)
    }
    pairs = number_pairs(nodes)
    for _ in range(2):
        for node in reversed(nodes):
            if needs.wants(node):
                found.add(node)
            if node in found or node in core:
                needs.keep(node)
        # The number stays on the module, so the next replay starts from it.
        found.update(*(pair for pair in pairs if pair[0] in found or needs.wanted_later(pair[0])))
        # A number that stays in an object reaches earlier code too, the next time that it runs.
        if not (repeated or pairs or any(needs.wanted_later(n) for n in nodes if n.guard and n not in found)):
            break
    return found
