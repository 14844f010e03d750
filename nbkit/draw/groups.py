"""Nesting ops into groups: module calls, function calls, loops and their passes.

Ops run one after another, so a group is always a range of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.graph.node import Node
from nbkit.graph.origin import Frame, Scope, Site

# Deeper calls are flattened, so that a recursive function cannot exhaust our own stack.
_DEEPEST = 30
_PLUMBING = frozenset("forward wrapper wrapped inner decorate_context decorate_autocast <module>".split())


@dataclass(eq=False)
class Group:
    """`kind` is "root", "module", "function", "loop", "pass", "roll" (equal groups) or "part" (a slice)."""

    kind: str
    title: str
    start: int
    stop: int = 0
    # Groups, and the positions of single ops.
    children: list[Group | int] = field(default_factory=list, repr=False)
    scope: Scope | None = None
    library: bool = False
    # The inputs and state that are drawn inside it.
    sources: list[Node] = field(default_factory=list, repr=False)
    parent: Group | None = field(default=None, repr=False)

    @property
    def groups(self) -> list[Group]:
        return [child for child in self.children if isinstance(child, Group)]

    def outward(self) -> Iterator[Group]:
        group: Group | None = self
        while group is not None:
            yield group
            group = group.parent

    def __contains__(self, position: int) -> bool:
        return self.start <= position < self.stop


class _Level(NamedTuple):
    """One of the groups around an op."""

    kind: str
    title: str
    # The code that entered it. Meeting the same place twice means that a loop has come round.
    place: Hashable
    scope: Scope | None = None
    library: bool = False


class _Open(NamedTuple):
    level: _Level
    group: Group
    places: set[Hashable]


def nest(ops: Sequence[Node]) -> Group:
    root = Group("root", "", 0)
    chain = [_Open(_Level("root", "", None), root, set())]
    known: dict[tuple[Site, Scope | None], list[_Level]] = {}
    for position, node in enumerate(ops):
        if (node.site, node.scope) not in known:
            known[node.site, node.scope] = _levels(node)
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
            chain[-1].group.children.append(group)
            chain[-1].places.add(level.place)
            chain.append(_Open(level, group, set()))
        chain[-1].group.children.append(position)
        chain[-1].places.add(own_place)
        for entry in chain:
            entry.group.stop = position + 1
    return root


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
            levels.append(_module_level(scopes.pop()))
        if caller is not None and _deserves_a_box(frame):
            levels.append(_Level("function", frame.function, (caller, frame.function), None, frame.library))
        for line in () if frame.library else frame.loops:
            title = f"{frame.unit}, line {line}"
            levels += [_Level("loop", title, (node.site.run, title)), _Level("pass", title, None)]
        caller = frame
    levels += [_module_level(scope) for scope in reversed(scopes)]
    return levels[:_DEEPEST]


def _module_level(scope: Scope) -> _Level:
    module = scope.module.get()
    library = module is not None and type(module).__module__.startswith(("torch.", "transformers."))
    return _Level("module", scope.module.kind, scope.site.frames[-1:], scope, library)


def _deserves_a_box(frame: Frame) -> bool:
    if frame.function in _PLUMBING or frame.function.startswith("<"):
        return False
    return not (frame.library and frame.function.startswith("_"))
