"""Choosing which groups are open: those around trouble, and then as many as fit."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from nbkit.draw.groups import Group
from nbkit.draw.outline import Outline
from nbkit.graph.node import Node

# In rows of boxes: about what a page holds, and what the frame of an open group takes.
ROOM = 20
FRAME = 0.75


@dataclass
class Folds:
    opened: set[Group] = field(default_factory=set)
    # The member that stands for a roll, where that is not the usual one.
    chosen: dict[Group, Group] = field(default_factory=dict)

    def member(self, roll: Group) -> Group:
        """The first of a stack of blocks, but the last pass of a loop: the variables hold its values."""
        usual = roll.children[-1 if is_loop(roll) else 0]
        assert isinstance(usual, Group)
        return self.chosen.get(roll, usual)

    def inside(self, group: Group) -> list[Group | int]:
        """What opening a group shows."""
        return self.member(group).children if group.kind == "roll" else group.children

    def reveal(self, outline: Outline, node: Node, unfold: bool = True) -> None:
        """Turn each roll to the member that holds a node, and open the groups down to it."""
        around = list(outline.home[node].outward()) if node in outline.home else []
        for group in reversed(around):
            if group.parent is not None and group.parent.kind == "roll":
                self._fold_alike(self.member(group.parent), group)
                self.chosen[group.parent] = group
        if unfold:
            self.opened.update(around)

    def _fold_alike(self, model: Group, other: Group) -> None:
        """So that the picture keeps its form when a roll turns."""
        if model is other:
            return
        for shown, twin in zip(model.groups, other.groups):
            if shown in self.opened:
                self.opened.add(twin)
                is_roll = shown.kind == twin.kind == "roll"
                self._fold_alike(*((self.member(shown), self.member(twin)) if is_roll else (shown, twin)))
            else:
                self.opened.discard(twin)


def is_loop(roll: Group) -> bool:
    """Whether the same code and modules run again, rather than one block after another."""
    first, second = roll.children[:2]
    while isinstance(first, Group) and isinstance(second, Group):
        if first.scope and second.scope:
            return first.scope.module is second.scope.module
        first, second = first.children[0], second.children[0]
    return True


def choose(outline: Outline, room: float) -> Folds:
    folds = Folds({outline.root})
    # The most important comes last, and so has the last word on which pass is shown.
    for node in reversed(_troubled(outline)):
        folds.reveal(outline, node)
    if outline.options.depth is None:
        _open_what_fits(outline.root, folds, room)
    else:
        # The levels around the module that was asked for do not count.
        around = _levels_around(outline.root) if outline.options.module else 0
        _open_to_depth(outline.root, folds, outline.options.depth + around)
    return folds


def _troubled(outline: Outline) -> list[Node]:
    ops = outline.ops
    failed = [node for node in ops if outline.error(node)]
    # Attention masks hold infinities on purpose, so only a NaN opens folds.
    nans = [node for node in ops if (trouble := outline.trace.trouble(node)) and trouble.nans]
    gradients = [node for node in ops if outline.trace.gradient_trouble(node)]
    marked = [node for node in ops if node in outline.marks]
    return (failed[-1:] + nans[:1] + gradients[:1] + marked[:1])[:2]


def _levels_around(group: Group) -> int:
    levels = 0
    while len(group.children) == 1 and group.groups:
        group = group.groups[0]
        levels += group.kind in ("module", "function")
    return max(levels - 1, 0)


def _open_to_depth(group: Group, folds: Folds, depth: int) -> None:
    for child in folds.inside(group):
        if isinstance(child, Group):
            shown = folds.member(child) if child.kind == "roll" else child
            is_level = shown.kind in ("module", "function")
            if depth > 0 or not is_level:
                folds.opened.add(child)
                _open_to_depth(child, folds, depth - is_level)


def _open_what_fits(root: Group, folds: Folds, room: float) -> None:
    """Level by level, large groups first. Groups of one kind open together, so that they look alike."""
    used = _rows(root, folds)
    level = [root]
    while level:
        inner = [child for group in level for child in folds.inside(group) if isinstance(child, Group)]
        alike = defaultdict(list)
        for group in inner:
            if group not in folds.opened and (root.children == [group] or _is_worth_opening(group, folds)):
                alike[group.title].append(group)
        for groups in sorted(alike.values(), key=lambda groups: groups[0].start - groups[0].stop):
            more = sum(_rows(group, folds) - 1 for group in groups)
            if used + more <= room:
                used += more
                folds.opened.update(groups)
        level = [group for group in inner if group in folds.opened]


def _is_worth_opening(group: Group, folds: Folds) -> bool:
    """A library's layer or function is one step to its user, however many ops it takes."""
    shown = folds.member(group) if group.kind == "roll" else group
    if shown.library:
        return any(inner.kind in ("module", "roll") for inner in shown.groups) and shown.kind == "module"
    return group.kind != "roll" or shown.stop - shown.start > 1


def _rows(group: Group, folds: Folds) -> float:
    """The rows that a group takes when it is open."""
    rows = FRAME
    for child in folds.inside(group):
        rows += _rows(child, folds) if isinstance(child, Group) and child in folds.opened else 1
    return rows
