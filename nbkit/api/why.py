"""`why` and `health`: from what the user asks about to what the reports are made from."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from itertools import takewhile
from typing import TYPE_CHECKING

import torch

from nbkit.api import workspaces
from nbkit.api.graph import Graph
from nbkit.api.recall import recall
from nbkit.api.targets import Target, addressed, from_excerpt, holding
from nbkit.explain.report import Report
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.record.outdated import outdated_values
from nbkit.replay.stepping import step_through
from nbkit.source.files import notebook

if TYPE_CHECKING:
    from nbkit.explain.findings.inquiry import Inquiry


def why(target: Target | Graph | None = None) -> Report:
    """Explain a value or a graph, or else the last failure, the first NaN or a likely mistake.

    >>> import torch, nbkit
    >>> with nbkit.workspace("doubts"), nbkit.mode("immediate"):
    ...     ratio = torch.zeros(2) / 0
    ...     report = why("ratio")
    >>> str(report).splitlines()[0]
    'NaN was born in `ratio` (div): 0 / 0'
    """
    from nbkit.explain import answers

    if target is not None and not isinstance(target, (str, Node, torch.Tensor, Graph)):
        raise TypeError(
            f"`why` takes a graph, a node, a variable's name or a tensor; got a {type(target).__name__}."
        )
    with workspaces.own_work(), torch.no_grad():
        if isinstance(target, Graph):
            return _about_graph(target)
        workspaces.read_variables()
        if target is None:
            incidents, inquiry = workspaces.current()._incidents, _inquiry()
            return _dated(answers.whatever_is_wrong(inquiry, incidents.failures, incidents.replay), inquiry)
        return _about_tensor(target) if isinstance(target, torch.Tensor) else _about_address(target)


def health() -> Report:
    """The latest training: its curves, each layer's vital signs, and the likely mistakes.

    >>> import torch, nbkit
    >>> with nbkit.workspace("patient"), nbkit.mode("immediate"):
    ...     w = torch.ones(2, requires_grad=True)
    ...     optimizer = torch.optim.SGD([w], lr=0.1)
    ...     for step in range(10):
    ...         optimizer.zero_grad()
    ...         w.square().sum().backward()
    ...         optimizer.step()
    ...     report = health()
    >>> str(report).splitlines()[2]
    'loss           █▇▆▆▅▄▃▃▂▁  2 -> 0.036'
    """
    from nbkit.explain import answers

    with workspaces.own_work(), torch.no_grad():
        workspaces.read_variables()
        return answers.about_training(_inquiry())


def _inquiry(also: Collection[Value] = ()) -> Inquiry:
    from nbkit.explain.findings.inquiry import Inquiry

    recording = workspaces.recording_of()
    return Inquiry(recording.history(also), recording.trace, recording.watch.trainings.monitors)


def _apart_from_training(name: str, variable: Value) -> Inquiry | None:
    """For a healthy result that no weight is behind and no op has used, a long loop need not be looked at."""
    from nbkit.explain.findings.inquiry import Inquiry

    recording = workspaces.recording_of()
    later = takewhile(lambda node: node.result is not variable, reversed(recording.nodes))
    if recording.trace.trouble(variable) or any(
        n.kind is Kind.BACKWARD or variable in n.inputs for n in later
    ):
        return None
    short = from_excerpt(recording, [name], [variable])
    if short is None or any(value.is_weight for value in short.pruned.producer):
        return None
    return Inquiry(short.pruned, recording.trace, [])


def _about_address(address: str | Node) -> Report:
    from nbkit.explain import answers

    recording, incidents = workspaces.recording_of(), workspaces.current()._incidents
    text = address if isinstance(address, str) else ""
    variable = recording.tracker.names.get(text.removesuffix(".grad"))
    apart = _apart_from_training(text, variable) if variable and text.isidentifier() else None
    inquiry = apart or _inquiry([variable] if variable else [])

    def resolve() -> Value:
        value = variable if variable and text.endswith(".grad") else addressed(recording, address).value
        return inquiry.program.own(value)

    # A variable's `.grad` is the attribute, None or not. Any other address asks what passed through it.
    if text.endswith(".grad") and variable is None and not resolve().is_weight:
        with contextlib.suppress(Refusal), torch.enable_grad():
            return answers.about_inner_gradient(inquiry, resolve(), text, recall(recording, text))
    report = answers.about_name(inquiry, text, resolve, incidents.failures, incidents.replay)
    with contextlib.suppress(Refusal):
        return _dated(report, inquiry, resolve())
    return _dated(report, inquiry)


def _about_tensor(tensor: torch.Tensor) -> Report:
    from nbkit.explain import answers

    recording = workspaces.recording_of()
    known = recording.tracker.known(tensor)
    inquiry = _inquiry([known] if known else [])
    if known is None or known.memory < 0:
        weights = (value for value in recording.tracker.table.values() if value.live)
        if owner := next((value for value in weights if recording.trace.own_gradient(value) is tensor), None):
            return answers.about_gradient(inquiry, inquiry.program.own(owner))
    value = inquiry.program.own(known or holding(inquiry.program, tensor)[0])
    return _dated(answers.about_value(inquiry, value), inquiry, value)


def _dated(report: Report, inquiry: Inquiry, asked: Value | None = None) -> Report:
    """With a line that names the cell to run again, if the report is about what the notebook no longer says."""
    recording = workspaces.recording_of()
    outdated = outdated_values(recording, inquiry.program.nodes)
    if asked is not None or report.node is not None:
        own = (*report.node.outputs, *report.node.inputs) if report.node else ()
        # That a variable has since been used for something else does not date what was computed from it.
        names = recording.tracker.names.items()
        reused = {v.tracked for name, v in names if notebook.variables.get(name) is not v.tracked.ref()}
        old = [v for v in inquiry.upstream(own) if v.tracked in outdated and v.tracked not in reused]
        old = sorted(old, key=lambda value: not outdated[value.tracked].is_cause)
        old = [asked] if asked and asked.tracked in outdated else old
    else:
        named = recording.tracker.names.values()
        old = [v for v in named if v.tracked in outdated and not outdated[v.tracked].is_cause]
    if not old:
        return report
    mark = outdated[old[0].tracked]
    subject = "This" if mark.is_cause or not old[0].name else inquiry.code(old[0])
    return report.noting(below=f"{subject} is out of date: {mark}.")


def _about_graph(graph: Graph) -> Report:
    from nbkit.explain import answers
    from nbkit.explain.findings.inquiry import Inquiry

    sites = {node.site for node in graph._program.nodes}
    monitors = [m for m in workspaces.recording_of().watch.trainings.monitors if m.site in sites]
    inquiry = Inquiry(graph._program, graph._trace, monitors)
    return answers.about_graph(inquiry, lambda clock: step_through(*graph._replayer.bound({}), clock))
