"""Finding, for each of our values, the value of theirs that it stands for, and whether the two agree.

A value is first looked for where the same op was given the same operands. Failing that, it is looked
for by its contents, which is how a rewrite finds its way back to the reference.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nbkit.graph.node import Built, Kind, Node, Value
from nbkit.graph.ops import Family, arguments, is_a, plain
from nbkit.graph.structure import leaves, replace
from nbkit.observe.flow import Seen

# Only so many candidates are tried on each side of the likeliest, which keeps the time linear.
_NEAR = 8
# How much an op may magnify the rounding in its operands.
_GROWTH = 3
# An error beyond the first is never put down to rounding. One below the second shows kinship.
_TOO_MUCH, _AKIN = 0.25, 0.5
# An error that shrinks by this factor was a detour, and not a mistake that is being watered down.
_RECOVERY = 30
_NO_BEARING = ("inplace", "out", "generator", "device", "requires_grad", "non_blocking", "memory_format")


def last_digit(*values: Seen) -> float:
    """The relative error that the rounding of one op leaves."""
    eps = _eps(values)
    return eps if _is_half(eps) else 4 * eps


def tolerance(*values: Seen) -> float:
    """The relative error between two right ways of computing the same thing."""
    eps = _eps(values)
    return 4 * eps if _is_half(eps) else 100 * eps


def _eps(values: Sequence[Seen]) -> float:
    return max((torch.finfo(seen.coarsest).eps for seen in values if seen.coarsest), default=0.0)


def _is_half(eps: float) -> bool:
    """Kernels add these up in float32 and round once, so a long sum loses no more than a short one."""
    return eps > torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Pair:
    theirs: Seen
    error: float
    agrees: bool
    # Made by the same op, at the same place in the computation.
    lined_up: bool = False


class Pairing:
    def __init__(self, theirs: Sequence[Seen], ours: Sequence[Seen]) -> None:
        self.theirs, self.ours = theirs, ours
        self.pairs: dict[Seen, Pair] = {}
        # Calls of ours that change nothing, each with the call of theirs that does.
        self.idle: dict[Seen, Seen] = {}
        # The error of the nearest values behind each of ours that agree.
        self._rounding: dict[Seen, float] = {}
        # For each of ours that does not agree: the error of the nearest one behind it that lines up.
        self._fault: dict[Seen, float] = {}
        self._taken: set[Seen] = set()
        self._position = 0
        self._by_op: dict[tuple[str, int | None, Seen | None], list[Seen]] = defaultdict(list)
        self._by_size: dict[int, list[Seen]] = defaultdict(list)
        for seen in theirs:
            for root in (None, *{source.root for source in seen.sources}):
                self._by_op[plain(seen.node), seen.output, root].append(seen)
        for seen in sorted(theirs, key=lambda seen: seen.contents.key):
            self._by_size[seen.contents.count].append(seen)
        self._given = {seen.value.tracked: seen for seen in theirs if seen.is_given}
        self._inputs: dict[str | None, list[Seen]] = defaultdict(list)
        for seen in self._given.values():
            if seen.value.name and not seen.of_weights:
                self._inputs[seen.value.name].append(seen)
        for seen in ours:
            self._pair(seen)

    def agrees(self, ours: Seen) -> bool:
        return ours in self.pairs and self.pairs[ours].agrees

    def allowed(self, ours: Seen, theirs: Seen) -> float:
        """The error that rounding explains. Whole numbers have none."""
        if ours.is_given and theirs.is_given:
            return last_digit(ours, theirs)
        if _is_whole(ours) and _is_whole(theirs):
            return 0.0
        inherited = self._inherited(ours)
        allowed = min(tolerance(ours, theirs) + _GROWTH * inherited, _TOO_MUCH)
        # Behind a known mistake, a small error is more likely what is left of that.
        unharmed = (last_digit(ours, theirs) + _GROWTH * inherited) / 2
        return min(allowed, max(unharmed, self._inherited_fault(ours) / _RECOVERY))

    def matches(self, ours: Seen, theirs: Seen) -> bool:
        """Whether ours agrees with this value of theirs, and not just with some value."""
        error, pair = ours.contents.error(theirs.contents), self.pairs.get(ours)
        if ours.is_given:
            return error <= last_digit(ours, theirs)
        if pair is not None and pair.theirs.root is theirs.root:
            return pair.agrees
        return error <= self.allowed(ours, theirs)

    def lookalikes(self, ours: Seen) -> list[Seen]:
        """Their values with the same contents, the closest first."""
        near = _around(self._by_size[ours.contents.count], ours.contents.key, lambda s: s.contents.key)
        errors = {seen: ours.contents.error(seen.contents) for seen in near}
        alike = [seen for seen in near if errors[seen] <= self.allowed(ours, seen)]
        return sorted(alike, key=lambda seen: (errors[seen], abs(seen.position - self._position)))

    def operands(self, ours: Seen, theirs: Seen) -> list[tuple[Seen, Seen]]:
        """The operands of two calls of one op, side by side."""
        orders = [list(zip(ours.sources, theirs.sources))]
        if is_a(ours.node, Family.COMMUTATIVE) and len(ours.sources) == len(theirs.sources):
            orders.append(list(zip(ours.sources, theirs.sources[::-1])))
        return max(orders, key=lambda order: sum(self._is_linked(*pair) for pair in order))

    def other_operands(self, ours: Seen, theirs: Seen) -> list[tuple[Seen, Seen]]:
        return [
            (mine, other)
            for mine, other in self.operands(ours, theirs)
            if mine.contents.shape != other.contents.shape or not self.matches(mine, other)
        ]

    def _inherited(self, ours: Seen) -> float:
        return max((self._rounding[source] for source in ours.sources), default=0.0)

    def _inherited_fault(self, ours: Seen) -> float:
        return min((self._fault.get(source, math.inf) for source in ours.sources), default=math.inf)

    def _pair(self, ours: Seen) -> None:
        pair = self._as_given(ours) if ours.is_given else self._by_place(ours)
        if (pair is None or self._may_be_elsewhere(ours, pair)) and (alike := self.lookalikes(ours)):
            if pair is not None and any(self._is_linked(source, alike[0]) for source in ours.sources):
                self.idle[ours] = pair.theirs
            pair = Pair(alike[0], ours.contents.error(alike[0].contents), agrees=True)
        self._rounding[ours] = pair.error if pair and pair.agrees else self._inherited(ours)
        if pair is None:
            self._fault[ours] = self._inherited_fault(ours)
        else:
            self.pairs[ours] = pair
            if not pair.agrees:
                self._fault[ours] = pair.error
            if not ours.is_given and (pair.lined_up or not ours.contents.is_constant):
                self._position = pair.theirs.position

    def _may_be_elsewhere(self, ours: Seen, pair: Pair) -> bool:
        """A small error that lines up is a small mistake, and no search should explain it away."""
        is_far = not pair.agrees and pair.error > self.allowed(ours, pair.theirs)
        return is_far and not (ours.is_given or ours.contents.is_constant)

    def _as_given(self, ours: Seen) -> Pair | None:
        """The very same tensor or, for an input that is like none of theirs, the one of its name."""
        theirs = self._given.get(ours.value.tracked)
        if theirs is None and not ours.of_weights and not self.lookalikes(ours):
            named = self._inputs.get(ours.value.name)
            theirs = named.pop(0) if named else None
        if theirs is None:
            return None
        return Pair(theirs, ours.contents.error(theirs.contents), self.matches(ours, theirs), lined_up=True)

    def _is_linked(self, ours: Seen, theirs: Seen) -> bool:
        if ours.is_given and ours.of_weights:
            return not ours.contents.is_constant and self.matches(ours, theirs)
        return ours in self.pairs and self.pairs[ours].theirs.root is theirs.root

    def _by_place(self, ours: Seen) -> Pair | None:
        roots = [self.pairs[source].theirs.root for source in ours.sources if source in self.pairs]
        lists = [self._by_op.get((plain(ours.node), ours.output, root), []) for root in (*roots, None)]
        near = [seen for found in lists for seen in _around(found, self._position, lambda s: s.position)]
        ranks = {}
        for theirs in dict.fromkeys(near):
            links = sum(self._is_linked(*pair) for pair in self.operands(ours, theirs))
            error = ours.contents.error(theirs.contents)
            # Such as `arange`, or a transposed weight: only its turn tells which of theirs it is.
            unlinked = all(
                source.is_given and source.of_weights for source in (*ours.sources, *theirs.sources)
            )
            in_turn = unlinked and theirs not in self._taken and error < math.inf
            if links or in_turn or (error < _AKIN and not ours.contents.is_constant):
                ranks[theirs] = (-links, error > 0, theirs in self._taken, min(error, _AKIN), theirs.position)
        if not ranks:
            return None
        theirs = min(ranks, key=ranks.__getitem__)
        self._taken.add(theirs)
        for mine, other in self.operands(ours, theirs):
            if mine.is_given and other.is_given and mine.of_weights and self.matches(mine, other):
                self.pairs[mine] = Pair(other, mine.contents.error(other.contents), True, lined_up=True)
        error = ours.contents.error(theirs.contents)
        return Pair(theirs, error, error == 0 or self._is_rounding(ours, theirs, error), lined_up=True)

    def _is_rounding(self, ours: Seen, theirs: Seen, error: float) -> bool:
        """The more alike two calls are, the better a small error can be told from rounding."""
        allowed = self.allowed(ours, theirs)
        least = last_digit(ours, theirs) + _GROWTH * self._inherited(ours)
        if others := self.other_operands(ours, theirs):
            before = max(mine.contents.error(other.contents) for mine, other in others)
            return error <= min(allowed, max(least / 2, before / _RECOVERY))
        if changed := other_arguments(ours.node, theirs.node):
            return error <= (min(allowed, least) if leaves(changed, float) else allowed)
        node = ours.node
        if node.kind is not Kind.OP or node.opaque or node.random or ours.value.memory < 0 or _is_whole(ours):
            return error <= allowed
        # The same call on the same operands can differ by nothing else, so it only matters how much.
        # A sum that nearly cancels has a large relative error, although it lost nothing.
        larger = [source for source in ours.sources if source.contents.count > ours.contents.count]
        noise = max((self._rounding[source] * source.contents.norm for source in larger), default=0.0)
        lost = error * max(ours.contents.norm, theirs.contents.norm)
        overflows = ours.contents.is_finite != theirs.contents.is_finite
        return not overflows and (error <= _TOO_MUCH or lost <= _GROWTH * noise)


def other_arguments(ours: Node, theirs: Node) -> dict[str, tuple[object, object]]:
    """The arguments besides tensors that differ between two calls of one op: theirs, then ours."""
    mine, others = _settings(ours), _settings(theirs)
    shared = [name for name in others if name in mine and name not in _NO_BEARING and name[0] != "_"]
    return {name: (others[name], mine[name]) for name in shared if repr(others[name]) != repr(mine[name])}


class _ATensor:
    def __repr__(self) -> str:
        return "a tensor"


def _settings(node: Node) -> dict[str, object]:
    given = arguments(node)
    if node.kind is Kind.UPDATE and isinstance(node.args[0], torch.optim.Optimizer):
        options = {name: option for name, option in node.args[0].param_groups[0].items() if name != "params"}
        given = {"optimizer": type(node.args[0]).__name__, **options}
    elif not given:
        given = {f"argument {index + 1}": item for index, item in enumerate(node.args)}
    plain_data = {name: item for name, item in given.items() if not callable(item)}
    return replace(plain_data, (Value, Built), lambda _: _ATensor())


def _is_whole(seen: Seen) -> bool:
    return not (seen.contents.dtype.is_floating_point or seen.contents.dtype.is_complex)


def _around(values: list[Seen], target: float, key: Callable[[Seen], float]) -> list[Seen]:
    at = bisect_left(values, target, key=key)
    return values[max(at - _NEAR, 0) : at + _NEAR]
