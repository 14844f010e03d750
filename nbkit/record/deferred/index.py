"""An index of a recording's nodes, so that computing one value takes time in proportion to that value.

It holds positions and no nodes or values, so it keeps nothing alive that the recording has let go of.
"""

from __future__ import annotations

import bisect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.startup import find_state, split
from nbkit.replay import streams

Stream = torch.Generator | torch.device


class Index:
    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.nodes: list[Node] = []
        self.state: frozenset[int] = frozenset()
        # The positions of the nodes that initialise state.
        self.startup: set[int] = set()
        # By memory: the nodes that write it, those among them that graph mode put off, and those
        # that make it or a view of it.
        self.writers: defaultdict[int, list[int]] = defaultdict(list)
        self.put_off: defaultdict[int, list[int]] = defaultdict(list)
        self.makers: defaultdict[int, list[int]] = defaultdict(list)
        # By stream: the nodes that draw from it or seed it.
        self.draws: defaultdict[Stream, list[int]] = defaultdict(list)
        # The position of the first seeding that graph mode put off.
        self.first_seed: int | None = None
        self._producers: dict[int, int] = {}
        self._live: set[int] = set()
        self._count = 0
        self._last: Callable[[], Node | None] = lambda: None

    def update(self, nodes: list[Node]) -> None:
        """Take in the nodes that are new. Start afresh if the recording has dropped any."""
        if self._count and (len(nodes) < self._count or nodes[self._count - 1] is not self._last()):
            self._clear()
        self.nodes, start = nodes, self._count
        # Until the end, an interrupt must leave an index that counts as outdated.
        self._count, self._last = len(nodes), lambda: None
        if sum(self._add(position) for position in range(start, len(nodes))):
            self.state = find_state(nodes)
            first = set(split(nodes, self.state)[0])
            self.startup = {position for position, node in enumerate(nodes) if node in first}
        if nodes:
            self._last = weakref.ref(nodes[-1])

    def _add(self, position: int) -> bool:
        """Says whether the node bears on what is state, or on how that is initialised."""
        node = self.nodes[position]
        if node.error:
            return False
        for value in node.outputs:
            self._producers[id(value)] = position
            if value.memory not in node.writes:
                self.makers[value.memory].append(position)
        for memory in node.writes:
            self.writers[memory].append(position)
            if node.deferred:
                self.put_off[memory].append(position)
        for stream in streams.sources(node) if node.random else ():
            self.draws[stream].append(position)
        if self.first_seed is None and node.random and node.deferred and node.kind is Kind.SETTING:
            self.first_seed = position
        lives = {value.memory: value.live for value in (*node.inputs, *node.outputs) if value.live}
        new = [live for memory, live in lives.items() if memory not in self._live or node.kind is Kind.INPUT]
        # A parameter can be made from an input, whose memory it then shares.
        new += [value.live for value in node.outputs if value.live and value.live.created]
        self._live.update(lives)
        return any(live.role != "input" for live in new) or not self._live.isdisjoint(node.writes)

    def later_writers(self, value: Value) -> list[int]:
        writers = self.writers.get(value.memory, [])
        # A gradient or an input holds what was written before the node that hands it over.
        is_computed = value.live is None and value.memory > 0
        return (
            writers[bisect.bisect(writers, self._producers.get(id(value), -1)) :] if is_computed else writers
        )

    def behind(self, values: Iterable[Value], is_given: Callable[[Value], bool]) -> list[int]:
        """The positions of all nodes that the values may depend on, in order."""
        found: set[int] = set()
        seen: set[Value] = set()
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) in seen or (value.live and value.memory in self.state):
                continue
            seen.add(value)
            positions = [] if value.memory in self.state else [*self.later_writers(value)]
            if is_given(value):
                positions = [position for position in positions if self.nodes[position].deferred]
            elif id(value) in self._producers:
                positions.append(self._producers[id(value)])
            if any(self.nodes[position].kind is Kind.BACKWARD for position in positions):
                positions += self.writers.get(HOOKS, [])
            for position in set(positions) - found:
                found.add(position)
                waiting += self.nodes[position].inputs
        return sorted(found)

    def sharing(self, memories: Iterable[int]) -> list[Value]:
        """Every value in these memories."""
        return [
            value
            for memory in memories
            for position in (*self.makers.get(memory, ()), *self.writers.get(memory, ()))
            for value in self.nodes[position].outputs
            if value.memory == memory
        ]
