"""What has gone wrong in a workspace and has not been put right, kept for `why()`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Hashable

from nbkit.explain import tracebacks
from nbkit.explain.report import Failed, Incident, NodeError, Report, attach
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node
from nbkit.observe.trace import Failure
from nbkit.record.recording import Recording
from nbkit.source.inner import down_to_error

_KEPT = 8


class Incidents:
    """The recorder's `Reporter`: this is where reports are attached to failures."""

    def __init__(self) -> None:
        # Oldest first. Only the last can be one that the user's code may yet catch.
        self.failures: list[Failed] = []
        # The last replay, unless that went well.
        self.replay: Incident | None = None

    def failed(self, failure: Failure) -> None:
        failure = _located(failure)
        report = _explained(failure)
        self._add(Failed(report))
        attach(failure.error, report)

    def error_for(self, failure: Failure) -> NodeError:
        failure = _located(failure)
        report = _explained(failure)
        self.replay = Incident(failure.program, failure.trace, report)
        return NodeError(report)

    def forget(self, nodes: Collection[Node]) -> None:
        made = {value.tracked for node in nodes for value in node.outputs}
        if self.replay and any(value.tracked in made for value in self.replay.program.producer):
            self.replay = None

    def raised(self, error: BaseException, recording: Recording) -> None:
        """An exception has ended a cell."""
        reports = [getattr(link, "nbkit_report", None) for link in tracebacks.chain(error)]
        known = [failed for failed in self.failures if any(failed.report is report for report in reports)]
        if known:
            known[-1].escaped = True
        elif recording.running is not None and _is_users(error):
            from nbkit.explain.failures.exceptions import explain_exception
            from nbkit.explain.history import History

            try:
                history = History(recording.recent(), recording.trace)
                if report := explain_exception(error, recording.running, history, recording.tracker.known):
                    self._add(Failed(report, escaped=True))
            except Exception as bug:
                warnings.warn(f"nbkit could not explain this {type(error).__name__}: {bug!r}", stacklevel=1)

    def cell_ended(self, key: Hashable) -> None:
        """What its last run raised is over. What its own code caught is none of the user's concern."""
        self.failures = [failed for failed in self.failures if failed.escaped and failed.cell != key]
        for failed in self.failures:
            failed.cell = key if failed.cell is None else failed.cell

    def _add(self, failed: Failed) -> None:
        self.failures = [*(earlier for earlier in self.failures[-_KEPT:] if earlier.escaped), failed]


def _is_users(error: BaseException) -> bool:
    """Not an interrupt, and not nbkit's own answer to a request."""
    if not isinstance(error, Exception) or isinstance(error, (Refusal, NodeError)):
        return False
    packages = [entry.tb_frame.f_globals.get("__name__", "") for entry in tracebacks.entries(error)]
    # An op that fails where nothing is recorded, as in a loader, still goes through the recorder.
    return not any(
        name.startswith("nbkit.") and not name.startswith("nbkit.record.") for name in packages[-1:]
    )


def _located(failure: Failure) -> Failure:
    """The report stands in place of the traceback, so it must have all of the user's lines in that."""
    if (node := down_to_error(failure.node, failure.error)) is failure.node:
        return failure
    nodes = tuple(node if other is failure.node else other for other in failure.program.nodes)
    return dataclasses.replace(failure, program=failure.program.but(nodes=nodes), node=node)


def _explained(failure: Failure) -> Report:
    # Most of the code is for reports, and need not be loaded until something fails.
    from nbkit.explain.failures.rules import explain_failure

    return explain_failure(failure)
