"""Likely mistakes in a training loop: gradients that are never cleared or never used, and updates that miss."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

import torch

from nbkit.explain.clues import assignment_clues
from nbkit.explain.explanation import Clue, Explanation, mistake, row_of
from nbkit.explain.history import History, loop_depth
from nbkit.explain.optimizers import is_step, sets_gradient
from nbkit.graph.depend import is_view
from nbkit.graph.node import Kind, Node
from nbkit.graph.ops import Family, Role, facts, is_a, plain
from nbkit.graph.origin import Site
from nbkit.observe.monitor import optimizer_of
from nbkit.observe.trainings import scaling_of
from nbkit.source.constructors import made_at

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
    yield from _only_cleared(history)
    yield from _never_differentiated(history)


def _clears(node: Node) -> bool:
    # Scaling by a Python number is a deliberate decay; clipping scales by a tensor.
    decays = plain(node) == "mul" and len(node.inputs) == 1
    return node.resets or node.opaque or decays or is_a(node, Family.OVERWRITES)


def _stale_gradients(history: History) -> list[Explanation]:
    """Follow each gradient through the backward passes, updates and clearings."""
    ledger = _Ledger()
    for node in history.program.nodes:
        if facts(node).role is Role.GRADIENT:
            ledger.read.update(-value.memory for value in node.outputs)
            continue
        if node.kind is Kind.OP and not is_view(node):
            ledger.used.update(-v.memory for v in node.inputs if v.memory < 0 and v.memory not in node.writes)
        if node.writes and not node.error:
            ledger.note_gradients(node)
            ledger.note_update(node)
    if not ledger.explanations and any(node.op == "placeholder" for node in history.program.nodes):
        ledger.note_next_run()
    return list(ledger.explanations.values()) or list(_mostly_wasted(history, ledger))


class _Ledger:
    """What has become of the gradient of each memory."""

    def __init__(self) -> None:
        self.explanations: dict[Site, Explanation] = {}
        # The memories whose gradient some code has taken in hand since the last backward pass.
        self.read: set[int] = set()
        # Of those, the ones that an op has computed with.
        self.used: set[int] = set()
        # By backward pass: the update that used its gradients, or else the node that cleared them unseen.
        self.updates: dict[Node, Node] = {}
        self.clearings: dict[Node, Node] = {}
        self._gathered: dict[int, list[Node]] = defaultdict(list)
        self._states: dict[int, _Gradient] = {}
        # The node that last put each gradient into each state.
        self._last: dict[tuple[int, _Gradient], Node] = {}
        self._ever_cleared: set[int] = set()

    def note_gradients(self, node: Node) -> None:
        for memory in (-memory for memory in node.writes if memory < 0):
            state = self._states.get(memory)
            if node.kind is Kind.BACKWARD:
                self.read.discard(memory)
                self.used.discard(memory)
                self._gathered[memory].append(node)
                if state is not _Gradient.PILED:
                    self._enter(memory, _Gradient.PILED if state is _Gradient.USED else _Gradient.FRESH, node)
            elif _clears(node):
                self._ever_cleared.add(memory)
                for backward in self._gathered.pop(memory, ()):
                    if memory not in self.read:
                        self.clearings[backward] = node
                zeroed = plain(node) == "zero" and memory not in self.used
                self.used.discard(memory)
                # `p.grad = other` hands the update a gradient.
                if state is _Gradient.FRESH and (node.resets or zeroed) and not sets_gradient(node):
                    self._enter(memory, _Gradient.WIPED, node)
                elif state is not _Gradient.WIPED or sets_gradient(node):
                    self._states.pop(memory, None)

    def note_update(self, node: Node) -> None:
        """However it is written, an update by hand reads a gradient and then writes to its weight."""
        by_hand = node.kind is Kind.OP
        if not by_hand and not is_step(node):
            return
        held = [m for m in node.writes if m in self._states and (m in self.read or not by_hand)]
        for memory in held:
            self.updates.update(dict.fromkeys(self._gathered.pop(memory, ()), node))
            earlier = self._last.get((memory, _Gradient.USED), node)
            # Code that only nudges a weight between two passes is no second update.
            repeated = earlier.source == node.source or (is_step(node) and is_step(earlier))
            if self._states[memory] is _Gradient.PILED and repeated:
                backward = self._last[memory, _Gradient.PILED]
                self._report(_piled(backward, earlier, "the update before it had already used them"))
            if self._states[memory] is not _Gradient.WIPED:
                self._enter(memory, _Gradient.USED, node)
        # One step with no gradients can be a batch that was skipped on purpose, but not the first.
        never = not any((memory, _Gradient.USED) in self._last for memory in held)
        if held and never and (not by_hand or held[0] in self.used):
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
    return mistake(
        "gradients pile up from step to step, because nothing clears them",
        backward,
        "gradients pile up",
        [Clue(update.site, note)],
        f"A backward pass adds to the gradients that are there. {how} once in every step.",
    )


def _wiped(clearing: Node, backward: Node, step: Node) -> Explanation:
    return mistake(
        f"the gradients are cleared before the {'optimizer' if is_step(step) else 'update'} has used them",
        clearing,
        "clears unused gradients",
        [
            Clue(step.site, "this finds no gradients, and changes nothing"),
            Clue(backward.site, "this computed them"),
        ],
        "The order is: clear the gradients, run the backward pass, then step.",
    )


def _mostly_wasted(history: History, ledger: _Ledger) -> Iterator[Explanation]:
    """A loop that clears on every pass, and updates on only a few."""
    wasted = {backward: node for backward, node in ledger.clearings.items() if backward not in ledger.updates}
    for site, count in Counter(backward.site for backward in wasted).items():
        served = [backward for backward in ledger.updates if backward.site is site]
        # A gradient scaler skips steps on purpose.
        if (
            not served
            or count < max(len(served), 2 * _PASSES)
            or scaling_of(served[-1], history.before(served[-1]))
        ):
            continue
        update, last = ledger.updates[served[-1]], next(b for b in reversed(wasted) if b.site is site)
        clues = [
            Clue(wasted[last].site, "this clears the gradients on every pass"),
            Clue(site, "this computes them"),
        ]
        advice = "To gather several passes into one update, clear the gradients only after that update."
        if loop_depth(update) < loop_depth(last):
            advice = "The update is outside the loop over the batches. Indent it as far as the backward pass."
        elif not is_step(update) and served[-1].repeat == 0:
            clues = assignment_clues(update.source.text.split()[0].partition(".")[0], update.site, "")
            advice = "`parameters()` can be gone through only once. Call it anew on each pass, or keep a `list` of it."
        evidence = (
            f"An update used the gradients of only {len(served)} of {len(served) + count} backward passes."
        )
        yield mistake(
            "most gradients are thrown away unused", update, "runs too seldom", clues, evidence, advice
        )


def _thrown_away(history: History) -> Iterator[Explanation]:
    """`p = p - rate * p.grad` in a loop over the weights makes tensors that nothing uses."""
    written = {memory for node in history.program.nodes if node.repeat for memory in node.writes}
    last = {node.site: node for node in history.program.nodes if facts(node).symbol in ("-", "+")}
    used = {node.site for node in history.program.nodes if any(map(history.users.get, node.outputs))}
    for node in last.values():
        if not node.repeat or node.site in used or len(node.inputs) != 2 or not node.outputs:
            continue
        weight = history.base(node.inputs[0])
        steps = islice(history.upstream(node.inputs[1:]), _NEARBY)
        if (
            weight.is_weight
            and weight.memory not in written
            and any(v.memory == -weight.memory for v in steps)
        ):
            name = node.name or "p"
            advice = f"`{name} = ...` only points that variable elsewhere. Write `{name} -= ...`,"
            if not node.name:
                advice = f"Nothing keeps the result of this `{node.op}`. Write `{name} -= ...`,"
            problem = "the update makes a new tensor, and the weights never change"
            found = mistake(problem, node, "changes nothing", [], f"{advice} inside `with torch.no_grad():`.")
            found.rows = [row_of(history, weight)]
            yield found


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
                yield mistake(
                    "the gradients are computed, but nothing updates the weights",
                    backward,
                    "no update follows",
                    [Clue(site, "this optimizer never takes a step")],
                    "Call its `.step()` after the backward pass, with the brackets.",
                )
                return


def _only_cleared(history: History) -> Iterator[Explanation]:
    """One of several optimizers, which the loop clears and never steps."""
    steps = {node.args[0]: node for node in history.program.nodes if is_step(node)}
    clearings = {n.args[0]: n for n in history.program.nodes if n.kind is Kind.UPDATE and n.resets and n.args}
    for optimizer, clearing in clearings.items():
        if not isinstance(optimizer, torch.optim.Optimizer) or optimizer in steps or optimizer not in made_at:
            continue
        step = next((step for step in steps.values() if step.site.run is clearing.site.run), None)
        if step is None or optimizer.state or clearing.repeat < _ACCUMULATED // 2:
            continue
        since = history.after(next(node for node in history.program.nodes if node.site is clearing.site))
        written = {memory for node in since if not node.resets for memory in node.writes}
        if all(-weight.memory in written and weight.memory not in written for weight in clearing.touches):
            clues = [
                Clue(made_at[optimizer], "this one never takes a step"),
                Clue(clearing.site, "it is only cleared"),
            ]
            yield mistake(
                "only one of the optimizers steps",
                step,
                "steps alone",
                clues,
                "Call `.step()` on each of them.",
            )


def _never_differentiated(history: History) -> Iterator[Explanation]:
    """A loop that computes a loss and steps, with no backward pass. One with no loss only plots a schedule."""
    step = next((node for node in reversed(history.program.nodes) if is_step(node)), None)
    if step is None or step.repeat < _PASSES or step.opaque:
        return
    nodes = [node for node in history.program.nodes if node.site.run is step.site.run]
    if any(n.kind is Kind.BACKWARD or n.opaque or sets_gradient(n) for n in nodes):
        return
    scalars = (
        n for n in reversed(nodes) if n.kind is Kind.OP and n.shape == () and n.outputs[0].requires_grad
    )
    loss = next(scalars, None)
    if loss and loss.repeat >= _PASSES and not set(step.touches).isdisjoint(history.upstream(loss.outputs)):
        yield mistake(
            "the optimizer steps, but no backward pass gives it gradients",
            step,
            "gets no gradients",
            [Clue(loss.site, "the loss is computed here")],
            f"Call `{loss.name or 'loss'}.backward()` before the step, with the brackets.",
        )
