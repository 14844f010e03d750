"""Choosing the report that answers a question."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch

from nbkit.explain import health, healthy_values, missing_gradients
from nbkit.explain.explanation import Explanation
from nbkit.explain.failures.rules import explain_failure
from nbkit.explain.failures.saved import recorded_failure
from nbkit.explain.findings import checks
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Clock
from nbkit.explain.history import History
from nbkit.explain.nans import explanations as nans
from nbkit.explain.nans.births import trouble_of
from nbkit.explain.report import Failed, Incident, Report, report_of
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.observe.evidence import measure
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Recorded, Stopped, Trace
from nbkit.source.files import notebook

_OTHER_MISTAKES = 3
# After this many more cells, a failure is no longer what the user is asking about.
_RECENT_CELLS = 4
_ALL_CLEAR = "Nothing looks wrong: no failure, no NaN that spread, and none of the usual mistakes."


def whatever_is_wrong(inquiry: Inquiry, failures: Sequence[Failed], replay: Incident | None) -> Report:
    """The latest of a recent failure and the first NaN; else a likely mistake; else an older failure."""
    standing = [failed for failed in failures if _still_stands(inquiry, failed.report.node)]
    failure = standing[-1].report if standing else None
    age = len(notebook.typed) - 1 - _cell(failure.node) if failure and _cell(failure.node) else 0
    found = [(standing[-1].time, failure)] if failure and age <= _RECENT_CELLS else []
    if first := nans.of_first(inquiry, inquiry.births):
        found.append((first[1], report_of(first[0], inquiry)))
    if replay and (report := of_replay(replay)):
        found.append((replay.time, report))
    latest = max(found, key=lambda pair: pair[0])[1] if found else None
    if latest is not None and latest is not failure:
        return latest
    since = _cell(latest.node) if latest else -1
    findings = (
        checks.find(inquiry)
        if any(_cell(n) > since for n in inquiry.program.nodes[-1:])
        else checks.Findings()
    )
    if explanations := [
        explanation for explanation in findings.explanations if _cell(explanation.node) > since
    ]:
        return _noting_failures(report_of(_with_others(explanations), inquiry), standing)
    if latest is not None:
        return _noting_failures(latest, standing[:-1])
    if failure is not None:
        old = (
            f"Nothing new is wrong. In[{_cell(failure.node)}] failed {age} cells ago, and has not run since:"
        )
        return failure.noting(above=old)
    if not inquiry.program.nodes:
        return Report("Nothing has been recorded. Start with `%immediate_on`, then run your code.")
    return _all_clear(findings)


def _all_clear(findings: checks.Findings) -> Report:
    return Report("\n".join([_ALL_CLEAR, *findings.all_clear()]))


def _still_stands(history: History, node: Node | None) -> bool:
    """Its cell has not been run again, and no later one has assigned what it was about to."""
    if node is None or node.site.run.replaced:
        return False
    value = history.program.names.get(node.failed_name or "")
    return value is None or (value.site.run.cell or 0) <= _cell(node)


def _noting_failures(report: Report, failures: Sequence[Failed]) -> Report:
    cells = dict.fromkeys(f"In[{cell}]" for failed in failures if (cell := _cell(failed.report.node)))
    return (
        report.noting(below=f"Also: {', '.join(cells)} failed, and did not run again.") if cells else report
    )


def about_graph(inquiry: Inquiry, trial: Callable[[Observer], tuple[Trace, Exception | None]]) -> Report:
    """A loaded graph has no trace of the recording, so a `trial` of it finds its NaNs."""
    if report := recorded_failure(inquiry):
        return report
    if first := nans.of_first(inquiry, [node for node in inquiry.births if node in inquiry.order]):
        return report_of(first[0], inquiry)
    skipped = (
        "it would run your hooks or functions again" if any(n.opaque for n in inquiry.program.nodes) else ""
    )
    try:
        trace, stop = (Trace(), None) if skipped else trial(Clock())
    except Refusal as refusal:
        trace, stop = Trace(), refusal
    if isinstance(stop, Stopped):
        return explain_failure(stop.failure)
    seen = History(inquiry.program, trace)
    if first := nans.of_first(seen, seen.births):
        return _from_replay(first[0], seen)
    findings = checks.find(inquiry)
    if skipped or stop:
        reason = skipped or f"it stopped: {str(stop).splitlines()[0].rstrip('.')}"
        findings.unchecked.insert(0, f"a trial of the graph, because {reason}")
    return (
        report_of(_with_others(findings.explanations), inquiry)
        if findings.explanations
        else _all_clear(findings)
    )


def about_training(inquiry: Inquiry) -> Report:
    if not inquiry.trainings:
        return health.without_training(inquiry.no_training)
    findings = checks.find(inquiry)
    run = inquiry.trainings[0].site.run
    if first := nans.of_first(inquiry, [node for node in inquiry.births if node.site.run is run]):
        findings.explanations.insert(0, first[0])
    return health.report(inquiry.trainings, findings)


def _cell(node: Node | None) -> int:
    return (node and node.site.run.cell) or 0


def _with_others(explanations: list[Explanation]) -> Explanation:
    first, *others = explanations
    also = [other.as_one_more() for other in others[:_OTHER_MISTAKES]]
    if more := len(others) - len(also):
        also[-1] += f" There {'is' if more == 1 else 'are'} {more} more, which `%health --full` lists."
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
        explanation = Explanation(
            "A replay made a NaN or an infinity, but cannot say where", opaque, closing=[advice]
        )
        return report_of(explanation, history)
    return None


def _from_replay(explanation: Explanation, history: History) -> Report:
    explanation.headline = f"In a replay, {explanation.headline}"
    return report_of(explanation, history)


def about_name(
    history: Inquiry,
    name: str,
    resolve: Callable[[], Value],
    failures: Sequence[Failed],
    replay: Incident | None,
) -> Report:
    """`resolve` gives the value that the name means, or whose gradient it means."""
    value = None
    with contextlib.suppress(Refusal):
        value = resolve()
    # A failed line may have been about to assign it.
    reports = (failure.report for failure in reversed(failures))
    failed = next((report for report in reports if report.node and report.node.failed_name == name), None)
    if failed and _cell(failed.node) > ((value and value.site.run.cell) or 0):
        value = None
    if replay is not None and (report := _in_replay(history, replay, name, value)):
        return report
    if value is None and failed is not None:
        return failed
    value = value or resolve()
    return about_gradient(history, value) if name.endswith(".grad") else about_value(history, value)


def about_inner_gradient(history: History, value: Value, address: str, gradient: torch.Tensor) -> Report:
    births = [node for node in history.births if history.trace.gradient_trouble(node)]
    if measure(gradient) and (first := nans.of_first(history, births)):
        return report_of(first[0], history)
    return report_of(
        healthy_values.of_inner_gradient(history, value, address, gradient), history, blames=False
    )


def about_value(history: Inquiry, value: Value) -> Report:
    births = history.births
    if trouble_of(history, value) and (explanation := nans.of_value(history, value)):
        return report_of(explanation, history)
    behind = {history.program.producer.get(earlier) for earlier in history.upstream([value])}
    # A finite loss can still have spoiled the gradients.
    if first := nans.of_first(
        history, [node for node in births if node in behind and history.trace.gradient_trouble(node)]
    ):
        return report_of(first[0], history)
    sites = {node.site for node in behind if node}
    # What is wrong with a training is wrong with its loss.
    for training in history.trainings:
        if training.passes and training.loss.site is value.site:
            sites.update(node.site for node in (training.backward, training.update) if node)
    explanations = checks.find(history).explanations
    if explanations := [
        explanation for explanation in explanations if explanation.node and explanation.node.site in sites
    ]:
        return report_of(_with_others(explanations), history)
    return report_of(healthy_values.of_value(history, value), history, blames=False)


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
    explanation = nans.of_value(history, value) if history.trace.trouble(value) else None
    return _from_replay(explanation, history) if explanation else None


def about_gradient(history: History, value: Value) -> Report:
    writers = history.writers(-value.memory)
    if writers and writers[-1].deferred:
        gradient, exists = None, writers[-1].kind is Kind.BACKWARD
    else:
        gradient = Recorded().own_gradient(value)
        exists = gradient is not None
    if not exists:
        return report_of(missing_gradients.missing_gradient(history, value), history)
    if measure(gradient):
        return report_of(nans.of_gradient(history, value), history)
    explanation, wrong = healthy_values.of_gradient(history, value, gradient)
    return report_of(explanation, history, blames=wrong)
