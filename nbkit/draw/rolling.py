"""Rolling up repeats, and cutting long lists into parts."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from nbkit.draw.groups import Child, Group, around, span
from nbkit.graph.node import Kind, Node

# A graph this small is drawn op by op, loops and all.
_TINY = 12
# The longest pattern that is looked for, such as Conv2d, BatchNorm2d, ReLU, Dropout.
_LONGEST_PATTERN = 6
_MOST_CHILDREN = 48
_PARTS = 12


class Roller:
    def __init__(self, ops: Sequence[Node]) -> None:
        self.ops = ops
        # Children that may stand for one another get the same number.
        self._numbers: dict[Hashable, int] = {}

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

    def rolled(self, children: list[Child]) -> list[Child]:
        if len(children) < 2 or len(self.ops) <= _TINY:
            return children
        kinds = {child.title if isinstance(child, Group) else self.ops[child].site for child in children}
        if len(kinds) == len(children):
            # Nothing comes twice, as in most passes of a long loop.
            return children
        numbers = [self._number(child) for child in children]
        rolled: list[Child] = []
        at = 0
        while at < len(children):
            length, times = _repeat_at(numbers, at)
            units = [children[at + i * length : at + (i + 1) * length] for i in range(times)]
            if times > 1 and self._worth_rolling(units):
                members = [self._as_one(unit) for unit in units]
                rolled.append(around("roll", members[0].title, members))
                at += length * times
            else:
                rolled.append(children[at])
                at += 1
        return rolled

    def whole_loop(self, passes: list[Group]) -> Group | None:
        """One roll for all the passes, although some of them also log, evaluate or update."""
        if len(passes) < 2 or len(self.ops) <= _TINY:
            return None
        roll = around("roll", passes[0].title, passes)
        numbers = {one: self._number(one) for one in passes}
        counts = Counter(numbers.values())
        if len(counts) > 1:
            # Of the passes in which the most optimizers step, the last of the commonest kind.
            roll.typical = max(
                reversed(passes), key=lambda one: (self._optimizers(one), counts[numbers[one]])
            )
        return roll

    def _optimizers(self, group: Group) -> int:
        return len({node.site for node in self.ops[group.start : group.stop] if is_optimizer_step(node)})

    def _worth_rolling(self, units: list[list[Child]]) -> bool:
        first = units[0][0]
        if len(units) > 2 or (isinstance(first, Group) and first.kind == "pass"):
            return True
        return sum(len(span(child)) for child in units[0]) > _LONGEST_PATTERN

    def _as_one(self, unit: list[Child]) -> Group:
        if len(unit) == 1 and isinstance(unit[0], Group):
            return unit[0]
        titles = [self.ops[child].op if isinstance(child, int) else child.title for child in unit]
        if all(isinstance(child, Group) and child.kind == "pass" for child in unit):
            return around("part", f"{len(unit)} passes of {titles[0]}", unit)
        return around("part", ", ".join(titles), unit)

    def in_parts(self, children: list[Child]) -> list[Child]:
        if len(children) <= _MOST_CHILDREN:
            return children
        by_run = itertools.groupby(children, lambda child: self.ops[span(child).start].site.run)
        parts = [list(part) for _, part in by_run]
        if not 1 < len(parts) <= _MOST_CHILDREN:
            size = max(_PARTS, -(-len(children) // _PARTS))
            parts = [children[at : at + size] for at in range(0, len(children), size)]
        return [part[0] if len(part) == 1 else self._part(part) for part in parts]

    def _part(self, children: list[Child]) -> Group:
        part = around("part", "", self.in_parts(children))
        first, last = self.ops[part.start].source, self.ops[part.stop - 1].source
        if first.unit != last.unit:
            part.title = f"{first.unit} to {last.unit}"
        elif first.line < last.line and not first.loops:
            part.title = f"{first.unit}, lines {first.line} to {last.line}"
        else:
            part.title = f"ops {part.start + 1:,} to {part.stop:,}"
        return part


def is_optimizer_step(node: Node) -> bool:
    return node.kind is Kind.UPDATE and max(node.writes, default=0) > 0


def twins(ops: Sequence[Node], member: Group, other: Group) -> dict[int, int]:
    """For the ops of one member of a roll, the positions of those that do the same in another, if any do."""
    if member.parent is None or member.parent.typical is None:
        return dict(zip(span(member), span(other)))
    theirs = defaultdict(list)
    for at in reversed(span(other)):
        theirs[ops[at].site, ops[at].op].append(at)
    # In order; and if an inner loop ran for longer here, its last pass there stands for the rest.
    return {
        at: left.pop() if len(left) > 1 else left[0]
        for at in span(member)
        if (left := theirs[ops[at].site, ops[at].op])
    }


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
