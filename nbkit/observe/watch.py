"""Noticing NaNs and infinities while ops run, cheaply enough to leave on.

Checking each small result would cost more than computing it, and on a GPU would wait for the
device. So results queue up and are checked together: when the queue is full, when a cell ends,
and before anything overwrites the operands that would explain them.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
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
_FEW = 8
# Past this many elements, copying a tensor takes longer than starting a sum of its own.
_COPIED = 4096
_CPU = torch.device("cpu")
# After this many bytes of large results, what is kept gets packed.
_CHURN = 32 << 20

# Tensors by shape. Those of one shape are joined four times as fast.
Alike = defaultdict[torch.Size, list[torch.Tensor]]


def unseen() -> contextlib.AbstractContextManager[object]:
    """For a block of our own tensor work, which neither a mode nor the profiler is to see."""
    # Torch's own is compiled, so no interrupt can leave it half entered.
    return _unprofiled() if compat.is_profiling() else compat.without_overrides()


@contextlib.contextmanager
def _unprofiled() -> Iterator[None]:
    with compat.without_overrides():
        try:
            compat.let_profiler_see(False)
            yield
        finally:
            compat.let_profiler_see(True)


class Watch:
    """Fills a recording's trace: small results within a budget, and the NaNs that were born."""

    def __init__(self, trace: Recorded, budget: Budget) -> None:
        self.trace, self.budget = trace, budget
        self.trainings = Trainings()
        # The nodes that wait for their check, and their results: whole, or as one number each.
        self.waiting: list[Node] = []
        self.unchecked: Alike = defaultdict(list)
        self._probes: dict[Value, torch.Tensor] = {}
        # Gradients and views of state. They are not kept, but may have to explain a result in the queue.
        self.at_hand: list[torch.Tensor] = []
        # Whether any result has failed its check.
        self.troubled = False
        # The memories that the first `_scanned` nodes of the queue use.
        self._memories: set[int] = set()
        self._scanned = 0
        self._churned = 0
        self._taken: list[tuple[Node, Gradients, Gradients]] = []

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
            if tracked.large or tracked.borrowed:
                return
        elif not tensor.is_cpu:
            with contextlib.suppress(RuntimeError):  # see `check`
                self._probes[value] = probe(tensor)
        elif not tracked.large:
            self.unchecked[tensor.shape].append(_detached(tensor) if tracked.kept is None else tracked.kept)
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
        if len(self.waiting) >= QUEUE or len(self.at_hand) >= QUEUE or self._churned > _CHURN:
            return self.check()
        if self.waiting and self.waiting[-1] is node:
            for value in (*operands, *node.outputs):
                if value.tracked.large and value.device == _CPU:
                    return self.check()

    def before_write(self, memories: Iterable[int], targets: Iterable[Value]) -> None:
        """`targets` are the operands that lie in those memories."""
        for value in targets:
            if self.waiting and value.device == _CPU and self._needs(memories):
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
        self.waiting, self.unchecked, self._probes, self.at_hand = [], defaultdict(list), {}, []
        self._memories, self._scanned = set(), 0
        with unseen():
            # After a device-side assert every call to that device raises. The user's next op will
            # say so, and get a report.
            try:
                shapes, suspects = _doubtful(unchecked), _suspects(probes) if probes else set()
                if shapes or suspects:
                    self._look_at_each(nodes, shapes, {value: probes[value] for value in suspects})
            except RuntimeError:
                pass
            self.budget.settle()
            if self._churned > _CHURN:
                self._churned = 0
                del unchecked, at_hand
                self.budget.pack()

    def _look_at_each(
        self, nodes: list[Node], shapes: set[torch.Size], suspects: dict[Value, torch.Tensor]
    ) -> None:
        for node in nodes:
            for value in node.outputs:
                tracked = value.tracked
                kept = tracked.ref() if tracked.kept is None else tracked.kept
                doubted = kept is not None and not tracked.large and kept.shape in shapes and kept.is_cpu
                if value in suspects or self._inherits(node, value) or (doubted and not all_finite([kept])):
                    self.troubled = True
                    self._note(node, value, suspects.get(value, kept))

    def _inherits(self, node: Node, value: Value) -> bool:
        """Whether it lies in the memory of an operand that is not finite."""
        for item in (*node.args, *node.kwargs.values()) if self.troubled else ():
            if type(item) is Value and item.memory == value.memory and self.spoiled(item):
                return True
        return False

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
        if (node := derivative.node) is None:
            return
        if derivative.receives:
            for value, gradient in zip(node.outputs, incoming):
                if value.tracked.kept is not None or value.tracked.packed is not None:
                    _keep_gradient(value, gradient)
        if not (_are_small(incoming) and _are_small(outgoing)):
            with unseen():
                outgoing = [*map(_brief, outgoing)]
                # On the CPU there is nothing to wait for, and what came in matters only if this is bad.
                if all(gradient is None or gradient.is_cpu for gradient in outgoing) and all_finite(outgoing):
                    return
                incoming = [*map(_brief, incoming)]
        self._taken.append((node, incoming, outgoing))

    def after_backward(self, backward: Node, gradients: Gradients) -> None:
        taken, self._taken = self._taken, []
        with contextlib.suppress(RuntimeError):  # see `check`
            for node, incoming, outgoing in taken if taken and not all_finite(gradients) else ():
                if all_finite(incoming) and not all_finite(outgoing):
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


def _are_small(gradients: Gradients) -> bool:
    """Whether they can be held as they are until the backward pass ends."""
    try:
        for gradient in gradients:
            if gradient is not None and (gradient.nbytes > SMALL or gradient.requires_grad):
                return False
    except RuntimeError:
        # A sparse tensor has no `nbytes`.
        return False
    return True


def _keep_gradient(value: Value, gradient: torch.Tensor | None) -> None:
    if gradient is not None and has_elements(gradient) and gradient.shape == value.shape:
        value.tracked.kept_gradient = _detached(gradient)


def _brief(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """The gradient if it is small, or else one number that is finite only if it is."""
    if gradient is None or not has_elements(gradient):
        return None
    return probe(gradient) if gradient.nbytes > SMALL else _detached(gradient)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _with_counters(nodes: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    for node in reversed(nodes):
        result = node.result
        for value in () if result is None else (result,) if type(result) is Value else node.outputs:
            if value.tracked.sequence and node.kind is not Kind.INPUT:
                yield value.tracked.sequence, node
                break


def _doubtful(unchecked: Alike) -> set[torch.Size]:
    """The shapes among which a result may not be finite. If all is well, this takes a few calls."""
    try:
        pieces = {shape: _summed(shape, group) for shape, group in unchecked.items()}
        every = [piece for group in pieces.values() for piece in group]
        if not every or is_finite(probe(compat.flatten_all(every))):
            return set()
        return {shape for shape, group in pieces.items() if not is_finite(probe(compat.flatten_all(group)))}
    except (RuntimeError, TypeError):
        # Their dtypes have no common one, or one is of a subclass that cannot be joined.
        return set(unchecked)


def _summed(shape: torch.Size, group: list[torch.Tensor]) -> list[torch.Tensor]:
    """Fewer numbers, where that is quicker, which are finite only if the group is."""
    if shape.numel() > _COPIED:
        return [*map(probe, group)]
    return [probe(torch.cat(group))] if shape and len(group) > _FEW else group


def _suspects(probes: dict[Value, torch.Tensor]) -> set[Value]:
    """Each device is waited for once."""
    by_device: dict[torch.device, list[Value]] = defaultdict(list)
    for value, number in probes.items():
        by_device[number.device].append(value)
    found: set[Value] = set()
    for values in by_device.values():
        finite = torch.stack([probes[value] for value in values]).isfinite().tolist()
        found.update(value for value, fine in zip(values, finite) if not fine)
    return found
