"""What an explorer is showing, and what each of the user's actions does to that."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from nbkit.api.drawing import Drawing
from nbkit.api.measure import node_costs
from nbkit.api.steps import stepped
from nbkit.draw import dot, text
from nbkit.draw.fitting import fitted
from nbkit.draw.folding import Folds
from nbkit.draw.groups import Group, can_open
from nbkit.draw.render import RenderError, render
from nbkit.draw.rolling import twins
from nbkit.draw.view import View
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.notebook.explorer.timeline import Moment, Timeline, changed_since_recorded, first_recorded_nan
from nbkit.observe.costs import Cost


class Browsing:
    def __init__(self, drawing: Drawing, feed: Mapping[str, Any]) -> None:
        self.drawing, self.feed = drawing, feed
        self.outline = drawing.outline(drawing.options)
        # The last view that was rendered, with its DOT and its SVG.
        self._drawn: tuple[View, str, str] | None = None
        self.costs: Mapping[Node, Cost] | None = None
        self.step: int | None = None
        self.reset()
        if feed:
            self.step_to(len(self._timeline().moments))

    # Actions.

    def reset(self) -> None:
        self._show_recording()
        self.view = fitted(self.outline)
        self.selected = next((node for node in self.outline.ops if self.outline.error(node)), None)
        self.toggled: Group | None = None
        self.query, self.matches = "", list[Node]()
        self.status = self.problem = ""

    def activate(self, id: str | None = None) -> None:
        """Fold a frame, unfold a folded box, or select a node; anything else clears the selection."""
        box = next((box for box in self.view.boxes if box.id == id), None)
        group = self.view.groups.get(id or "")
        if box is not None and box.elsewhere:
            self._select(box.nodes[0], unfold=False)
            return
        if group is None or not can_open(group):
            self.selected = box.nodes[0] if box else None
            return
        self.toggled = group
        self._refold(Folds(self.view.folds.opened ^ {group}, self.view.folds.chosen))

    def go_to(self, position: int) -> None:
        """Follow a link in the side panel."""
        self._select(self.outline.program.nodes[position], unfold=True)

    def measure(self) -> None:
        self.costs = node_costs(self.drawing.replayer, self.feed)

    def search(self, query: str) -> None:
        """Go to the first match or, for the same query again, to the next."""
        query = query.strip()
        again = query == self.query and self.selected in self.matches
        if not again:
            self.query, self.matches = query, self._matching(query) if query else []
        if not self.matches:
            self.status = f"Nothing matches “{query}”." if query else ""
            return
        at = (self.matches.index(self.selected) + 1) % len(self.matches) if again and self.selected else 0
        self.status = f"Match {at + 1:,} of {len(self.matches):,}"
        self._select(self.matches[at], unfold=True)

    def turn(self, by: int) -> None:
        """Select the same op in an earlier or later member of the roll around the selection."""
        if self.selected is not None and (member := self.member()) and member.parent is not None:
            members = member.parent.groups
            other = members[(members.index(member) + by) % len(members)]
            twin = twins(self.outline.ops, member, other).get(
                self.outline.position[self.selected], other.start
            )
            self._select(self.outline.ops[twin], unfold=False)

    def step_to(self, step: int) -> None:
        if moments := self._timeline().moments:
            self.step = max(0, min(step, len(moments) - 1))
            node = moments[self.step].node
            self._select(node, unfold=bool(self.outline.error(node)))

    def step_by(self, by: int) -> None:
        self.step_to(0 if self.step is None else self.step + by)

    def run_to_nan(self) -> None:
        """Go to the op that made the first NaN: in the recording, unless a feed gives a trial its own."""
        recorded = first_recorded_nan(self.outline.ops, self.drawing.trace)
        if recorded is not None and (not self.feed or self._starts_spoiled()):
            self._show_recording()
            self._refold(self.view.folds)
            self._select(recorded, unfold=True)
            self.status = "The first NaN, as it was recorded."
            return
        timeline = self._timeline()
        found = timeline.first_nan()
        if found is None:
            found = timeline.first_infinity()
            self.status = "No NaN in this trial." + ("" if found is None else " This is its first infinity.")
        elif spoiled := self._spoiled_state():
            self.status = f"{_some(spoiled)} held NaN before this trial began. `%why` looks for the cause."
        self.step_to(len(timeline.moments) if found is None else found)
        if found is not None:
            self._select(timeline.moments[found].node, unfold=True)

    # Their parts.

    def _show_recording(self) -> None:
        self.outline.trace, self.outline.held, self.outline.fed = self.drawing.trace, {}, set()
        self.timeline: Timeline | None = None
        self.step = None
        # How the trial's start differs from the recording's.
        self.notice = ""

    def _timeline(self) -> Timeline:
        """The trial is made when it is first needed."""
        if self.timeline is None:
            trial = stepped(self.drawing.replayer, self.feed)
            self.timeline = Timeline(self.outline, trial)
            passes = list(trial.chain.held.values())
            self.outline.trace = trial.trace
            program = self.outline.program
            self.outline.fed = {at.value.tracked for name in self.feed for at in program.locate_fed(name)}
            self.outline.held = {
                value: held.get(value)
                for backward, held in trial.chain.held.items()
                for step in trial.chain.passes[backward].values()
                for value in step.paths
            }
            changed = [v for v in changed_since_recorded(program) if v.name not in self.feed]
            self.notice = _notice(changed, list(passes[0]) if passes else [])
            self._refold(self.view.folds)
        return self.timeline

    def _matching(self, query: str) -> list[Node]:
        """The node at that address comes first, then those whose name, op or module holds the query."""
        program, folded = self.outline.program, query.lower()
        nodes = [node for node in program.shown if node in self.outline.home]
        found = [node for node in nodes if (node.name or "").lower() == folded]
        found += [node for node in nodes if folded in _words(node)]
        for addressed in (self.drawing.whole, program):
            with contextlib.suppress(Refusal):
                if node := program.producer.get(program.own(addressed.resolve(query))):
                    return list(dict.fromkeys([node, *found]))
        return list(dict.fromkeys(found))

    def _starts_spoiled(self) -> bool:
        self._timeline()
        return bool(self._spoiled_state())

    def _spoiled_state(self) -> list[Value]:
        program = self.outline.program
        state = [node.result for node in program.nodes if node.kind is Kind.INPUT]
        return [v for v in state if program.is_state(v) and self.outline.trace.trouble(v).nans]

    def _select(self, node: Node, unfold: bool) -> None:
        self.selected = node
        folds = Folds(set(self.view.folds.opened), dict(self.view.folds.chosen))
        folds.reveal(self.outline, node, unfold)
        if folds != self.view.folds:
            self._refold(folds)

    def _refold(self, folds: Folds) -> None:
        self.view = View(self.outline, folds)

    # What to show.

    @property
    def moment(self) -> Moment | None:
        return None if self.timeline is None or self.step is None else self.timeline.moments[self.step]

    def member(self) -> Group | None:
        """The pass or block around the selection."""
        around = self.outline.home[self.selected].outward() if self.selected in self.outline.position else ()
        return next((group for group in around if group.parent and group.parent.kind == "roll"), None)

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


def _notice(changed: list[Value], holding: list[Value]) -> str:
    sentences = []
    if changed:
        what = "weights" if any(value.is_weight for value in changed) else "inputs"
        sentences.append(
            f"This trial uses other {what} than the recording did: {_some(changed)} changed since."
        )
    if holding:
        sentences.append(
            f"The backward pass adds to the gradient that {_some(holding)} held before this trial."
        )
    return " ".join(sentences)


def _some(values: list[Value]) -> str:
    first = f"`{values[0].name}`" if values[0].name else "an unnamed tensor"
    return first if len(values) == 1 else f"{first} and {text.count(len(values) - 1, 'other')}"


def _words(node: Node) -> str:
    kind = node.scope.module.kind if node.scope else ""
    return f"{node.name or ''} {node.op} {node.module or ''} {kind}".lower()
