"""Noticing NaNs and infinities while ops run, cheaply enough to leave on.

Checking each small result would cost more than computing it, and on a GPU would wait for the
device. So results queue up and are checked together: when the queue is full, when a cell ends,
and before anything overwrites the operands that would explain them.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from sys import getrefcount
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Kind, Node, Value
from nbkit.observe import evidence
from nbkit.observe.backward import BackwardPass, Derivative, Gradients
from nbkit.observe.finite import all_finite, can_be_nan, probe
from nbkit.observe.trace import Recorded
from nbkit.observe.trainings import Trainings

# A result up to this many bytes is kept, for pictures and reports.
SMALL = 1 << 16
QUEUE = 128
_RECENT = 384
# What a kept tensor costs besides its elements.
_OVERHEAD = 400


class Watch:
    """Fills a recording's trace: small results within a budget, and the NaNs that were born."""

    def __init__(self, trace: Recorded, budget: int) -> None:
        self.trace, self.budget = trace, budget
        self.trainings = Trainings()
        # The nodes that wait for their check, and their results: by shape, or as one number each.
        self.waiting: list[Node] = []
        self.alike: defaultdict[Any, list[Value]] = defaultdict(list)
        self._probes: dict[Value, torch.Tensor] = {}
        # What is kept, oldest first: (bytes, the values or a function that lets go).
        self._kept: deque[tuple[int, Callable[[], None] | list[Value]]] = deque()
        self._bytes = 0
        # Of a loop's later passes only the latest are kept, so that their memory is reused while it is warm.
        self._recent: list[Value] = []
        self._taken: list[tuple[Node, bool, Gradients, Gradients]] = []

    def saw(self, node: Node, value: Value, tensor: torch.Tensor, view_of: Value | None) -> None:
        """Keep a result if it is small, and queue its check."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return
        if self.trainings.due and value.requires_grad:
            self.trainings.saw(node, value, tensor)
        size = tensor.nbytes
        # A small view would keep all of its large base alive.
        if size > SMALL or (view_of is not None and (view_of.tracked.large or view_of.live is not None)):
            value.tracked.large = size > SMALL or view_of is None or view_of.live is None
            if view_of is not None and not node.writes and not self.trace.trouble(view_of):
                return
        else:
            value.tracked.kept = tensor.detach() if value.requires_grad else tensor
        if value.tracked.kept is not None and tensor.is_cpu:
            self.alike[value.shape].append(value)
        elif not can_be_nan(tensor.dtype):
            pass
        elif not tensor.is_cpu or not all_finite([tensor]):
            self._probes[value] = probe(tensor)
        else:
            # On the CPU there is nothing to wait for, and this large result is fine.
            return
        if not self.waiting or self.waiting[-1] is not node:
            self.waiting.append(node)

    def after(self, node: Node, operands: Iterable[Value]) -> None:
        """Check now if the queue is full, or if a large tensor that a report needs is about to go."""
        if len(self.waiting) >= QUEUE:
            return self.check()
        if not self.waiting or self.waiting[-1] is not node:
            return None
        for values in (operands, node.outputs):
            for value in values:
                if value.tracked.large and value.device.type == "cpu":  # type: ignore[union-attr]
                    return self.check()

    def before_write(self, targets: Iterable[tuple[Value, torch.Tensor]]) -> None:
        for value, tensor in targets:
            if tensor.is_cpu:
                self.check()
            if value.tracked.kept is not None and value.live is None:
                value.tracked.keep(value.tracked.kept.clone())
                value.tracked.version = compat.version(value.tracked.kept)

    def hold(self, size: int, release: Callable[[], None]) -> None:
        """Count something else against the budget; `release` is called when its turn comes."""
        self._spend(size + _OVERHEAD, release)

    def check(self) -> None:
        """Look at everything in the queue."""
        nodes, alike, probes = self.waiting, self.alike, self._probes
        if not nodes:
            return
        self.waiting, self.alike, self._probes = [], defaultdict(list), {}
        with compat.without_overrides():
            suspects = _suspects(alike.values(), probes)
            for node in nodes if suspects else ():
                for value in node.outputs:
                    if value in suspects:
                        self._note(node, value, probes.get(value, value.tracked.kept))
            first = {value for node in nodes if not node.repeat for value in node.outputs}
            for values in (*alike.values(), list(probes)):
                self._recent += [value for value in values if value not in first] if first else values
            self._keep([value for value in first if value.live is None])
        if len(self._recent) > _RECENT + QUEUE:
            _let_go(self._recent[:-_RECENT])
            del self._recent[:-_RECENT]

    def end_of_run(self) -> None:
        """The last passes of a cell's loops are kept like everything else."""
        self.check()
        self.trainings.end_of_run()
        self._keep(self._recent)
        self._recent = []

    def backward(self, roots: Sequence[torch.Tensor], nodes: Sequence[Node]) -> BackwardPass:
        """Begin to watch a backward pass from `roots`, whose forward pass is among `nodes`."""
        self.check()
        self._taken = []
        return BackwardPass(roots, _with_counters(nodes), self._take)

    def _take(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        if (node := derivative.node) is not None:
            self._taken.append(
                (node, derivative.receives, [*map(_brief, incoming)], [*map(_brief, outgoing)])
            )

    def after_backward(self, backward: Node, gradients: Gradients) -> None:
        taken, self._taken = self._taken, []
        # A gradient is as large as its value, and is counted and let go with it.
        for node, receives, incoming, _ in taken:
            for value, gradient in zip(node.outputs, incoming) if receives else ():
                if value.tracked.kept is not None and gradient is not None and gradient.shape == value.shape:
                    value.tracked.gradient = gradient
        for node, _, incoming, outgoing in () if all_finite(gradients) else taken:
            if all_finite(incoming) and not all_finite(outgoing):
                evidence.note_gradient(
                    self.trace, node, backward, incoming, outgoing, partial(self._held, node)
                )

    def _held(self, node: Node, operand: Value) -> torch.Tensor | None:
        """None for state that the node itself has overwritten."""
        gone = operand.tracked.kept is None and operand.memory in node.writes
        return None if gone else self.trace.tensor(operand)

    def _note(self, node: Node, value: Value, number: torch.Tensor | None) -> None:
        whole = self.trace.tensor(value)
        seen = number if whole is None else whole
        evidence.note_result(self.trace, node, value, seen, partial(self._held, node), whole is not None)

    def _keep(self, values: list[Value]) -> None:
        if kept := [value for value in values if value.tracked.kept is not None]:
            sizes = (value.tracked.kept.nbytes * (1 + value.requires_grad) for value in kept)  # type: ignore[union-attr]
            self._spend(sum(sizes) + len(kept) * _OVERHEAD, kept)

    def _spend(self, size: int, holder: Callable[[], None] | list[Value]) -> None:
        self._kept.append((size, holder))
        self._bytes += size
        while self._bytes > self.budget and self._kept:
            size, holder = self._kept.popleft()
            self._bytes -= size
            if callable(holder):
                holder()
            else:
                _let_go(holder)


def _let_go(values: list[Value]) -> None:
    for value in values:
        # More references than ours and the call's mean that the user still has the tensor.
        if value.tracked.weak is None and getrefcount(value.tracked.kept) > 2:
            value.tracked.keep(None)
        value.tracked.kept = value.tracked.gradient = None


def _brief(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """The gradient if it is small, or else one number that is finite only if it is."""
    if gradient is None or gradient.layout is not torch.strided or gradient.is_nested:
        return None
    if gradient.nbytes > SMALL:
        return probe(gradient)
    return gradient.detach() if gradient.requires_grad else gradient


def _with_counters(nodes: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    for node in reversed(nodes):
        for value in node.outputs:
            if value.tracked.sequence and node.kind is not Kind.INPUT:
                yield value.tracked.sequence, node
                break


def _suspects(alike: Iterable[list[Value]], probes: dict[Value, torch.Tensor]) -> set[Value]:
    """The values that may not be finite, found with a few calls for each group of one shape."""
    groups: list[tuple[list[Value], list[Any]]] = [
        (group, [v.tracked.kept for v in group]) for group in alike
    ]
    for device in {number.device for number in probes.values()}:
        group = [value for value, number in probes.items() if number.device == device]
        groups.append((group, [probes[value] for value in group]))
    found: set[Value] = set()
    for group, tensors in groups:
        try:
            together = tensors[0] if len(tensors) == 1 else torch.stack(tensors)
        except (RuntimeError, TypeError):
            # Their dtypes have no common one, or one was changed or let go since.
            found.update(value for value, tensor in zip(group, tensors) if not all_finite([tensor]))
            continue
        if together is not None and not all_finite([together]):
            finite = together.reshape(len(tensors), -1).isfinite().all(dim=1).tolist()
            found.update(value for value, fine in zip(group, finite) if not fine)
    return found
