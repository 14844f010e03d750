"""Noticing NaNs and infinities while ops run, cheaply enough to leave on.

Checking each small result would cost more than computing it, and on a GPU would wait for the
device. So results queue up and are checked together: when the queue is full, when a cell ends,
and before anything overwrites the operands that would explain them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from nbkit import compat
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.packed import SMALL
from nbkit.graph.structure import leaves
from nbkit.observe import evidence
from nbkit.observe.backward import BackwardPass, Derivative, Gradients
from nbkit.observe.budget import Budget
from nbkit.observe.finite import CAN_BE_NAN, all_finite, has_elements, is_finite, probe
from nbkit.observe.trace import Recorded
from nbkit.observe.trainings import Trainings

QUEUE = 128
# After this many bytes of large results, what is kept gets packed.
_CHURN = 32 << 20


class unseen:
    """For a block of our own tensor work, which neither a mode nor the profiler is to see."""

    def __enter__(self) -> None:
        self._overrides = compat.without_overrides()
        self._overrides.__enter__()
        self._profiling = compat.is_profiling()
        if self._profiling:
            compat.let_profiler_see(False)

    def __exit__(self, *error: object) -> None:
        if self._profiling:
            compat.let_profiler_see(True)
        self._overrides.__exit__(*error)


class Watch:
    """Fills a recording's trace: small results within a budget, and the NaNs that were born."""

    def __init__(self, trace: Recorded, budget: Budget) -> None:
        self.trace, self.budget = trace, budget
        self.trainings = Trainings()
        # The nodes that wait for their check, and their results: whole, or as one number each.
        self.waiting: list[Node] = []
        self.unchecked: list[torch.Tensor] = []
        self._probes: dict[Value, torch.Tensor] = {}
        # Gradients and views of state. They are not kept, but may have to explain a result in the queue.
        self.at_hand: list[torch.Tensor] = []
        # Whether any result has failed its check.
        self.troubled = False
        # The memories that the first `_scanned` nodes of the queue use.
        self._memories: set[int] = set()
        self._scanned = 0
        self._churned = 0
        self._taken: list[tuple[Derivative, Gradients, Gradients]] = []

    def saw(self, node: Node, value: Value, tensor: torch.Tensor, view_of: Value | None) -> None:
        """Keep a result if it is small, and queue its check."""
        if not has_elements(tensor):
            return
        tracked = value.tracked
        if self.trainings.due and value.requires_grad:
            self.trainings.saw(node, value, tensor)
        # A small view would keep all of its base alive.
        tracked.large = tensor.nbytes > SMALL or (view_of is not None and view_of.tracked.large)
        if tracked.large:
            self._churned += tensor.nbytes if view_of is None and tensor.is_cpu else 0
        elif view_of is None or view_of.tracked.kept is not None or view_of.tracked.packed is not None:
            tracked.kept = _detached(tensor)
            (self.budget.later if node.repeat else self.budget.first).append(value)
        else:
            self.borrow(value, tensor)
        # A view holds nothing that its base did not.
        as_base = view_of is not None and not node.writes and not self.spoiled(view_of)
        if as_base or tensor.dtype not in CAN_BE_NAN:
            if tracked.large:
                return
        elif not tensor.is_cpu:
            with contextlib.suppress(RuntimeError):  # see `check`
                self._probes[value] = probe(tensor)
        elif not tracked.large:
            self.unchecked.append(_detached(tensor) if tracked.kept is None else tracked.kept)
        elif not is_finite(number := probe(tensor)):
            self._probes[value] = number
        else:
            # On the CPU there is nothing to wait for, and this large result is fine.
            return
        if not self.waiting or self.waiting[-1] is not node:
            self.waiting.append(node)

    def borrow(self, value: Value, tensor: torch.Tensor) -> None:
        value.tracked.borrowed = True
        self.at_hand.append(tensor)

    def spoiled(self, value: Value) -> bool:
        return self.troubled and bool(self.trace.trouble(value))

    def churn(self, size: int) -> None:
        """Note a large result that needs no check."""
        self._churned += size
        if self._churned > _CHURN:
            self.check()

    def after(self, node: Node, operands: Iterable[Value]) -> None:
        """Check now if the queue is full, or if a large tensor that a report needs is about to go."""
        if len(self.waiting) >= QUEUE or self._churned > _CHURN:
            return self.check()
        if self.waiting and self.waiting[-1] is node:
            for value in (*operands, *node.outputs):
                if value.tracked.large and value.device is not None and value.device.type == "cpu":
                    return self.check()

    def before_write(self, memories: Iterable[int], targets: Iterable[Value]) -> None:
        """`targets` are the operands that lie in those memories."""
        for value in targets:
            if value.device is not None and value.device.type == "cpu" and self._needs(memories):
                self.check()
            tracked = value.tracked
            if tracked.kept is not None and value.live is None:
                with unseen():
                    tracked.keep(copy := tracked.kept.clone())
                    tracked.version = compat.version(copy)

    def _needs(self, memories: Iterable[int]) -> bool:
        """Whether a node in the queue has an operand or a result in one of these."""
        used = self._memories
        for node in self.waiting[self._scanned :]:
            for item in (*node.args, *node.kwargs.values(), node.result):
                if type(item) is Value:
                    used.add(item.memory)
                elif isinstance(item, (tuple, list)):
                    used.update([value.memory for value in leaves(item, Value)])
        self._scanned = len(self.waiting)
        return not used.isdisjoint(memories)

    def check(self) -> None:
        """Look at everything in the queue."""
        nodes, unchecked, probes, at_hand = self.waiting, self.unchecked, self._probes, self.at_hand
        if not (nodes or at_hand or self._churned > _CHURN):
            return
        self.waiting, self.unchecked, self._probes, self.at_hand = [], [], {}, []
        self._memories, self._scanned = set(), 0
        with unseen():
            # After a device-side assert every call to that device raises. The user's next op will
            # say so, and get a report.
            with contextlib.suppress(RuntimeError):
                if not _surely_finite(unchecked, probes):
                    self._look_at_each(nodes, probes)
            self.budget.settle()
            if self._churned > _CHURN:
                self._churned = 0
                del unchecked[:], at_hand[:]
                self.budget.pack()

    def _look_at_each(self, nodes: list[Node], probes: dict[Value, torch.Tensor]) -> None:
        suspects = _suspects(probes)
        for node in nodes:
            for value in node.outputs:
                kept = value.tracked.ref() if value.tracked.kept is None else value.tracked.kept
                on_cpu = isinstance(kept, torch.Tensor) and kept.is_cpu and not value.tracked.large
                is_view = any(self.spoiled(v) and v.memory == value.memory for v in node.inputs)
                if value in suspects or is_view or (on_cpu and not all_finite([kept])):
                    self.troubled = True
                    self._note(node, value, probes.get(value, kept))

    def end_of_run(self) -> None:
        """The last passes of a cell's loops are kept like everything else."""
        self.check()
        self.trainings.end_of_run()
        self.budget.settle(end_of_run=True)

    def backward(self, roots: Sequence[torch.Tensor], nodes: Sequence[Node]) -> BackwardPass:
        """Begin to watch a backward pass from `roots`, whose forward pass is among `nodes`."""
        self.check()
        self._taken = []
        return BackwardPass(roots, _with_counters(nodes), self._take)

    def _take(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        if derivative.node is not None:
            self._taken.append((derivative, [*map(_brief, incoming)], [*map(_brief, outgoing)]))

    def after_backward(self, backward: Node, gradients: Gradients) -> None:
        taken, self._taken = self._taken, []
        for (node, receives, _), incoming, _ in taken:
            for value, gradient in zip(node.outputs, incoming) if node and receives else ():
                tracked = value.tracked
                is_kept = tracked.kept is not None or tracked.packed is not None
                if is_kept and gradient is not None and gradient.shape == value.shape:
                    tracked.kept_gradient = gradient
        with contextlib.suppress(RuntimeError):  # see `check`
            for (node, _, _), incoming, outgoing in () if all_finite(gradients) else taken:
                if node and all_finite(incoming) and not all_finite(outgoing):
                    held = partial(self._held, node)
                    evidence.note_gradient(self.trace, node, backward, incoming, outgoing, held)

    def _held(self, node: Node, operand: Value) -> torch.Tensor | None:
        """None for state that the node itself has overwritten."""
        tracked = operand.tracked
        gone = tracked.kept is None and tracked.packed is None and operand.memory in node.writes
        return None if gone else self.trace.tensor(operand)

    def _note(self, node: Node, value: Value, number: torch.Tensor | None) -> None:
        whole = self.trace.tensor(value)
        seen = number if whole is None else whole
        evidence.note_result(self.trace, node, value, seen, partial(self._held, node), whole is not None)


def _brief(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """The gradient if it is small, or else one number that is finite only if it is."""
    if gradient is None or gradient.layout is not torch.strided or gradient.is_nested:
        return None
    if gradient.nbytes > SMALL:
        with unseen():
            return probe(gradient)
    return _detached(gradient)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _with_counters(nodes: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    for node in reversed(nodes):
        for value in node.outputs:
            if value.tracked.sequence and node.kind is not Kind.INPUT:
                yield value.tracked.sequence, node
                break


def _surely_finite(unchecked: list[torch.Tensor], probes: dict[Value, torch.Tensor]) -> bool:
    """A few calls for the whole queue. They can also fail for a sum that overflows."""
    try:
        whole = compat.flatten_all(unchecked) if len(unchecked) > 1 else next(iter(unchecked), None)
        fine = whole is None or is_finite(probe(whole))
    except (RuntimeError, TypeError):
        # Their dtypes have no common one, or one is of a subclass that cannot be joined.
        fine = False
    return fine and (not probes or all(is_finite(torch.stack(group).sum()) for group in _by_device(probes)))


def _by_device(probes: dict[Value, torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    for device in {number.device for number in probes.values()}:
        yield [number for number in probes.values() if number.device == device]


def _suspects(probes: dict[Value, torch.Tensor]) -> set[Value]:
    bad: set[int] = set()
    for group in _by_device(probes):
        finite = torch.stack(group).isfinite().tolist()
        bad.update(id(number) for number, fine in zip(group, finite) if not fine)
    return {value for value, number in probes.items() if id(number) in bad}
