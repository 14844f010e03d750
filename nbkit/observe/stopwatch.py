"""The observer that times nodes and their derivatives, over as many trials as it is given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import torch

from nbkit.graph.node import Kind, Node
from nbkit.observe.backward import Derivative, Gradients
from nbkit.observe.observer import Observer

# By forward node; None stands for one that is not in the graph.
_Seconds = dict[Node | None, float]


class Stopwatch(Observer):
    """Put it last among the observers, so that the work of the others is not timed.

    Following a backward pass slows that pass. So some trials follow it, to find each node's part,
    and the others time it whole.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._last = 0.0
        self._calls: dict[Node, list[float]] = defaultdict(list)
        # For each backward node, from each trial: the seconds of each forward node's derivatives,
        # and those of the gaps before them, in which autograd adds gradients up.
        self._passes: dict[Node, list[_Pass]] = defaultdict(list)
        self._pass = _Pass()

    def _lap(self) -> float:
        """The seconds since the last lap."""
        # A call only queues work on a GPU.
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        last, self._last = self._last, perf_counter()
        return self._last - last

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self._lap()

    def after(self, node: Node, result: Any) -> Any:
        seconds = self._lap()
        if node.kind is Kind.BACKWARD and self.follows_backward:
            self._pass.gaps[node] += seconds
            self._passes[node].append(self._pass)
            self._pass = _Pass()
        else:
            self._calls[node].append(seconds)
        return result

    def before_derivative(self, derivative: Derivative) -> None:
        self._pass.gaps[derivative.node] += self._lap()

    def after_derivative(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        self._pass.parts[derivative.node] += self._lap()

    def medians(self) -> tuple[dict[Node, float], dict[Node, float]]:
        """The seconds of each node's own call, and of its derivatives. A backward node keeps the gaps."""
        calls = {node: median(times) for node, times in self._calls.items()}
        # An input node does nothing, so its time is what watching a node takes.
        watching = min((seconds for node, seconds in calls.items() if node.kind is Kind.INPUT), default=0.0)
        forward = {node: max(seconds - watching, 0.0) for node, seconds in calls.items()}
        backward: dict[Node, float] = defaultdict(float)
        for node, passes in self._passes.items():
            parts = _medians([each.parts for each in passes])
            gaps = _medians([each.gaps for each in passes])
            # Whatever goes beyond the time of the whole pass came from following it.
            whole, followed = forward.pop(node), sum(parts.values())
            for source, seconds in parts.items():
                backward[source or node] += seconds * whole / followed if followed > whole else seconds
            backward[node] += min(sum(gaps.values()), max(whole - followed, 0.0))
        return forward, dict(backward)


class _Pass:
    def __init__(self) -> None:
        self.parts: _Seconds = defaultdict(float)
        self.gaps: _Seconds = defaultdict(float)


def _medians(trials: Sequence[_Seconds]) -> _Seconds:
    return {node: median(trial[node] for trial in trials) for node in trials[0]}
