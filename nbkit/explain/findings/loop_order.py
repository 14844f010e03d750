"""Likely mistakes in a training loop: gradients that are never cleared or never used, and updates that miss."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

import torch

from nbkit.explain.clues import number_clues
from nbkit.explain.explanation import Clue, Explanation, row_of
from nbkit.explain.history import History
from nbkit.graph.node import Kind, Node
from nbkit.graph.ops import Role, facts, plain
from nbkit.graph.origin import Site
from nbkit.graph.structure import leaves
from nbkit.observe.monitor import optimizer_of
from nbkit.source.constructors import made_at

# The ops that replace all that a tensor held.
_OVERWRITES = ("zero", "fill", "copy", "set_data", "setitem", "_foreach_zero")
_NEARBY = 12
# How many backward passes make a loop, and how many more than one update would gather.
_PASSES, _ACCUMULATED = 3, 32


class _Gradient(Enum):
    FRESH = auto()
    USED = auto()  # by an update, and not cleared since
    PILED = auto()  # a later backward pass has added to a used one
    WIPED = auto()  # cleared before anything used it


def find(history: History) -> Iterator[Explanation]:
    yield from _stale_gradients(history)
    yield from _thrown_away(history)
    yield from _never_stepped(history)


def rate_clues(history: History, update: Node) -> list[Clue]:
    """Where the learning rate was chosen: for an optimizer, or in `w -= rate * w.grad`."""
    if (optimizer := optimizer_of(update)) is not None:
        rate, site = optimizer.defaults.get("lr"), optimizer_site(update)
        return [Clue(site, f"the learning rate is {rate}"), *number_clues(rate, site)] if site else []
    nodes = [update, *filter(None, map(history.maker, islice(history.upstream(update.inputs), _NEARBY)))]
    same_line = [node for node in nodes if node.source.line == update.source.line]
    rates = [abs(number) for node in same_line for number in leaves((node.args, node.kwargs), float)]
    return number_clues(rates[0], update.site) if rates else []


def optimizer_site(step: Node) -> Site | None:
    optimizer = optimizer_of(step)
    return None if optimizer is None else made_at.get(optimizer)


def is_step(node: Node) -> bool:
    return optimizer_of(node) is not None


def _clears(node: Node) -> bool:
    # Scaling by a Python number is a deliberate decay; clipping scales by a tensor.
    decays = plain(node) == "mul" and len(node.inputs) == 1
    return node.resets or node.opaque or decays or plain(node) in _OVERWRITES


def _stale_gradients(history: History) -> list[Explanation]:
    """Follow each gradient through the backward passes, updates and clearings."""
    ledger = _Ledger()
    for node in history.program.nodes:
        if facts(node).role is Role.GRADIENT:
            ledger.read.update(-value.memory for value in node.outputs)
        elif node.writes and not node.error:
            ledger.note_gradients(node)
            ledger.note_update(node)
    if not ledger.explanations and any(node.op == "placeholder" for node in history.program.nodes):
        ledger.note_next_run()
    return list(ledger.explanations.values())


class _Ledger:
    """What has become of the gradient of each memory."""

    def __init__(self) -> None:
        self.explanations: dict[Site, Explanation] = {}
        # The memories whose gradient some code has taken in hand since the last backward pass.
        self.read: set[int] = set()
        self._states: dict[int, _Gradient] = {}
        # The node that last put each gradient into each state.
        self._last: dict[tuple[int, _Gradient], Node] = {}
        self._ever_cleared: set[int] = set()

    def note_gradients(self, node: Node) -> None:
        for memory in (-memory for memory in node.writes if memory < 0):
            state = self._states.get(memory)
            if node.kind is Kind.BACKWARD:
                self.read.discard(memory)
                if state is not _Gradient.PILED:
                    self._enter(memory, _Gradient.PILED if state is _Gradient.USED else _Gradient.FRESH, node)
            elif _clears(node):
                self._ever_cleared.add(memory)
                if state is _Gradient.FRESH and node.resets:
                    self._enter(memory, _Gradient.WIPED, node)
                elif state is not _Gradient.WIPED:
                    self._states.pop(memory, None)

    def note_update(self, node: Node) -> None:
        """However it is written, an update by hand reads a gradient and then writes to its weight."""
        by_hand = node.kind is Kind.OP
        if not by_hand and not is_step(node):
            return
        held = [m for m in node.writes if m in self._states and (m in self.read or not by_hand)]
        for memory in held:
            earlier = self._last.get((memory, _Gradient.USED), node)
            # Code that only nudges a weight between two passes is no second update.
            repeated = earlier.source == node.source or (is_step(node) and is_step(earlier))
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

    def _report(self, explanation: Explanation) -> None:
        assert explanation.node is not None
        self.explanations.setdefault(explanation.node.site, explanation)


def _piled(backward: Node, update: Node, note: str) -> Explanation:
    how = "Call `zero_grad()` on the optimizer" if is_step(update) else "Clear each one with `.grad = None`"
    return Explanation(
        "Likely mistake: gradients pile up from step to step, because nothing clears them",
        backward,
        clues=[Clue(update.site, note)],
        closing=[f"A backward pass adds to the gradients that are there. {how} once in every step."],
        mark="gradients pile up",
    )


def _wiped(clearing: Node, backward: Node, step: Node) -> Explanation:
    return Explanation(
        "Likely mistake: the gradients are cleared before the optimizer has used them",
        clearing,
        clues=[
            Clue(step.site, "this finds no gradients, and changes nothing"),
            Clue(backward.site, "this computed them"),
        ],
        closing=["The order is: clear the gradients, run the backward pass, then step."],
        mark="clears unused gradients",
    )


def _thrown_away(history: History) -> Iterator[Explanation]:
    """`p = p - rate * p.grad` in a loop over the weights makes tensors that nothing uses."""
    written = {memory for node in history.program.nodes if node.repeat for memory in node.writes}
    last = {node.site: node for node in history.program.nodes if facts(node).symbol in ("-", "+")}
    used = {node.site for node in history.program.nodes if any(map(history.users.get, node.outputs))}
    for node in last.values():
        if not node.repeat or node.site in used or len(node.inputs) != 2 or not node.outputs:
            continue
        weight = history.entry(node.inputs[0], lambda value, node=node: value.memory == node.inputs[0].memory)
        steps = islice(history.upstream(node.inputs[1:]), _NEARBY)
        if (
            weight.is_weight
            and weight.memory not in written
            and any(v.memory == -weight.memory for v in steps)
        ):
            name = node.name or "p"
            yield Explanation(
                "Likely mistake: the update makes a new tensor, and the weights never change",
                node,
                [row_of(history, weight)],
                closing=[
                    (
                        f"`{name} = ...` only points that variable elsewhere. Write `{name} -= ...`, "
                        "inside `with torch.no_grad():`."
                    )
                ],
                mark="changes nothing",
            )


def _never_stepped(history: History) -> Iterator[Explanation]:
    """A loop of backward passes, with an optimizer for just those weights that has never been asked."""
    nodes = history.program.nodes
    backward = next((node for node in reversed(nodes) if node.kind is Kind.BACKWARD), None)
    if backward is None or backward.repeat < _PASSES or not backward.writes or backward.error:
        return
    filled = set(backward.writes)
    later = [node for node in history.after(next(n for n in nodes if n.site is backward.site))]
    if any(
        is_step(n) or n.error or any(-memory in filled for memory in n.writes if memory > 0) for n in later
    ):
        return
    # Code that looks at the gradients may want nothing else, and so may one long accumulation.
    looks = any(v.memory in filled and not n.stack[-1].library for n in later if n.stack for v in n.inputs)
    clears = any(node.resets for node in later) or backward.repeat > _ACCUMULATED
    weights = {id(v.live.get()) for v in history.program.producer if -v.memory in filled and v.live}
    for optimizer, site in list(made_at.items()) if clears and not looks else ():
        if isinstance(optimizer, torch.optim.Optimizer) and not optimizer.state:
            held = {id(p) for group in optimizer.param_groups for p in group["params"]}
            if weights <= held and not any(optimizer_of(node) is optimizer for node in nodes):
                yield Explanation(
                    "Likely mistake: the gradients are computed, but nothing updates the weights",
                    backward,
                    clues=[Clue(site, "this optimizer never takes a step")],
                    closing=["Call its `.step()` after the backward pass, with the brackets."],
                    mark="no update follows",
                )
                return
