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
    # Of an optimizer, or of clearing gradients.
    update_seconds: float | None = None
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
        parts = (self.forward_seconds, self.backward_seconds, self.update_seconds)
        return None if parts == (None, None, None) else sum(part or 0.0 for part in parts)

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


def seconds_text(seconds: float) -> str:
    """
    >>> seconds_text(0.00123), seconds_text(75)
    ('1.23 ms', '75 s')
    """
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def bytes_text(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def flops_text(count: int) -> str:
    return _scaled(count, ("", "k", "M", "G", "T", "P"))


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    """Three digits, in the largest unit that there is one of. Each unit is a thousand of the one before."""
    power = 0
    while amount >= 999.5 and power < len(units) - 1:
        amount, power = amount / 1000, power + 1
    number = f"{amount:.3g}" if 1 <= amount < 999.5 else f"{amount:,.{int(0 < amount < 1)}f}"
    return f"{number} {units[power]}".rstrip()
