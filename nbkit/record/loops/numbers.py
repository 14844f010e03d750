"""Python numbers that differ between steps: those that follow the size of the batch, and the rest.

After `b, t, c = x.shape` the recorded numbers hold for one size. If the loop had batches of other sizes,
as its last one usually is, the step looks up the numbers that were recorded for the size that it is given.
Any other size fails the guards. With `assume` it goes on, and a number that followed a rule follows it still.
"""

from __future__ import annotations

import itertools
import math
from functools import cached_property

from nbkit.graph import primitives
from nbkit.graph.node import Built, Kind, Node, Value
from nbkit.graph.origin import Site
from nbkit.graph.step import Rule, Sizes, in_case, size_case, sizes_in_case
from nbkit.graph.structure import replace
from nbkit.record.loops.compare import PYTHON_DATA, Comparison, numbers_in, same_numbers
from nbkit.record.loops.passes import Stretch

Shapes = tuple[tuple[int | str | None, ...], ...]
_MOST_CASES = 256


class Numbers:
    def __init__(self, comparison: Comparison, nodes: list[Node], batch: list[Value]) -> None:
        self.comparison, self.step, self.nodes = comparison, comparison.step, nodes
        uses = {value: (node, i) for node in reversed(nodes) for i, value in enumerate(node.inputs)}
        self._uses = {value: uses[value] for value in batch if value in uses and not value.has_free_size}
        # A step for each size of batch, beginning with this one.
        self.cases: dict[Shapes | None, Stretch] = {self._shapes(self.step): self.step}
        for other in reversed(comparison.alike):
            shapes = self._shapes(other)
            if (
                shapes
                and shapes not in self.cases
                and len(self.cases) < _MOST_CASES
                and self._runs_alike(other)
            ):
                self.cases[shapes] = other
        self._same_size = [
            (case, other) for other in comparison.others if (case := self.cases.get(self._shapes(other)))
        ]
        # The nodes with a number that varied for another reason, each with two of its values.
        self.frozen: dict[Node, tuple[object, object]] = {}
        self._case: Value | None = None
        self._looked_up: dict[tuple[object, ...], Value] = {}
        self._added: list[Node] = []

    def generalised(self) -> dict[Node, list[Node]]:
        """What stands for each node in a step that takes every recorded size."""
        found = {}
        for node in self.nodes:
            changed = self._guard(node) if node.guard else self._op(node)
            found[node], self._added = [*self._added, changed], []
        return found

    def _shapes(self, step: Stretch) -> Shapes | None:
        twins = [(step.twin(node, self.step), i) for node, i in self._uses.values()]
        found = [tuple(twin.inputs[i].shape) for twin, i in twins if twin and i < len(twin.inputs)]
        return tuple(found) if len(found) == len(twins) else None

    def _runs_alike(self, other: Stretch) -> bool:
        """Whether the other step has these very nodes, joined in the same way. A branch on a size may not."""
        theirs: dict[Value, Value] = {}
        for node in self.nodes:
            twin = other.twin(node, self.step)
            if twin is None or (len(twin.inputs), len(twin.outputs)) != (len(node.inputs), len(node.outputs)):
                if node.guard is None:
                    return False
                continue
            if any(theirs.get(ours, value) is not value for ours, value in zip(node.inputs, twin.inputs)):
                return False
            if len(numbers_in(twin)) != len(numbers_in(node)):
                return False
            theirs.update(zip(node.outputs, twin.outputs))
        made = {value for node in other.body for value in node.outputs}
        given = [
            v
            for n in self.nodes
            if n.guard is None
            for v in zip(n.inputs, other.by_part[self.step.part[n]].inputs)
        ]
        return not any(
            value in made or (ours.live is not None and ours.shape != value.shape)
            for ours, value in given
            if ours not in theirs and ours not in self._uses
        )

    def _guard(self, node: Node) -> Node:
        twins = [case.twin(node, self.step) or node for case in self.cases.values()]
        read = tuple(twin.guard.expected for twin in twins if twin.guard)
        if node.func is not primitives.sizes or len(set(read)) == 1:
            return node
        return node.copy(func=sizes_in_case, args=(*node.args, read, self._which(node.site)))

    def _op(self, node: Node) -> Node:
        ours = numbers_in(node)
        if not ours or node not in self.step.part:
            return node
        varying: dict[int, tuple[object, object]] = {}
        for case, other in self._same_size:
            first, second = (numbers_in(step.twin(node, self.step) or node) for step in (case, other))
            varying |= {i: pair for i, pair in enumerate(zip(first, second)) if not same_numbers(*pair)}
        columns = list(zip(*(numbers_in(case.by_part[self.step.part[node]]) for case in self.cases.values())))
        new: list[object] = list(ours)
        for i, column in enumerate(columns):
            unlike = next((number for number in column if not same_numbers(number, column[0])), None)
            if unlike is None or i in varying:
                continue
            if node.kind is Kind.OP and all(type(number) in (int, float, range) for number in column):
                new[i] = self._look_up(column, node.site)
            else:
                varying[i] = (column[0], unlike)
        if varying:
            self.frozen[node] = next(iter(varying.values()))
        if not any(isinstance(item, Value) for item in new):
            return node
        items = iter(new)
        args, kwargs = replace(
            (node.args, node.kwargs),
            PYTHON_DATA,
            lambda item: item if isinstance(item, Built) else next(items),
        )
        return node.copy(args=args, kwargs=kwargs)

    @cached_property
    def _dims(self) -> dict[tuple[int, int], Sizes]:
        """The sizes that tell the cases apart, each a field and a dimension, with what it is in each case."""
        cases = [shapes for shapes in self.cases if shapes is not None]
        found: dict[Sizes, tuple[int, int]] = {}
        for i, shape in enumerate(cases[0]):
            for dim in range(len(shape)):
                sizes = (dict(enumerate(shapes[i])).get(dim) for shapes in cases)
                # Labels mostly tell nothing more than their inputs, and a pruned step need not wait for them.
                found.setdefault(tuple(size if isinstance(size, int) else None for size in sizes), (i, dim))
        return {at: column for column, at in found.items() if len(set(column)) > 1}

    @cached_property
    def _sizes(self) -> tuple[Sizes, ...]:
        return tuple(zip(*self._dims.values()))

    def _which(self, site: Site) -> Value:
        if self._case is None:
            tensors = [list(self._uses)[i] for i, _ in self._dims]
            dims = tuple(dim for _, dim in self._dims)
            self._case = self._add("case", size_case, (tensors, dims, self._sizes), site)
        return self._case

    def _look_up(self, numbers: tuple[object, ...], site: Site) -> Value:
        key = (*numbers, *map(type, numbers))
        if key not in self._looked_up:
            label = " or ".join(map(str, list(dict.fromkeys(numbers))[:3]))
            self._looked_up[key] = self._add(
                label, in_case, (numbers, self._which(site), _rule(numbers, self._sizes)), site
            )
        return self._looked_up[key]

    def _add(self, label: str, func: object, args: tuple[object, ...], site: Site) -> Value:
        value = Value((), None, None, False, site)
        value.label = label
        node = Node("size", func, args, {}, value, site)
        node.kind, node.quiet = Kind.SIZE, func is size_case
        self._added.append(node)
        return value


def _rule(numbers: tuple[object, ...], cases: tuple[Sizes, ...]) -> Rule | None:
    """The simplest rule that gives each of these numbers from the sizes of its case.

    >>> _rule((64, 24), ((8,), (3,))), _rule((7, 2, 4), ((8,), (3,), (5,))), _rule((7, 2), ((8,), (3,)))
    ((8, (0,), 0), (1, (0,), -1), None)
    """
    whole = [number for number in numbers if type(number) is int]
    usable = [i for i, column in enumerate(zip(*cases)) if None not in column]
    products = [at for count in (1, 2, 3) for at in itertools.combinations_with_replacement(usable, count)]
    for shifted, at in itertools.product((False, True), products) if len(whole) == len(numbers) else ():
        sizes = [math.prod(case[i] or 0 for i in at) for case in cases]
        points = dict(zip(sizes, whole))
        # Some line goes through any two points, so that would show nothing.
        if len(points) < 2 + shifted:
            continue
        (a, first), (b, second) = list(points.items())[:2]
        factor = (first - second) // (a - b)
        offset = first - factor * a if shifted else 0
        if [factor * size + offset for size in sizes] == whole:
            return factor, at, offset
    return None
