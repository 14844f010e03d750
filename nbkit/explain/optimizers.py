"""Likely mistakes in a training loop: gradients that are never cleared, or never used."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto

import torch

from nbkit.explain.history import History, is_from_outside
from nbkit.explain.story import Clue, Story, row_of
from nbkit.explain.unrecorded import made_at, number_clues
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import plain, words
from nbkit.graph.origin import Site

_CLEARS = words("zero fill copy set_data setitem _foreach_zero")
_UPDATES = words("sub add set_data copy addcdiv")


class _Gradient(Enum):
    FRESH = auto()
    USED = auto()  # by an update, and not cleared since
    PILED = auto()  # a later backward pass has added to a used one
    WIPED = auto()  # cleared before anything used it


def rate_clues(step: Node) -> list[Clue]:
    """Where the learning rate of this step's optimizer was chosen."""
    if (site := _optimizer_site(step)) is None:
        return []
    rate = step.args[0].defaults.get("lr")
    return [Clue(site, f"the learning rate is {rate}"), *number_clues(rate, site)]


def _optimizer_site(step: Node) -> Site | None:
    optimizer = step.args[0] if step.op == "step" else None
    return made_at.get(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None


def _is_step(node: Node) -> bool:
    return node.op == "step" and node.kind is Kind.UPDATE and not node.error


def _clears(node: Node) -> bool:
    # Scaling by a Python number is a deliberate decay; clipping scales by a tensor.
    decays = plain(node) == "mul" and len(node.inputs) == 1
    return node.resets or node.opaque or decays or plain(node) in _CLEARS


def stale_gradients(history: History) -> list[Story]:
    """Follow each gradient through the backward passes, updates and clearings."""
    ledger = _Ledger()
    for node in history.program.nodes:
        if node.writes and not node.error:
            ledger.note_gradients(node)
            ledger.note_update(node)
    if not ledger.stories and any(node.op == "placeholder" for node in history.program.nodes):
        ledger.note_next_run()
    return list(ledger.stories.values())


class _Ledger:
    """What has become of the gradient of each memory."""

    def __init__(self) -> None:
        self.stories: dict[Site, Story] = {}
        self._states: dict[int, _Gradient] = {}
        # The node that last put each gradient into each state.
        self._last: dict[tuple[int, _Gradient], Node] = {}
        self._ever_cleared: set[int] = set()

    def note_gradients(self, node: Node) -> None:
        for memory in (-memory for memory in node.writes if memory < 0):
            state = self._states.get(memory)
            if node.kind is Kind.BACKWARD:
                if state is not _Gradient.PILED:
                    self._enter(memory, _Gradient.PILED if state is _Gradient.USED else _Gradient.FRESH, node)
            elif _clears(node):
                self._ever_cleared.add(memory)
                if state is _Gradient.FRESH and node.resets:
                    self._enter(memory, _Gradient.WIPED, node)
                elif state is not _Gradient.WIPED:
                    self._states.pop(memory, None)

    def note_update(self, node: Node) -> None:
        by_hand = node.kind is Kind.OP and plain(node) in _UPDATES
        if not by_hand and not _is_step(node):
            return
        held = [memory for memory in node.writes if memory in self._states]
        for memory in held:
            earlier = self._last.get((memory, _Gradient.USED), node)
            # Code that only nudges a weight between two passes is no second update.
            repeated = earlier.source == node.source or (_is_step(node) and _is_step(earlier))
            if self._states[memory] is _Gradient.PILED and repeated:
                backward = self._last[memory, _Gradient.PILED]
                self._report(_piled(backward, earlier, "the update before it had already used them"))
            if self._states[memory] is not _Gradient.WIPED:
                self._enter(memory, _Gradient.USED, node)
        # One step with no gradients can be a batch that was skipped on purpose, but not the first.
        if held and not by_hand and not any((memory, _Gradient.USED) in self._last for memory in held):
            clearing, backward = (self._last[held[0], state] for state in (_Gradient.WIPED, _Gradient.FRESH))
            self._report(_wiped(clearing, backward, node))

    def note_next_run(self) -> None:
        """A step built on placeholders is recorded once, to be run many times."""
        for memory, state in self._states.items():
            update = self._last[memory, state]
            if state is _Gradient.USED and update.deferred and memory not in self._ever_cleared:
                note = "each run of the graph uses them, and leaves them there"
                self._report(_piled(self._last[memory, _Gradient.FRESH], update, note))

    def _enter(self, memory: int, state: _Gradient, node: Node) -> None:
        self._states[memory], self._last[memory, state] = state, node

    def _report(self, story: Story) -> None:
        assert story.node is not None
        self.stories.setdefault(story.node.site, story)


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
    step = next(filter(_is_step, reversed(history.program.nodes)), None)
    # An optimizer of other tensors, such as an image, is not meant to train the model.
    if step is None or not any(map(_is_parameter, step.touches)) or not (left := _left_out(history, step)):
        return
    others = f" and {len(left) - 1} more" if len(left) > 1 else ""
    site = _optimizer_site(step)
    advice = (
        "An optimizer updates only the parameters that it was given. Make it after the model is complete, "
        "and keep layers in `nn.ModuleList`, not a plain list. "
        "To freeze a layer on purpose, use `.requires_grad_(False)`."
    )
    yield Story(
        f"Likely mistake: the optimizer never updates {history.code(left[0])}{others}",
        step,
        [row_of(history, value) for value in left],
        [Clue(site, "the optimizer gets its parameters here")] if site else [],
        [advice],
        mark="misses some parameters",
    )


def _left_out(history: History, step: Node) -> list[Value]:
    program = history.program
    backward = next((node for node in reversed(history.before(step)) if node.kind is Kind.BACKWARD), None)
    if backward is None:
        return []
    parameters = {v.memory: v for node in program.nodes for v in node.inputs if _is_parameter(v)}
    reached = [parameters[-memory] for memory in sorted(backward.writes)[::-1] if -memory in parameters]
    # Weights that were loaded, or are updated in another way, are left alone on purpose.
    nodes = (*(program.startup.nodes if program.startup else ()), *program.nodes)
    managed = {memory for node in nodes if _manages(node) for memory in node.writes}
    optimizers = [made for made in made_at if isinstance(made, torch.optim.Optimizer)]
    held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    # A model from before the recording may be pretrained, or have an optimizer that has not been seen.
    return [
        value
        for value in reached
        if value.memory not in managed
        and not is_from_outside(value)
        and not (value.live and id(value.live.get()) in held)
    ]


def _is_parameter(value: Value) -> bool:
    return value.live is not None and value.live.role == "parameter"


def _manages(node: Node) -> bool:
    # Some initialisers end by scaling and shifting, but not by another tensor.
    loads = plain(node) in ("copy", "set_data")
    return _is_step(node) or loads or (node.kind is Kind.OP and len(node.inputs) > 1 and node.op != "to")
