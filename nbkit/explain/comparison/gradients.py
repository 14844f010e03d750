"""Where the gradients part, between two computations whose values agree."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbkit.explain.comparison.pairing import Pairing, last_digit, tolerance
from nbkit.observe.flow import Seen

_TOO_MUCH = 0.5


@dataclass(frozen=True)
class GradientDeparture:
    # The last value that gets another gradient, and the values on each side whose derivative gives it that.
    value: Seen
    ours: Seen
    theirs: Seen
    # The inputs and weights whose gradients differ as a result.
    spoiled: list[Seen]


class Gradients:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        agreed = {ours: pair for ours, pair in pairing.pairs.items() if pair.agrees}
        # Rounding that flips one relu in a million changes the gradient by one part in a thousand.
        self._flips = 3 * math.sqrt(max((pair.error for pair in agreed.values()), default=0.0))
        self.checked = [
            ours
            for ours, pair in agreed.items()
            if ours.is_given and pair.theirs.is_given and (ours.requires_grad or pair.theirs.requires_grad)
        ]

    def error(self, ours: Seen) -> float:
        return _error(ours, self.pairing.pairs[ours].theirs)

    def departure(self) -> GradientDeparture | None:
        spoiled = [ours for ours in self.checked if not self._agrees(ours)]
        if not spoiled:
            return None
        # The backward pass runs from the end, so the latest value that is wrong was the first to be.
        wrong, reached = list(spoiled), set(spoiled)
        for ours in self.pairing.ours:
            if ours.is_given or reached.isdisjoint(ours.sources):
                continue
            if not self.is_comparable(ours):
                reached.add(ours)
            elif not self._agrees(ours):
                reached.add(ours)
                wrong.append(ours)
        value = max(wrong, key=lambda seen: seen.position)
        counterpart = self.pairing.pairs[value].theirs.root
        met = {pair.theirs.root for pair in self.pairing.pairs.values() if pair.agrees}
        ours = _blamed(
            value, {seen for seen in reached if seen.root is not seen or not self.pairing.agrees(seen)}
        )
        theirs = _blamed(counterpart, {s for s in self.pairing.theirs if s.root is not s or s not in met})
        return GradientDeparture(value, ours, theirs, spoiled)

    def is_comparable(self, ours: Seen) -> bool:
        """A view or a copy gets only a part of the gradient, and which part is a matter of style."""
        if ours.root is not ours or not self.pairing.agrees(ours):
            return False
        return ours.requires_grad and self.pairing.pairs[ours].theirs.root.requires_grad

    def _agrees(self, ours: Seen) -> bool:
        theirs = self.pairing.pairs[ours].theirs
        if self._is_close(ours, theirs) or self._is_close(ours, theirs.root):
            return True
        if not ours.is_given or self.pairing.pairs[ours].lined_up:
            return False
        # Fresh biases are all alike, so a weight that was paired by its contents may have been paired wrongly.
        given = (seen for seen in self.pairing.theirs if seen.is_given)
        return any(self.pairing.matches(ours, seen) and self._is_close(ours, seen) for seen in given)

    def _is_close(self, ours: Seen, theirs: Seen) -> bool:
        # The gradient has come through all that follows, so it is as coarse as the end of the graph.
        ends = (ours, theirs, self.pairing.ours[-1], self.pairing.theirs[-1])
        error = _error(ours, theirs)
        if error <= min(10 * tolerance(*ends) + self._flips, _TOO_MUCH):
            return True
        # Some gradients are zero but for rounding, such as that of a bias before a batch norm.
        incoming = max((_norm(user) for user in (*ours.users, *theirs.users)), default=0.0)
        return error * max(_norm(ours), _norm(theirs)) <= last_digit(*ends) * incoming


def cuts_gradient(seen: Seen) -> bool:
    is_float = seen.contents.dtype.is_floating_point
    return is_float and not seen.requires_grad and any(source.requires_grad for source in seen.sources)


def _blamed(value: Seen, unpaired: set[Seen]) -> Seen:
    """Of the calls that use a value, directly or through unpaired ones, the likeliest to pass back wrongly."""
    users, todo = set(), [value]
    while todo:
        fresh = [user for user in todo.pop().users if user not in users]
        users.update(fresh)
        todo += [user for user in fresh if user in unpaired]

    def innocence(seen: Seen) -> tuple[bool, ...]:
        return seen.hook is None, not cuts_gradient(seen), not seen.node.opaque, seen not in unpaired

    return min(users, key=lambda seen: (innocence(seen), seen.position), default=value)


def _norm(seen: Seen) -> float:
    return seen.gradient.norm if seen.gradient else 0.0


def _error(ours: Seen, theirs: Seen) -> float:
    """No gradient counts as a gradient of zero."""
    if ours.gradient is None or theirs.gradient is None:
        return float(_norm(ours) != _norm(theirs))
    return ours.gradient.error(theirs.gradient)
