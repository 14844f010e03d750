"""The training runs of a workspace, and the two ways in which their steps reach a `Monitor`.

The recorder calls `Trainings.saw` and `Trainings.backward`. A replay is watched by a `Pulse`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Kind, Node, Value, paired
from nbkit.graph.ops import arguments, plain
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves
from nbkit.observe.monitor import Monitor
from nbkit.observe.observer import Observer
from nbkit.observe.signs import Trained
from nbkit.observe.trace import Recorded
from nbkit.observe.vitals import Vitals

_KEPT = 16
# How far before its backward pass a loss is scaled.
_NEARBY = 8
# How many other backward passes may come between two steps of one run.
_TURNS = 16


class Trainings:
    """The latest runs, oldest first. A run is one backward pass in one loop, on one set of weights."""

    def __init__(self) -> None:
        self.monitors: list[Monitor] = []
        # The monitors that want this forward pass. While there is none, `saw` need not be called.
        self.due: list[Monitor] = []
        self._unscaled: set[Monitor] = set()
        self._seen = Recorded()
        # How many backward passes there have been, and that count at each monitor's last step.
        self._passes = 0
        self._stepped: weakref.WeakKeyDictionary[Monitor, int] = weakref.WeakKeyDictionary()

    def saw(self, node: Node, value: Value, tensor: torch.Tensor) -> None:
        """An op has made a result that requires a gradient."""
        # This runs inside the user's ops, which an exotic dtype or layout must not stop.
        with contextlib.suppress(Exception), compat.without_overrides():
            for monitor in self.due:
                monitor.saw(node, value.memory, tensor)

    def backward(
        self,
        node: Node,
        loss: object,
        reached: Sequence[Value],
        gradients: Sequence[torch.Tensor | None] | None,
        nodes: Sequence[Node],
    ) -> None:
        """A pass from `loss` has run, after `nodes`. `gradients` is its result if it is `autograd.grad`."""
        if isinstance(loss, (tuple, list)) and len(loss) == 1:
            loss = loss[0]
        if gradients is not None:
            reached = leaves(arguments(node).get("inputs"), Value)
        if not (reached and isinstance(loss, torch.Tensor)) or node.kwargs.get("create_graph"):
            return
        try:
            with compat.without_overrides():
                if loss.numel() != 1:
                    return
                monitor, scale, seen = self._monitor(node, reached), None, self._seen
                if monitor not in self._unscaled:
                    if (scaling := scaling_of(node, nodes[-_NEARBY:])) is None:
                        self._unscaled.add(monitor)
                    elif (scale := seen.tensor(scaling.inputs[1])) is not None:
                        loss = loss.detach() / scale
                monitor.step(loss, lambda: _trained(reached, seen.users_tensor, gradients), nodes, scale)
        except Exception:
            # As in `saw`: measuring must never break the loop that it measures.
            return
        self._passes += 1
        if monitor.due:
            self._stepped[monitor] = self._passes
        if monitor.due or self.due:
            # A loop that has ended, or a single trial pass, would otherwise wait for ever and slow the rest.
            waiting = [m for m in self.monitors if m.due and self._passes - self._stepped.get(m, 0) < _TURNS]
            self.due = [m for m in waiting if m.site.run is node.site.run]

    def end_of_run(self) -> None:
        self.due = []

    def add(self, monitor: Monitor) -> Monitor:
        self.monitors = [*self.monitors[1 - _KEPT :], monitor]
        self._unscaled.intersection_update(self.monitors)
        return monitor

    def _monitor(self, node: Node, reached: Sequence[Value]) -> Monitor:
        for monitor in reversed(self.monitors):
            if monitor.site is node.site:
                for value in reached:
                    if -value.memory in monitor.memories:
                        return monitor
        return self.add(Monitor(node.site, reached))


class Pulse(Observer):
    """Keeps the vital signs of a step that is replayed again and again. Pass the same one to each run."""

    def __init__(self, trainings: Trainings, program: Program) -> None:
        self._nodes = program.nodes
        self._monitors: dict[Node, Monitor] = {}
        self._reached: dict[Node, list[Value]] = {}
        self._scalings: set[Node] = set()
        self._loss: torch.Tensor | None = None
        self._scale: torch.Tensor | None = None
        weights = {-v.memory: v for v in program.producer if v.is_weight and v.requires_grad}
        for at, node in enumerate(program.nodes):
            reached = [weights[memory] for memory in node.writes if memory in weights]
            if node.kind is not Kind.BACKWARD or not reached:
                continue
            # With accumulation, one line's backward pass is in the step several times.
            same = next((monitor for monitor in self._monitors.values() if monitor.site is node.site), None)
            monitor = self._monitors[node] = same or trainings.add(Monitor(node.site, reached))
            monitor.program, self._reached[node] = weakref.ref(program), reached
            if scaling := scaling_of(node, program.nodes[max(at - _NEARBY, 0) : at]):
                self._scalings.add(scaling)
        self._due = False
        self.selection = ("vital signs", self._due)

    @property
    def history(self) -> list[Vitals]:
        """Plain data, which can be pickled. Assign it to the `Pulse` of the same step in another process."""
        return [monitor.vitals for monitor in dict.fromkeys(self._monitors.values())]

    @history.setter
    def history(self, history: Sequence[Vitals]) -> None:
        for monitor, vitals in zip(dict.fromkeys(self._monitors.values()), history):
            monitor.vitals = vitals

    def wants(self, node: Node) -> bool:
        if node in self._monitors or node in self._scalings:
            return True
        return self._due and node.kind is Kind.OP and any(value.requires_grad for value in node.outputs)

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        if node in self._scalings:
            self._loss, self._scale = operands[0].detach(), operands[1]
        elif node in self._monitors and self._scale is None:
            self._loss = operands[0]

    def after(self, node: Node, result: Any) -> Any:
        with contextlib.suppress(Exception), compat.without_overrides():
            if node in self._monitors:
                loss, scale, self._loss, self._scale = self._loss, self._scale, None, None
                if loss is not None and loss.numel() == 1:
                    reached, find = self._reached[node], Recorded().tensor
                    self._monitors[node].step(loss, lambda: _trained(reached, find), self._nodes, scale)
            elif self._due:
                for value, tensor in paired(node.result, result):
                    for monitor in self._monitors.values():
                        if monitor.due and value.requires_grad:
                            monitor.saw(node, value.memory, tensor)
        return result

    def close(self) -> None:
        self._due = any(monitor.due for monitor in self._monitors.values())
        self.selection = ("vital signs", self._due)


def scaling_of(backward: Node, before: Sequence[Node]) -> Node | None:
    """The node with which a gradient scaler multiplied the loss: a library's, and by a tensor."""
    root = backward.inputs[0]
    node = next((node for node in reversed(before) if node.result is root), None)
    if node is None or plain(node) != "mul" or len(node.inputs) != 2 or node.scope is not None:
        return None
    by_library = bool(node.stack) and node.stack[-1].library
    return node if by_library and not node.inputs[1].requires_grad else None


def _trained(
    reached: Iterable[Value],
    find: Callable[[Value], torch.Tensor | None],
    gradients: Sequence[torch.Tensor | None] | None = None,
) -> list[Trained]:
    found = []
    for position, value in enumerate(reached):
        if value.is_weight and (tensor := find(value)) is not None:
            gradient = tensor.grad if gradients is None else gradients[position]
            if gradient is not None:
                found.append(Trained(value, tensor, gradient))
    return found
