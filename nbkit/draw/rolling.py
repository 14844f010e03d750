"""Tidying groups: repeats roll up, empty wrappers go, and long lists are cut into parts."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from nbkit.draw.groups import Group
from nbkit.graph.node import Node

Child = Group | int

# A graph this small is drawn op by op, loops and all.
_TINY = 12
# The longest pattern that is looked for, such as Conv2d, BatchNorm2d, ReLU, Dropout.
_LONGEST_PATTERN = 6
_MOST_CHILDREN = 48
_PARTS = 12


def tidy(root: Group, ops: Sequence[Node]) -> None:
    # A function around all of a script, such as its `main`, says nothing.
    in_script = bool(ops) and all(frame.cell is None for frame in ops[0].stack)
    while in_script and len(root.children) == 1 and root.groups and root.groups[0].kind == "function":
        root.children = root.groups[0].children
    _Tidier(ops).tidy(root)


def span(child: Child) -> range:
    return range(child, child + 1) if isinstance(child, int) else range(child.start, child.stop)


def _around(kind: str, title: str, children: Sequence[Child]) -> Group:
    return Group(kind, title, span(children[0]).start, span(children[-1]).stop, list(children))


class _Tidier:
    def __init__(self, ops: Sequence[Node]) -> None:
        self.ops = ops
        # Children that may stand for one another get the same number.
        self._numbers: dict[Hashable, int] = {}

    def tidy(self, group: Group) -> None:
        children: list[Child] = []
        for child in group.children:
            if isinstance(child, Group):
                self.tidy(child)
            children += child.children if isinstance(child, Group) and self._needless(child) else [child]
        if group.kind == "loop" and len(children) == 1 and isinstance(children[0], Group):
            children = children[0].children
        elif group.kind == "loop" and self._runs_through_layers(children):
            children = [layer for one_pass in group.groups for layer in one_pass.children]
        if len(self.ops) > _TINY:
            children = self._rolled(children)
        group.children = self._in_parts(children)

    def _needless(self, group: Group) -> bool:
        if group.kind == "loop":
            return len(group.children) == 1 or not any(g.kind in ("pass", "part") for g in group.groups)
        if group.kind == "function" and group.library and any(inner.scope for inner in group.groups):
            return True  # a decorator around `forward`
        return group.kind == "function" and len(group.children) == 1 and (group.library or not group.groups)

    def _runs_through_layers(self, passes: list[Child]) -> bool:
        """Whether this is `for layer in layers: x = layer(x)`, which reads best as the layers."""
        modules = set()
        for one_pass in passes:
            inner = one_pass.children if isinstance(one_pass, Group) else []
            if len(inner) != 1 or isinstance(inner[0], int) or inner[0].scope is None:
                return False
            modules.add(inner[0].scope.module)
        return len(modules) == len(passes)

    def _number(self, child: Child) -> int:
        nodes = [self.ops[position] for position in span(child)]
        if isinstance(child, int):
            key: Hashable = (nodes[0].site, nodes[0].op, nodes[0].error)
        elif child.kind == "pass":
            # Sizes are left out: a sequence grows, and the last batch is short.
            key = (child.title, *((node.op, node.source, node.error) for node in nodes))
        else:
            key = (child.title, *(_work(node) for node in nodes))
        return self._numbers.setdefault(key, len(self._numbers))

    def _rolled(self, children: list[Child]) -> list[Child]:
        if len(children) < 2:
            return children
        numbers = [self._number(child) for child in children]
        rolled: list[Child] = []
        at = 0
        while at < len(children):
            length, times = _repeat_at(numbers, at)
            units = [children[at + i * length : at + (i + 1) * length] for i in range(times)]
            if times > 1 and self._worth_rolling(units):
                members = [self._as_one(unit) for unit in units]
                rolled.append(_around("roll", members[0].title, members))
                at += length * times
            else:
                rolled.append(children[at])
                at += 1
        return rolled

    def _worth_rolling(self, units: list[list[Child]]) -> bool:
        first = units[0][0]
        if len(units) > 2 or (isinstance(first, Group) and first.kind == "pass"):
            return True
        return sum(len(span(child)) for child in units[0]) > _LONGEST_PATTERN

    def _as_one(self, unit: list[Child]) -> Group:
        if len(unit) == 1 and isinstance(unit[0], Group):
            return unit[0]
        titles = [self.ops[child].op if isinstance(child, int) else child.title for child in unit]
        return _around("part", ", ".join(titles), unit)

    def _in_parts(self, children: list[Child]) -> list[Child]:
        if len(children) <= _MOST_CHILDREN:
            return children
        by_run = itertools.groupby(children, lambda child: self.ops[span(child).start].site.run)
        parts = [list(part) for _, part in by_run]
        if not 1 < len(parts) <= _MOST_CHILDREN:
            size = max(_PARTS, -(-len(children) // _PARTS))
            parts = [children[at : at + size] for at in range(0, len(children), size)]
        return [part[0] if len(part) == 1 else self._part(part) for part in parts]

    def _part(self, children: list[Child]) -> Group:
        part = _around("part", "", self._in_parts(children))
        first, last = self.ops[part.start].source, self.ops[part.stop - 1].source
        if first.unit != last.unit:
            part.title = f"{first.unit} to {last.unit}"
        elif first.line < last.line and not first.loops:
            part.title = f"{first.unit}, lines {first.line} to {last.line}"
        else:
            part.title = f"ops {part.start + 1:,} to {part.stop:,}"
        return part


def _work(node: Node) -> Hashable:
    return (node.op, node.shape, node.error, *(tuple(value.shape) for value in node.inputs))


def _repeat_at(numbers: list[int], at: int) -> tuple[int, int]:
    """The length of the pattern that repeats furthest from here, and how many times it comes.

    >>> _repeat_at([7, 1, 2, 1, 2, 1, 2, 1], 1)
    (2, 3)
    """
    best = (1, 1)
    for length in range(1, _LONGEST_PATTERN + 1):
        pattern, times = numbers[at : at + length], 1
        while numbers[at + times * length : at + (times + 1) * length] == pattern:
            times += 1
        if times > 1 and length * times > best[0] * best[1]:
            best = (length, times)
    return best
