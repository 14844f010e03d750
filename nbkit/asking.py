"""`why`: choosing what to explain."""

from __future__ import annotations

from nbkit.explain.report import Report
from nbkit.record import workspaces


def why(target: object = None) -> Report:
    """Explain the last failure."""
    failure = workspaces.recording_of().failure
    return failure.report if failure and failure.report else Report("Nothing has failed.")
