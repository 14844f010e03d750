"""Likely mistakes in a training loop: gradients that are never cleared, or never used."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from enum import Enum, auto

import torch

from nbkit.explain.history import History, is_from_outside, plain, words
from nbkit.explain.story import Clue, Story, row_of
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Site

# Making an optimizer is no node, but it is where the learning rate and the parameters were chosen.
made_at: weakref.WeakKeyDictionary[torch.optim.Optimizer, Site] = weakref.WeakKeyDictionary()

_CLEARS = words("zero fill copy set_data setitem _foreach_zero")
_UPDATES = words("sub add set_data copy addcdiv")


class _Gradient(Enum):
    FRESH = auto()
    USED = auto()  # by an update, and not cleared since
    PILED = auto()  # a later backward pass has added to a used one
    WIPED = auto()  # cleared before anything used it


def optimizer_clues(step: Node) -> list[Clue]:
    optimizer = step.args[0] if step.op == "step" else None
    if not isinstance(optimizer, torch.optim.Optimizer) or optimizer not in made_at:
        return []
    rate = optimizer.defaults.get("lr")
    return [
        Clue(
            made_at[optimizer],
            f"the learning rate is {rate:g}" if isinstance(rate, (int, float)) else "the optimizer",
        )
    ]


def _is_step(node: Node) -> bool:
    return node.op == "step" and node.kind is Kind.UPDATE and not node.error


def _clears(node: Node) -> bool:
    # Scaling by a Python number is a deliberate decay; clipping scales by a tensor.
    decays = plain(node) == "mul" and len(node.inputs) == 1
    return node.resets or node.opaque or decays or plain(node) in _CLEARS


def stale_gradients(history: History) -> Iterator[Story]:
    """Follow each gradient through the backward passes, updates and clearings."""
    states: dict[int, _Gradient] = {}
    last: dict[tuple[int, _Gradient], Node] = {}
    reported: set[Site] = set()
    effective: set[int] = set()

    def enter(memory: int, state: _Gradient, node: Node) -> None:
        states[memory], last[memory, state] = state, node

    for node in history.program.nodes:
        if not node.writes or node.error:
            continue
        for memory in (-memory for memory in node.writes if memory < 0):
            state = states.get(memory)
            if node.kind is Kind.BACKWARD:
                stale = state in (_Gradient.USED, _Gradient.PILED)
                if state is not _Gradient.PILED:
                    enter(memory, _Gradient.PILED if stale else _Gradient.FRESH, node)
            elif _clears(node) and state is _Gradient.FRESH and not node.opaque:
                enter(memory, _Gradient.WIPED, node)
            elif _clears(node) and state is not _Gradient.WIPED:
                states.pop(memory, None)
        by_hand = node.kind is Kind.OP and plain(node) in _UPDATES
        held = [memory for memory in node.writes if memory in states] if by_hand or _is_step(node) else []
        for memory in held:
            # Code that only nudges a weight between two passes is no second update.
            repeated = not by_hand or last.get((memory, _Gradient.USED), node).source == node.source
            if states[memory] is _Gradient.PILED and repeated:
                backward = last[memory, _Gradient.PILED]
                if backward.site not in reported:
                    reported.add(backward.site)
                    yield _piled(
                        backward, last[memory, _Gradient.USED], "the update before it had already used them"
                    )
            if states[memory] is not _Gradient.WIPED:
                effective.add(memory)
                enter(memory, _Gradient.USED, node)
        if held and _is_step(node) and effective.isdisjoint(held):
            wiped = last[held[0], _Gradient.WIPED]
            if wiped.site not in reported:
                reported.add(wiped.site)
                yield _wiped(wiped, last[held[0], _Gradient.FRESH], node)
    if not reported:
        yield from _piles_when_run(history, states, last)


def _piles_when_run(
    history: History, states: dict[int, _Gradient], last: dict[tuple[int, _Gradient], Node]
) -> Iterator[Story]:
    """A step built on placeholders is recorded once, to be run many times."""
    nodes = history.program.nodes
    if not any(node.op == "placeholder" for node in nodes):
        return
    cleared = {
        -memory for node in nodes if node.kind is not Kind.BACKWARD for memory in node.writes if _clears(node)
    }
    for memory, state in states.items():
        update = last.get((memory, _Gradient.USED))
        if (
            state is _Gradient.USED
            and memory not in cleared
            and update
            and update.deferred
            and _is_step(update)
        ):
            yield _piled(
                last[memory, _Gradient.FRESH],
                update,
                "each run of the graph uses them, and leaves them there",
            )
            return


def _piled(backward: Node, update: Node, note: str) -> Story:
    how = "Call `zero_grad()` on the optimizer" if _is_step(update) else "Clear each one with `.grad = None`"
    return Story(
        "Likely mistake: gradients pile up from step to step, because nothing clears them",
        backward,
        clues=[Clue(update.site, note)],
        closing=[f"A backward pass adds to the gradients that are there. {how} once in every step."],
        mark="gradients pile up",
    )


def _wiped(clearing: Node, backward: Node, step: Node) -> Story:
    return Story(
        "Likely mistake: the gradients are cleared before the optimizer has used them",
        clearing,
        clues=[
            Clue(step.site, "this finds no gradients, and changes nothing"),
            Clue(backward.site, "this computed them"),
        ],
        closing=["The order is: clear the gradients, run the backward pass, then step."],
        mark="clears unused gradients",
    )


def untrained(history: History) -> Iterator[Story]:
    """Parameters that get gradients, while an optimizer steps without them."""
    nodes = history.program.nodes
    steps = [node for node in nodes if _is_step(node)]
    # An optimizer of other tensors, such as an image, is not meant to train the model.
    steps = [step for step in steps[-8:] if any(map(_is_parameter, step.touches))]
    if not steps:
        return
    parameters = {v.memory: v for node in nodes for v in node.inputs if _is_parameter(v)}
    backward = next(
        (node for node in reversed(history.before(steps[-1])) if node.kind is Kind.BACKWARD), None
    )
    reached = [parameters[-m] for m in backward.writes if -m in parameters] if backward else []
    # Weights that were loaded, or are updated in another way, are someone's deliberate business.
    everything = (*(history.program.startup.nodes if history.program.startup else ()), *nodes)
    managed = {memory for node in everything if _manages(node) for memory in node.writes}
    held = {id(p) for optimizer in made_at for group in optimizer.param_groups for p in group["params"]}
    left = [v for v in reached if v.memory not in managed and v.live and id(v.live.get()) not in held]
    if (
        not left
        or any(map(is_from_outside, left)) != any(map(is_from_outside, steps[-1].touches))
        and is_from_outside(left[0])
    ):
        return
    left.sort(key=lambda value: value.memory)
    others = f" and {len(left) - 1} more" if len(left) > 1 else ""
    optimizer = [
        Clue(clue.site, "the optimizer gets its parameters here") for clue in optimizer_clues(steps[-1])
    ]
    yield Story(
        f"Likely mistake: the optimizer never updates {history.code(left[0])}{others}",
        steps[-1],
        [row_of(history, value) for value in left],
        [
            *optimizer,
            *(
                Clue(value.site, "made here", obvious=True)
                for value in left[:1]
                if not is_from_outside(value)
            ),
        ],
        [
            "An optimizer updates only the parameters that it was given. Make it after the model is complete, and "
            "keep layers in `nn.ModuleList`, not a plain list. To freeze a layer, use `.requires_grad_(False)`."
        ],
        mark="misses some parameters",
    )


def _is_parameter(value: Value) -> bool:
    return value.live is not None and value.live.role == "parameter"


def _manages(node: Node) -> bool:
    return _is_step(node) or (node.kind is Kind.OP and plain(node) in _UPDATES | {"lerp", "mul"})
