"""Finding the node where a NaN or an infinity began, and telling the harmful ones from the handled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice

import torch

from nbkit.explain.history import History
from nbkit.graph.depend import is_view
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a, plain
from nbkit.graph.structure import leaves
from nbkit.observe.evidence import measure
from nbkit.observe.monitor import optimizer_of
from nbkit.observe.trace import FINITE, Trouble
from nbkit.observe.trainings import scaling_of

# How many steps in a row a gradient scaler may skip: it halves its scale each time.
_SKIPS = 24
_NEARBY = 12


def trouble_of(history: History, value: Value) -> Trouble:
    """Inputs, state and views of them are not watched, so they are looked at now."""
    tensor = history.trace.tensor(value)
    return history.trace.trouble(value) if tensor is None else measure(tensor) or FINITE


def path_back(history: History, value: Value) -> list[Node]:
    """The nodes that handed the trouble on to `value`, from the one where it began."""
    node = last_writer(history, value)
    path = []
    while node is not None:
        path.append(node)
        if history.trace.trouble(node).born:
            break
        nans = not history.trace.trouble(node) or history.trace.trouble(node).nans
        spoiled = [
            source
            for source, operand in history.sources(node)
            if (
                found := history.trace.trouble(source)
                or history.trace.trouble(operand)
                or (is_view(node) and trouble_of(history, operand))
            )
            and (found.nans or not nans)
        ]
        node = next(iter(spoiled), None)
    return path[::-1]


def last_writer(history: History, value: Value) -> Node | None:
    made = history.program.producer.get(value)
    if not history.trace.trouble(value) and made is not None:
        return next((n for n in reversed(history.after(made)) if value.memory in n.writes), made)
    return made


def carrier_of(history: History, birth: Node) -> Value | None:
    """The input or weight that brought the trouble in, if the node only used it."""
    trouble = history.trace.trouble(birth)
    return None if trouble.carrier is None else birth.tensors[trouble.carrier]


def spoiled_operand(history: History, birth: Node) -> Value | None:
    """Like `carrier_of`, but also the weight whose infinity the node has turned into a NaN."""
    if not history.trace.trouble(birth) or history.trace.trouble(birth).carrier is not None:
        return carrier_of(history, birth)
    for value, sample in zip(birth.tensors, history.trace.trouble(birth).samples):
        if sample is not None and math.isinf(sample.number):
            start = path_back(history, value)[:1] if history.trace.trouble(value) else ()
            return carrier_of(history, start[0]) if start else value
    return None


def is_state(history: History, value: Value | None) -> bool:
    return value is not None and (
        value.is_weight or value.memory < 0 or value.memory in history.program.state
    )


def spread(history: History, birth: Node) -> tuple[list[Value], set[int]]:
    """The values at which a birth's trouble ends up unhandled, and the memories that it was written to."""
    spoiled = dict.fromkeys(value for value in birth.outputs if history.trace.trouble(value))
    handled: set[Value] = set()
    trained_on: list[Value] = []
    memories = set(birth.writes)
    for node in history.after(birth):
        used = [value for value in node.inputs if value in spoiled]
        if not used or node.error:
            continue
        if node.kind is Kind.BACKWARD:
            trained_on += used
            memories.update(node.writes)
            break
        memories.update(node.writes)
        # A comparison or an argmax deals with an infinity, but only hides a NaN.
        floats = [value for value in node.outputs if value.dtype and value.dtype.is_floating_point]
        handled.update(
            value for value in used if floats or (node.outputs and not history.trace.trouble(value).nans)
        )
        spoiled.update(dict.fromkeys(value for value in floats if history.trace.trouble(value)))
    return trained_on or [value for value in spoiled if value not in handled], memories


def first_harmful(history: History, births: Sequence[Node]) -> tuple[Node, Value | None] | None:
    """The first birth that the code did not go on to handle, and a value that it spoiled."""
    for birth in births:
        if _left_to_a_scaler(history, birth):
            continue
        forward = history.trace.trouble(birth).born and not is_deliberate(history, birth)
        if forward and birth not in history.order:
            if not _handled_later(history, birth):
                return birth, None
        elif forward and (ends := _harm(history, birth)):
            return birth, max(reversed(ends), key=lambda value: bool(history.trace.trouble(value).nans))
        if history.trace.gradient_trouble(birth):
            return birth, None
    return None


def _left_to_a_scaler(history: History, birth: Node) -> bool:
    """A gradient scaler aims too high on purpose, and skips each step whose gradients overflow."""
    in_backward = history.trace.gradient_trouble(birth) and not history.trace.trouble(birth).born
    if not in_backward and all(
        value.memory >= 0 for value in islice(history.upstream(birth.inputs), _NEARBY)
    ):
        return False
    nodes = [node for node in history.program.nodes if node.site.run is birth.site.run]
    passes = [at for at, node in enumerate(nodes) if node.kind is Kind.BACKWARD and node.writes]
    if not passes or scaling_of(nodes[passes[-1]], nodes[: passes[-1]]) is None:
        return False
    if len(passes) < _SKIPS:
        # The scale may still be on its way down, which it need not be in single precision.
        overflows = any(node.ambient.autocast or node.dtype is torch.float16 for node in nodes)
        return overflows or any(map(optimizer_of, nodes[passes[-1] :]))
    # A gradient that is NaN at any scale makes it skip every step.
    behind = (
        value
        for value in history.upstream(nodes[passes[-1]].inputs)
        if value.is_weight and value.requires_grad
    )
    return any(map(optimizer_of, nodes[passes[-_SKIPS] :])) and not any(
        trouble_of(history, v) for v in behind
    )


def _harm(history: History, birth: Node) -> list[Value]:
    ends = spread(history, birth)[0]
    if birth.kind is Kind.INPUT or spells_nan(birth):
        # A NaN that only marks a missing entry does no harm until something computes with it.
        return [value for value in ends if value not in birth.outputs]
    return ends


def spells_nan(node: Node) -> bool:
    return any(math.isnan(number) for number in leaves((node.args, node.kwargs), float))


def is_deliberate(history: History, birth: Node) -> bool:
    """The log of a table of zeros and ones is another way to write a mask."""
    if plain(birth) != "log" or history.trace.trouble(birth).nans:
        return False
    made = history.maker(history.base(birth.inputs[0]))
    if made is not None and is_a(made, Family.CAST):
        return made.inputs[0].dtype is torch.bool
    return made is not None and is_a(made, Family.MASK)


def _handled_later(history: History, birth: Node) -> bool:
    """For a node that has been forgotten: whether its line still does the same, harmlessly."""
    again = next(
        (n for n in history.program.nodes if n.site is birth.site and history.trace.trouble(n).born),
        None,
    )
    return again is not None and history.trace.trouble(again).carrier is None and not _harm(history, again)


def behind_state(history: History, state: Value) -> tuple[Node, Value | None] | None:
    """The birth that spoiled a weight or its gradient, through a backward pass or a write."""
    memories = {state.memory, -state.memory}
    runs = {node.site.run for node in history.program.nodes if not memories.isdisjoint(node.writes)}

    def is_related(birth: Node) -> bool:
        if is_state(history, spoiled_operand(history, birth)):
            return False
        if birth not in history.order:
            return birth.site.run in runs
        if history.trace.gradient_trouble(birth):
            start = path_back(history, birth.outputs[0])[:1] if history.trace.trouble(birth) else ()
            if start and is_state(history, spoiled_operand(history, start[0])):
                return False
            return any(abs(state.memory) == value.memory for value in history.upstream(birth.inputs))
        return not memories.isdisjoint(spread(history, birth)[1])

    return first_harmful(history, [birth for birth in history.births if is_related(birth)])
