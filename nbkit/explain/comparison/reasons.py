"""Why two values part, where that can be seen. Theirs is always named first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nbkit.explain.comparison.departure import Departure, behind
from nbkit.explain.comparison.gradients import GradientDeparture, cuts_gradient
from nbkit.explain.comparison.pairing import last_digit, other_arguments, tolerance
from nbkit.explain.comparison.trials import Side, Trials
from nbkit.graph.node import Kind, dtype_text, shape_text
from nbkit.graph.ops import plain
from nbkit.observe.flow import Seen

ANOTHER_OP = "another op"
_LONGEST = 40


class Reason(NamedTuple):
    # For the headline, such as "another argument".
    kind: str
    sentence: str


def reasons(trials: Trials, departure: Departure) -> list[Reason]:
    """The most telling first."""
    ours, theirs = departure.ours, departure.theirs
    if ours.is_given and theirs.is_given:
        return [_other_tensor(trials, theirs, ours)]
    if plain(ours.node) == plain(theirs.node):
        return list(_in_one_call(trials, theirs, ours)) or [_same_call(trials, theirs, ours)]
    return [*_unlike_weights(trials, departure), *_other_op(trials, departure)]


def name_of(side: Side, seen: Seen) -> str:
    return side.history.code(seen.value)


def _both(trials: Trials, theirs: str, ours: str) -> str:
    return f"{theirs} in `{trials.a.label}` against {ours} in `{trials.b.label}`"


def _in_one_call(trials: Trials, theirs: Seen, ours: Seen) -> Iterator[Reason]:
    for name, (their, our) in other_arguments(ours.node, theirs.node).items():
        yield Reason("another argument", f"`{name}` is {_brief(their)} against {_brief(our)}.")
    for our_operand, their_operand in trials.pairing.other_operands(ours, theirs):
        yield _other_tensor(trials, their_operand, our_operand)
    if _dtype_matters(theirs, ours):
        yield _other_dtype(trials, theirs, ours)


def _dtype_matters(theirs: Seen, ours: Seen) -> bool:
    """Between two floats that both hold the numbers, the dtype only sets the tolerance."""
    their, our = theirs.contents, ours.contents
    floats = their.dtype.is_floating_point and our.dtype.is_floating_point
    return their.dtype != our.dtype and not (floats and their.is_finite == our.is_finite)


def _other_dtype(trials: Trials, theirs: Seen, ours: Seen) -> Reason:
    dtypes = _both(trials, dtype_text(theirs.contents.dtype), dtype_text(ours.contents.dtype))
    spoiled = next((seen for seen in (ours, theirs) if not seen.contents.is_finite), None)
    overflows = spoiled is not None and ours.contents.is_finite != theirs.contents.is_finite
    lost = f" In {dtype_text(spoiled.contents.dtype)} it is not finite." if spoiled and overflows else ""
    return Reason("another dtype", f"The result is {dtypes}.{lost}")


def _other_tensor(trials: Trials, theirs: Seen, ours: Seen) -> Reason:
    given = ours.is_given and theirs.is_given
    what = "weight" if given and ours.of_weights else "input" if given else "operand"
    names = _both(trials, name_of(trials.a, theirs), name_of(trials.b, ours))
    their, our = theirs.contents, ours.contents
    if their.shape != our.shape:
        how = f"The shapes are {shape_text(their.shape)} against {shape_text(our.shape)}."
    elif _is_reordered(theirs, ours):
        how = "They seem to hold the same numbers in another order: is one transposed?"
    else:
        how = f"They differ by {error_text(our.error(their))}."
    if their.dtype != our.dtype:
        how += f" The dtypes are {dtype_text(their.dtype)} against {dtype_text(our.dtype)}."
    return Reason(f"another {what}", f"The {what} is {names}. {how}")


def _is_reordered(theirs: Seen, ours: Seen) -> bool:
    their, our = theirs.contents, ours.contents
    # A change of sign keeps the norm too, and doubles the error.
    alike = abs(their.norm - our.norm) <= 1e-9 * our.norm and our.error(their) < 1.99
    return their.count == our.count > 1 and alike and our.dtype.is_floating_point


def _same_call(trials: Trials, theirs: Seen, ours: Seen) -> Reason:
    """No argument or operand differs."""
    node = ours.node
    if ours.contents.shape != theirs.contents.shape:
        shapes = _both(trials, shape_text(theirs.contents.shape), shape_text(ours.contents.shape))
        return Reason("another shape", f"The result has the shape {shapes}.")
    if node.random:
        return Reason("other random numbers", "Each drew its own. Draw them once, and use them in both.")
    if node.opaque:
        return Reason("another function", "The operands agree, so the difference is inside the function.")
    if node.kind is Kind.UPDATE:
        return Reason("another update", "The gradients agree, so the optimizers' states or groups differ.")
    if ours.coarsest != theirs.coarsest:
        dtypes = _both(trials, dtype_text(theirs.coarsest), dtype_text(ours.coarsest))
        return Reason(
            "another dtype", f"This op magnifies the rounding before it, which is that of {dtypes}."
        )
    return Reason("rounding, magnified", "The call is the same, and its operands differ only by rounding.")


def _other_op(trials: Trials, departure: Departure) -> Iterator[Reason]:
    ours, theirs, a, b = departure.ours, departure.theirs, trials.a.label, trials.b.label
    if ours.contents.shape != theirs.contents.shape and trials.pairing.matches(ours, theirs):
        yield _same_call(trials, theirs, ours)
    elif not departure.our_strays:
        yield Reason("an op is missing", f"`{b}` ends here, where `{a}` goes on to `{theirs.node.op}`.")
    elif not departure.their_strays:
        yield Reason("one op more", f"`{a}` ends here, where `{b}` goes on to `{ours.node.op}`.")
    else:
        yield Reason(
            ANOTHER_OP,
            f"`{a}` goes on with {_ops(trials, theirs, departure)}, and `{b}` with {_ops(trials, ours, departure)}.",
        )
    if _dtype_matters(theirs, ours) and ours.contents.shape == theirs.contents.shape:
        yield _other_dtype(trials, theirs, ours)


def _ops(trials: Trials, first: Seen, departure: Departure) -> str:
    """An op, with those that its line does next, until the two sides do the same again."""
    pairs = trials.pairing.pairs.items()
    shared = {seen for ours, pair in pairs if pair.lined_up for seen in (ours, pair.theirs)}
    strays = departure.our_strays if first is departure.ours else departure.their_strays
    place = first.node.stack[-1:] and (first.node.stack[-1].file, first.node.stack[-1].line, first.node.scope)
    following = [seen for seen in strays if seen.position > first.position and not seen.is_given]
    nodes = [first.node]
    for seen in following[:3]:
        frames = seen.node.stack
        if seen in shared or not frames or (frames[-1].file, frames[-1].line, seen.node.scope) != place:
            break
        nodes.append(seen.node)
    return ", ".join(f"`{node.op}`" for node in dict.fromkeys(nodes))


def _unlike_weights(trials: Trials, departure: Departure) -> Iterator[Reason]:
    """Where the ops do not line up, a weight that is like none on the other side can still be seen."""
    ours = [seen for seen in departure.our_strays if seen.is_given and seen.of_weights]
    near = set(behind(departure.theirs, lambda seen: seen is not departure.theirs and not seen.of_weights))
    theirs = [seen for seen in departure.their_strays if seen.is_given and seen in near]
    for their in theirs:
        sized = [our for our in ours if our.contents.count == their.contents.count]
        norm = their.contents.norm
        if sized and all(abs(our.contents.norm - norm) > last_digit(our, their) * norm for our in sized):
            names = _both(trials, name_of(trials.a, their), name_of(trials.b, sized[0]))
            yield Reason("another weight", f"The weight is {names}. They hold other numbers.")


def gradient_reason(trials: Trials, departure: GradientDeparture) -> Reason:
    value, ours, theirs = departure.value, departure.ours, departure.theirs
    counterpart = trials.pairing.pairs[value].theirs
    sides = ((trials.b, ours, value), (trials.a, theirs, counterpart))
    for side, _, given in sides:
        if not given.requires_grad:
            return Reason(
                "a frozen tensor", f"In `{side.label}`, {name_of(side, given)} does not require grad."
            )
    tied = [seen for seen in departure.spoiled if trials.pairing.pairs[seen].theirs is counterpart]
    if len(tied) > 1:
        names = " and ".join(name_of(trials.b, seen) for seen in tied[:2])
        return Reason("weights are not tied", f"{names} are one tensor in `{trials.a.label}`.")
    for (side, blamed, _), other in zip(sides, (theirs, ours)):
        if blamed.hook is not None and other.hook is None:
            return Reason("a hook", f"In `{side.label}` a hook changes it, from {blamed.hook.site.quote()}")
        if cuts_gradient(blamed) and not cuts_gradient(other):
            how = f"`{blamed.node.op}`" + ("" if blamed.node.ambient.grad else " runs under `no_grad`, and")
            return Reason("the gradient is cut", f"In `{side.label}`, {how} passes no gradient back.")
    for side, blamed, _ in sides:
        if blamed.node.opaque:
            return Reason(
                "another derivative", f"In `{side.label}`, `{blamed.node.op}` has its own `backward`."
            )
    ops = _both(trials, f"`{theirs.node.op}`", f"`{ours.node.op}`")
    return Reason("another derivative", f"It comes through {ops}.")


def rounding_text(*values: Seen) -> str:
    """Such as "rounding in float32"."""
    coarsest = max(values, key=tolerance).coarsest
    return f"rounding in {dtype_text(coarsest)}" if coarsest else "rounding"


def error_text(error: float) -> str:
    """
    >>> error_text(0.0153), error_text(3.1e-7), error_text(1.41)
    ('1.5%', '3.1e-07', '141%')
    """
    if error >= 0.1:
        return f"{error:.0%}"
    return f"{100 * error:.2g}%" if error >= 1e-4 else f"{error:.2g}"


def _brief(argument: object) -> str:
    text = repr(argument)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
