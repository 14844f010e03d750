"""Gradients that are zero, vanish or explode. The vital signs say that it is so, and a trial says where."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from itertools import islice
from statistics import median

from nbkit.explain.clues import op_clues
from nbkit.explain.explanation import Cause, Clue, Explanation, mistake
from nbkit.explain.findings.input_scale import unscaled_input
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Unchecked
from nbkit.explain.findings.training import FEW, Training
from nbkit.explain.history import title
from nbkit.explain.numbers import summary
from nbkit.explain.optimizers import rate_clues
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Family, arguments, is_a, plain
from nbkit.observe.trace import Trace

# The first layer's gradient against the last one's.
_VANISHED, _EXPLODED = 1e-4, 1e3
_HUGE = 1e6


def all_zero(inquiry: Inquiry, training: Training) -> Explanation | None:
    """Layers whose gradient was exactly zero at each of the last readings."""
    readings, history = training.vitals.readings[-3:], training.history
    if len(readings) < 3 or training.update is None or not training.vitals.last_loss:
        return None
    layers = readings[-1].layers
    zero = [
        name for name in layers if all(name in r.layers and not r.layers[name].gradient for r in readings)
    ]
    if not zero or training.end < 1e-3 * training.start:
        return None
    stop = None
    with contextlib.suppress(Unchecked):
        trace = inquiry.trial_of(training)
        stop = _where_it_stops(training, trace, {training.weights[n] for n in zero if n in training.weights})
    # In a run that learns, a flat stretch is most likely a hinge that is satisfied.
    if training.chance and training.has_learned and not (stop and is_a(stop[0], Family.FLAT)):
        return None
    from_the_start = not any(
        name in r.layers and r.layers[name].gradient for r in training.vitals.readings for name in zero
    )
    found = stop and _stopper(training, *stop, trace, from_the_start)
    # An expert that no sample is sent to has no gradient either, and nor has a loss at its very minimum.
    if found is None and (len(zero) < len(layers) or not from_the_start):
        return None
    since = training.vitals.readings[-1].step
    for reading in reversed(training.vitals.readings):
        if any(name in reading.layers and reading.layers[name].gradient for name in zero):
            break
        since = reading.step
    which = "every gradient is" if len(zero) == len(layers) else f"the gradient of `{zero[0]}` is"
    more = f" So are those of {len(zero) - 1} more layers." if 1 < len(zero) < len(layers) else ""
    evidence = (
        f"It has been so {f'since step {since:,}' if since else 'from the first step'}, so nothing is "
        f"learned there.{more}"
    )
    clues, advice = found or Cause([], "Look for a flat op between the weights and the loss, such as a ReLU.")
    if not (stop and is_a(stop[0], Family.FLAT)) and (unscaled := unscaled_input(history, [training.loss])):
        clues, advice = [*clues[:1], *unscaled.clues], unscaled.advice
    return mistake(f"{which} zero", training.backward, "gradients are zero", clues, evidence, advice)


def _where_it_stops(training: Training, trace: Trace, weights: set[Value]) -> tuple[Node, Value] | None:
    """The op nearest to the loss that gets a gradient, and its operand that gets zeros for these weights."""
    history = training.history
    for value in history.upstream([training.loss], lambda value: value.requires_grad):
        node, arriving = history.maker(value), trace.gradient(value)
        if node is None or arriving is None or not arriving.any():
            continue
        for operand in node.tensors:
            passed = trace.gradient(operand)
            if (
                passed is not None
                and not passed.any()
                and not weights.isdisjoint(history.upstream([operand]))
            ):
                return node, operand
    return None


def _stopper(training: Training, node: Node, operand: Value, trace: Trace, always: bool) -> Cause | None:
    """`always` is whether it has been so from the first step."""
    history, held = training.history, trace.tensor(operand)
    given = "" if held is None else f": its input is {summary(held)}"
    clues = op_clues(node, f"{plain(node)} passes no gradient back{given}")
    flat = f"{title(node)} is flat for these inputs"
    if is_a(node, Family.FLAT):
        advice = (
            f"`{node.op}` is flat almost everywhere. Train on the smooth value, and use it only afterwards."
        )
    elif is_a(node, Family.SOFTMAX) and 1 in (node.shape or ()):
        advice = "The softmax of a single number is always 1. Use `sigmoid` for one output, or another `dim`."
    elif is_a(node, Family.DROPOUT) and arguments(node).get("p") == 1:
        advice = "`p` is the share that is dropped, not the share that is kept. Try `p=0.1`."
    elif not (is_a(node, Family.ACTIVATION | Family.SOFTMAX) or plain(node) == "clamp"):
        return _zero_weights(training, [value for value in node.tensors if value is not operand], trace)
    elif not history.has_layer_after(node):
        advice = f"{flat}. Remove it: the last layer needs no activation here."
    elif always:
        layer = list(islice((v for v in history.upstream([operand]) if v.is_weight and v.requires_grad), 2))
        starts = [clue for weight in layer for clue in training.initialised(weight)]
        clues = [clues[0], *starts, *clues[1:]]
        advice = (
            f"{flat}, so its units are dead. Start the layer before it with small weights and a bias near 0."
        )
    else:
        clues = [clues[0], *(rate_clues(history, training.update) if training.update else ()), *clues[1:]]
        advice = (
            f"{flat}, so its units are dead. Lower the learning rate and make the model again, or use "
            "`LeakyReLU`, which is flat nowhere."
        )
    return Cause(clues, advice)


def _zero_weights(training: Training, factors: list[Value], trace: Trace) -> Cause | None:
    """None for a term of the loss that is multiplied by zero: that is switched off on purpose."""
    history = training.history
    zeros = [value for value in factors if (held := trace.tensor(value)) is not None and not held.any()]
    weight = next(
        (v for v in history.upstream(zeros) if v.is_weight and v.requires_grad and len(v.shape) > 1), None
    )
    if weight is None:
        return None
    return Cause(
        [Clue(c.site, f"{history.code(weight)} starts as all zeros") for c in training.initialised(weight)],
        "A gradient that goes through zeros becomes zero. Start the weights at small random numbers.",
    )


def uneven(inquiry: Inquiry, training: Training) -> Explanation | None:
    """Gradients that shrink or grow on their way back, in a run that does not learn."""
    readings = training.vitals.readings[1:]
    if training.vitals.steps < FEW or not training.has_level or not readings:
        return None
    names = [
        name
        for name in readings[-1].layers
        if name in training.weights and len(training.weights[name].shape) > 1
    ]
    if not names or any(name not in reading.layers for reading in readings for name in names):
        return None
    first, last = (
        median(reading.layers[name].gradient for reading in readings) for name in (names[0], names[-1])
    )
    if not (first > 0 and last > 0):
        return None
    vanishes = first < _VANISHED * last
    spreads = [readings[0].layers[name].spread or 0.0 for name in names]
    # The gradients are then huge in every layer alike.
    swells = len(names) > 3 and spreads[-1] > _EXPLODED / 10 * spreads[0] > 0 and last > _EXPLODED
    explodes = first > _EXPLODED * last or (first > _HUGE and training.end > training.start / 2)
    # The last layer's bias alone can bring the loss down, and only the level of guessing would show that.
    hopeless = training.chance is None and first < _VANISHED**1.5 * last
    shows = (vanishes or explodes) and not training.has_learned
    if not (shows or hopeless or (swells and training.end > training.start / 100)):
        return None
    # As `%health` shows them.
    first, last = (training.latest.layers[name].gradient for name in (names[0], names[-1]))
    evidence = f"The norm of the gradient of `{names[0]}` is {first:.2g}."
    if len(names) > 1:
        evidence = (
            f"The gradient's norm is {last:.2g} at the last layer, `{names[-1]}`, and {first:.2g} at the "
            f"first, `{names[0]}`."
        )
    clues: list[Clue] = []
    advice = "Use fewer layers, a `LayerNorm` between them, or residual connections."
    with contextlib.suppress(Unchecked):
        trace = inquiry.trial_of(training)
        if found := _where_it_changes(training, trace, vanishes):
            node, count, factor = found
            times = f"each of {count} such ops" if count > 1 else "it"
            clues = op_clues(
                node,
                f"it begins at this {plain(node)}: {times} multiplies the gradient by about {factor:.2g}",
            )
            if is_a(node, Family.ACTIVATION) and vanishes:
                advice = (
                    f"The slope of {plain(node)} is small. Use `ReLU` between the layers, and start them "
                    "with `nn.init.kaiming_normal_`."
                )
            elif weight := next((value for value in node.tensors if value.is_weight), None):
                clues[1:] = training.initialised(weight)
                size = "small" if vanishes else "large"
                advice = (
                    f"The weights are too {size} for so many layers. Start them with "
                    "`nn.init.kaiming_normal_`, or add a `LayerNorm` between them."
                )
    if unscaled := unscaled_input(training.history, [training.loss]):
        clues, advice = [*unscaled.clues, *clues], unscaled.advice
    what = "vanish" if vanishes else "explode"
    evidence += f" The loss went from {training.start:.3g} to {training.end:.3g}."
    problem = f"the gradients {what} on their way back"
    return mistake(problem, training.backward, f"gradients {what}", clues, evidence, advice)


def _where_it_changes(training: Training, trace: Trace, shrinks: bool) -> tuple[Node, int, float] | None:
    """The kind of op that does most of it: its node nearest to the loss, how many, and their usual factor."""
    history = training.history
    by_op: dict[str, list[tuple[Node, float]]] = defaultdict(list)
    for value in history.upstream([training.loss], lambda value: value.requires_grad):
        node, arriving = history.maker(value), trace.gradient(value)
        if node is None or arriving is None or not value.shape:
            continue
        passed = [trace.gradient(operand) for operand in node.tensors if not operand.is_weight]
        norms = [gradient.double().norm().item() for gradient in (arriving, *passed) if gradient is not None]
        if len(norms) > 1 and all(0 < norm < math.inf for norm in norms):
            by_op[plain(node)].append((node, math.log(max(norms[1:]) / norms[0])))
    sign = -1 if shrinks else 1
    worst = max(by_op.values(), key=lambda found: sign * sum(change for _, change in found), default=None)
    if worst is None:
        return None
    # A recurrent net has one line that does it many times, and a last layer that has no part in it.
    line = Counter(node.source for node, _ in worst).most_common(1)[0][0]
    node = next(node for node, _ in worst if node.source == line)
    return node, len(worst), math.exp(median(change for _, change in worst))
