"""Findings from the course of the loss: it climbs, takes a turn for the worse, or stays at chance."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nbkit.explain.clues import made_here, number_line
from nbkit.explain.explanation import Cause, Clue, Explanation, mistake
from nbkit.explain.findings import first_weights, gradient_sizes, step_sizes
from nbkit.explain.findings.criterion import Criterion
from nbkit.explain.findings.input_scale import unscaled_input
from nbkit.explain.findings.inquiry import Inquiry
from nbkit.explain.findings.probe import Unchecked
from nbkit.explain.findings.same_output import same_output
from nbkit.explain.findings.training import AGAIN, FEW, Training, Turn
from nbkit.explain.optimizers import optimizer_clues, rate_changes, rate_clues, setting_of

# How many steps it takes to say, with no cause in sight, that a run will not learn.
_MANY = 100


def find(inquiry: Inquiry) -> Iterator[Explanation]:
    """At most one explanation for each run, since each of these troubles brings on the others."""
    trainings = [training for training in inquiry.trainings if training.passes]
    if not trainings:
        raise Unchecked(inquiry.no_training)
    for training in trainings:
        if training.vitals.broke_at is None and (found := _judge(inquiry, training)):
            yield found
    if max(training.vitals.steps for training in trainings) < FEW:
        raise Unchecked(f"the loop ran fewer than {FEW} steps")


def _judge(inquiry: Inquiry, training: Training) -> Explanation | None:
    # Two losses that take turns pull against each other, so that neither has to fall.
    if len(inquiry.trainings) > 1 or training.ascends:
        found = gradient_sizes.all_zero(inquiry, training) or first_weights.too_confident(training)
        return found or (_climbs(training) if len(inquiry.trainings) == 1 else None)
    return (
        _lacks_its_minus(training)
        or _turned(training)
        or step_sizes.too_large(training)
        or gradient_sizes.all_zero(inquiry, training)
        or first_weights.too_confident(training)
        or first_weights.saturated(training)
        or gradient_sizes.uneven(inquiry, training)
        or step_sizes.too_small(training)
        or first_weights.all_alike(training)
        or _at_chance(inquiry, training)
    )


def _climbs(training: Training) -> Explanation | None:
    """Going up a reward is right, and so is an attack that goes up the loss of a fixed model."""
    update = training.update
    if update is None or training.criterion is None or training.changes_the_input:
        return None
    # A trained model may be made to forget on purpose.
    if setting_of(update, "maximize") or not (training.is_new and training.end > training.start > 0):
        return None
    return mistake(
        "the update goes uphill",
        update,
        "goes uphill",
        [Clue(training.backward.site, "the gradient points to where the loss is higher")],
        f"The weights move along their gradient, and the loss rose from {training.start:.3g} to "
        f"{training.end:.3g}.",
        f"Subtract the gradient, as in `w -= rate * w.grad`. {AGAIN}",
    )


def _lacks_its_minus(training: Training) -> Explanation | None:
    criterion = training.criterion
    if criterion is None or criterion.factor > 0 or training.changes_the_input:
        return None
    if not training.end < training.start:
        return None
    return mistake(
        "the loss lacks its minus sign",
        training.history.maker(training.loss) or criterion.node,
        "lacks a minus sign",
        [Clue(criterion.node.site, "this picks the right answers")],
        "It is the log-probability of the right answers, so training makes them less likely: it went from "
        f"{training.start:.3g} to {training.end:.3g}.",
        f"Put a minus sign in front of it. {AGAIN}",
    )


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
    if readings := training.around(turn.step):
        before, after = (reading.layers for reading in readings)
        norms = [(name, before[name].gradient, after[name].gradient) for name in before if name in after]
        grown = [(new / old, name, old, new) for name, old, new in norms if new > 3 * old > 0]
        for _, name, old, new in sorted(grown)[-1:]:
            told.append(f"The gradient of `{name}` grew from {old:.2g} to {new:.2g}.")
    return " ".join(told)


def _turned(training: Training) -> Explanation | None:
    turn, update, history = training.turn, training.update, training.history
    if turn is None or update is None or not training.has_level or training.sweeps_the_rate:
        return None
    lost_most = training.end > max(training.start / 2, 2 * turn.before)
    lasts = turn.after > 10 * turn.before and training.end > 2 * turn.before
    # A new task or a new term of the loss makes it jump too, but does not throw the weights about.
    near = [reading for reading in training.vitals.readings if -2 <= reading.step - turn.step <= 2]
    thrown = training.largest_update(near).ratio > step_sizes.TOO_LARGE
    if turn.rate and (lost_most or (turn.rate.factor > 10 and lasts)):
        advice = f"Keep the learning rate near {turn.rate.before:.3g}."
        changed = number_line(turn.rate.after, training.site, "the learning rate is raised here")
        clues = changed or rate_changes(history, update) or rate_clues(history, update)
    elif lost_most and turn.sudden and thrown and not training.chases_itself:
        advice = (
            "Look at that step's batch for a bad sample. If it is sound, lower the learning rate, or call "
            "`nn.utils.clip_grad_norm_(parameters, 1.0)` before the update."
        )
        clues = rate_clues(history, update)
    else:
        return None
    return mistake(
        f"the training took a turn for the worse at step {turn.step:,}",
        update,
        "the loss jumps",
        clues,
        f"{what_changed(training, turn)} The loss ends at {training.end:.3g}.",
        f"{advice} {AGAIN}",
    )


def _at_chance(inquiry: Inquiry, training: Training) -> Explanation | None:
    chance, criterion, steps = training.chance, training.criterion, training.vitals.steps
    if chance is None or criterion is None or training.update is None or steps < FEW:
        return None
    if training.end < 0.97 * chance or training.chases_itself:
        return None
    # A fit of one number to all the samples can do no better.
    if all(
        value.requires_grad or not value.shape for value in training.history.upstream([criterion.prediction])
    ):
        return None
    evidence = (
        f"After {steps:,} steps the loss is {training.end:.3g}. Guessing, with no look at the input, gives "
        f"{chance:.3g}."
    )
    cause = None if training.warms_up else _decayed(training) or same_output(inquiry, training)
    if cause is None and not training.warms_up:
        cause = _held_back(training) if steps >= 2 * FEW else None
    if cause is None and steps >= _MANY and not (training.warms_up or training.may_be_falling):
        cause = _look_at_the_data(training, criterion)
    if cause is None:
        inquiry.remarks.append(f"{evidence} It may only need more steps.")
        return None
    return mistake(
        "the loss stays at chance", criterion.node, "stays at chance", cause.clues, evidence, cause.advice
    )


def _decayed(training: Training) -> Cause | None:
    first, last = training.vitals.readings[0].layers, training.latest.layers
    if training.update is None or not (decay := setting_of(training.update, "weight_decay")):
        return None
    if not all(last[name].weight < first[name].weight / 4 for name in last if name in first):
        return None
    return Cause(
        optimizer_clues(training.update, f"its `weight_decay` is {decay:g}"),
        "Weight decay shrinks the weights faster than they can learn. Try `weight_decay=1e-4`.",
    )


def _held_back(training: Training) -> Cause | None:
    if not training.may_be_falling and (unscaled := unscaled_input(training.history, [training.loss])):
        return unscaled
    if training.update is None or not (stuck := training.stuck_layer(training.latest)):
        return None
    advice = f"{stuck[1]} Lower the learning rate, or start with smaller weights. {AGAIN}"
    return Cause(rate_clues(training.history, training.update), advice)


def _look_at_the_data(training: Training, criterion: Criterion) -> Cause | None:
    history, target = training.history, criterion.target
    # Targets that are drawn at random are a stand-in for data, in a run that only tests the code.
    if target and (drawn := history.maker(target)) and drawn.random and not drawn.tensors:
        return None
    ratio = training.largest_update(training.vitals.readings).ratio
    if training.update is not None and 0 < ratio < 1e-4:
        advice = f"The updates are at most {ratio:.1g} of the weights. {step_sizes.raise_the_rate(training, ratio)}"
        return Cause(rate_clues(history, training.update), advice)
    # The weights have not yet had the time to go far.
    if ratio * training.vitals.steps < 1:
        return None
    trail = [target, history.entry(target, lambda value: value.dtype == target.dtype)] if target else []
    return Cause(
        [Clue(clue.site, clue.note) for v in trail for clue in made_here(history, v, "has the targets")],
        "Check that each input is still paired with its own target, and that it holds what it takes to "
        "predict that. Then train on one small batch: if that loss does not go to 0, the fault is in the model, or "
        "it needs a higher learning rate.",
    )
