"""Nesting ops into groups: module calls, function calls, loops and their passes.

Ops run one after another, so a group is always a range of them.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Frame, Scope, Site

# Deeper calls are flattened, so that a recursive function cannot exhaust our own stack.
_DEEPEST = 30
# The usual names of functions that only hand a call on, and those of lambdas and comprehensions.
_NAMELESS = re.compile(r"forward|inner|wrapper|wrapped(_\w+)?|decorate_\w+|<.*>")

# A "roll" holds equal groups, a "part" is a slice of a long list, and for a "run" see `draw.runs`.
GroupKind = Literal["root", "module", "function", "loop", "pass", "roll", "part", "run"]


@dataclass(eq=False)
class Group:
    kind: GroupKind
    title: str
    start: int
    stop: int = 0
    # Groups, and the positions of single ops.
    children: list[Group | int] = field(default_factory=list, repr=False)
    scope: Scope | None = None
    library: bool = False
    # A module's path, and the expression that called it.
    path: str = ""
    caller: Frame | None = field(default=None, repr=False)
    # The inputs and state that are drawn inside it.
    sources: list[Node] = field(default_factory=list, repr=False)
    parent: Group | None = field(default=None, repr=False)
    # For a rolled loop whose passes differ: the one to draw.
    typical: Group | None = field(default=None, repr=False)
    # For a loop that only looks after weights, as an optimizer would: its line of code.
    chore: str = ""

    @property
    def groups(self) -> list[Group]:
        return [child for child in self.children if isinstance(child, Group)]

    @property
    def is_rolled_loop(self) -> bool:
        return self.kind == "roll" and self.groups[0].kind == "pass"

    def outward(self) -> Iterator[Group]:
        group: Group | None = self
        while group is not None:
            yield group
            group = group.parent

    def __contains__(self, position: int) -> bool:
        return self.start <= position < self.stop


Child = Group | int


def span(child: Child) -> range:
    return range(child, child + 1) if isinstance(child, int) else range(child.start, child.stop)


def around(kind: GroupKind, title: str, children: Sequence[Child], library: bool = False) -> Group:
    return Group(
        kind, title, span(children[0]).start, span(children[-1]).stop, list(children), library=library
    )


def can_open(group: Group) -> bool:
    """A layer of one op has nothing more to show."""
    return group.kind != "module" or group.stop - group.start > 1 or bool(group.groups)


@dataclass(frozen=True)
class _Level:
    """One of the groups around an op."""

    kind: GroupKind
    title: str
    # The code that entered it. Meeting the same place twice means that a loop has come round.
    place: Hashable
    scope: Scope | None = None
    # A hook of the user's does not make a call of a library's module into two.
    library: bool = field(default=False, compare=False)
    caller: Frame | None = None


class _Open(NamedTuple):
    level: _Level
    group: Group
    places: set[Hashable]


def step_loops(ops: Sequence[Node]) -> set[str]:
    """The loops of which a step is one pass: those around its backward passes, unless one accumulates."""
    passes = [node for node in ops if node.kind is Kind.BACKWARD]
    loops = [[level.title for level in _levels(node) if level.kind == "loop"] for node in passes]
    accumulating = {own[-1] for node, own in zip(passes, loops) if own and _runs_twice(node, passes)}
    return {title for own in loops for title in own} - accumulating


def _runs_twice(node: Node, nodes: Sequence[Node]) -> bool:
    return sum(other.site is node.site for other in nodes) > 1


def nest(ops: Sequence[Node], unframed: Container[str] = ()) -> Group:
    """The loops whose titles are in `unframed` get no group."""
    root = Group("root", "", 0)
    chain = [_Open(_Level("root", "", None), root, set())]
    known: dict[tuple[Site, Scope | None], list[_Level]] = {}
    constructors = []
    for position, node in enumerate(ops):
        if (node.site, node.scope) not in known:
            known[node.site, node.scope] = [level for level in _levels(node) if level.title not in unframed]
        levels = known[node.site, node.scope]
        shared = 1
        while shared < min(len(chain), len(levels)) and chain[shared].level == levels[shared]:
            shared += 1
        own_place = (node.site, node.op)
        if (levels[shared].place if shared < len(levels) else own_place) in chain[shared - 1].places:
            shared = _pass_to_restart(chain, shared, ops, position)
        del chain[shared:]
        for level in levels[shared:]:
            group = Group(level.kind, level.title, position, scope=level.scope, library=level.library)
            group.path, group.caller = level.scope.module.path if level.scope else "", level.caller
            if level.kind == "module" and level.scope is None:
                constructors.append(group)
            chain[-1].group.children.append(group)
            chain[-1].places.add(level.place)
            chain.append(_Open(level, group, set()))
        chain[-1].group.children.append(position)
        chain[-1].places.add(own_place)
        for entry in chain:
            entry.group.stop = position + 1
    for group in constructors:
        group.path = owner([v for node in ops[group.start : group.stop] for v in node.outputs if v.is_weight])
    return root


def owner(state: Sequence[Value]) -> str:
    """The path of the module that holds all of this state."""
    paths = [value.name.split(".")[:-1] for value in state if value.name]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))
    return ".".join(parts[0] for parts in shared)


def _pass_to_restart(chain: list[_Open], shared: int, ops: Sequence[Node], position: int) -> int:
    """For an op at a place that was met before: the depth of the pass that has ended, if one has."""
    for depth in range(shared - 1, 0, -1):
        level, group, _ = chain[depth]
        if level.kind == "module" or level.library:
            break
        if level.kind == "pass":
            # One line in the middle of a pass can repeat by itself, as `sum(losses)` does.
            first, previous, this = (_lines(ops[at]) for at in (group.start, position - 1, position))
            return shared if this == previous != first else depth
    return shared


def _lines(node: Node) -> list[int]:
    return [frame.line for frame in node.stack if not frame.library]


def _levels(node: Node) -> list[_Level]:
    """The groups around an op, outermost first, from its call stack and its module calls."""
    scopes = list(node.scope.outward()) if node.scope else []
    levels = [_Level("root", "", None)]
    caller: Frame | None = None
    for depth, frame in enumerate(node.stack):
        while scopes and len(scopes[-1].site.frames) <= depth:
            levels.append(_module_level(scopes.pop(), node, scopes))
        if caller is not None and frame.function == "__init__":
            if kind := _constructed(caller):
                levels.append(_Level("module", kind, (caller, kind), None, frame.library, caller))
        elif caller is not None and _deserves_a_box(frame):
            levels.append(
                _Level("function", frame.function, (caller, frame.function), None, frame.library, caller)
            )
        for line in () if frame.library else frame.loops:
            title = str(replace(frame, line=line))
            levels += [_Level("loop", title, (node.site.run, title)), _Level("pass", title, None)]
        caller = frame
    while scopes:
        levels.append(_module_level(scopes.pop(), node, scopes))
    return levels[:_DEEPEST]


def _module_level(scope: Scope, node: Node, inner: list[Scope]) -> _Level:
    """A module is a library's if none of the user's code lies between its call and the next one in."""
    own = node.stack[len(scope.site.frames) : len(inner[-1].site.frames) if inner else None]
    library = all(frame.library for frame in own)
    return _Level(
        "module",
        scope.module.kind,
        scope.site.frames[-1:],
        scope,
        library,
        next(reversed(scope.site.frames), None),
    )


def _constructed(caller: Frame) -> str | None:
    """The class as its caller wrote it; None for `super().__init__()`, which is the same construction."""
    expression = caller.text[slice(*caller.columns)] if caller.columns else ""
    callee = re.match(r"[\w.\[\]]*?(\w+)\(", expression)
    if callee is None or "__init__" in expression:
        return None
    # A library's `cls(...)` does not say what is made.
    return None if caller.library and callee[1].islower() else callee[1]


def _deserves_a_box(frame: Frame) -> bool:
    if _NAMELESS.fullmatch(frame.function):
        return False
    return not (frame.library and frame.function.startswith("_"))
