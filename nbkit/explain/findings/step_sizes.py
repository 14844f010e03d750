"""Updates that are too large for the weights, or too small to change them."""

from __future__ import annotations

import math

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nbkit.explain.clues import cast_clue
from nbkit.explain.explanation import Cause, Clue, Explanation, mistake
from nbkit.explain.findings.input_scale import unscaled_input
from nbkit.explain.findings.training import AGAIN, FEW, Training
from nbkit.explain.optimizers import optimizer_clues, rate_changes, rate_clues, setting_of
from nbkit.graph.node import Kind, Node, dtype_text

# An update against its weights. New weights have further to go than trained ones.
TOO_LARGE, _TOO_SMALL, _TOO_SMALL_IF_NEW = 0.3, 1e-6, 2e-5
HEALTHY = "from 0.0001 to 0.1"


def too_large(training: Training) -> Explanation | None:
    update, steps, start, end = training.update, training.vitals.steps, training.start, training.end
    if steps < FEW // 2 or update is None or not training.has_level:
        return None
    ratio, layer, step = training.largest_update(training.vitals.readings)
    # A batch of one can have a loss several times the first, with nothing wrong.
    overshot = training.peak > 3 * max(start, training.chance or 0.0) and end > 0.9 * (
        training.chance or start
    )
    diverges = end > 10 * start and end > training.points[len(training.points) // 2][1]
    # The weights of a run that diverges slowly grow along with its updates.
    runs_away = diverges and training.criterion is not None and end > 100 * start and training.is_new
    if not (runs_away or (ratio >= TOO_LARGE and overshot and (steps >= 2 * FEW or diverges))):
        return None
    if training.chases_itself or training.sweeps_the_rate or training.changes_the_input:
        return None
    guess = f", where guessing gives {training.chance:.3g}" if training.chance else ""
    evidence = (
        f"At step {step:,} the update of `{layer}` was {ratio:.3g} times the size of its weights; a healthy "
        f"one is {HEALTHY}. The loss went from {start:.3g} up to {training.peak:.3g}, and ends at "
        f"{end:.3g}{guess}."
    )
    clues = rate_clues(training.history, update)
    advice = f"Lower the learning rate{_try(training, min(0.03 / (ratio or 1), 0.1))}. {AGAIN}"
    if (momentum := setting_of(update, "momentum")) >= 1:
        clues = optimizer_clues(update, f"its `momentum` is {momentum:g}")
        advice = f"A momentum of 1 or more never lets a step die away. Use `momentum=0.9`. {AGAIN}"
    elif unscaled := unscaled_input(training.history, [training.loss]):
        clues, advice = [*unscaled.clues, *clues], unscaled.advice
    return mistake(
        "the steps are too large for the weights", update, "steps too large", clues, evidence, advice
    )


def too_small(training: Training) -> Explanation | None:
    steps, update = training.vitals.steps, training.update
    if steps < FEW or update is None or not training.keeps_updating or training.warms_up:
        return None
    # A run that has learned most of what it can may slow down as it likes.
    if training.end < training.start / 2:
        return None
    readings = [reading for reading in training.vitals.readings if reading.step >= steps // 3]
    moves = [signs for reading in readings for signs in reading.layers.values() if signs.update is not None]
    ratio = max((signs.ratio or 0.0 for signs in moves), default=math.inf)
    slope = max((signs.slope / signs.weight for signs in moves if signs.weight), default=0.0)
    limit = _TOO_SMALL_IF_NEW if steps >= 3 * FEW and training.is_new else _TOO_SMALL
    # A run that has converged has small updates too, but that is because its gradients are small.
    if not slope > 1e-3 or any(signs.update and not signs.weight for signs in moves):
        return None
    cause = _rounded_away(training, slope) if not training.has_learned else None
    # That scheduler lowers the rate because the loss has stopped falling, and not the other way round.
    reacts = (
        n for n in training.history.program.nodes if n.args and isinstance(n.args[0], ReduceLROnPlateau)
    )
    if cause is None and ratio < limit and not any(reacts):
        cause = _rate_has_fallen(training, update)
        if cause is None and not training.has_learned:
            low_rate = Cause(rate_clues(training.history, update), raise_the_rate(training, ratio))
            cause = _clipped(training, update, ratio, slope) or low_rate
    if cause is None:
        return None
    moved = f"by at most {ratio:.1g} of their size in a step" if ratio else "by nothing at all"
    return mistake(
        f"the updates change {'next to ' if ratio else ''}nothing",
        update,
        "changes nothing",
        cause.clues,
        f"From step {readings[0].step:,} on, the weights got gradients, and changed {moved}. A healthy "
        f"update is {HEALTHY}.",
        cause.advice,
    )


def raise_the_rate(training: Training, ratio: float) -> str:
    return f"Raise the learning rate{_try(training, 1e-2 / ratio) if ratio else ''}."


def _try(training: Training, factor: float) -> str:
    return f": try {10 ** round(math.log10(training.rate * factor)):g}" if training.rate else ""


def _rounded_away(training: Training, slope: float) -> Cause | None:
    """Even the steepest layer's update is far below the last digit of its weights."""
    history, weight = training.history, next(iter(training.weights.values()))
    if weight.dtype is None or weight.dtype.itemsize >= 4 or not training.rate:
        return None
    digit = torch.finfo(weight.dtype).eps
    if max(training.rate * slope, training.largest_update(training.vitals.readings).ratio) > digit / 16:
        return None
    kind = dtype_text(weight.dtype)
    return Cause(
        [cast_clue(history, weight)],
        f"Updates this small are rounded away in {kind}. Keep the weights in float32, and use "
        "`torch.autocast` for speed.",
    )


def _rate_has_fallen(training: Training, update: Node) -> Cause | None:
    clues, rates = rate_changes(training.history, update), [rate for _, rate in training.rates]
    wanted = max([*rates, setting_of(update, "initial_lr")])
    now = rates[len(rates) // 2] if rates else setting_of(update, "lr")
    if not clues or now > 1e-3 * wanted:
        return None
    advice = "Lower it once in an epoch, not after each batch, or by less each time."
    if len(set(rates)) < 2:
        advice = "Call the scheduler's `step()` after each update, or the rate stays at its first value."
    return Cause(clues, f"The learning rate has gone from {wanted:.3g} to {now:.2g}. {advice}")


def _clipped(training: Training, update: Node, ratio: float, slope: float) -> Cause | None:
    """The update is far smaller than the rate and the gradient would make it."""
    history = training.history
    backward = next(node for node in reversed(history.before(update)) if node.kind is Kind.BACKWARD)
    between = history.program.nodes[history.order[backward] + 1 : history.order[update]]
    writers = [node for node in between if not set(node.writes).isdisjoint(backward.writes)]
    if not writers or ratio > 0.01 * (training.rate or 0.0) * slope:
        return None
    return Cause(
        [Clue(writers[0].site, "this shrinks the gradients before the update uses them")],
        "Clip at a larger size: a norm of 1 is usual.",
    )
