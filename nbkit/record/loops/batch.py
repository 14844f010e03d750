"""Finding a step's batch: what a loader handed out, or what the loop sliced from its data."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nbkit.graph.depend import dependencies, descendants
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a, plain
from nbkit.graph.step import Field, Path
from nbkit.record.loops.compare import Comparison, numbers_in
from nbkit.record.loops.handed import Batch, Handed, Item
from nbkit.record.loops.passes import differentiates, overwrites, place_of
from nbkit.source import loops
from nbkit.source.files import FUNCTIONS
from nbkit.source.stack import CodeSite

_PICKS = ("getitem", "index_select", "narrow", "select", "take")


class Batches:
    def __init__(self, comparison: Comparison, nodes: Sequence[Node], handed: Handed) -> None:
        self.comparison, self.nodes = comparison, nodes
        self.program = comparison.step.training.program
        self._made = {value: node for node in nodes for value in node.outputs}
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs if node.guard is None and node.kind is not Kind.SIZE else ():
                self._users[value].append(node)
        self._values = {value.tracked: value for value in (*self._users, *self._made)}
        self._noted = [batch for node in comparison.step.backward for batch in handed.of(node)]
        # What each field is called, where that is not its value's name.
        self.names: dict[Value, str] = {}
        # For a tensor that one batch had in several places, as `(x, x)` has: the first, with each other one.
        self._twice: dict[Value, set[tuple[Path, Path]]] = defaultdict(set)
        self._handed = self._from_loaders()
        self._sliced = self._slices()
        # The step begins at these, whichever nodes made them.
        self.given = {*self._handed, *self._sliced}
        # After `x, y = get_batch()` the loop's names count, and not those inside that function.
        called = {item.tracked: item.variable for batch in self._noted for item in batch.items if item.direct}
        self.names |= {value: name for value in self._sliced if (name := called.get(value.tracked))}

    def fields(self, kept: Sequence[Node], inputs: Iterable[Value]) -> tuple[list[Field], bool]:
        """The fields among the inputs of the kept nodes, and whether their paths are only their order."""
        inputs = [value for value in inputs if not self._is_state(value)]
        handed = [self._handed[value] for value in inputs if value in self._handed]
        handed += [
            Field(field.value, (*(field.path or ())[: -len(first)], *path), field.batch)
            for field in handed
            for first, path in self._twice.get(field.value, ())
        ]
        others = [v for v in inputs if v not in self._handed and (v in self._sliced or self._differs(v))]
        order = {value: position for position, value in enumerate(self.program.producer) if value in others}
        others.sort(key=order.__getitem__)
        numbered = list(zip(others, self._batch_numbers(others)))
        own = [b for b in self._noted if b.source is self.comparison.steps.loop.syntax]
        if handed or own:
            fields = [*handed, *(Field(value, self._converted(value, own), n) for value, n in numbered)]
            return _renumbered(fields), False
        if not others:
            return self._drawn(kept, inputs), True
        fields = []
        for number in sorted({number for _, number in numbered}):
            fields += self._in_order([value for value, own in numbered if own == number], number, kept)
        return fields, True

    def _in_order(self, values: Sequence[Value], number: int, kept: Sequence[Node]) -> Iterator[Field]:
        """The fields of a batch that no loader gave. One whose place in a tuple is in doubt has no path."""
        weights = [value for node in kept for value in node.inputs if self._is_state(value)]
        modelled = descendants(kept, weights)
        position = {value: i for i, value in enumerate(modelled)}
        meets = [
            min((position[v] for v in descendants(kept, [x]) if v in modelled), default=len(position))
            for x in values
        ]
        # People write a model's input before its target, whichever the loop happened to make first.
        as_made = meets == sorted(meets)
        for site, value in enumerate(values):
            # Inputs are recorded as they are first used, which says nothing of their order in a batch.
            made = value in self._sliced or (value.live is not None and value.live.constant)
            known = (made and as_made) or _stands_out(value, values)
            yield Field(value, (site,) if known else None, number)

    def _differs(self, value: Value) -> bool:
        first = next(iter(self._users[value]), None)
        return (
            not (first and overwrites(first, value))
            and self.comparison.varies(value)
            and not self._is_cached(value)
        )

    def _is_cached(self, value: Value) -> bool:
        """Whether a module made it from nothing in an earlier pass and kept it, as it may a mask."""
        maker = self.program.producer.get(value)
        if maker is None or maker.scope is None:
            return False
        return all(
            node.kind is Kind.OP and not node.random for node in dependencies(self.program.nodes, [value])
        )

    def _from_loaders(self) -> dict[Value, Field]:
        loop = self.comparison.steps.loop.syntax

        def rank(batch: Batch) -> int:
            """The loop's own variables know best what it was given, unless it has reassigned them."""
            if isinstance(batch.source, int):
                return 1
            if batch.source is loop:
                return (
                    2
                    if any(i.variable in batch.reassigned and not i.direct for i in batch.items)
                    or (len(batch.items) == 1 and batch.reassigned)
                    else 0
                )
            return 3 if isinstance(batch.source, ast.Tuple) else 4

        found: dict[Value, tuple[object, int, Path]] = {}
        counts: Counter[object] = Counter()
        for batch in sorted(self._with_unseen(), key=rank):
            pairs = list(self._given_in(batch, certain=rank(batch) < 3))
            for item, value in pairs:
                if name := item.variable if item.direct else None:
                    self.names.setdefault(value, name)
            new = [(item, value) for item, value in pairs if value not in found]
            earlier = next(
                (found[v][:2] for _, v in pairs if v in found and found[v][0] == batch.source), None
            )
            for item, value in new:
                if value in found:
                    self._twice[value].add((found[value][2], item.path))
                found.setdefault(value, (*(earlier or (batch.source, counts[batch.source])), item.path))
                if value.name is None and value not in self.names:
                    self.names[value] = self._name_for(value, item.path)
            counts[batch.source] += bool(new) and earlier is None
        # Batches from several loaders are given side by side, as `zip` gives them.
        sources = list(dict.fromkeys(source for source, _, _ in found.values()))
        return {
            value: Field(value, (sources.index(source), *path) if len(sources) > 1 else path, number)
            for value, (source, number, path) in found.items()
        }

    def _with_unseen(self) -> Iterator[Batch]:
        """The noted batches, and before each those whose losses were added up for the same backward pass.

        The loop's variables no longer held these, so they are known by the lines that used them.
        """
        line, loop = self.comparison.step.training.line, self.comparison.steps.loop.syntax
        own = [item.tracked for batch in self._noted if batch.source is loop for item in batch.items]
        uses: dict[tuple[int, int], list[Value]] = defaultdict(list)
        slots = {}
        for value, users in self._users.items() if len(self.comparison.step.backward) == 1 else ():
            if users and value not in self._made and value not in self.comparison.handed_on:
                slots[value.tracked] = slot = (line(users[0]), users[0].inputs.index(value))
                if value.tracked not in own and not self._is_state(value) and self.comparison.varies(value):
                    uses[slot].append(value)
        for batch in self._noted:
            items = [item for item in batch.items if item.tracked in slots] if batch.source is loop else []
            for row in zip(*(uses[slots[item.tracked]] for item in items if item.tracked)):
                yield batch._replace(items=tuple(i._replace(tracked=v.tracked) for i, v in zip(items, row)))
            yield batch

    def _given_in(self, batch: Batch, certain: bool) -> Iterator[tuple[Item, Value]]:
        """Each item with the input that it is or, after `x = x.view(-1)`, that it was computed from."""

        def is_given(value: Value) -> bool:
            if value in self._made or self._is_state(value):
                return False
            return certain or (self._differs(value) and value not in self.comparison.handed_on)

        items = [(item, self._values[item.tracked]) for item in batch.items if item.tracked in self._values]
        taken = {value for _, value in items if is_given(value)}
        yield from ((item, value) for item, value in items if is_given(value))
        origins = {
            item: [
                v for node in dependencies(self.nodes, [value], state=self.program.state) for v in node.inputs
            ]
            for item, value in items
            if value in self._made and item.variable in batch.reassigned
        }
        given = {item: list(filter(is_given, dict.fromkeys(values))) for item, values in origins.items()}
        for item in sorted(origins, key=lambda item: len(origins[item])):
            found = [value for value in given[item] if value not in taken]
            if len(found) > 1:
                carried = self.comparison.handed_on
                found = [v for v in found if v not in carried and self.comparison.varies(v)] or [
                    v for v in found if v.name == item.variable
                ]
            # After `x, y = distort(x, y)` both may come from `x`, and then only its name can tell which it was.
            rivals = [
                other for other in origins if other.variable != item.variable and given[other] == given[item]
            ]
            if len(found) == 1 and (not rivals or len(given[item]) > 1 or found[0].name == item.variable):
                taken.add(found[0])
                yield item, found[0]

    def _name_for(self, value: Value, path: Path) -> str:
        """A library had the tensor before the user's code did, which may have said `x, y = batch`."""
        if path and isinstance(path[-1], str):
            return path[-1]
        for user in self._users[value] if len(path) == 1 else ():
            for frame in place_of(user).own:
                function = next((node for node in reversed(frame.path) if isinstance(node, FUNCTIONS)), None)
                target = next(loops.unpackings(function), None) if function else None
                element = dict(enumerate(target.elts if target else ())).get(int(path[0]))
                if isinstance(element, ast.Name) and target and target.lineno < frame.line:
                    return element.id
        return "_".join(["batch", *map(str, path)])

    def _slices(self) -> list[Value]:
        """What the loop picks from its data with numbers that Python computed, as in `data[i : i + 8]`."""
        found: dict[Value, Value | None] = {}
        for node in self.nodes:
            if node.kind is not Kind.OP or node.scope is not None or type(node.result) is not Value:
                continue
            picks = plain(node) in _PICKS and self._is_data(node.inputs[0])
            indices = node.inputs[1:]
            if is_a(node, Family.FROM_DATA) and not node.inputs:
                if len(numbers_in(node)) > 1 and self.comparison.has_varying_numbers(node):
                    found[node.result] = None
            elif picks and not indices:
                varies = self.comparison.has_varying_numbers(node, (int, range, np.integer, np.ndarray))
                if varies or not self.comparison.others:
                    found[node.result] = node.inputs[0]
            elif picks and all(self._is_choice(index, found) for index in indices):
                found[node.result] = node.inputs[0]
            elif _packs(node) and all(not v.name and (v in found or self._is_sample(v)) for v in node.inputs):
                found[node.result] = found.get(node.inputs[0])
        for value, data in found.items():
            if value.name is None and data is not None and data.name:
                self.names[value] = data.name
        # `rates[i]` in an update is no part of the batch. What nothing uses yet was fetched for the next step.
        gradients = set(self.comparison.step.backward)
        behind = set(dependencies(self.nodes, roots=gradients, state=self.program.state) or self.nodes)
        ahead = set(self.comparison.handed_on.values())
        return [
            value
            for value in found
            if value in ahead
            or any(n in behind and found.keys().isdisjoint(n.outputs) for n in self._users[value])
        ]

    def _is_sample(self, value: Value) -> bool:
        """Whether Python made it anew for this step, as in `torch.stack([torch.from_numpy(row) for ...])`."""
        carried = value in self.comparison.handed_on
        return self._is_data(value) and not carried and self.comparison.varies(value)

    def _is_choice(self, index: Value, sliced: dict[Value, Value | None]) -> bool:
        """Whether this says which samples to take, as a slice of a permutation does, and is not itself data."""
        from_python = index not in self._made and index.live is not None and index.live.constant
        if index not in sliced and not (from_python and self.comparison.varies(index)):
            return False
        order = sliced.get(index)
        maker = self.program.producer.get(order) if order else None
        return maker is None or maker.random or len(self._users[index]) > 1

    def _is_state(self, value: Value) -> bool:
        return abs(value.memory) in self.program.state

    def _is_data(self, value: Value) -> bool:
        if value in self._made or value in self._handed or self._is_state(value):
            return False
        return not value.requires_grad

    def _batch_numbers(self, values: Sequence[Value]) -> list[int]:
        """With accumulation a line takes a batch again after each backward pass."""
        passes, count = {}, 0
        for node in self.nodes:
            passes[node] = count
            count += differentiates(node)
        earlier: dict[object, list[int]] = defaultdict(list)
        numbers = []
        for value in values:
            first = self._made.get(value) or next(iter(self._users[value]), self.nodes[0])
            seen = earlier[self.comparison.step.training.line(first)]
            seen += [] if passes[first] in seen else [passes[first]]
            numbers.append(seen.index(passes[first]))
        return numbers

    def _converted(self, value: Value, batches: Sequence[Batch]) -> Path | None:
        """The path of the array in `torch.from_numpy(array)`, if the loop was handed that array."""
        site = value.site
        call = site.own[-1].path[-1] if isinstance(site, CodeSite) and site.own else None
        if not (isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.Name)):
            return None
        name = call.args[0].id
        items = (item for batch in batches for item in batch.items if item.direct)
        return next((item.path for item in items if item.variable == name), None)

    def _drawn(self, kept: Sequence[Node], inputs: Sequence[Value]) -> list[Field]:
        """With no batch from outside: what the step draws for its model, or else its named inputs."""
        weights = [value for node in kept for value in node.inputs if self._is_state(value)]
        modelled = descendants(kept, weights)
        draws = [value for node in kept if node.random for value in node.outputs]
        drawn = {*draws, *descendants(kept, draws)} - modelled.keys()
        in_model = {node for node in kept if node.scope or not modelled.keys().isdisjoint(node.outputs)}
        drawn &= {value for node in in_model for value in node.inputs}
        values = [v for node in kept if node not in in_model for v in node.outputs if v in drawn and v.name]
        if len({value.name for value in values}) < len(values):
            return []
        values = values or [value for value in inputs if value.name]
        return [
            Field(value, (position,) if value in drawn or _stands_out(value, values) else None, drawn=True)
            for position, value in enumerate(values)
        ]


def _packs(node: Node) -> bool:
    """Whether it only finishes a batch, which is `x` in `x = data[i : i + 8].float()`."""
    named = node.name is not None and is_a(node, Family.CAST | Family.RESHAPE)
    return bool(node.inputs) and (named or is_a(node, Family.JOIN))


def _stands_out(value: Value, among: Sequence[Value]) -> bool:
    """Whether a tensor in the wrong place would show by its type."""
    alike = {
        v.name or v for v in among if (v.dtype, tuple(v.shape[1:])) == (value.dtype, tuple(value.shape[1:]))
    }
    return len(alike) == 1


def _renumbered(fields: Sequence[Field]) -> list[Field]:
    """A batch that was only evaluated leaves a gap in the numbers."""
    numbers = sorted({field.batch for field in fields})
    return [Field(field.value, field.path, numbers.index(field.batch)) for field in fields]
