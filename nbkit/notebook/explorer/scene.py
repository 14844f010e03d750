"""What the explorer's front is sent after each action: everything but the picture."""

from __future__ import annotations

from typing import Any

from nbkit.draw import text
from nbkit.notebook.explorer.browsing import Browsing
from nbkit.notebook.explorer.details import Details, help_html

# For each CSS class, the ids of the boxes and arrows that have it.
Classes = dict[str, list[str]]


def scene(browsing: Browsing) -> dict[str, Any]:
    """A toggle and a problem are told once."""
    view, timeline, node = browsing.view, browsing.timeline, browsing.selected
    shown = node
    if node is not None and node not in view.box_of and node in browsing.outline.home:
        # An input inside a folded box.
        shown = browsing.outline.ops[browsing.outline.home[node].start]
    selected = [view.box_of[shown].id] if shown is not None and shown in view.box_of else []
    toggled = [id for id, group in view.groups.items() if group is browsing.toggled]
    matches = dict.fromkeys(view.box_of[match].id for match in browsing.matches if match in view.box_of)
    steps = len(timeline.moments if timeline else browsing.outline.home)
    at_end = browsing.step == steps - 1
    stopped_by = timeline.trial.error if timeline and at_end else None
    problem = browsing.problem or str(stopped_by or "")
    browsing.toggled, browsing.problem = None, ""
    progress, gradients = _progress(browsing)
    return {
        "focus": next(iter(toggled + selected), None),
        "classes": {"selected": selected, "match": [*matches], **_lineage(browsing), **progress},
        "gradients": gradients,
        "details": help_html(problem) if node is None else Details(browsing, node).html(problem),
        "status": browsing.status,
        "notice": browsing.notice,
        "step": browsing.step,
        "steps": steps,
        "backward": bool(browsing.moment and browsing.moment.derivation),
        "at_end": at_end,
    }


def _lineage(browsing: Browsing) -> Classes:
    """The selection's ancestors light up, and the rest fades. A trial has its own fading."""
    view, moment = browsing.view, browsing.moment
    classes: Classes = {"ancestor": [], "unrelated": [], "flowing": []}
    if moment is not None and moment.derivation is not None and moment.node is browsing.selected:
        for arrow, values in view.arrows.items():
            if arrow.head is view.box_of[moment.node] and not moment.derivation.paths.keys().isdisjoint(
                values
            ):
                classes["flowing"].append(arrow.id)
    elif browsing.selected in view.box_of:
        ancestors = {browsing.selected}
        for source, target, _ in reversed(browsing.outline.links):
            if target in ancestors:
                ancestors.add(source)
        boxes = {box for node, box in view.box_of.items() if node in ancestors}
        lit = {box.id: box in boxes for box in view.boxes}
        lit |= {arrow.id: arrow.tail in boxes and arrow.head in boxes for arrow in view.arrows}
        classes["ancestor"] = [id for id, is_lit in lit.items() if is_lit]
        classes["unrelated"] = [id for id, is_lit in lit.items() if not is_lit and moment is None]
    return classes


def _progress(browsing: Browsing) -> tuple[Classes, dict[str, str]]:
    """The boxes that the trial or its gradient has not reached, and the gradients that are still growing."""
    classes: Classes = {"waiting": [], "no-gradient": []}
    gradients: dict[str, str] = {}
    timeline, step, moment = browsing.timeline, browsing.step, browsing.moment
    if timeline is None or step is None or moment is None:
        return classes, gradients
    for box in browsing.view.boxes:
        has_failed = moment.node in box.nodes and browsing.outline.error(moment.node)
        if not (timeline.has_run(box.nodes[-1], step) or has_failed):
            classes["waiting"].append(box.id)
        last = browsing.outline.result_of(box.nodes)
        if not last.outputs:
            continue
        value = last.outputs[0]
        gathered = timeline.gathered(last, value, step)
        if gathered is None:
            classes["no-gradient"].append(box.id)
        elif gathered.paths and gathered.paths[-1] is not timeline.trial.chain.arrivals[value][-1]:
            # The picture was drawn with the gradient as it is at the end.
            more = "" if gathered.complete else " + …"
            gradients[box.id] = f"grad {text.numbers(gathered.paths[-1].total) or ''}{more}"
    return classes, gradients
