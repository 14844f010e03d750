"""The vital signs of one training run. They are plain numbers, and their size is bounded.

A step here is one backward pass, counted from 0.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.graph.ops import Family, named

_POINTS = 256
_EVENTS = 8


@dataclass
class Curve:
    """A number for each step. Neighbouring steps are averaged in pairs whenever it gets too long.

    >>> curve = Curve()
    >>> for step in range(1000):
    ...     curve.add(step)
    >>> curve.width, curve.points()[:2]
    (4, [(0, 1.5), (4, 5.5)])
    """

    start: int = 0
    # How many steps each mean stands for.
    width: int = 1
    means: list[float] = field(default_factory=list)
    # The steps since the last mean.
    _total: float = 0.0
    _count: int = 0

    def add(self, number: float) -> None:
        self._total += number
        self._count += 1
        if self._count < self.width:
            return
        self.means.append(self._total / self.width)
        self._total, self._count = 0.0, 0
        if len(self.means) == _POINTS:
            self.means = [(first + second) / 2 for first, second in zip(self.means[::2], self.means[1::2])]
            self.width *= 2

    def points(self) -> list[tuple[int, float]]:
        """Each mean, with the first step that it stands for."""
        means = [*self.means, self._total / self._count] if self._count else self.means
        return [(self.start + index * self.width, mean) for index, mean in enumerate(means)]


class Change(NamedTuple):
    """A sudden change at one step: of the loss, or of the learning rate."""

    step: int
    before: float
    after: float

    @property
    def factor(self) -> float:
        return abs(self.after - self.before) / max(abs(self.before), 1e-30)


def keep_largest(changes: list[Change], change: Change) -> bool:
    """Add a change to the few largest. Returns whether it is among them."""
    changes.append(change)
    if len(changes) > _EVENTS:
        changes.remove(min(reversed(changes), key=lambda other: other.factor))
    return changes[-1] is change


@dataclass(slots=True)
class Signs:
    """One layer at one step. Sizes are of its largest weight; None is for what was not measured."""

    # The norm of the gradient of all its weights.
    gradient: float
    # Root mean squares: of the weight, of its gradient, and of the update that followed.
    weight: float
    slope: float
    update: float | None = None
    # The cosine between the update and the gradient: -1 for plain gradient descent.
    uphill: float | None = None
    # The standard deviation of its output.
    spread: float | None = None
    # The activation that follows it, and the share of units that are dead or saturated there.
    activation: str | None = None
    stuck: float | None = None

    @property
    def ratio(self) -> float | None:
        """The update against the weight."""
        return None if self.update is None or not self.weight else self.update / self.weight

    @property
    def stuck_as(self) -> str:
        return "dead" if Family.DIES in named(self.activation or "").family else "saturated"


@dataclass
class Reading:
    """Every layer at one step, in the order of the forward pass."""

    step: int
    layers: dict[str, Signs]
    # How many steps it waited for the weights to change: more than one under accumulation.
    waited: int = 0

    @property
    def moved(self) -> bool:
        return any(signs.update for signs in self.layers.values())


@dataclass
class Vitals:
    """All that is kept of a run. The loss and the rate are known for every step, the layers for a few."""

    steps: int = 0
    first_loss: float | None = None
    last_loss: float | None = None
    # The first step whose loss was NaN or infinite.
    broke_at: int | None = None
    loss: Curve = field(default_factory=Curve)
    # Empty where there is no optimizer to ask.
    rate: Curve = field(default_factory=Curve)
    jumps: list[Change] = field(default_factory=list)
    rate_rises: list[Change] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
