"""What a program holds under each module, function and name: the tables that addresses are read from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Frame, Scope, Site, Variable


@dataclass(eq=False)
class Call:
    """One call of a module: the positions of its first and last nodes, and what it returned."""

    scope: Scope
    start: int
    end: int
    value: Value | None


class Entry(NamedTuple):
    """One value of a variable, or one result of an op."""

    value: Value
    position: int
    # The module call and the code that it belongs to.
    scope: Scope | None
    site: Site
    is_op: bool = False


Table = dict[str, list[Entry]]


class Index:
    """Each table is in the order of the nodes, and is made when it is first needed."""

    def __init__(self, nodes: Sequence[Node], silent: Container[Node]) -> None:
        self.nodes = nodes
        self._numbered = [(position, node) for position, node in enumerate(nodes) if node not in silent]

    @cached_property
    def position(self) -> dict[Value, int]:
        return {value: position for position, node in enumerate(self.nodes) for value in node.outputs}

    @cached_property
    def by_identity(self) -> dict[Tracked, Value]:
        return {value.tracked: value for value in self.position}

    @cached_property
    def writes(self) -> dict[int, list[int]]:
        """By memory, the positions of the nodes that write to it."""
        found = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for memory in node.writes if not node.error else ():
                found[memory].append(position)
        return dict(found)

    @cached_property
    def named(self) -> dict[str | None, list[Value]]:
        """The values of a listing, by name. Their numbers here make their labels."""
        shown = (node for _, node in self._numbered if not node.quiet)
        found = defaultdict(list)
        for value in dict.fromkeys(v for node in shown for v in (*node.inputs, *node.outputs)):
            found[value.name].append(value)
        return dict(found)

    @cached_property
    def call_of(self) -> dict[Scope, Call]:
        found: dict[Scope, Call] = {}
        for position, node in self._numbered:
            # A read of `training` outside any module has a scope, and is no call.
            if node.scope is not None and (node.kind is not Kind.SETTING or node.scope.result):
                for scope in node.scope.outward():
                    if scope not in found:
                        found[scope] = Call(scope, position, position, self._returned(scope))
                    found[scope].end = position
        todo = list(found.values())
        for outer in todo:
            for scope in outer.scope.passing:
                if scope not in found and (value := self._returned(scope)) is not None:
                    position = max(outer.start, self.position[value])
                    todo.append(found.setdefault(scope, Call(scope, position, position, value)))
        return found

    @cached_property
    def calls(self) -> dict[str, list[Call]]:
        """By the module's path."""
        found = defaultdict(list)
        for call in sorted(self.call_of.values(), key=lambda call: call.start):
            found[call.scope.module.path].append(call)
        return dict(found)

    @cached_property
    def variables(self) -> Table:
        """By `path.variable` and by `function.variable`. What a function returned is under its name."""
        table: Table = defaultdict(list)
        # The keys whose last value was `handed`, with the sites that have assigned it in that call.
        unsettled: dict[str, set[Site]] = {}
        for entry, variable in sorted(self._assignments(), key=lambda pair: pair[0].position):
            for key in _keys(entry, variable):
                entries, sites = table[key], unsettled.pop(key, set())
                if sites and self._is_same_call(entries[-1], entry, variable, sites):
                    entries.pop()
                else:
                    sites = set()
                if not entries or entries[-1].value is not entry.value:
                    entries.append(entry)
                    if variable.handed:
                        unsettled[key] = {*sites, entry.site}
        return dict(table)

    @cached_property
    def ops(self) -> Table:
        """By `path.op`, or by `function.op` outside any module."""
        table: Table = defaultdict(list)
        for position, node in self._numbered:
            if node.outputs and not node.quiet and node.kind in (Kind.OP, Kind.BACKWARD):
                owner = node.module or node.source.function
                table[f"{owner}.{node.op}"].append(
                    Entry(node.outputs[0], position, node.scope, node.site, True)
                )
        return {key: entries for key, entries in table.items() if key[0] != "<"}

    def _returned(self, scope: Scope, part: int | None = None, inner: int | None = None) -> Value | None:
        if not isinstance(scope.result, tuple):
            return self.by_identity.get(scope.result) if scope.result and part is None else None
        items = scope.result if part is None else scope.result[part : part + 1]
        tensors = next(filter(None, items), ())
        # An item with one tensor is not a tuple of them, or else is that tensor being unpacked by rows.
        wanted = tensors[:1] if inner is None else tensors[inner : inner + 1] if len(tensors) > 1 else ()
        return self.by_identity.get(wanted[0]) if wanted else None

    def _assignments(self) -> Iterator[tuple[Entry, Variable]]:
        for position, node in self._numbered:
            for variable in node.site.variables if node.outputs and node.kind is not Kind.INPUT else ():
                if variable.inner is None and (value := _part_of(node, variable.part)) is not None:
                    yield Entry(value, position, node.scope, node.site), variable
            # No call made an input, so the functions whose running line mentions it stand in.
            if node.kind is Kind.INPUT and node.name and node.name.isidentifier():
                for depth, frame in enumerate(node.stack):
                    if not frame.library and node.name in re.findall(r"\w+", frame.text):
                        yield Entry(node.result, position, None, node.site), Variable(depth, node.name)
        for scope, call in self.call_of.items():
            for variable in scope.site.variables:
                if (value := self._returned(scope, variable.part, variable.inner)) is not None:
                    yield Entry(value, call.end, scope.parent, scope.site), variable

    def _is_same_call(self, earlier: Entry, entry: Entry, variable: Variable, sites: set[Site]) -> bool:
        """Whether two values come from one run of the function that returns them, so the first is void."""
        depth = variable.depth + bool(variable.name)
        callers = earlier.site.frames[:depth]
        between = self.nodes[earlier.position + 1 : entry.position + 1]
        if any(node.kind is Kind.OP and node.stack[:depth] != callers for node in between):
            return False
        return entry.site not in sites or any(frame.loops for frame in entry.site.frames[depth:])


def _part_of(node: Node, part: int | None) -> Value | None:
    if part is None:
        return node.outputs[0]
    items = node.result[part : part + 1] if isinstance(node.result, (tuple, list)) else ()
    return next((item for item in items if isinstance(item, Value)), None)


def _keys(entry: Entry, variable: Variable) -> Iterator[str]:
    frame: Frame = entry.site.frames[variable.depth]
    # A cell's variables are the program's names, and a module's result is under its path.
    is_function = frame.function[0] != "<" and not (
        frame.function == "forward" and (entry.scope or entry.value.live)
    )
    if not variable.name:
        if is_function and not frame.library:
            yield frame.function
        return
    # A `Sequential` hands its layers' results on in a variable called `input`, which would mislead.
    if entry.scope is not None and not (frame.library and frame.unit == "container.py"):
        yield f"{entry.scope.module.path}.{variable.name}"
    if is_function and (entry.scope is None or not frame.library):
        yield f"{frame.function}.{variable.name}"
