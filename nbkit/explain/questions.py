"""Choosing the report that answers a question."""

from __future__ import annotations

import contextlib

from nbkit.explain import gradients, mistakes, nans, origins
from nbkit.explain.births import trouble_of
from nbkit.explain.history import History
from nbkit.explain.report import Incident, Report, report_of
from nbkit.explain.story import Story
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.observe.evidence import measure
from nbkit.observe.trace import Recorded

_OTHER_MISTAKES = 3


def whatever_is_wrong(history: History, failure: Incident | None, replay: Incident | None) -> Report:
    """The latest of the last failure and the first NaN, unless a later cell has a likely mistake."""
    found: list[tuple[int, Report]] = []
    if failure and failure.report and not _is_stale(failure.report):
        found.append((failure.time, failure.report))
    if first := nans.of_first(history, history.births):
        found.append((first[1], report_of(first[0], history)))
    if replay and (report := of_replay(replay)):
        found.append((replay.time, report))
    latest = max(found, key=lambda pair: pair[0])[1] if found else None
    if latest is not None and not (failure and latest is failure.report):
        return latest
    stories = [
        story for story in mistakes.find(history) if latest is None or _cell(story.node) > _cell(latest.node)
    ]
    if stories:
        return report_of(_with_others(stories), history)
    if latest is not None:
        return latest
    if not history.program.nodes:
        return Report("Nothing has been recorded. Start with `%immediate_on`, then run your code.")
    return Report("Nothing looks wrong: no failure, no NaN that spread, and none of the usual mistakes.")


def _is_stale(report: Report) -> bool:
    return report.node is not None and report.node.site.run.replaced


def _cell(node: Node | None) -> int:
    return (node and node.site.run.cell) or 0


def _with_others(stories: list[Story]) -> Story:
    first, *others = stories
    also = [
        f"Also: {story.mark}, at {story.node.source}." for story in others[:_OTHER_MISTAKES] if story.node
    ]
    if more := len(others) - len(also):
        also[-1] += f" `%graph` marks {more} more."
    first.closing = [*first.closing, *also]
    return first


def of_replay(incident: Incident) -> Report | None:
    if incident.report is not None:
        return incident.report
    history = History(incident.program, incident.trace)
    if first := nans.of_first(history, history.births):
        return _from_replay(first[0], history)
    if opaque := next((node for node in incident.program.nodes if node.opaque), None):
        advice = (
            "Finding it would run this function of yours an extra time. Run the step with `%immediate_on`."
        )
        story = Story("A replay made a NaN or an infinity, but cannot say where", opaque, closing=[advice])
        return report_of(story, history)
    return None


def _from_replay(story: Story, history: History) -> Report:
    story.headline = f"In a replay, {story.headline}"
    return report_of(story, history)


def about_name(
    history: History, name: str, known: Value | None, failure: Incident | None, replay: Incident | None
) -> Report:
    """`known` is what the variable holds, if it is one of the notebook's."""
    base = name.removesuffix(".grad")
    value = known
    with contextlib.suppress(Refusal):
        value = known or history.program.find(base)
    # A failed line may have been about to assign it.
    failed = failure.report if failure else None
    node = failed.node if failed else None
    assigns = node is not None and node.failed_name == name
    if assigns and _cell(node) > ((known and known.site.run.cell) or 0):
        value = None
    if replay is not None and (report := _in_replay(history, replay, name, value)):
        return report
    if value is None and assigns and failed is not None:
        return failed
    value = value or history.program.find(base)
    return about_value(history, value) if name == base else about_gradient(history, value)


def about_value(history: History, value: Value) -> Report:
    births = history.births
    if trouble_of(history, value) and (story := nans.of_value(history, value)):
        return report_of(story, history)
    behind = {history.program.producer.get(earlier) for earlier in history.upstream([value])}
    # A finite loss can still have spoiled the gradients.
    if first := nans.of_first(
        history, [node for node in births if node in behind and history.trace.gradient_trouble(node)]
    ):
        return report_of(first[0], history)
    sites = {node.site for node in behind if node}
    if stories := [story for story in mistakes.find(history) if story.node and story.node.site in sites]:
        return report_of(_with_others(stories), history)
    return report_of(origins.of_value(history, value), history, blames=False)


def _in_replay(recorded: History, incident: Incident, name: str, known: Value | None) -> Report | None:
    """A replay rebinds no variable, so a name can be healthy in the recording and NaN in the replay."""
    if incident.report is not None or (known and recorded.trace.trouble(known)):
        return None
    value = incident.program.names.get(name.removesuffix(".grad"))
    if value is None or (known is not None and known.site is not value.site):
        return None
    history = History(incident.program, incident.trace)
    if name.endswith(".grad") or not history.births:
        return of_replay(incident)
    story = nans.of_value(history, value) if history.trace.trouble(value) else None
    return _from_replay(story, history) if story else None


def about_gradient(history: History, value: Value) -> Report:
    writers = [node for node in history.program.nodes if -value.memory in node.writes and not node.error]
    if writers and writers[-1].deferred:
        gradient, exists = None, writers[-1].kind is Kind.BACKWARD
    else:
        gradient = Recorded().own_gradient(value)
        exists = gradient is not None
    if not exists:
        return report_of(gradients.missing_gradient(history, value), history)
    if measure(gradient):
        return report_of(nans.of_gradient(history, value), history)
    story, wrong = origins.of_gradient(history, value, gradient)
    return report_of(story, history, blames=wrong)
