"""One trial of each of two graphs, and what follows from joining what the two saw."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from nbkit.explain.comparison.departure import Departure, first_departure
from nbkit.explain.comparison.gradients import GradientDeparture, Gradients
from nbkit.explain.comparison.pairing import Pairing
from nbkit.explain.history import History
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Value, values_in
from nbkit.graph.program import Program
from nbkit.observe.fingerprint import fingerprint
from nbkit.observe.flow import Flow, Seen
from nbkit.observe.observer import Observer
from nbkit.replay.binding import Feed
from nbkit.replay.replayer import Replayer
from nbkit.replay.same_noise import SameNoise, without_dropout


class Side:
    """One of the two graphs, ready to run. `history` has it as it was recorded."""

    def __init__(self, label: str, history: History, program: Program, feed: Feed) -> None:
        self.label, self.history, self.feed = label, history, feed
        self.executable, self._tensors = Replayer(program).bound(feed)
        self.program = self.executable.program

    @property
    def has_backward(self) -> bool:
        return any(node.kind is Kind.BACKWARD for node in self.executable.nodes)

    def without_dropout(self) -> Side:
        return Side(self.label, self.history, without_dropout(self.history.program), self.feed)

    def flow(self, results: Sequence[Value], probes: bool, *observers: Observer) -> Flow:
        flow = Flow(self.program, results, probes)
        self.executable.trial(self._tensors, *observers, flow)
        return flow


class Trials:
    def __init__(self, a: Side, b: Side) -> None:
        self.a, self.b = a, b
        results = _paired_results(a, b)
        self.probed = not (a.has_backward or b.has_backward)
        self.noise = SameNoise(a.program, b.program)
        self.their_flow = theirs = a.flow([value for value, _ in results], self.probed)
        self.our_flow = ours = b.flow([value for _, value in results], self.probed, self.noise)
        self.pairing = Pairing(theirs.seen, ours.seen)
        self.results = [(theirs.latest[their], ours.latest[our]) for their, our in results]
        self.results += [pair for pair in zip(theirs.losses, ours.losses) if pair not in self.results]
        # What the run leaves in weights and buffers is a result too.
        self.updated = [
            (theirs.latest[pair.theirs.value], ours.latest[seen.value])
            for seen, pair in self.pairing.pairs.items()
            if seen.is_given and pair.theirs.is_given and pair.lined_up and pair.agrees
            if not (ours.latest[seen.value].is_given and theirs.latest[pair.theirs.value].is_given)
        ]
        if not (self.results or self.updated):
            raise Refusal(
                f"`{a.label}` and `{b.label}` have no results to compare: one of them gives no tensor."
            )

    @cached_property
    def departure(self) -> Departure | None:
        return first_departure(self.pairing, [*self.results, *self.updated])

    @cached_property
    def gradients(self) -> Gradients:
        return Gradients(self.pairing)

    @cached_property
    def gradient_departure(self) -> GradientDeparture | None:
        return None if self.without_gradients else self.gradients.departure()

    @cached_property
    def without_gradients(self) -> str | None:
        """Why the gradients cannot be compared, if they cannot."""
        for side, flow in ((self.a, self.their_flow), (self.b, self.our_flow)):
            ambients = [seen.node.ambient for seen in flow.seen if not seen.is_given]
            if flow.obstacle:
                return f"differentiating `{side.label}` raised {flow.obstacle}"
            if not any(seen.requires_grad for seen in flow.seen):
                return f"nothing in `{side.label}` requires grad"
            if not any(ambient.grad for ambient in ambients):
                return f"`{side.label}` was computed without gradients"
            if not (self.probed or side.has_backward):
                return f"`{side.label}` has no backward pass"
        return None

    def departure_as_recorded(self) -> Departure | None:
        """A graph reads its weights as they are now, so two that agree now may not have agreed then."""
        noise = SameNoise(self.a.history.program, self.b.history.program)
        if noise.models or self.a.feed or self.b.feed:
            return None
        for ours, pair in self.pairing.pairs.items():
            if ours.is_given or ours.output is None or pair.theirs.output is None or not pair.agrees:
                continue
            then = self.a.history.trace.tensor(pair.theirs.value), self.b.history.trace.tensor(ours.value)
            if then[0] is None or then[1] is None or pair.theirs.is_given:
                continue
            allowed = max(self.pairing.allowed(ours, pair.theirs), 2 * pair.error)
            if fingerprint(then[0]).error(fingerprint(then[1])) > allowed:
                return Departure(ours, pair.theirs)
        return None


def errors_along(pairing: Pairing, values: Sequence[Seen]) -> dict[int, float]:
    """The error of each of these that has a counterpart, by its number among the ops."""
    ops = [seen for seen in values if not seen.is_given]
    found = {number: pairing.pairs[seen].error for number, seen in enumerate(ops, 1) if seen in pairing.pairs}
    return {number: error for number, error in found.items() if error < float("inf")}


def _paired_results(a: Side, b: Side) -> list[tuple[Value, Value]]:
    """In order, if there are as many on each side. Otherwise by name or, failing that, just the main one."""
    theirs, ours = _results(a), _results(b)
    if len(theirs) == len(ours) and theirs.keys() != ours.keys():
        return list(zip(theirs.values(), ours.values()))
    shared = [(theirs[name], ours[name]) for name in theirs if name in ours]
    return shared or list(zip(theirs.values(), ours.values()))[:1]


def _results(side: Side) -> dict[object, Value]:
    """The main one comes first."""
    program = side.program
    named: dict[object, Value]
    if program.signature is not None:
        returned = program.signature[1]
        parts = returned.items() if isinstance(returned, Mapping) else [(None, returned)]
        named = {(key, index): value for key, part in parts for index, value in enumerate(values_in(part))}
    elif program.targets:
        named = dict(enumerate(program.targets))
    else:
        # The variables that nothing else was computed from, the latest first.
        used = {value for node in program.nodes if node.kind is Kind.OP for value in node.inputs}
        names = {value: name for name, value in program.results().items() if value not in used}
        named = {names[value]: value for value in reversed(program.producer) if value in names}
    running = {value for node in side.executable.nodes for value in node.outputs}
    return {key: value for key, value in named.items() if value.dtype is not None and value in running}
