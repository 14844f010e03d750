"""The last things that went wrong in a workspace, kept for `why()`."""

from __future__ import annotations

from nbkit.explain.report import Incident, NodeError, Report, attach
from nbkit.observe.trace import Failure


class Incidents:
    """The recorder's `Reporter`: this is where reports are attached to failures."""

    # The last recorded op that raised.
    failure: Incident | None = None
    # The last replay, unless that went well.
    replay: Incident | None = None

    def failed(self, failure: Failure) -> None:
        report = _explained(failure)
        self.failure = Incident(failure.program, failure.trace, report)
        attach(failure.error, report)

    def error_for(self, failure: Failure) -> NodeError:
        report = _explained(failure)
        self.replay = Incident(failure.program, failure.trace, report)
        return NodeError(report)


def _explained(failure: Failure) -> Report:
    # Most of the code is for reports, and need not be loaded until something fails.
    from nbkit.explain.failure import explain_failure

    return explain_failure(failure)
