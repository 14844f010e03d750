"""Which groups are open: those around trouble, and those that the user asks for."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbkit.draw.groups import Group
from nbkit.draw.outline import Outline
from nbkit.graph.node import Node


@dataclass
class Folds:
    opened: set[Group] = field(default_factory=set)
    # The member that stands for a roll, where that is not the usual one.
    chosen: dict[Group, Group] = field(default_factory=dict)

    def member(self, roll: Group) -> Group:
        """The first of a stack of blocks, but the last pass of a loop: the variables hold its values."""
        usual = roll.typical or roll.children[-1 if is_loop(roll) else 0]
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
    while isinstance(first, Group) and isinstance(second, Group) and roll.typical is None:
        if first.kind == "module" and first.scope is None and not roll.is_rolled_loop:
            # Layers that are not torch's modules, or their constructors.
            return False
        if first.scope and second.scope:
            return first.scope.module is second.scope.module
        first, second = first.children[0], second.children[0]
    return True


def first_folds(outline: Outline) -> Folds:
    """Open around trouble, and to the depth that was asked for."""
    folds, options = Folds({outline.root}), outline.options
    if options.parameters or options.depth is not None:
        folds.opened.update(group for group in outline.groups if group.kind == "run")
    # The most important comes last, and so has the last word on which pass is shown.
    for node in reversed(_troubled(outline)):
        folds.reveal(outline, node)
    if options.depth is not None:
        _open_to_depth(outline.root, folds, options.depth)
    return folds


def _troubled(outline: Outline) -> list[Node]:
    ops = outline.ops
    failed = [node for node in ops if outline.error(node)]
    # Attention masks hold infinities on purpose, so only a NaN opens folds.
    nans = [node for node in ops if (trouble := outline.trace.trouble(node)) and trouble.nans]
    gradients = [node for node in ops if outline.trace.gradient_trouble(node)]
    marked = [node for node in ops if node in outline.notes.marks]
    return (failed[-1:] + nans[:1] + gradients[:1] + marked[:1])[:2]


def _open_to_depth(group: Group, folds: Folds, depth: int) -> None:
    for child in folds.inside(group):
        if isinstance(child, Group):
            shown = folds.member(child) if child.kind == "roll" else child
            is_level = shown.kind in ("module", "function")
            if depth > 0 or not is_level:
                folds.opened.add(child)
                _open_to_depth(child, folds, depth - is_level)
