"""The first of our values that does not agree, among those that lead to a result that does not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from nbkit.explain.comparison.pairing import Pairing, other_arguments
from nbkit.graph.ops import Family, is_a, plain
from nbkit.observe.flow import Seen


@dataclass(frozen=True)
class Departure:
    ours: Seen
    # What the reference does at that point.
    theirs: Seen
    # The values behind the result that agree with nothing on the other side, in order.
    our_strays: Sequence[Seen] = ()
    their_strays: Sequence[Seen] = ()


def results_agree(pairing: Pairing, theirs: Seen, ours: Seen) -> bool:
    return ours.contents.shape == theirs.contents.shape and pairing.matches(ours, theirs)


def first_departure(pairing: Pairing, results: Iterable[tuple[Seen, Seen]]) -> Departure | None:
    """`results` are pairs of theirs and ours."""
    found = [_behind(pairing, *pair) for pair in results if not results_agree(pairing, *pair)]
    return min(found, key=lambda departure: departure.ours.position, default=None)


def behind(last: Seen, stops: Callable[[Seen], bool] = lambda seen: False) -> list[Seen]:
    """A value and those that it was made from, in order, as far back as any that `stops`."""
    found, todo = set(), [last]
    while todo:
        if (seen := todo.pop()) not in found and not stops(seen):
            found.add(seen)
            todo += seen.sources
    return sorted(found, key=lambda seen: seen.position)


def unaligned_after(pairing: Pairing, departure: Departure) -> list[Seen]:
    """The rest of a rewrite. No value in it can be checked, so any of its ops may be the wrong one."""
    later = (seen for seen in departure.our_strays if seen.position > departure.ours.position)
    computed = (seen for seen in later if not seen.is_given and _computes(seen))
    return list(takewhile(lambda seen: not _lines_up(pairing, seen), computed))


def _behind(pairing: Pairing, their_result: Seen, our_result: Seen) -> Departure:
    met = {pair.theirs.root for pair in pairing.pairs.values() if pair.agrees}

    def is_met(seen: Seen) -> bool:
        return seen.root in met

    our_strays, their_strays = behind(our_result, pairing.agrees), behind(their_result, is_met)
    our_detours, their_detours = _detours(pairing.ours, pairing.agrees), _detours(pairing.theirs, is_met)
    # A weight is blamed on the call that uses it, and so is an input that has no namesake.
    blamable = [seen for seen in our_strays if not seen.is_given or _lines_up(pairing, seen)]
    suspects = [seen for seen in blamable if seen not in our_detours] or blamable
    ours = _first(suspects, lambda seen: seen.is_signal and (_computes(seen) or _lines_up(pairing, seen)))
    ours = ours or our_result
    # A mask or a weight that was passed over is to blame after all, if it has a counterpart to differ from.
    passed_over = [seen for seen in behind(ours, pairing.agrees) if seen not in our_detours]
    ours = next((seen for seen in passed_over if _lines_up(pairing, seen)), ours)

    def opposite(ours: Seen) -> Seen:
        computed = [seen for seen in their_strays if not seen.is_given]
        candidates = [seen for seen in computed if seen not in their_detours] or computed
        pair = pairing.pairs.get(ours)
        if pair is not None and pair.lined_up and not pair.agrees:
            # If their call has an operand that we never had, the difference lies in how they made that.
            skipped = [o for m, o in pairing.other_operands(ours, pair.theirs) if pairing.agrees(m)]
            extra = [seen for operand in skipped for seen in behind(operand, is_met) if _is_made(seen)]
            return extra[0] if extra and not other_arguments(ours.node, pair.theirs.node) else pair.theirs
        roots = {pairing.pairs[source].theirs.root for source in ours.sources if pairing.agrees(source)}
        following = [seen for seen in candidates if any(source.root in roots for source in seen.sources)]
        return (
            _first(following or candidates, lambda seen: seen.is_signal and _computes(seen)) or their_result
        )

    theirs = opposite(ours)
    if plain(ours.node) == plain(theirs.node) and not other_arguments(ours.node, theirs.node):
        # The call is the same, so the fault is in what was passed over on the way to it: a transpose, say.
        earlier = [seen for seen in behind(ours, pairing.agrees)[:-1] if not seen.is_given]
        if first := _first(earlier, lambda seen: seen.is_signal or seen not in our_detours):
            ours, theirs = first, opposite(first)
    # An op that we seem to leave out may be there and do nothing, as dropout does in evaluation.
    missed = set(their_strays) - their_detours
    for seen in behind(ours) if pairing.idle else ():
        if pairing.idle.get(seen) in missed:
            return Departure(seen, pairing.idle[seen], our_strays, their_strays)
    return Departure(ours, theirs, our_strays, their_strays)


def _first(values: Sequence[Seen], preferred: Callable[[Seen], bool]) -> Seen | None:
    return next(filter(preferred, values), values[0] if values else None)


def _is_made(seen: Seen) -> bool:
    return not (seen.is_given or seen.of_weights)


def _computes(seen: Seen) -> bool:
    """A rewrite often lays out its data in another way, and is none the worse for it."""
    return seen.root is seen and not is_a(seen.node, Family.MOVE | Family.RESHAPE)


def _lines_up(pairing: Pairing, ours: Seen) -> bool:
    pair = pairing.pairs.get(ours)
    return pair is not None and pair.lined_up


def _detours(values: Sequence[Seen], agrees: Callable[[Seen], bool]) -> set[Seen]:
    """Values with no counterpart that also lead to one that agrees: a mask in another form, say."""

    def vouches(seen: Seen) -> bool:
        # One row of a wrong tensor can be right, and so can its sign or its `zeros_like`.
        contents = seen.contents
        selects = len(seen.sources) == 1 and contents.count < seen.sources[0].contents.count
        return contents.dtype.is_floating_point and not (contents.is_constant or selects)

    found: set[Seen] = set()
    for seen in reversed(values):
        if seen in found or (agrees(seen) and vouches(seen)):
            found.update(source for source in seen.sources if not agrees(source))
    return found
