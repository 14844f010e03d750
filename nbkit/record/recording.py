"""A recording: the nodes so far, kept within a limit as cells come and go."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from itertools import takewhile
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from nbkit import compat
from nbkit.graph import assemble
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Run, Site
from nbkit.graph.program import Program
from nbkit.observe.trace import Failure, Recorded
from nbkit.observe.watch import Watch
from nbkit.record import naming
from nbkit.record.deferred.unapplied import Unapplied
from nbkit.record.generators import Generators
from nbkit.record.loops.handed import Handed
from nbkit.record.sizes.examples import FreeSizes
from nbkit.record.sizes.infer import Inference
from nbkit.record.tracker import Tracker
from nbkit.source.flow.follow import follow
from nbkit.source.flow.objects import Sightings
from nbkit.source.stack import Stack

# A recording this small is tidied as soon as a cell is run again.
_SMALL = 2000
_SLICE = 512
_HARMLESS = (Kind.INPUT, Kind.OP, Kind.SIZE, Kind.GUARD)


class Cell(NamedTuple):
    """One execution of a notebook's cell."""

    # What it has in common with the other executions of that cell.
    key: Hashable
    number: int | None


class Reporter(Protocol):
    """Whoever puts failures into words. The recorder knows nothing of reports."""

    def failed(self, failure: Failure) -> None:
        """A recorded op raised, and its exception is about to go on to the user."""

    def error_for(self, failure: Failure) -> Exception:
        """What to raise for a node that failed while a value of graph mode was computed."""


class Recording:
    def __init__(self, limit: int, budget: int, reporter: Reporter) -> None:
        self.limit, self.reporter = limit, reporter
        self.nodes: list[Node] = []
        self.trace = Recorded()
        self.watch = Watch(self.trace, budget)
        self.tracker = Tracker(self.append, self.watch)
        self.stack = Stack(Run())
        # For each run that lost nodes to the limit, the site of one of them.
        self.forgotten: dict[Run, Site] = {}
        # What the parts of the recorder remember between cells.
        self.free_sizes = FreeSizes()
        self.inference = Inference()
        self.generators = Generators()
        self.sightings = Sightings()
        self.unapplied = Unapplied()
        # The gradients that `retain_grad` asked the next backward pass to keep.
        self.retained: list[int] = []
        self.handed = Handed()
        # For a value that a loop's last pass handed on: the tensor in which its steps carry it further.
        self.carried: WeakKeyDictionary[Tracked, torch.Tensor] = WeakKeyDictionary()
        # The handles of recorded hooks, so that their `remove()` can be recorded too.
        self.handles: WeakKeyDictionary[RemovableHandle, Value] = WeakKeyDictionary()
        # The attributes of each module that recorded code has assigned.
        self.assigned: WeakKeyDictionary[Module, set[str]] = WeakKeyDictionary()
        self._runs: dict[Hashable, tuple[Run, int]] = {}
        self._cell: tuple[Hashable, int] | None = None
        self._replaced = 0
        self._untidy = 0

    def append(self, node: Node) -> None:
        if node.result is not None:
            for value in node.outputs:
                if value.requires_grad:
                    value.tracked.sequence = compat.next_sequence()
        self.nodes.append(node)
        if len(self.nodes) > self.limit:
            self.forget()

    @property
    def running(self) -> Run | None:
        """The run of the cell that is being recorded."""
        return None if self._cell is None else self.stack.run

    def begin_cell(self, cell: Cell) -> None:
        """Start a run of a cell. It replaces the last run that had the same key."""
        self.end_cell()
        self.replace_cell(cell.key)
        self.stack = Stack(Run(cell.number))
        self._cell = (cell.key, len(self.nodes))

    def replace_cell(self, key: Hashable) -> None:
        """The cell was run again, or deleted. Of its nodes, only those that later values need will stay."""
        if key in self._runs:
            run, count = self._runs.pop(key)
            run.replaced = True
            self._replaced += count
            self.forgotten.pop(run, None)

    def drop_if_it_only_read(self) -> None:
        if self._cell is not None:
            nodes = list(takewhile(lambda node: node.site.run is self.stack.run, reversed(self.nodes)))
            if not any(node.writes or node.random or node.kind not in _HARMLESS for node in nodes):
                key = self._cell[0]
                self.end_cell()
                self.replace_cell(key)

    def end_cell(self) -> None:
        if self._cell is None:
            return
        (key, start), self._cell = self._cell, None
        self.watch.end_of_run()
        if self.stack.run in self.forgotten or len(self.nodes) > start:
            self._runs[key] = (self.stack.run, max(len(self.nodes) - start, 0))
        # Tidying takes time in proportion to the recording, so it waits until it is worth as much.
        if self._replaced and (len(self.nodes) < _SMALL or 4 * self._replaced > len(self.nodes)):
            self._drop_replaced()

    def program(
        self,
        cells: Collection[int] | None = None,
        also: Collection[Value] = (),
        repeated: bool = False,
        passing: Collection[int] = (),
    ) -> Program:
        self.watch.check()
        nodes = self.followed()
        return self._as_named_now(
            assemble.assemble(nodes, self.tracker.names, self.forgotten, cells, also, repeated, passing),
            seal=True,
        )

    def followed(self) -> list[Node]:
        """The nodes, with guards that know where their numbers can go."""
        return follow(self.nodes, self.sightings, naming.namespaces())

    def history(self, also: Collection[Value] = ()) -> Program:
        """The nodes as they were recorded, with the ones that made the state: a cause is often among those."""
        self.watch.check()
        nodes = assemble.without_replaced(self.nodes, also)
        return self._as_named_now(assemble.recent(nodes, self.tracker.names, len(nodes)))

    def own(self, value: Value) -> Value:
        """The recording's own value, of which a program may have a renamed copy."""
        if value.tracked.name is None:
            return value
        return next((v for node in self.nodes for v in node.outputs if v.tracked is value.tracked), value)

    def named(self) -> dict[str, Value]:
        """The variables that hold a value which a node still makes."""
        made = {
            value for node in assemble.without_replaced(self.nodes) for value in (*node.inputs, *node.outputs)
        }
        return {name: v for name, v in self.tracker.names.items() if v in made or not v.site.run.replaced}

    def recent(self) -> Program:
        self.watch.check()
        return self._as_named_now(assemble.recent(self.nodes, self.tracker.names))

    def _as_named_now(self, program: Program, seal: bool = False) -> Program:
        return self.tracker.modules.as_named_now(_with_new_names(program, seal), seal)

    def _drop_replaced(self) -> None:
        # A layer's reads of sizes and types are by far the most, and serve that layer alone.
        reads = (node for node in self.nodes if node.guard and node.site.run.replaced)
        nodes = self.followed() if any(node.scope is None or not node.quiet for node in reads) else self.nodes
        kept = set(assemble.without_replaced(nodes, self._waiting(), self.tracker.names))
        self.nodes[:] = [own for own, node in zip(self.nodes, nodes) if node in kept]
        self._replaced = 0
        self.tracker.forget_dead()

    def _waiting(self) -> list[Value]:
        """The graph-mode tensors that are still around. They need their nodes to become real."""
        values = self.tracker.table.values()
        return [
            v
            for v in values
            if hasattr(v.tracked.ref(), "has_no_value") and (v.live is None or v.live.pending)
        ]

    def forget(self) -> None:
        """Drop the oldest few, whose memory the next nodes then reuse."""
        count = len(self.nodes) - self.limit + min(self.limit // 4, _SLICE)
        # For each run, the last node to go is enough to name its loop.
        for site in {n.site.run: n.site for n in self.nodes[:count] if n.kind is not Kind.INPUT}.values():
            known = self.forgotten.get(site.run)
            if known is None or not any(frame.loops for frame in known.frames):
                self.forgotten[site.run] = site
        del self.nodes[:count]
        self._untidy += count
        if 4 * self._untidy > max(self.limit, _SMALL):
            self._untidy = 0
            self.stack.forget()
            self.tracker.forget_dead()


def _with_new_names(program: Program, seal: bool = False) -> Program:
    """A graph never changes, so a value that one has is renamed only in copies, which later graphs get."""
    values = [*program.producer, *(program.startup.producer if program.startup else ())]
    for value in values if seal else ():
        value.tracked.sealed = True
    return program.renamed({v: name for v in values if (name := v.tracked.name) and name != v.name})
