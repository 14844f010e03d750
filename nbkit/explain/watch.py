"""Noticing NaNs and infinities while ops run, cheaply enough to leave on.

Checking each small result would cost more than computing it, and on a GPU would wait for the
device. So results queue up and are checked together: when the queue is full, when a cell ends,
and before anything overwrites the operands that would explain them.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from sys import getrefcount
from typing import Any

import torch

from nbkit import compat
from nbkit.explain import evidence
from nbkit.graph.node import Node, Value

# A result up to this many bytes is kept, for pictures and reports.
SMALL = 1 << 16
QUEUE = 128
_RECENT = 384
_BIRTHS = 64
# What a kept tensor costs besides its elements.
_OVERHEAD = 400


class Watch:
    """The kept values of a recording or a stepped replay, and the NaNs born in it."""

    def __init__(self, budget: int = 64 << 20, small: int = SMALL, every_pass: bool = False) -> None:
        self.budget = budget
        self.small = small
        # Nodes at which a NaN or infinity began, oldest first: the first one at each site.
        self.births: list[Node] = []
        # The nodes that wait for their check, and their results: by shape, or as one number each.
        self.waiting: list[Node] = []
        self.alike: defaultdict[Any, list[Value]] = defaultdict(list)
        self._probes: dict[Value, torch.Tensor] = {}
        # What is kept, oldest first: (bytes, the values or a function that lets go).
        self._kept: deque[tuple[int, Callable[[], None] | list[Value]]] = deque()
        self._bytes = 0
        # Of a loop's later passes only the latest are kept, so that their memory is reused while it is warm.
        self._recent: list[Value] = []
        self._every_pass = every_pass

    def saw(self, node: Node, value: Value, tensor: torch.Tensor, view_of: Value | None) -> None:
        """Keep a result if it is small, and queue its check."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return
        size = tensor.nbytes
        # A small view would keep all of its large base alive.
        if size > self.small or (view_of is not None and (view_of.large or view_of.live is not None)):
            value.large = size > self.small or view_of is None or view_of.live is None
            if view_of is not None and not node.writes and not view_of.suspect:
                return
        else:
            value.kept = tensor.detach() if value.requires_grad else tensor
        if value.kept is not None and tensor.is_cpu:
            self.alike[value.shape].append(value)
        elif not _can_be_nan(tensor.dtype):
            pass
        elif not tensor.is_cpu or not all_finite([tensor]):
            self._probes[value] = _probe(tensor)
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
                if value.large and value.device.type == "cpu":  # type: ignore[union-attr]
                    return self.check()

    def before_write(self, targets: Iterable[tuple[Value, torch.Tensor]]) -> None:
        for value, tensor in targets:
            if tensor.is_cpu:
                self.check()
            if value.kept is not None and value.live is None:
                value.keep(value.kept.clone())
                value.version = compat.version(value.kept)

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
                        self._note(node, evidence.note_result, value, probes.get(value, value.kept))
            first = {value for node in nodes if self._every_pass or not node.repeat for value in node.outputs}
            for values in (*alike.values(), list(probes)):
                self._recent += [value for value in values if value not in first] if first else values
            self._keep([value for value in first if value.live is None or self._every_pass])
        if len(self._recent) > _RECENT + QUEUE:
            _let_go(self._recent[:-_RECENT])
            del self._recent[:-_RECENT]

    def end_of_run(self) -> None:
        """The last passes of a cell's loops are kept like everything else."""
        self.check()
        self._keep(self._recent)
        self._recent = []

    @contextlib.contextmanager
    def backward(self, roots: Sequence[torch.Tensor], nodes: Sequence[Node]) -> Iterator[Backward]:
        """Watch a backward pass from `roots`, whose forward pass is among `nodes`."""
        self.check()
        watched = Backward(roots, nodes, self.small)
        try:
            yield watched
        finally:
            watched.unhook()

    def after_backward(self, node: Node, watched: Backward, gradients: Sequence[Any]) -> None:
        # A gradient is as large as its value, and is counted and let go with it.
        for value, gradient in watched.kept_gradients():
            if value.kept is not None:
                value.gradient = gradient
        if not all_finite(gradients):
            for forward, incoming, outgoing in watched.steps():
                if forward is not None and all_finite(incoming) and not all_finite(outgoing):
                    self._note(forward, evidence.note_gradient, node, incoming, outgoing)

    def _note(self, node: Node, take_notes: Callable[..., bool], *about: Any) -> None:
        try:
            born = take_notes(node, *about)
        except Exception as error:
            # This runs inside the user's ops, which must not fail for it.
            warnings.warn(f"nbkit could not examine the NaN at {node.source}: {error!r}", stacklevel=1)
            return
        self.births = [birth for birth in self.births if not birth.site.run.replaced]
        if born and len(self.births) < _BIRTHS and not any(evidence.same_birth(node, b) for b in self.births):
            self.births.append(node)

    def _keep(self, values: list[Value]) -> None:
        if kept := [value for value in values if value.kept is not None]:
            sizes = (value.kept.nbytes * (1 + value.requires_grad) for value in kept)  # type: ignore[union-attr]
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
        if value.weak is None and getrefcount(value.kept) > 2:
            value.keep(None)
        value.kept = value.gradient = None


class Backward:
    """The gradients that flow through each autograd node during one backward pass."""

    def __init__(self, roots: Sequence[torch.Tensor], nodes: Sequence[Node], small: int) -> None:
        self.leaves: list[torch.Tensor] = [root for root in roots if root.requires_grad and root.is_leaf]
        self._nodes = nodes
        self._small = small
        self._handles = []
        self._done: list[tuple[int, Any, Any]] = []
        self._sequences = []
        seen = set()
        todo = [root.grad_fn for root in roots]
        while todo:
            grad_fn = todo.pop()
            if grad_fn is None or grad_fn in seen:
                continue
            seen.add(grad_fn)
            if (leaf := getattr(grad_fn, "variable", None)) is not None:
                self.leaves.append(leaf)
                continue
            self._sequences.append(sequence := compat.sequence_of(grad_fn))
            self._handles.append(grad_fn.register_hook(self._hook(sequence)))
            todo.extend(following for following, _ in grad_fn.next_functions)

    def _hook(self, sequence: int) -> Callable[[Any, Any], None]:
        def note(outgoing: Any, incoming: Any) -> None:
            self._done.append((sequence, [*map(self._keep, incoming)], [*map(self._keep, outgoing)]))

        return note

    def _keep(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """The gradient if it is small, or else one number that is finite only if it is."""
        if gradient is None or gradient.layout is not torch.strided or gradient.is_nested:
            return None
        if gradient.nbytes > self._small:
            return _probe(gradient)
        return gradient.detach() if gradient.requires_grad else gradient

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()

    def steps(self) -> Iterator[tuple[Node | None, list[Any], list[Any]]]:
        """(forward node, gradients received, gradients passed on), in the order that they ran."""
        for sequence, incoming, outgoing in self._done:
            yield self._forward(sequence), incoming, outgoing

    def kept_gradients(self) -> Iterator[tuple[Value, torch.Tensor]]:
        for sequence, incoming, _ in self._done:
            node = self._forward(sequence)
            # The last autograd node that an op made is the one that receives its result's gradient.
            if node is not None and node.sequence == sequence + 1:
                for value, gradient in zip(node.outputs, incoming):
                    if gradient is not None and gradient.shape == value.shape:
                        yield value, gradient

    def stopped_at(self) -> Node | None:
        """After an error: the forward node whose backward failed. Autograd runs the newest first."""
        waiting = set(self._sequences).difference(sequence for sequence, _, _ in self._done)
        return self._forward(max(waiting)) if waiting else None

    def _forward(self, sequence: int) -> Node | None:
        index = bisect_right(self._nodes, sequence, key=_sequence)
        if index < len(self._nodes) and any(v.requires_grad for v in self._nodes[index].outputs):
            return self._nodes[index]
        return None


_sequence = attrgetter("sequence")


def all_finite(tensors: Iterable[Any]) -> bool:
    """Whether no tensor among these has a NaN or an infinity."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_nested:
            if not _can_be_nan(tensor.dtype) or tensor.is_meta:
                continue
            # A sum can overflow although every element is finite.
            if not math.isfinite(abs(_probe(tensor).item())) and not tensor.isfinite().all():
                return False
    return True


def _probe(tensor: torch.Tensor) -> torch.Tensor:
    """One number, computed on the tensor's device, that is not finite if an element is not."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.sum(dtype=torch.float32) if tensor.itemsize < 4 else tensor.sum()


def _can_be_nan(dtype: Any) -> bool:
    # One-byte floats support next to no ops.
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def _suspects(alike: Iterable[list[Value]], probes: dict[Value, torch.Tensor]) -> set[Value]:
    """The values that may not be finite, found with a few calls for each group of one shape."""
    groups: list[tuple[list[Value], list[Any]]] = [(group, [v.kept for v in group]) for group in alike]
    for device in {probe.device for probe in probes.values()}:
        group = [value for value, probe in probes.items() if probe.device == device]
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
