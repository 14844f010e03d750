"""Graph mode runs nothing, so it keeps count of the effects that it has put off."""

from __future__ import annotations

from nbkit.record.deferred.index import Index


class Unapplied:
    """What the recorded nodes would have done by now, had they run."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        # By gradient memory: whether there would be a gradient.
        self.gradients: dict[int, bool] = {}
        # Memories that took on a gradient through a view.
        self.tracked: set[int] = set()
        # Whether graph mode has made a tensor at all.
        self.any_tensors = False
        self.index = Index()
