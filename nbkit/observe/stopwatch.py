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


class Stopwatch(Observer):
    """Put it last among the observers, so that the work of the others is not timed.

    Following a backward pass slows that pass. So some trials follow it, to find each node's part,
    and the others time it whole.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._started = self._derivative_started = 0.0
        self._calls: dict[Node, list[float]] = defaultdict(list)
        # For each backward node: the seconds of each forward node's derivatives, in each trial.
        self._parts: dict[Node, dict[Node, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._this_pass: dict[Node, float] = defaultdict(float)

    def _now(self) -> float:
        # A call only queues work on a GPU.
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        return perf_counter()

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self._started = self._now()

    def after(self, node: Node, result: Any) -> Any:
        seconds = self._now() - self._started
        if node.kind is Kind.BACKWARD and self.follows_backward:
            for forward, part in self._this_pass.items():
                self._parts[node][forward].append(part)
            self._this_pass.clear()
        else:
            self._calls[node].append(seconds)
        return result

    def before_derivative(self, derivative: Derivative) -> None:
        self._derivative_started = self._now()

    def after_derivative(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        seconds = self._now() - self._derivative_started
        if derivative.node is not None:
            self._this_pass[derivative.node] += seconds

    def medians(self) -> tuple[dict[Node, float], dict[Node, float]]:
        """The seconds of each node's own call, and of its derivatives.

        What is left of a backward pass, mostly the adding up of gradients, stays with the backward node.
        """
        calls = {node: median(times) for node, times in self._calls.items()}
        # An input node does nothing, so its time is what watching a node takes.
        watching = min((seconds for node, seconds in calls.items() if node.kind is Kind.INPUT), default=0.0)
        forward = {node: max(seconds - watching, 0.0) for node, seconds in calls.items()}
        backward: dict[Node, float] = defaultdict(float)
        for node in [node for node in forward if node.kind is Kind.BACKWARD]:
            whole = forward.pop(node)
            parts = {source: median(times) for source, times in self._parts[node].items()}
            followed = sum(parts.values())
            for source, seconds in parts.items():
                backward[source] += seconds * whole / max(followed, whole)
            backward[node] += max(whole - followed, 0.0)
        return forward, dict(backward)
