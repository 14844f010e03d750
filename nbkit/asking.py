"""`why`: choosing what to explain."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nbkit.explain import gradients, mistakes, nans, origins
from nbkit.explain.births import trouble_of
from nbkit.explain.evidence import measure
from nbkit.explain.history import History
from nbkit.explain.incidents import Incident, replays
from nbkit.explain.report import Report, report_of
from nbkit.explain.story import Story
from nbkit.graph import assemble
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.record import modes, workspaces
from nbkit.record.recording import Recording

_OTHER_MISTAKES = 3


def why(target: str | torch.Tensor | None = None) -> Report:
    if target is not None and not isinstance(target, (str, torch.Tensor)):
        raise TypeError(f"`why` takes a variable's name or a tensor; got a {type(target).__name__}.")
    with modes.paused(), torch.no_grad():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        recording.watch.check()
        return _whatever_is_wrong(recording) if target is None else _about(recording, target)


def _history(recording: Recording, also: Sequence[Value] = ()) -> History:
    """The nodes as they were recorded, with the ones that made the state: a cause is often among those."""
    nodes = assemble.without_replaced(recording.nodes, also)
    return History(assemble.recent(nodes, recording.tracker.names, len(nodes)))


def _births(recording: Recording, history: History) -> list[Node]:
    return [node for node in recording.watch.births if node in history.order or not node.site.run.replaced]


def _whatever_is_wrong(recording: Recording) -> Report:
    """The latest of the last failure and the first NaN, unless a later cell has a likely mistake."""
    history = _history(recording)
    found: list[tuple[int, Report]] = []
    failure = recording.failure
    if failure and failure.report and not _is_stale(failure.report):
        found.append((failure.time, failure.report))
    if first := nans.of_first(history, _births(recording, history)):
        found.append((first[1], report_of(first[0], history.program)))
    if replays.last and (report := _of_replay(replays.last)):
        found.append((replays.last.time, report))
    latest = max(found, key=lambda pair: pair[0])[1] if found else None
    if latest is not None and not (failure and latest is failure.report):
        return latest
    stories = [
        story for story in mistakes.find(history) if latest is None or _cell(story.node) > _cell(latest.node)
    ]
    if stories:
        return report_of(_with_others(stories), history.program)
    if latest is not None:
        return latest
    if not recording.nodes:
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


def _of_replay(incident: Incident) -> Report | None:
    if incident.report is not None:
        return incident.report
    history = History(incident.program)
    if first := nans.of_first(history, incident.births):
        return _from_replay(first[0], history)
    if opaque := next((node for node in incident.program.nodes if node.opaque), None):
        advice = (
            "Finding it would run this function of yours an extra time. Run the step with `%immediate_on`."
        )
        story = Story("A replay made a NaN or an infinity, but cannot say where", opaque, closing=[advice])
        return report_of(story, incident.program)
    return None


def _from_replay(story: Story, history: History) -> Report:
    story.headline = f"In a replay, {story.headline}"
    return report_of(story, history.program)


def _about(recording: Recording, target: str | torch.Tensor) -> Report:
    value, wants_gradient = _find(recording, target)
    if isinstance(target, str) and (report := _in_last_replay(target, value)):
        return report
    if value is None:
        return _unknown(recording, str(target))
    history = _history(recording, [value])
    births = _births(recording, history)
    if wants_gradient:
        return _about_gradient(history, births, value)
    if trouble_of(value) and (story := nans.of_value(history, births, value)):
        return report_of(story, history.program)
    behind = {history.program.producer.get(earlier) for earlier in history.upstream([value])}
    # A finite loss can still have spoiled the gradients.
    if first := nans.of_first(history, [node for node in births if node in behind and node.gradient_trouble]):
        return report_of(first[0], history.program)
    sites = {node.site for node in behind if node}
    if stories := [story for story in mistakes.find(history) if story.node and story.node.site in sites]:
        return report_of(_with_others(stories), history.program)
    return report_of(origins.of_value(history, value), history.program, blames=False)


def _find(recording: Recording, target: str | torch.Tensor) -> tuple[Value | None, bool]:
    """The value, and whether the question is about its gradient."""
    tracker = recording.tracker
    if isinstance(target, str):
        name = target.removesuffix(".grad")
        failed = recording.failure and recording.failure.report and recording.failure.report.node
        if failed and failed.failed_name == target and failed.site.run.cell is not None:
            known = tracker.names.get(name)
            if known is None or (known.site.run.cell or 0) < failed.site.run.cell:
                return None, False
        try:
            return tracker.names.get(name) or _history(recording).program.find(name), name != target
        except Refusal:
            return None, False
    value = tracker.known(target)
    if value is not None and value.memory > 0:
        return value, False
    for owner in list(tracker.table.values()):
        if owner.live is not None and _gradient_of(owner) is target:
            return owner, True
    if value is None:
        raise Refusal(
            "That tensor is not in the recording. Was it made in mode `off`, or in another workspace?"
        )
    return value, False


def _unknown(recording: Recording, name: str) -> Report:
    """A name with no value may be the one that a failed line was about to assign."""
    report = recording.failure and recording.failure.report
    if report and report.node and report.node.failed_name == name:
        return report
    _history(recording).program.find(name.removesuffix(".grad"))
    raise Refusal(f"There is no value named `{name}`.")


def _in_last_replay(name: str, recorded: Value | None) -> Report | None:
    """A replay rebinds no variable, so a name can be healthy in the recording and NaN in the replay."""
    incident = replays.last
    if incident is None or incident.report is not None or (recorded and recorded.suspect):
        return None
    value = incident.program.names.get(name.removesuffix(".grad"))
    if value is None or (recorded is not None and recorded.site is not value.site):
        return None
    history = History(incident.program)
    if name.endswith(".grad") or not incident.births:
        return _of_replay(incident)
    story = nans.of_value(history, incident.births, value) if value.suspect else None
    return _from_replay(story, history) if story else None


def _about_gradient(history: History, births: list[Node], value: Value) -> Report:
    writers = [node for node in history.program.nodes if -value.memory in node.writes and not node.error]
    if writers and writers[-1].deferred:
        gradient, exists = None, writers[-1].kind is Kind.BACKWARD
    else:
        gradient = _gradient_of(value)
        exists = gradient is not None
    if not exists:
        return report_of(gradients.missing_gradient(history, value), history.program)
    if measure(gradient):
        return report_of(nans.of_gradient(history, births, value), history.program)
    story, wrong = origins.of_gradient(history, value, gradient)
    return report_of(story, history.program, blames=wrong)


def _gradient_of(value: Value) -> torch.Tensor | None:
    """Without the warning that torch gives for a tensor that is no leaf."""
    tensor = value.live.get() if value.live else value.ref()
    if tensor is None or hasattr(tensor, "has_no_value"):
        return None
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
