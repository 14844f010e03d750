"""The last things that went wrong in a workspace, kept for `why()`."""

from __future__ import annotations

import dataclasses

from nbkit.explain.report import Incident, NodeError, Report, attach
from nbkit.observe.trace import Failure
from nbkit.source.inner import down_to_error


class Incidents:
    """The recorder's `Reporter`: this is where reports are attached to failures."""

    # The last recorded op that raised.
    failure: Incident | None = None
    # The last replay, unless that went well.
    replay: Incident | None = None

    def failed(self, failure: Failure) -> None:
        failure = _located(failure)
        report = _explained(failure)
        self.failure = Incident(failure.program, failure.trace, report)
        attach(failure.error, report)

    def error_for(self, failure: Failure) -> NodeError:
        failure = _located(failure)
        report = _explained(failure)
        self.replay = Incident(failure.program, failure.trace, report)
        return NodeError(report)


def _located(failure: Failure) -> Failure:
    """The report stands in place of the traceback, so it must have all of the user's lines in that."""
    if (node := down_to_error(failure.node, failure.error)) is failure.node:
        return failure
    nodes = tuple(node if other is failure.node else other for other in failure.program.nodes)
    return dataclasses.replace(failure, program=failure.program.but(nodes=nodes), node=node)


def _explained(failure: Failure) -> Report:
    # Most of the code is for reports, and need not be loaded until something fails.
    from nbkit.explain.failure import explain_failure

    return explain_failure(failure)
