"""Opening as much as fits a page, the model first."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

from nbkit.draw import labels
from nbkit.draw.folding import Folds, first_folds
from nbkit.draw.groups import Group, can_open
from nbkit.draw.outline import Outline
from nbkit.draw.runs import WEIGHTY
from nbkit.draw.view import Box, View
from nbkit.graph.node import Kind, Node
from nbkit.graph.ops import is_a

# Width and height, in pixels.
Size = tuple[float, float]
PAGE = (1150, 1200)
# What Graphviz makes of our labels, near enough.
_FIRST_ROW, _ROW, _LETTER, _SMALL_LETTER, _PADDING = 25, 14, 6.8, 5.4, 20
_GAP, _FRAME_TOP, _FRAME_SIDE = 17, 27, 8
_MOST_BOXES = 70
# A notebook's picture is scaled to the cell's width, so it can take more if need be.
_STRETCH = 1.5
# Up to this many ops, all code is worth showing.
_FEW = 24


def fitted(outline: Outline, page: Size = PAGE) -> View:
    folds = first_folds(outline)
    if outline.options.depth is None:
        _open_what_fits(outline, folds, page, outline.direction or "down")
    return View(outline, folds)


def _open_what_fits(outline: Outline, folds: Folds, page: Size, direction: str) -> None:
    sketch, importance = _Sketch(outline, folds, direction), _Importance(outline)
    if (outline.options.direction == "right" or outline.options.parameters) and page is PAGE:
        page = (_STRETCH * page[0], page[1])
    # A picture that is too large with everything shut need not stay shut, as long as it grows no more.
    limit = tuple(map(max, page, sketch.size(folds.opened)))
    tried: set[Group] = set()
    seen = {_identity(group) for group in folds.opened}
    is_crowded = False
    while closed := [group for group in _closed(outline.root, folds) if group not in tried]:
        best = max(closed, key=importance)
        alike = {_identity(group): group for group in reversed(closed) if _kind(group) == _kind(best)}
        alike[_identity(best)] = best
        groups = {group for identity, group in alike.items() if identity not in seen}
        tried.update(alike.values())
        is_weighty = importance(best)[0] == _Importance.MODEL
        is_only = outline.root.children == [best]
        is_wanted = is_only or (_is_worth_opening(best, folds) and not importance.is_an_aside(best))
        if not is_wanted or (is_crowded and best.scope and not is_weighty):
            continue
        size = sketch.size(folds.opened | groups)
        # Without the code that trains there would be nothing to see.
        trains = any(node.kind is Kind.BACKWARD for node in outline.ops[best.start : best.stop])
        if size[0] <= limit[0] * (_STRETCH if trains else 1) and size[1] <= limit[1]:
            limit = (max(limit[0], size[0]), limit[1])
            folds.opened |= groups
            seen.update(map(_identity, groups))
        elif is_weighty:
            is_crowded = True


def _closed(group: Group, folds: Folds) -> Iterator[Group]:
    for child in folds.inside(group):
        if isinstance(child, Group) and can_open(child):
            yield from _closed(child, folds) if child in folds.opened else [child]


def _identity(group: Group) -> Hashable:
    """A module that is called several times, like a loop's code, is worth opening once."""
    if group.scope is not None:
        return group.scope.module
    is_pass = group.kind == "pass" or group.is_rolled_loop
    return (group.title, group.parent) if is_pass and group.stop - group.start > _MOST_BOXES // 10 else group


def _kind(group: Group) -> Hashable:
    """Groups of one kind open together, so that they look alike."""
    if group.kind == "run":
        return group.parent, bool(group.groups)
    return group.kind, group.title


def _is_worth_opening(group: Group, folds: Folds) -> bool:
    """A library's layer or function is one step to its user, however many ops it takes."""
    shown = folds.member(group) if group.kind == "roll" else group
    if group.chore:
        return False
    if shown.library:
        return any(map(_holds_a_call, shown.groups))
    siblings = group.parent.groups if group.parent and group.kind == "module" else []
    if any(other.title == group.title and not can_open(other) for other in siblings):
        return False
    return group.kind != "roll" or shown.stop - shown.start > 1


def _holds_a_call(group: Group) -> bool:
    """Whether it is or holds a module's call or construction, or the user's own function."""
    is_one = group.scope or group.path or (group.kind == "function" and not group.library)
    return bool(is_one) or any(map(_holds_a_call, group.groups[: 1 if group.kind == "roll" else None]))


class _Importance:
    """What holds the model's products comes first, and what is being trained before what is not."""

    MODEL, LAYERS, REST, PLUMBING = 3, 2, 1, 0

    def __init__(self, outline: Outline) -> None:
        weighty = [is_a(node, WEIGHTY) for node in outline.ops]
        trained = [is_it and node.ambient.grad for is_it, node in zip(weighty, outline.ops)]
        self._before = [[0, *itertools.accumulate(flags)] for flags in (trained, weighty)]
        self._ops = outline.ops
        self._trains = len(outline.ops) > _FEW and any(node.kind is Kind.BACKWARD for node in outline.ops)

    def is_an_aside(self, group: Group) -> bool:
        """In a picture of training: code that prepares data or evaluates, which no gradient passes."""
        if self._trains and group.kind == "part" and group.library:
            return True
        is_code = group.kind in ("function", "loop", "module", "roll")
        if not (self._trains and is_code) or any(
            outer.scope for outer in group.outward() if outer is not group
        ):
            return False
        nodes = self._ops[group.start : group.stop]
        return not any(n.kind is Kind.BACKWARD or any(v.requires_grad for v in n.outputs) for n in nodes)

    def __call__(self, group: Group) -> tuple[int, ...]:
        trained, weighty = (counts[group.stop] - counts[group.start] for counts in self._before)
        if group.kind == "run":
            rank = self.LAYERS if group.groups else self.PLUMBING
        else:
            rank = self.MODEL if weighty else self.REST
        return rank, trained, weighty, group.stop - group.start


class _Sketch:
    """Estimates the size of a folding without Graphviz, from the view that has everything open."""

    def __init__(self, outline: Outline, folds: Folds, direction: str) -> None:
        self.outline, self.is_down = outline, direction == "down"
        view = View(outline, Folds(set(outline.groups), folds.chosen))
        # For each box, the groups that are drawn around it, outermost first.
        self.around = {box: groups for box, groups in view.top.walk()}
        self.tails = defaultdict(list)
        for tail, head, kind in view.arrows:
            if kind in ("value", "gradient", "order"):
                self.tails[head].append(tail)
        self._sizes: dict[Box | Group, Size] = {}

    def size(self, opened: set[Group]) -> Size:
        shown: dict[Box, Box | Group] = {}
        frames: dict[Box | Group, list[Group]] = {}
        for box, groups in self.around.items():
            shut = next((at for at, group in enumerate(groups) if group not in opened), len(groups))
            shown[box] = groups[shut] if shut < len(groups) else box
            frames[shown[box]] = [group for group in groups[:shut] if group.kind != "run"]
        if len(frames) > _MOST_BOXES:
            return float("inf"), float("inf")
        ranks = self._ranks(shown)
        rows = defaultdict(list)
        for item, rank in ranks.items():
            rows[rank].append(item)
        extents = defaultdict(list)
        for item, rank in ranks.items():
            for frame in frames[item]:
                extents[frame].append(rank)
        along = across = 0.0
        for rank, items in rows.items():
            sizes = [self._size(item)[:: 1 if self.is_down else -1] for item in items]
            begun = max(sum(min(extents[frame]) == rank for frame in frames[item]) for item in items)
            ended = max(sum(max(extents[frame]) == rank for frame in frames[item]) for item in items)
            crossed = len({frame for item in items for frame in frames[item]})
            top, side = (_FRAME_TOP, _FRAME_SIDE) if self.is_down else (_FRAME_SIDE, _FRAME_TOP)
            along += max(size[1] for size in sizes) + _GAP + begun * top + ended * _FRAME_SIDE
            across = max(across, sum(size[0] + _GAP for size in sizes) + crossed * (side + _FRAME_SIDE))
        return (across, along) if self.is_down else (along, across)

    def _ranks(self, shown: dict[Box, Box | Group]) -> dict[Box | Group, int]:
        arrows = [(shown[tail], item) for box, item in shown.items() for tail in self.tails[box]]
        arrows = [(tail, head) for tail, head in dict.fromkeys(arrows) if tail is not head]
        ranks = dict.fromkeys(shown.values(), 0)
        for tail, head in arrows:
            ranks[head] = max(ranks[head], ranks[tail] + 1)
        # Graphviz keeps arrows short, so an input comes just before its first use.
        heads = {head for _, head in arrows}
        for source in ranks.keys() - heads:
            ranks[source] = min((ranks[head] - 1 for tail, head in arrows if tail is source), default=0)
        return ranks

    def _size(self, item: Box | Group) -> Size:
        if item not in self._sizes:
            nodes: list[Node] = (
                item.nodes if isinstance(item, Box) else self.outline.ops[item.start : item.stop]
            )
            label = labels.label(self.outline, item if isinstance(item, Box) else Box("", nodes, item))
            rows = [row for _, row in label.rows if row] + [""] * bool(self.outline.options.color)
            width = max([len(label.headline) * _LETTER, *(len(row[:56]) * _SMALL_LETTER for row in rows)])
            self._sizes[item] = width + _PADDING, float(_FIRST_ROW + _ROW * len(rows))
        return self._sizes[item]
