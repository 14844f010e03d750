"""A trial as the moments that the explorer steps through: each node, and each op of a backward pass."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from nbkit import compat
from nbkit.api import workspaces
from nbkit.api.steps import Trial
from nbkit.draw.outline import Outline
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.observe.chain import Derivation, Path
from nbkit.observe.trace import Trace


class Moment(NamedTuple):
    node: Node
    # Set if the node is passing its gradient back.
    derivation: Derivation | None = None


class Gathered(NamedTuple):
    """A value's gradient at some moment."""

    # The shares that have come in the latest pass. There are none where a pass starts.
    paths: list[Path]
    complete: bool


class Timeline:
    def __init__(self, outline: Outline, trial: Trial) -> None:
        self.trial = trial
        self.moments: list[Moment] = []
        # A node that is not drawn has no moment of its own, and shares the one before it.
        self.time: dict[Node | Derivation, int] = {}
        for node in trial.trace.ran:
            derivations = trial.chain.passes.get(node, {}).values()
            for moment in (Moment(node), *(Moment(step.node, step) for step in derivations)):
                if moment.node in outline.home:
                    self.moments.append(moment)
                self.time[moment.derivation or node] = len(self.moments) - 1
        self._passes = [self.time[node] for node in trial.chain.passes]

    def has_run(self, node: Node, step: int) -> bool:
        return self.time.get(node, step + 1) <= step

    def gathered(self, node: Node, value: Value, step: int) -> Gathered | None:
        """None until a gradient has reached this result of `node`."""
        paths = self.trial.chain.arrivals.get(value)
        if not paths:
            began = bisect_right(self._passes, step) > bisect_right(self._passes, self.time.get(node, step))
            return Gathered([], True) if began else None
        come = bisect_right(paths, step, key=lambda path: self.time[path.through])
        if not come:
            return None
        latest = paths[come - 1]
        return Gathered(latest.so_far, latest is latest.joined[-1])

    def first_nan(self) -> int | None:
        trace = self.trial.trace
        for step, (node, derivation) in enumerate(self.moments):
            if trace.gradient_trouble(node) if derivation else trace.trouble(node).nans:
                return step
        return None

    def first_infinity(self) -> int | None:
        steps = enumerate(self.moments)
        return next((step for step, moment in steps if self.trial.trace.trouble(moment.node)), None)


def first_recorded_nan(ops: Sequence[Node], trace: Trace) -> Node | None:
    """The op that first made a NaN, forward or in a backward pass."""
    spoils_gradient = None
    for node in ops:
        if node.kind is Kind.BACKWARD and spoils_gradient is not None:
            break
        if trace.trouble(node).nans:
            return node
        if trace.gradient_trouble(node):
            # The backward pass meets the last of these first.
            spoils_gradient = node
    return spoils_gradient


def changed_since_recorded(program: Program) -> list[Value]:
    """The weights and inputs that no longer hold what they held when this program's ops first used them."""
    ran = [node for node in program.nodes if node.kind is Kind.OP and not node.deferred]
    made = {value.tracked for node in ran for value in node.outputs}
    # Batch norm's running statistics change in every call, and have no bearing on that call.
    running = {memory for node in ran if node.scope is not None for memory in node.writes}
    used: set[int] = set()
    written: set[int] = set()
    for node in workspaces.recording_of().nodes:
        if not node.deferred:
            if any(value.tracked in made for value in node.outputs):
                used.update(value.memory for value in node.inputs)
            written.update(used.intersection(node.writes))
    live = {value: value.live.get() for node in ran for value in node.inputs if value.live is not None}
    return [
        value
        for value, tensor in live.items()
        if tensor is not None
        and value.memory not in running
        and (value.memory in written or value.tracked.version not in (None, compat.version(tensor)))
    ]
