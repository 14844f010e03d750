"""Rules for layers and losses that are given a tensor of the wrong shape."""

from __future__ import annotations

import math

import torch

from nbkit.explain.clues import made_here
from nbkit.explain.failures.diagnosis import Case, Diagnosis, Rule
from nbkit.explain.failures.size_origins import rank_clues, size_clues
from nbkit.graph.node import Value, shape_text
from nbkit.graph.ops import Family
from nbkit.graph.structure import leaves


def linear(case: Case) -> Diagnosis | None:
    given, weight = case.tensor_arg("input"), case.tensor_arg("weight")
    if case.op != "linear" or not given or not weight or not case.shape(given):
        return None
    shape, takes = case.shape(given), case.shape(weight)[-1]
    if shape[-1] == takes:
        return None
    advice = f"The last size of {case.code(given)} must equal the layer's `in_features`."
    if len(shape) > 2 and all(isinstance(size, int) for size in shape[1:]) and math.prod(shape[1:]) == takes:
        advice += f" `.flatten(1)` would give {shape_text((shape[0], takes))}."
    elif len(shape) == 1 and takes == 1:
        advice += " For one feature to a sample, use `.unsqueeze(1)`."
    else:
        advice += f" Build the layer with {shape[-1]}, or give it {takes}."
    clues = size_clues(case, (weight, -1), (given, -1))
    return Diagnosis(f"takes {_some(takes, 'feature')}, but got {shape[-1]}", advice, clues, (given, weight))


def convolution(case: Case) -> Diagnosis | None:
    given, weight = case.tensor_arg("input"), case.tensor_arg("weight")
    if not case.is_a(Family.CONVOLUTION) or not given or not weight:
        return None
    shape, kernel = case.shape(given), case.shape(weight)
    space = len(kernel) - 2
    layout = f"(batch, channels, {('length', 'height, width', 'depth, height, width')[space - 1]})"
    if len(shape) not in (space + 1, space + 2):
        problem = f"takes {layout}, but got {case.text(given)}"
        return Diagnosis(
            problem, "`.unsqueeze(dim)` adds a dimension.", rank_clues(case, given), (given, weight)
        )
    transposed = "transpose" in case.op
    takes = kernel[0] if transposed else kernel[1] * case.arg("groups", 1)
    got = shape[-space - 1]
    if got != takes:
        advice = f"The layer reads its input as {layout}."
        if len(shape) == space + 1 and takes == 1:
            advice += f" {case.code(given)} has no channel dimension: add one with `.unsqueeze(1)`."
        elif shape[-1] == takes:
            advice += (
                f" {case.code(given)} seems to have its channels last: move them with `.movedim(-1, 1)`."
            )
        else:
            advice += " Its `in_channels` must equal the channels that come in."
        clues = size_clues(case, (given, -space - 1), (weight, 1))
        return Diagnosis(f"takes {_some(takes, 'channel')}, but got {got}", advice, clues, (given, weight))
    small = [d for d in range(-space, 0) if isinstance(shape[d], int) and shape[d] < kernel[d]]
    if small and not transposed and not any(leaves(case.arg("padding", 0), (int, str))):
        return Diagnosis(
            f"has a {shape_text(kernel[2:])} kernel, larger than its {shape_text(shape[-space:])} input",
            "Use padding, a smaller kernel, or fewer layers that shrink the input.",
            size_clues(case, (given, small[0])),
            (given, weight),
        )
    return None


def normalisation(case: Case) -> Diagnosis | None:
    if not case.is_a(Family.NORM) or not case.operands:
        return None
    given, *state = case.operands
    shape = case.shape(given)
    if wanted := tuple(leaves(case.arg("normalized_shape"), int)):
        if shape[-len(wanted) :] == wanted:
            return None
        problem = f"takes a shape that ends in {shape_text(wanted)}, but got {case.text(given)}"
        clues = size_clues(case, *((value, -1) for value in (*state[:1], given)))
        return Diagnosis(problem, "It normalises over the last dimensions.", clues, (given, *state[:1]))
    if len(shape) > 1 and state and case.shape(state[0]) != shape[1:2]:
        return Diagnosis(
            f"takes {_some(case.shape(state[0])[0], 'channel')}, but got {shape[1]}",
            f"The layer's size must equal dimension 1 of {case.code(given)}.",
            size_clues(case, (state[0], 0), (given, 1)),
            (given, state[0]),
        )
    if case.op == "batch_norm" and case.arg("training") and {*shape[:1], *shape[2:]} == {1}:
        return Diagnosis(
            "cannot train on a batch of one",
            "One sample has no variance. Drop a last short batch (`drop_last=True`), "
            "or call `.eval()` on the model if you are not training.",
            size_clues(case, (given, 0)),
            (given,),
        )
    return None


def recurrent(case: Case) -> Diagnosis | None:
    layer = case.node.scope.module.get() if case.node.scope else None
    if not isinstance(layer, torch.nn.RNNBase) or not (case.node.func is None or case.is_a(Family.RECURRENT)):
        return None
    given, *states = [value for value in case.operands if not value.is_weight] or case.operands[:1]
    weight = next(value for value in case.operands if value.is_weight)
    shape = case.shape(given)
    if (
        not any(isinstance(first, Value) for first in case.node.args[:1])
        or not case.dtype(given).is_floating_point
    ):
        return None
    layout = "(batch, time, features)" if layer.batch_first else "(time, batch, features)"
    if len(shape) not in (2, 3):
        return Diagnosis(f"takes {layout}, but got {case.text(given)}", "", rank_clues(case, given), (given,))
    if shape[-1] != layer.input_size:
        return Diagnosis(
            f"takes {_some(layer.input_size, 'feature')}, but got {shape[-1]}",
            f"The layer reads its input as {layout}, and the last size must equal its `input_size`.",
            size_clues(case, (weight, -1), (given, -1)),
            (given, weight),
        )
    batch = () if len(shape) == 2 else (shape[0 if layer.batch_first else 1],)
    for state, size in zip(states, (layer.proj_size or layer.hidden_size, layer.hidden_size)):
        wanted = (layer.num_layers * (1 + layer.bidirectional), *batch, size)
        if (got := case.shape(state)) != wanted:
            dim = next((d for d, (a, b) in enumerate(zip(got, wanted)) if a != b), 0)
            return Diagnosis(
                f"needs a state of shape {shape_text(wanted)}, but {case.code(state)} is {case.text(state)}",
                "A state is (layers × directions, batch, hidden size), even with `batch_first=True`. "
                f"This layer reads its input as {layout}.",
                [*size_clues(case, (state, dim), (weight, 0)), *size_clues(case, (given, 0))],
                (given, *states),
            )
    return None


def attention(case: Case) -> Diagnosis | None:
    width = case.arg("embed_dim_to_check")
    if width is None or case.shape(case.operands[0])[-1] == width:
        return None
    query, weight = case.operands[0], next(value for value in case.operands if value.is_weight)
    return Diagnosis(
        f"takes {_some(width, 'feature')}, but got {case.shape(query)[-1]}",
        f"The last size of {case.code(query)} must equal the layer's `embed_dim`.",
        size_clues(case, (weight, -1), (query, -1)),
        (query, weight),
    )


def loss(case: Case) -> Diagnosis | None:
    scores, target = case.tensor_arg("input"), case.tensor_arg("target")
    if not scores or not target:
        return None
    a, b = case.shape(scores), case.shape(target)
    problem = f"got predictions of shape {shape_text(a)} and targets of shape {shape_text(b)}"
    if case.op.startswith("binary_cross_entropy") and a != b:
        advice = "They must have the same shape."
        if len(a) == len(b):
            dim = next(d for d in range(len(a)) if a[d] != b[d])
            return Diagnosis(problem, advice, size_clues(case, (scores, dim), (target, dim)))
        longer = scores if len(a) > len(b) else target
        if case.shape(longer)[-1] == 1:
            advice += f" `.squeeze(-1)` drops the last 1 of {case.code(longer)}."
        return Diagnosis(problem, advice, [*rank_clues(case, target), *size_clues(case, (scores, -1))])
    wanted = a[:1] + a[2:] if len(a) > 1 else ()
    if not case.is_a(Family.CLASS_LOSS) or b == wanted:
        return None
    if a == b and case.op == "cross_entropy" and case.dtype(target).is_floating_point:
        return None
    advice = f"For scores of (batch, classes, ...), the targets must be class numbers: {shape_text(wanted)}."
    if len(a) > 2 and b == a[:-1]:
        advice = (
            f"The loss looks for the classes in dimension 1, and {case.code(scores)} has them last. "
            "Move them with `.movedim(-1, 1)`, and leave the targets as they are."
        )
        return Diagnosis(problem, advice, [*size_clues(case, (scores, -1)), *rank_clues(case, target)])
    if len(b) == len(wanted):
        dim = next(d for d in range(len(b)) if b[d] != wanted[d])
        return Diagnosis(problem, advice, size_clues(case, (scores, dim + (dim > 0)), (target, dim)))
    if b == (*wanted, 1):
        advice += f" `.squeeze(-1)` drops the last 1 of {case.code(target)}."
    elif a == b and len(a) > 1:
        advice += f" If {case.code(target)} is one-hot, use `.argmax(1)`."
    return Diagnosis(problem, advice, rank_clues(case, target, scores))


def any_layer(case: Case) -> Diagnosis | None:
    """A layer that checked its input in Python, where no more is known of what it wanted."""
    given = [value for value in case.operands if not value.is_weight]
    if case.node.func is not None or not given:
        return None
    weights = [value for value in case.operands if value.is_weight][:1]
    clues = [*rank_clues(case, *given), *(c for w in weights for c in made_here(case, w, "is made here"))]
    problem = f"rejected its input of shape {' and '.join(map(case.text, given[:3]))}"
    return Diagnosis(problem, "", clues, (*given, *weights))


def _some(count: object, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


RULES: tuple[Rule, ...] = (linear, convolution, normalisation, recurrent, attention, loss)
