"""What an explorer is showing, and what each of the user's actions does to that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbkit.api.graph import Graph
from nbkit.draw import dot
from nbkit.draw.folding import Folds
from nbkit.draw.groups import Group
from nbkit.draw.options import Options
from nbkit.draw.outline import Outline
from nbkit.draw.render import RenderError, render
from nbkit.draw.view import View, can_open, fitted
from nbkit.graph.node import Kind, Node
from nbkit.notebook import explorer_details


class Browsing:
    def __init__(self, graph: Graph, feed: Mapping[str, Any]) -> None:
        self.graph, self.feed = graph, feed
        self.outline = Outline(graph._program, graph._trace, graph._marks, Options())
        # The last view that was rendered, with its DOT and its SVG.
        self._drawn: tuple[View, str, str] | None = None
        self.reset()
        if feed:
            self.step_to(len(graph._program.nodes))

    # Actions.

    def reset(self) -> None:
        self.outline.trace = self.graph._trace
        self.view = fitted(self.outline)
        self.selected = next((node for node in self.outline.ops if self.outline.error(node)), None)
        self.toggled: Group | None = None
        self.query, self.matches = "", list[Node]()
        self.status = self.problem = ""
        # The nodes that a trial steps through, and the current one.
        self.order = [node for node in self.outline.program.shown if node in self.outline.home]
        self.step: int | None = None
        self.stopped_by: Exception | None = None

    def activate(self, id: str | None = None) -> None:
        """Fold a frame, unfold a folded box, or select a node; anything else clears the selection."""
        box = next((box for box in self.view.boxes if box.id == id), None)
        group = self.view.groups.get(id or "")
        if group is None or not can_open(group):
            self.selected = box.nodes[0] if box else None
            return
        self.toggled = group
        self._refold(Folds(self.view.folds.opened ^ {group}, self.view.folds.chosen))

    def search(self, query: str) -> None:
        """Go to the first match or, for the same query again, to the next."""
        query = query.strip().lower()
        again = query == self.query and self.selected in self.matches
        if not again:
            self.query, self.matches = query, _matching(self.outline, query) if query else []
        if not self.matches:
            self.status = f"Nothing matches “{query}”." if query else ""
            return
        at = (self.matches.index(self.selected) + 1) % len(self.matches) if again and self.selected else 0
        self.status = f"Match {at + 1:,} of {len(self.matches):,}"
        self._select(self.matches[at], unfold=True)

    def turn(self, by: int) -> None:
        """Select the same op in an earlier or later member of the roll around the selection."""
        if self.selected is not None and (member := self._member()) and member.parent is not None:
            members = member.parent.groups
            other = members[(members.index(member) + by) % len(members)]
            offset = self.outline.position[self.selected] - member.start
            self._select(self.outline.ops[other.start + offset], unfold=False)

    def step_to(self, step: int) -> None:
        if not self.outline.replayed:
            self._run_trial()
        if self.order:
            self.step = max(0, min(step, len(self.order) - 1))
            node = self.order[self.step]
            self._select(node, unfold=bool(self.outline.error(node)))

    def step_by(self, by: int) -> None:
        self.step_to(0 if self.step is None else self.step + by)

    def run_to_nan(self) -> None:
        """Stop at the first op with a NaN or a broken gradient; failing that, at the first infinity."""
        self.step_to(len(self.outline.program.nodes))
        trace, steps = self.outline.trace, list(enumerate(self.order))
        nans = [at for at, node in steps if _has_nans(trace.trouble(node)) or trace.gradient_trouble(node)]
        found = nans or [at for at, node in steps if trace.trouble(node)]
        if not nans:
            self.status = "No NaN in this trial." + (" This is its first infinity." if found else "")
        if found:
            self.step_to(found[0])
            self._select(self.order[found[0]], unfold=True)

    # Their parts.

    def _run_trial(self) -> None:
        self.outline.trace, self.stopped_by = self.graph._stepped(self.feed)
        self.order = [node for node in self.outline.trace.ran if node in self.outline.home]
        self._refold(self.view.folds)

    def _select(self, node: Node, unfold: bool) -> None:
        self.selected = node
        folds = Folds(set(self.view.folds.opened), dict(self.view.folds.chosen))
        folds.reveal(self.outline, node, unfold)
        if folds != self.view.folds:
            self._refold(folds)

    def _refold(self, folds: Folds) -> None:
        self.view = View(self.outline, folds)

    def _member(self) -> Group | None:
        around = self.outline.home[self.selected].outward() if self.selected in self.outline.position else ()
        return next((group for group in around if group.parent and group.parent.kind == "roll"), None)

    # What to show.

    def picture(self) -> str:
        if self._drawn is None or self._drawn[0] is not self.view:
            source = dot.to_dot(self.view).source
            is_same = self._drawn is not None and self._drawn[1] == source
            try:
                svg = self._drawn[2] if self._drawn and is_same else render(source, "svg")[0].decode()
            except RenderError:
                # The ids on the screen must keep their meaning.
                self.view = self._drawn[0] if self._drawn else self.view
                raise
            self._drawn = (self.view, source, svg)
        return self._drawn[2]

    def scene(self) -> dict[str, Any]:
        """Everything but the picture. A toggle and a problem are told once."""
        view = self.view
        selected = [view.box_of[self.selected].id] if self.selected in view.box_of and self.selected else []
        toggled = [id for id, group in view.groups.items() if group is self.toggled]
        matches = dict.fromkeys(view.box_of[node].id for node in self.matches if node in view.box_of)
        at_end = self.step == len(self.order) - 1
        problem = self.problem or (str(self.stopped_by) if at_end and self.stopped_by else "")
        self.toggled, self.problem = None, ""
        return {
            "focus": next(iter(toggled + selected), None),
            "classes": {"selected": selected, "match": [*matches], **self._lineage(), **self._progress()},
            "details": self._details(problem),
            "status": self.status,
            "step": self.step,
            "steps": len(self.order),
            "at_end": at_end,
        }

    def _details(self, problem: str) -> str:
        if self.selected is None:
            return explorer_details.help_html(problem)
        waiting, no_gradient = self._not_yet([self.selected])
        member = self._member()
        turn = ""
        if member is not None and member.parent is not None:
            members = member.parent.children
            turn = f"repeat {members.index(member) + 1:,} of {len(members):,}"
        return explorer_details.node_html(
            self.outline, self.selected, problem, turn, not waiting, not no_gradient
        )

    def _lineage(self) -> dict[str, list[str]]:
        """The selection's ancestors light up, and the rest fades. A trial has its own fading."""
        if self.selected is None:
            return {"ancestor": [], "unrelated": []}
        ancestors = {self.selected}
        for source, target, _ in reversed(self.outline.links):
            if target in ancestors:
                ancestors.add(source)
        boxes = {self.view.box_of.get(node) for node in ancestors}
        lit = {box.id: box in boxes for box in self.view.boxes}
        lit |= {arrow.id: arrow.tail in boxes and arrow.head in boxes for arrow in self.view.arrows}
        return {
            "ancestor": [id for id, is_lit in lit.items() if is_lit],
            "unrelated": [id for id, is_lit in lit.items() if not is_lit and self.step is None],
        }

    def _progress(self) -> dict[str, list[str]]:
        waiting, no_gradient = self._not_yet([box.nodes[-1] for box in self.view.boxes])
        return {
            "waiting": [
                box.id for box in self.view.boxes if box.nodes[-1] in waiting and not self._failed(box.nodes)
            ],
            "no-gradient": [box.id for box in self.view.boxes if box.nodes[-1] in no_gradient],
        }

    def _failed(self, nodes: list[Node]) -> bool:
        return (
            self.step is not None
            and self.order[self.step] in nodes
            and bool(self.outline.error(self.order[self.step]))
        )

    def _not_yet(self, nodes: list[Node]) -> tuple[set[Node], set[Node]]:
        """Which of these the trial has not reached, and which no backward pass has yet come after."""
        if self.step is None:
            return set(), set()
        done = self.order[: self.step + 1]
        backward = max((at for at, node in enumerate(done) if node.kind is Kind.BACKWARD), default=0)
        return set(nodes).difference(done), set(nodes).difference(done[:backward])


def _has_nans(trouble: Any) -> bool:
    return bool(trouble and trouble.nans)


def _matching(outline: Outline, query: str) -> list[Node]:
    """Nodes with just that name come first, then those whose name, op or module holds the query."""
    nodes = [node for node in outline.program.shown if node in outline.home]
    exact = [node for node in nodes if (node.name or "").lower() == query]

    def words(node: Node) -> str:
        kind = node.scope.module.kind if node.scope else ""
        return f"{node.name or ''} {node.op} {node.module or ''} {kind}".lower()

    return list(dict.fromkeys(exact + [node for node in nodes if query in words(node)]))
