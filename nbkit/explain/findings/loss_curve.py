"""Findings from the course of the loss: a turn for the worse, steps of the wrong size, a bad start."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, stdev

import torch

from nbkit.explain.clues import made_here, number_line
from nbkit.explain.explanation import Clue, Explanation
from nbkit.explain.findings import gradient_sizes
from nbkit.explain.findings.input_scale import unscaled_input
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.loop_order import rate_clues
from nbkit.explain.findings.probe import Unchecked
from nbkit.explain.findings.training import Training, Turn
from nbkit.explain.history import is_from_outside
from nbkit.graph.node import Kind, Value, dtype_text
from nbkit.graph.ops import plain
from nbkit.observe.vitals import Reading

# How many steps it takes to judge a run at all, and to say that it will not learn.
_FEW, _MANY = 10, 100
# Updates against their weights. A healthy one is near 0.001.
_TOO_LARGE, _TOO_SMALL = 0.3, 1e-6
_AGAIN = "Then make the model again, since its weights keep the damage."


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    """At most one explanation for each run, since each of these troubles brings on the others."""
    trainings = [training for training in inquiry.trainings if training.passes]
    if not trainings:
        raise Unchecked("no training loop has run")
    # Two losses that take turns pull against each other, so that neither has to fall.
    alone = len(inquiry.trainings) == 1
    for training in trainings:
        if training.vitals.broke_at is not None:
            continue
        explanation = (
            (alone and (_turned(training) or _too_large(training)))
            or gradient_sizes.all_zero(inquiry, training)
            or _too_confident(training)
            or (
                alone
                and (
                    gradient_sizes.uneven(inquiry, training)
                    or _too_small(training)
                    or _at_chance(inquiry, training)
                )
            )
        )
        if explanation:
            yield explanation
    if max(training.vitals.steps for training in trainings) < _FEW:
        raise Unchecked(f"the loop ran fewer than {_FEW} steps")


def what_changed(training: Training, turn: Turn) -> str:
    """The turn, and what else changed there."""
    if math.isnan(turn.after):
        told = [f"At step {turn.step:,} the loss stopped being finite; it had been {turn.before:.3g}."]
    elif turn.sudden:
        told = [f"At step {turn.step:,} the loss jumped from {turn.before:.3g} to {turn.after:.3g}."]
    else:
        told = [f"After step {turn.step:,} the loss rose, from {turn.before:.3g} to {turn.after:.3g}."]
    if rate := turn.rate:
        told.append(
            f"The learning rate went from {rate.before:.3g} to {rate.after:.3g} at step {rate.step:,}."
        )
    if (growth := _growth(training, turn)) and growth[0] > 3:
        _, layer, old, new = growth
        told.append(f"The gradient of `{layer}` grew from {old:.2g} to {new:.2g}.")
    return " ".join(told)


def _growth(training: Training, turn: Turn) -> tuple[float, str, float, float] | None:
    """The layer whose gradient grew the most at a turn: the factor, its name, and the two norms."""
    if (readings := training.around(turn.step)) is None:
        return None
    before, after = (reading.layers for reading in readings)
    pairs = [(name, before[name].gradient, after[name].gradient) for name in before if name in after]
    return max(((new / old, name, old, new) for name, old, new in pairs if old > 0 and new > 0), default=None)


def _turned(training: Training) -> Explanation | None:
    turn = training.turn
    if turn is None or training.update is None or not training.has_level or _sweeps_the_rate(training):
        return None
    lost_most = training.end > max(training.start / 2, 2 * turn.before)
    growth = _growth(training, turn)
    if turn.rate and (
        lost_most
        or (turn.rate.factor > 10 and turn.after > 10 * turn.before and training.end > 2 * turn.before)
    ):
        advice = f"Keep the learning rate near {turn.rate.before:.3g}. {_AGAIN}"
        changed = number_line(turn.rate.after, training.site, "the learning rate is raised here")
        clues = changed or _schedule(training) or rate_clues(training.history, training.update)
    elif lost_most and turn.sudden and growth and growth[0] > 10 and not _chases_itself(training):
        advice = (
            "Look at that step's batch for a bad sample. If it is sound, lower the learning rate, or call "
            f"`nn.utils.clip_grad_norm_(parameters, 1.0)` before the update. {_AGAIN}"
        )
        clues = rate_clues(training.history, training.update)
    else:
        return None
    return Explanation(
        f"Likely mistake: the training took a turn for the worse at step {turn.step:,}",
        training.update,
        clues=clues,
        closing=[f"{what_changed(training, turn)} It ends at {training.end:.3g}.", advice],
        mark="the loss jumps",
    )


def _schedule(training: Training) -> list[Clue]:
    nodes = reversed(training.history.before(training.backward))
    steps = (n for n in nodes if n.kind is Kind.UPDATE and n.site.run is training.site.run and n.args)
    step = next((n for n in steps if isinstance(n.args[0], torch.optim.lr_scheduler.LRScheduler)), None)
    return [Clue(step.site, "this changes the learning rate")] if step else []


def _sweeps_the_rate(training: Training) -> bool:
    """A search for the best rate raises it by a factor at each step, until the loss blows up."""
    rates = [rate for _, rate in training.rates]
    rising = len(rates) >= _FEW and all(later > earlier > 0 for earlier, later in pairwise(rates))
    return rising and rates[-1] > 10 * rates[len(rates) // 2]


def _chases_itself(training: Training) -> bool:
    """Whether the targets come from a network too, as in Q-learning, where the loss need not fall."""
    behind = training.history.upstream([training.loss])
    makers = (training.history.maker(value) for value in behind if not value.requires_grad)
    return any(node and node.scope and any(v.is_weight for v in node.inputs) for node in makers)


def _largest_update(readings: list[Reading]) -> tuple[float, str, int]:
    """Against the weight, with its layer and step. Weights that begin at zero are left out."""
    at_zero = {name for name, signs in readings[0].layers.items() if not signs.weight} if readings else set()
    found = [
        (signs.ratio, name, reading.step)
        for reading in readings
        for name, signs in reading.layers.items()
        if signs.ratio is not None
        and math.isfinite(signs.ratio)
        and not (name in at_zero and reading.step < 2)
    ]
    return max(found, default=(0.0, "", 0))


def _too_large(training: Training) -> Explanation | None:
    if training.vitals.steps < _FEW // 2 or training.update is None or not training.has_level:
        return None
    ratio, layer, step = _largest_update(training.vitals.readings)
    # A batch of one can have a loss several times the first, with nothing wrong.
    overshot = training.peak > 3 * max(training.start, training.chance or 0.0)
    still_high = training.end > 0.9 * (training.chance or training.start)
    diverges = (
        training.end > 10 * training.start and training.end > training.points[len(training.points) // 2][1]
    )
    if ratio < _TOO_LARGE or not overshot or not still_high or _sweeps_the_rate(training):
        return None
    if _chases_itself(training) or (training.vitals.steps < 2 * _FEW and not diverges):
        return None
    guess = f", where guessing gives {training.chance:.3g}" if training.chance else ""
    evidence = (
        f"At step {step:,} the update of `{layer}` was {ratio:.2g} times the size of its weights; a healthy "
        f"one is near 0.001. The loss went from {training.start:.3g} up to {training.peak:.3g}, and ends at "
        f"{training.end:.3g}{guess}."
    )
    clues = rate_clues(training.history, training.update)
    advice = f"Lower the learning rate{_try(training, 0.03 / ratio)}. {_AGAIN}"
    if unscaled := unscaled_input(training.history, [training.loss]):
        clues, advice = [*unscaled.clues, *clues], unscaled.advice
    headline = "Likely mistake: the steps are too large for the weights"
    return Explanation(
        headline, training.update, clues=clues, closing=[evidence, advice], mark="steps too large"
    )


def _try(training: Training, factor: float) -> str:
    if not training.rate:
        return ""
    factor = min(factor, 0.1) if factor < 1 else factor
    return f": try {10 ** round(math.log10(training.rate * factor)):g}"


def _too_small(training: Training) -> Explanation | None:
    readings, update = training.vitals.readings, training.update
    if training.vitals.steps < _FEW or update is None or training.has_learned or _schedule(training):
        return None
    moves = [signs for reading in readings for signs in reading.layers.values() if signs.update is not None]
    ratio = max((signs.ratio or 0.0 for signs in moves), default=math.inf)
    slope = max((signs.slope / signs.weight for signs in moves if signs.weight), default=0.0)
    # A run that has converged has small updates too, but that is because its gradients are small.
    if ratio >= _TOO_SMALL or not slope > 1e-3 or any(signs.update and not signs.weight for signs in moves):
        return None
    clues = rate_clues(training.history, update)
    weight = next(iter(training.weights.values()))
    moved = f"by at most {ratio:.1g} of their size in a step" if ratio else "by nothing at all"
    evidence = f"In {training.vitals.steps:,} steps the weights got gradients, and changed {moved}."
    advice = f"A healthy update is near 0.001. Raise the learning rate{_try(training, 1e-2 / ratio) if ratio else ''}."
    if not ratio and training.rate and weight.dtype is not None and weight.dtype.itemsize < 4:
        advice = (
            f"Updates this small are rounded away in {dtype_text(weight.dtype)}. "
            "Keep the weights in float32, and use `torch.autocast` for speed."
        )
    headline = f"Likely mistake: the updates change {'next to ' if ratio else ''}nothing"
    return Explanation(headline, update, clues=clues, closing=[evidence, advice], mark="changes nothing")


def _too_confident(training: Training) -> Explanation | None:
    uniform, history = training.uniform, training.history
    if training.criterion is None or uniform is None or training.vitals.steps < _FEW // 2:
        return None
    node, factor = training.criterion
    weights = list(training.weights.values())
    if training.start < max(3 * uniform, uniform + 4 * factor) or not all(
        _is_fresh(training, w) for w in weights
    ):
        return None
    evidence = (
        f"The first loss was {training.start:.3g}. A new model knows nothing, and should start near "
        f"{uniform:.3g}, which is what equal odds give. This one is sure of wrong answers, and spends its "
        "first steps undoing that."
    )
    if unscaled := unscaled_input(history, [training.loss]):
        clues, advice = unscaled
    else:
        last = next(
            (v for v in history.upstream([training.loss]) if v in weights and len(v.shape) > 1), weights[0]
        )
        sizes = training.vitals.readings[0].layers
        widest = max(training.weights, key=lambda name: sizes[name].weight if name in sizes else 0.0)
        clues = [clue for w in (last, training.weights[widest]) for clue in training.initialised(w)]
        advice = (
            f"Start with smaller weights, above all in the last layer: scale {history.code(last)} by 0.01."
        )
    headline = "Likely mistake: the model starts out far too confident"
    return Explanation(headline, node, clues=clues, closing=[evidence, advice], mark="starts too confident")


def _is_fresh(training: Training, weight: Value) -> bool:
    """Whether it was made while recording, and neither loaded nor trained before this run."""
    if is_from_outside(weight):
        return False
    earlier = (node for node in training.history.before(training.passes[0]) if node.site is not training.site)
    return not any(
        (-weight.memory in node.writes and node.kind is Kind.BACKWARD)
        or (weight.memory in node.writes and plain(node) == "copy" and node.inputs[-1].live is not None)
        for node in earlier
    )


def _at_chance(inquiry: Inquiry, training: Training) -> Explanation | None:
    chance, steps = training.chance, training.vitals.steps
    if chance is None or training.criterion is None or training.update is None or steps < _FEW:
        return None
    if training.end < 0.97 * chance or _chases_itself(training):
        return None
    evidence = (
        f"After {steps:,} steps the loss is {training.end:.3g}. Guessing, with no look at the input, gives "
        f"{chance:.3g}."
    )
    if steps < _MANY or _still_falls(training):
        inquiry.remarks.append(f"{evidence} It may only need more steps.")
        return None
    ratio = _largest_update(training.vitals.readings[-3:])[0]
    clues = rate_clues(training.history, training.update)
    advice = (
        "Check that each input is still paired with its own target, and that it holds what it takes to "
        "predict that. Then train on one small batch: if that loss does not go to 0, the fault is in the model."
    )
    if unscaled := unscaled_input(training.history, [training.loss]):
        clues, advice = unscaled
    elif stuck := gradient_sizes.stuck_layer(training):
        advice = f"{stuck} Lower the learning rate, or start with smaller weights. {_AGAIN}"
    elif 0 < ratio < 1e-4:
        advice = (
            f"The updates are at most {ratio:.1g} of the weights; a healthy one is near 0.001. "
            f"Raise the learning rate{_try(training, 1e-2 / ratio)}."
        )
    elif targets := training.criterion[0].tensors[1:2]:
        data = training.history.entry(targets[0], lambda value: value.dtype == targets[0].dtype)
        made = [
            clue
            for value in (targets[0], data)
            for clue in made_here(training.history, value, "has the targets")
        ]
        clues = list({clue.site: Clue(clue.site, clue.note) for clue in made}.values())
    headline = "Likely mistake: the loss stays at chance"
    return Explanation(
        headline, training.criterion[0], clues=clues, closing=[evidence, advice], mark="stays at chance"
    )


def _still_falls(training: Training) -> bool:
    """Whether the last quarter of the run is lower than the one before, by more than its scatter."""
    losses = [loss for _, loss in training.points]
    quarter = len(losses) // 4
    earlier, later = losses[-2 * quarter : -quarter], losses[-quarter:]
    fall = fmean(earlier) - fmean(later)
    return fall > max(0.005 * fmean(later), 2 * stdev(later) * math.sqrt(2 / quarter))
