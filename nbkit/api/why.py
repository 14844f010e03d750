"""`why`: from what the user asks about to the histories that the reports are made from."""

from __future__ import annotations

import torch

from nbkit.api import workspaces
from nbkit.api.targets import Target, holding
from nbkit.explain.report import Report


def why(target: Target | None = None) -> Report:
    """Explain a value, or else the last failure, the first NaN or a likely mistake.

    >>> import torch, nbkit
    >>> with nbkit.workspace("doubts"), nbkit.mode("immediate"):
    ...     ratio = torch.zeros(2) / 0
    ...     report = why("ratio")
    >>> str(report).splitlines()[0]
    'NaN was born in `ratio` (div): 0 / 0'
    """
    from nbkit.explain import questions
    from nbkit.explain.history import History

    if target is not None and not isinstance(target, (str, torch.Tensor)):
        raise TypeError(f"`why` takes a variable's name or a tensor; got a {type(target).__name__}.")
    with workspaces.own_work(), torch.no_grad():
        workspaces.read_variables()
        recording, incidents = workspaces.recording_of(), workspaces.current()._incidents
        tracker = recording.tracker
        known = (
            tracker.names.get(target.removesuffix(".grad"))
            if isinstance(target, str)
            else tracker.known(target)
        )
        history = History(recording.history([known] if known else []), recording.trace)
        known = known and history.program.own(known)
        if target is None:
            return questions.whatever_is_wrong(history, incidents.failure, incidents.replay)
        if isinstance(target, str):
            return questions.about_name(history, target, known, incidents.failure, incidents.replay)
        if known is not None and known.memory > 0:
            return questions.about_value(history, known)
        owner = next(
            (v for v in tracker.table.values() if v.live and recording.trace.own_gradient(v) is target), None
        )
        if owner is not None:
            return questions.about_gradient(history, history.program.own(owner))
        return questions.about_value(history, known or holding(history.program, target)[0])
