"""One folding of an outline: the boxes, frames and arrows that a picture has."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.draw.folding import Folds, is_loop
from nbkit.draw.groups import Group, can_open
from nbkit.draw.outline import Outline
from nbkit.draw.rolling import twins
from nbkit.graph.node import Kind, Node, Value

_MOST_SOURCES = 12
_MOST_IN_A_COLUMN = 6


@dataclass(eq=False)
class Box:
    """One op or input, a folded group, or a crowd of inputs."""

    id: str
    nodes: list[Node]
    group: Group | None = None
    # A rolled loop, if these nodes ran only in its passes that are not drawn.
    elsewhere: Group | None = None


@dataclass(eq=False)
class Panel:
    """An open group."""

    id: str
    group: Group
    items: list[Box | Panel] = field(default_factory=list)

    def walk(self, around: tuple[Group, ...] = ()) -> Iterator[tuple[Box, tuple[Group, ...]]]:
        """Each box inside, with the open groups between this one and it."""
        for item in self.items:
            yield from [(item, around)] if isinstance(item, Box) else item.walk((*around, item.group))


class Arrow(NamedTuple):
    tail: Box
    head: Box
    # "value", "carried" (into the next pass), "gradient" (handed to an update), "update" or "order" (unseen)
    kind: str

    @property
    def id(self) -> str:
        return f"{self.tail.id}-{self.head.id}-{self.kind}"


class View:
    def __init__(self, outline: Outline, folds: Folds) -> None:
        self.outline, self.folds = outline, folds
        self.boxes: list[Box] = []
        self.panels: list[Panel] = []
        self.box_of: dict[Node, Box] = {}
        # For each op, the op that is drawn for it: itself, or its twin in the shown member of a roll.
        self._twin: list[float] = list(range(len(outline.ops)))
        self._in_loop = [False] * len(outline.ops)
        self.top = self._panel(outline.root)
        # With the values that travel along each.
        self.arrows: dict[Arrow, list[Value]] = defaultdict(list)
        self._connect()
        self._keep_in_order()
        for panel in self.panels if not outline.constructs else ():
            self._stack_loose_ends(panel)
        # For an update's arrow that ends at a frame, that frame.
        self.ends_at: dict[Arrow, Panel] = {}
        if outline.options.backward:
            self._connect_updates()

    def _box(self, nodes: list[Node], group: Group | None = None) -> Box:
        box = Box(f"n{len(self.boxes)}", nodes, group)
        self.boxes.append(box)
        self.box_of.update(dict.fromkeys(nodes, box))
        return box

    def _panel(self, group: Group) -> Panel:
        ops = self.outline.ops
        shown = self.folds.member(group) if group.kind == "roll" else group
        panel = Panel(f"p{len(self.panels)}", group, [self._box(crowd) for crowd in _crowds(shown.sources)])
        self.panels.append(panel)
        if group.kind == "roll":
            self._in_loop[group.start : group.stop] = [is_loop(group)] * (group.stop - group.start)
        for child in shown.children:
            if isinstance(child, int):
                panel.items.append(self._box([ops[child]]))
            elif child in self.folds.opened and can_open(child):
                panel.items.append(self._panel(child))
            else:
                if self.outline.options.parameters and all(
                    g.kind == "run" and not g.groups for g in child.groups
                ):
                    # A layer of several ops, such as batch norm, stays shut and has its state beside it.
                    panel.items += [self._box([node]) for node in child.sources if node.result.is_weight]
                panel.items.append(self._box(ops[child.start : child.stop], child))
        if group.kind == "roll":
            self._stand_in(panel, shown)
        return panel

    def _stand_in(self, panel: Panel, shown: Group) -> None:
        """The boxes of the member that is drawn stand for the other members' ops too."""
        ops, roll = self.outline.ops, panel.group
        alone = []
        for member in roll.groups:
            found = twins(ops, member, shown) if member is not shown else {}
            for position, twin in found.items():
                self._twin[position] = self._twin[twin]
                self._in_loop[position] = self._in_loop[twin]
                self.box_of[ops[position]] = self.box_of[ops[twin]]
            alone += [
                at for at in range(member.start, member.stop) if member is not shown and at not in found
            ]
        if alone:
            box = self._box([ops[at] for at in alone])
            box.elsewhere = roll
            panel.items.append(box)
            for at in alone:
                # After all that is drawn of the loop, and before what follows it.
                self._twin[at] = roll.stop - 0.5

    def _connect(self) -> None:
        position = self.outline.position
        for source, target, value in self.outline.links:
            tail, head = self.box_of.get(source), self.box_of[target]
            if tail is None:
                continue
            if (tail.elsewhere or head.elsewhere) and self._are_in_one_loop(tail, head):
                continue
            kind = "gradient" if value is None else "value"
            if source in position and self._twin[position[source]] >= self._twin[position[target]]:
                # "×12" already says that one block feeds the next, and state has a box of its own.
                in_loop = self._in_loop[position[source]] or self._in_loop[position[target]]
                if value is None or not in_loop or self.outline.program.is_state(value):
                    continue
                if tail is head and tail.group is not None:
                    continue
                kind = "carried"
            elif tail is head:
                continue
            self.arrows[Arrow(tail, head, kind)].extend(
                [value, *self.outline.becomes.get(value, ())] if value else []
            )
        for last, first in self.outline.carried:
            if last in self.box_of and first in self.box_of and self.box_of[last] is not self.box_of[first]:
                self.arrows[Arrow(self.box_of[last], self.box_of[first], "carried")] = []

    def _are_in_one_loop(self, *boxes: Box) -> bool:
        """What passes between the pass that is drawn and the others would only tangle."""
        positions = [self.outline.position.get(box.nodes[0], -1) for box in boxes]
        return any(box.elsewhere and all(at in box.elsewhere for at in positions) for box in boxes)

    def _keep_in_order(self) -> None:
        """A scheduler's step has no arrows, and would float to the top as if it came first."""
        connected = {end for arrow in self.arrows for end in arrow[:2]}
        for panel in self.panels:
            previous = None
            for box in panel.items:
                if isinstance(box, Box) and box.nodes[-1].kind is Kind.UPDATE:
                    if box in connected:
                        previous = box
                    elif previous is not None:
                        self.arrows[Arrow(previous, box, "order")] = []

    def _stack_loose_ends(self, panel: Panel) -> None:
        """What no arrow joins to the main part would stand in one wide row beside it. Make that a column."""
        boxes = {
            item: [item] if isinstance(item, Box) else [box for box, _ in item.walk()] for item in panel.items
        }
        part_of = {box: part for part in boxes.values() for box in part}
        forward = [(tail, head) for tail, head, kind in self.arrows if kind != "carried"]
        for tail, head in forward:
            if tail in part_of and head in part_of and part_of[tail] is not part_of[head]:
                joined = part_of[head]
                part_of[tail] += joined
                part_of.update(dict.fromkeys(joined, part_of[tail]))
        parts = list({id(part): part for part in part_of.values()}.values())
        sizes = [sum(len(box.nodes) for box in part) for part in parts]
        if len(parts) < 3 or max(sizes) <= 2 * _MOST_IN_A_COLUMN:
            return
        del parts[sizes.index(max(sizes))]
        tails, heads = ({pair[end] for pair in forward} for end in (0, 1))
        # A part that has arrows out of the frame has its place already.
        inside = [part for part in parts if all((tail in part) == (head in part) for tail, head in forward)]
        for number, (above, below) in enumerate(itertools.pairwise(inside), 1):
            ends = [box for box in above if box not in tails] if number % _MOST_IN_A_COLUMN else []
            for end, start in itertools.product(ends[-1:], (box for box in below if box not in heads)):
                self.arrows[Arrow(end, start, "order")] = []

    def _connect_updates(self) -> None:
        """From each update to what it writes: one arrow for a module whose weights it all writes."""
        holds: dict[Box, set[int]] = defaultdict(set)
        for node, box in self.box_of.items():
            if node.kind is Kind.INPUT:
                held = set(node.outputs)
            else:
                is_forward = any(value.requires_grad for value in node.outputs) and not node.writes
                held = self.outline.tucked.intersection(node.inputs if is_forward else ())
            holds[box].update(value.memory for value in held if value.is_weight and value.requires_grad)
        writes: dict[Box, set[int]] = defaultdict(set)
        for node in self.outline.ops:
            if node.scope is None and node.writes:
                writes[self.box_of[node]].update(node.writes)
        for update, written in writes.items():
            done: set[int] = set()
            # A module that is called again is shown updated once, at its last call before the update.
            for item, boxes in reversed(list(self._holders(self.top, holds, written))):
                weights = set().union(*(holds[box] for box in boxes))
                if self.boxes.index(boxes[-1]) < self.boxes.index(update) and not weights <= done:
                    done |= weights
                    arrow = Arrow(update, boxes[-1], "update")
                    # The arrow back says that `w -= step` uses `w`, too.
                    self.arrows.pop(Arrow(boxes[-1], update, "value"), None)
                    self.arrows[arrow] = []
                    if isinstance(item, Panel):
                        self.ends_at[arrow] = item

    def _holders(
        self, panel: Panel, holds: dict[Box, set[int]], written: set[int]
    ) -> Iterator[tuple[Box | Panel, list[Box]]]:
        for item in panel.items:
            inside = [item] if isinstance(item, Box) else [box for box, _ in item.walk()]
            boxes = [box for box in inside if holds[box]]
            if isinstance(item, Box):
                yield from [(item, boxes)] if holds[item] & written else []
            elif boxes and item.group.scope is not None and all(holds[box] <= written for box in boxes):
                yield item, boxes
            else:
                yield from self._holders(item, holds, written)

    @property
    def groups(self) -> dict[str, Group]:
        """The group behind each folded box and each frame, by id."""
        folded = {box.id: box.group for box in self.boxes if box.group}
        return folded | {panel.id: panel.group for panel in self.panels}

    def length(self) -> int:
        """The number of boxes on the longest path."""
        depth = dict.fromkeys(self.boxes, 1)
        for tail, head, kind in self.arrows:
            if kind in ("value", "gradient"):
                depth[head] = max(depth[head], depth[tail] + 1)
        return max(depth.values(), default=0)


def _crowds(sources: list[Node]) -> list[list[Node]]:
    """Each input alone; but if there are many, those of one kind together."""
    if len(sources) <= _MOST_SOURCES:
        return [[node] for node in sources]
    for key in (lambda node: (node.op, node.name), lambda node: node.op):
        crowds = defaultdict(list)
        for node in sources:
            crowds[key(node)].append(node)
        if len(crowds) <= 3 * _MOST_SOURCES:
            break
    return list(crowds.values())
