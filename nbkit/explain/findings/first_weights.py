"""A bad start: a new model that is far too confident, is saturated, or has units that are all alike."""

from __future__ import annotations

from nbkit.explain.clues import op_clues
from nbkit.explain.explanation import Cause, Clue, Explanation, mistake
from nbkit.explain.findings.criterion import multiplier
from nbkit.explain.findings.input_scale import unscaled_input
from nbkit.explain.findings.training import FEW, Training
from nbkit.explain.history import only_rearranges
from nbkit.graph.node import Value
from nbkit.graph.ops import Family, is_a, plain

_SMALLER = (
    "Start them with `nn.init.xavier_uniform_`, or divide them by the square root of the number of inputs."
)


def too_confident(training: Training) -> Explanation | None:
    criterion = training.criterion
    if criterion is None or (uniform := criterion.uniform) is None or training.vitals.steps < FEW // 2:
        return None
    if criterion.factor < 0 or training.start < max(3 * uniform, uniform + 4 * criterion.factor):
        return None
    if not training.is_new:
        return None
    evidence = (
        f"The first loss was {training.start:.3g}. A new model knows nothing, and should start near "
        f"{uniform:.3g}, which is what equal odds give. This one is sure of wrong answers, and spends its "
        "first steps undoing that."
    )
    clues, advice = (
        unscaled_input(training.history, [training.loss])
        or _scaled_up(training, criterion.prediction)
        or _large_weights(training)
    )
    problem = "the model starts out far too confident"
    return mistake(problem, criterion.node, "starts too confident", clues, evidence, advice)


def _scaled_up(training: Training, scores: Value) -> Cause | None:
    while (node := training.history.maker(scores)) and node.tensors:
        if (factor := multiplier(node) or 0) > 3:
            clue = Clue(node.site, f"this multiplies the scores by {factor:.3g}")
            return Cause([clue], "Give the loss the scores as the last layer made them.")
        if not (only_rearranges(node) or is_a(node, Family.SOFTMAX | Family.LOG)):
            break
        scores = node.tensors[0]
    return None


def _large_weights(training: Training) -> Cause:
    history, weights, sizes = training.history, training.weights, training.vitals.readings[0].layers
    matrices = [name for name in sizes if name in weights and len(weights[name].shape) > 1] or list(weights)
    nearest = (
        value for value in history.upstream([training.loss]) for name in matrices if weights[name] is value
    )
    last = next(nearest)
    widest = weights[max(matrices, key=lambda name: sizes[name].weight if name in sizes else 0.0)]
    return Cause(
        [clue for weight in (last, widest) for clue in training.initialised(weight)],
        f"Start with smaller weights, above all in the last layer: scale {history.code(last)} by 0.01.",
    )


def saturated(training: Training) -> Explanation | None:
    """A layer that passes next to no gradient from the first steps on, in a run that learns little."""
    readings, history = training.vitals.readings, training.history
    if training.vitals.steps < FEW or not training.has_level or not training.is_new:
        return None
    if training.end < min(training.start, training.chance or training.start) / 2:
        return None
    early, late = training.stuck_layer(readings[1]), training.stuck_layer(training.latest)
    if early is None or late is None or (weight := training.weights.get(early[0])) is None:
        return None
    squash = next((n for n in history.downstream([weight]) if is_a(n, Family.SATURATES)), None)
    if squash is None or readings[1].layers[early[0]].activation != plain(squash):
        return None
    spread = readings[1].layers[early[0]].spread or 0.0
    cause = unscaled_input(history, [training.loss])
    if cause is None and (spread < 2 or training.largest_update(readings[:1]).ratio > 1):
        # Not the first weights did it, but a factor after the layer, or the first update.
        return None
    clues, advice = cause or Cause(training.initialised(weight), f"The weights are too large. {_SMALLER}")
    return mistake(
        f"`{early[0]}` is saturated from the start",
        training.criterion.node if training.criterion else training.backward,
        "is saturated",
        [*clues, *op_clues(squash, f"this {plain(squash)} is flat beyond about 3")],
        f"{early[1]} The layer's output has a spread of {spread:.3g}, so next to no gradient gets through. "
        f"The loss went from {training.start:.3g} to {training.end:.3g}.",
        advice,
    )


def all_alike(training: Training) -> Explanation | None:
    """Hidden units that begin alike get the same gradient, and stay alike for good."""
    history = training.history
    for name, weight in training.weights.items() if training.keeps_updating and training.is_new else ():
        tensor, uses = history.trace.tensor(weight), history.users.get(weight, [])
        use = next((node for node in reversed(uses) if is_a(node, Family.PRODUCT | Family.CONVOLUTION)), None)
        if tensor is None or use is None or tensor.dim() < 2 or not history.has_layer_after(use):
            continue
        # Torch's layers have a row for each unit, and `x @ w` has a column.
        units = tensor.detach().flatten(1) if use.op == "linear" or tensor.dim() > 2 else tensor.detach().T
        if len(units) > 2 and units.any() and (units - units[0]).abs().max() < 1e-4 * units.abs().max():
            return mistake(
                f"the {len(units)} units of `{name}` are all the same",
                training.backward,
                "units are all alike",
                training.initialised(weight),
                "They began with equal weights, so each gets the same gradient, and together they can do no "
                "more than one.",
                "Start the weights at small random numbers, as torch's layers do by themselves.",
            )
    return None
