"""A recording: the nodes so far, kept within a limit as cells come and go."""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol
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
from nbkit.observe.budget import Budget
from nbkit.observe.trace import Failure, Recorded
from nbkit.observe.watch import Watch, unseen
from nbkit.record import discarded, naming
from nbkit.record.bulky import Bulky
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
UNLIMITED = sys.maxsize
_HARMLESS = (Kind.INPUT, Kind.OP, Kind.SIZE, Kind.GUARD)


class Cell(NamedTuple):
    """One execution of a notebook's cell."""

    # What it has in common with the other executions of that cell.
    key: Hashable
    number: int | None


@dataclass
class LastStep:
    """An optimizer's options after its last recorded step, and the node that could set the first ones."""

    run: Run
    options: list[dict[str, Any]]
    first: Node


class Reporter(Protocol):
    """Whoever puts failures into words. The recorder knows nothing of reports."""

    def failed(self, failure: Failure) -> None:
        """A recorded op raised, and its exception is about to go on to the user."""

    def error_for(self, failure: Failure) -> Exception:
        """What to raise for a node that failed while a value of graph mode was computed."""

    def forget(self, nodes: Collection[Node]) -> None:
        """Hold no program that has one of these nodes: their model is to be freed."""


class Recording:
    def __init__(self, limit: int, budget: int, reporter: Reporter) -> None:
        self.limit, self.reporter = limit, reporter
        self.nodes: list[Node] = []
        self.trace = Recorded()
        self.budget = Budget(budget)
        self.watch = Watch(self.trace, self.budget)
        self.tracker = Tracker(self.append, self.budget)
        self.bulky = Bulky(self.nodes, self.tracker)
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
        # For as long as the mode stays the same: each optimizer's last step.
        self.optimizers: WeakKeyDictionary[torch.optim.Optimizer, LastStep] = WeakKeyDictionary()
        # Once `tracker.state_made` is a budget past this, it is time to look for state that was dropped.
        self._looked_at = 0
        self._runs: dict[Hashable, tuple[Run, int]] = {}
        # The numbers of each cell's runs, nodes or not: a cell may only define a function.
        self.cell_numbers: dict[Hashable, list[int]] = {}
        self._cell: tuple[Hashable, int] | None = None
        self._replaced = 0
        self._untidy = 0

    def append(self, node: Node) -> None:
        if (result := node.result) is not None:
            for value in (result,) if type(result) is Value else node.outputs:
                if value.requires_grad:
                    value.tracked.sequence = compat.next_sequence()
        self.nodes.append(node)
        if len(self.nodes) > self.limit:
            self.forget()
        if self.tracker.state_made > self._looked_at + self.budget.size and node.kind is Kind.OP:
            self.drop_discarded()

    @property
    def running(self) -> Run | None:
        """The run of the cell that is being recorded."""
        return None if self._cell is None else self.stack.run

    def begin_cell(self, cell: Cell) -> None:
        """Start a run of a cell. It replaces the last run that had the same key."""
        self.end_cell()
        self.replace_cell(cell.key)
        if cell.number is not None:
            self.cell_numbers.setdefault(cell.key, []).append(cell.number)
        self.stack = Stack(Run(cell.number))
        self._cell = (cell.key, len(self.nodes))

    def replace_cell(self, key: Hashable) -> None:
        """The cell was run again, or deleted. Of its nodes, only those that later values need will stay."""
        if key in self._runs:
            run, count = self._runs.pop(key)
            run.replaced = True
            self.tracker.restore_inputs(run)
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
        self.bulky.settle()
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
        traced: bool = False,
        only: Sequence[Node] | None = None,
    ) -> Program:
        """With `only`, it is made from those nodes in place of the recorded ones."""
        self.watch.check()
        nodes = self.followed(only)
        return self._as_named_now(
            assemble.assemble(
                nodes, self.tracker.names, self.forgotten, cells, also, repeated, passing, traced
            ),
            seal=True,
        )

    def followed(self, only: Sequence[Node] | None = None) -> list[Node]:
        """The nodes, with guards that know where their numbers can go."""
        return follow(only or self.nodes, self.sightings, naming.namespaces())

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
        own = dict(zip(nodes, self.nodes))
        kept = assemble.without_replaced(nodes, self._waiting(), self.tracker.names)
        self.nodes[:] = [own.get(node, node) for node in kept]
        self._replaced = 0
        # While these hold the old nodes, their state counts as used.
        del own, nodes
        self.tracker.forget_dead()

    def drop_discarded(self) -> None:
        """Let go of the models that only we hold, unless they fit in the budget."""
        tracker, budget = self.tracker, self.budget
        self._looked_at = tracker.state_made
        # A traced call is kept whole, with whatever it made for its own use.
        if self.limit == UNLIMITED or discarded.TRAINED * tracker.state_made <= budget.size:
            return
        count = len(self.nodes)
        with unseen():
            budget.reserved = self._drop_discarded() if self._may_have_discarded() else 0
        budget.enforce()
        if len(self.nodes) < count:
            # The calls of a model's layers refer to each other, and so only the collector frees them.
            gc.collect()

    def _may_have_discarded(self) -> bool:
        weights = [value for value in self.tracker.table.values() if value.is_weight]
        hidden = discarded.out_of_sight(weights, naming.namespaces())
        # Looking takes time in proportion to the state, so it waits for a share of that.
        self._looked_at += hidden // 4
        return discarded.TRAINED * hidden > self.budget.size

    def _drop_discarded(self) -> int:
        """Returns the bytes of what is left, if that is little enough to count against the budget."""
        self.watch.check()
        known = [*self.tracker.table.values()]
        found = discarded.find(self.nodes, known, [self.tracker.modules])
        if found.size <= self.budget.size:
            return found.size
        before = set(self.nodes)
        self.nodes[:] = discarded.without(self.nodes, found, known, self.followed(), self.tracker.names)
        gone = before.difference(self.nodes)
        made = {value for node in gone for value in node.outputs}
        for name in [name for name, value in self.tracker.names.items() if value in made]:
            del self.tracker.names[name]
        for optimizer in [key for key, last in self.optimizers.items() if last.first in gone]:
            del self.optimizers[optimizer]
        self.tracker.forget(made)
        self.tracker.modules.forget_dead(found.objects)
        self.stack.forget_modules(found.objects)
        self.budget.forget(made)
        self.trace.births = [node for node in self.trace.births if node not in gone]
        self.reporter.forget(gone)
        if self._cell is not None:
            self._cell = (self._cell[0], sum(node.site.run is not self.stack.run for node in self.nodes))
        return 0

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
        first, last = self.nodes[0], self.nodes[count - 1]
        going = [last] if first.site.run is last.site.run and not last.live else self.nodes[:count]
        for site in {n.site.run: n.site for n in going if n.kind is not Kind.INPUT}.values():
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
