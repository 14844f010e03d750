"""The trials that measure a program: one that counts, then several that time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import torch

from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.observe.costs import Cost
from nbkit.observe.ledger import Peak
from nbkit.observe.meter import Meter
from nbkit.observe.stopwatch import Stopwatch
from nbkit.replay.executable import Executable
from nbkit.replay.guards import Assumed
from nbkit.replay.rehearsal import SHAPE_GUARDS, Rehearsal

# Timing goes on for this long, within these numbers of rounds.
_SECONDS, _FEWEST, _MOST = 1.0, 3, 15


@dataclass(frozen=True)
class Measurement:
    # In the order that they ran. Inputs, guards and settings cost nothing worth showing.
    costs: Mapping[Node, Cost]
    peak: Peak
    # The ops that computed something for which torch has no FLOP formula.
    uncounted: Sequence[Node]
    # How many times each node was timed.
    rounds: int
    # The lines at which Python would now read another value than it did.
    assumed: Sequence[str] = ()


class _RecordedPath(Assumed):
    """No result is handed out, so a value that Python read need not hold. A size must, for the cost to be right."""

    selection = "guards on values"

    def wants(self, node: Node) -> bool:
        return node.guard is not None and node.guard.what not in SHAPE_GUARDS


def measure(executable: Executable, tensors: Sequence[torch.Tensor], timed: bool = True) -> Measurement:
    # This trial is the warm-up too.
    meter, path = Meter(executable.program, executable.fed), _RecordedPath()
    executable.trial(tensors, path, meter)
    ran = (node for node in executable.nodes if not any(node.result is value for value in executable.fed))
    costs = {node: meter.costs[node] for node in ran if _is_charged(executable.program, node)}
    rounds = _time(executable, tensors, costs) if timed else 0
    return Measurement(costs, meter.ledger.peak(), _uncounted(meter, costs), rounds, list(path.lines))


def predict(program: Program, fed: Mapping[Value, torch.Tensor], fetched: Sequence[Value]) -> Measurement:
    """All but the times, without computing or allocating anything."""
    rehearsal = Rehearsal(program, fed)
    meter = Meter(rehearsal.program)
    rehearsal.run(fetched, meter)
    costs = {
        original: meter.costs[node]
        for node, original in rehearsal.originals.items()
        if node in meter.costs and _is_charged(program, original)
    }
    return Measurement(costs, meter.ledger.peak(), _uncounted(meter, costs), 0)


def _time(executable: Executable, tensors: Sequence[torch.Tensor], costs: Mapping[Node, Cost]) -> int:
    devices = {value.device for node in executable.nodes for value in node.outputs if value.device}
    stopwatch = Stopwatch(devices.union(tensor.device for tensor in tensors))
    differentiates = any(node.kind is Kind.BACKWARD for node in costs)
    rounds, end = 0, perf_counter() + _SECONDS
    while rounds < _FEWEST or (rounds < _MOST and perf_counter() < end):
        for stopwatch.follows_backward in (True, False) if differentiates else (False,):
            executable.trial(tensors, _RecordedPath(), stopwatch)
        rounds += 1
    forward, backward = stopwatch.medians()
    for node, cost in costs.items():
        own = forward.get(node, 0.0)
        cost.forward_seconds, cost.update_seconds = (0.0, own) if node.kind is Kind.UPDATE else (own, 0.0)
        cost.backward_seconds = backward.get(node, 0.0)
    return rounds


def _is_charged(program: Program, node: Node) -> bool:
    return node.kind in (Kind.OP, Kind.BACKWARD, Kind.UPDATE) and node not in program.silent


def _uncounted(meter: Meter, costs: Mapping[Node, Cost]) -> list[Node]:
    uncounted = meter.worked - meter.counted
    return [node for node in costs if node.kind is Kind.OP and node in uncounted]
