"""What nodes cost. `Stopwatch` and `Meter` fill these in; tables and pictures read them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields


@dataclass
class Cost:
    """The cost of one node, or of several together. Its derivatives are charged to it.

    >>> Cost.total([Cost(forward_seconds=1.0, bytes=4), Cost(forward_seconds=0.5, backward_seconds=2.0)]).seconds
    3.5
    """

    # None if nothing was run.
    forward_seconds: float | None = None
    backward_seconds: float | None = None
    forward_flops: int = 0
    backward_flops: int = 0
    # Of new results: a view, or a write in place, has none.
    bytes: int = 0
    # What autograd keeps for the backward pass, weights aside. It is charged to the first node that needs it.
    saved_bytes: int = 0
    # What an optimizer keeps from step to step.
    state_bytes: int = 0

    @property
    def seconds(self) -> float | None:
        if self.forward_seconds is None and self.backward_seconds is None:
            return None
        return (self.forward_seconds or 0.0) + (self.backward_seconds or 0.0)

    @property
    def flops(self) -> int:
        return self.forward_flops + self.backward_flops

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        total, names = Cost(), [field.name for field in fields(Cost)]
        for cost in costs:
            for name in names:
                if (amount := getattr(cost, name)) is not None:
                    setattr(total, name, (getattr(total, name) or 0) + amount)
        return total
