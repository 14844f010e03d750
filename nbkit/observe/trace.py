"""What one run of a program saw, or what the recorder saw. The program itself never changes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from nbkit.graph.live import Tracked, has_no_value
from nbkit.graph.node import Node, Value
from nbkit.graph.origin import Site
from nbkit.graph.program import Program

# Orders failures and NaNs, across recordings and replays.
now = itertools.count().__next__

Position = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """What one operand held: the element that went into the bad one, or else its worst."""

    number: float
    position: Position
    aligned: bool
    low: float
    high: float
    # For a softmax: whether that element's whole row is minus infinity.
    masked_row: bool = False

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Trouble:
    """The elements of a tensor that are not finite."""

    nans: int
    infinities: int
    # The rest is filled in only where it began.
    born: bool = False
    position: Position | None = None
    number: float = math.nan
    # One for each of `node.tensors`; None if that operand was no longer at hand.
    samples: tuple[Sample | None, ...] = ()
    # Which of those brought it in, unnoticed until now: an input, or a weight.
    carrier: int | None = None
    time: int = 0
    # For a gradient: the backward pass, and whether a zero came in at `position`.
    backward: Site | None = None
    zero_came_in: bool = False

    def __bool__(self) -> bool:
        return bool(self.nans or self.infinities)


FINITE = Trouble(0, 0)


class Trace:
    """One run's tensors, gradients, NaNs and errors. Observers write it; pictures and reports read it."""

    def __init__(self) -> None:
        # By `Value.tracked`, which the copies of a value share.
        self._tensors: dict[Tracked, torch.Tensor] = {}
        self._gradients: dict[Tracked, torch.Tensor] = {}
        self._types: dict[Tracked, tuple[torch.Size, torch.dtype]] = {}
        # Weak, so that a recording can forget its old nodes.
        self._troubles: WeakKeyDictionary[Tracked, Trouble] = WeakKeyDictionary()
        self._gradient_troubles: WeakKeyDictionary[Tracked, Trouble] = WeakKeyDictionary()
        # The nodes at which a NaN or an infinity began, oldest first: the first one at each site.
        self.births: list[Node] = []
        # The observed nodes in the order that they began, each with its error if it raised one.
        self.ran: dict[Node, str | None] = {}

    def tensor(self, value: Value) -> torch.Tensor | None:
        """The contents, if they are at hand without computing."""
        return self._tensors.get(value.tracked)

    def gradient(self, value: Value) -> torch.Tensor | None:
        return self._gradients.get(value.tracked)

    def trouble(self, of: Value | Node) -> Trouble:
        """The NaNs and infinities in a value, or in a node's results. It is false if there are none."""
        if isinstance(of, Value):
            return self._troubles.get(of.tracked, FINITE)
        found = [trouble for value in of.outputs if (trouble := self._troubles.get(value.tracked))]
        return max(found, key=lambda trouble: trouble.born, default=FINITE)

    def gradient_trouble(self, node: Node) -> Trouble:
        """Those in the gradients that a node passed back, if the ones that it got were finite."""
        return self._gradient_troubles.get(node.outputs[0].tracked, FINITE) if node.outputs else FINITE

    def error(self, node: Node) -> str | None:
        return self.ran.get(node) or node.error

    def typed(self, value: Value) -> Value:
        """The value with the shape and dtype that it had in this run."""
        shape, dtype = self._types.get(value.tracked, (value.shape, value.dtype))
        return value if (shape, dtype) == (value.shape, value.dtype) else value.copy(shape=shape, dtype=dtype)

    def as_run(self, node: Node) -> Node:
        """A copy of a node to show, with this run's shapes and error. It has no result if it made none."""
        shown = node.with_values(self.typed)
        if node in self.ran and not self.ran[node]:
            return shown.copy(deferred=False)
        return shown.copy(
            result=None, error=self.error(node), failed_name=node.name, deferred=node not in self.ran
        )

    def note_type(self, value: Value, tensor: torch.Tensor) -> None:
        if not tensor.is_nested:
            self._types[value.tracked] = tensor.shape, tensor.dtype

    def note_tensor(self, value: Value, tensor: torch.Tensor) -> None:
        self._tensors[value.tracked] = tensor

    def note_gradient(self, value: Value, gradient: torch.Tensor) -> None:
        self._gradients[value.tracked] = gradient

    def note_trouble(self, value: Value, trouble: Trouble) -> None:
        self._troubles[value.tracked] = trouble

    def note_gradient_trouble(self, node: Node, trouble: Trouble) -> None:
        self._gradient_troubles[node.outputs[0].tracked] = trouble

    def drop(self, value: Value) -> None:
        self._tensors.pop(value.tracked, None)
        self._gradients.pop(value.tracked, None)


class Recorded(Trace):
    """What the recorder saw. Its tensors are in each value's slot, and state is given as it is now."""

    def tensor(self, value: Value) -> torch.Tensor | None:
        if value.live is not None and value.tracked.kept is None:
            return None if value.live.pending else value.live.get()
        return value.tracked.unchanged()

    def gradient(self, value: Value) -> torch.Tensor | None:
        if value.tracked.gradient is not None or value.live is None or value.live.pending:
            return value.tracked.gradient
        return self.own_gradient(value)

    def own_gradient(self, value: Value) -> torch.Tensor | None:
        """The `.grad` of the user's tensor, without the warning that torch gives for one that has none."""
        tensor = value.live.get() if value.live else value.tracked.ref()
        if tensor is None or has_no_value(tensor):
            return None
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None

    def users_tensor(self, value: Value) -> torch.Tensor | None:
        """The user's own tensor object, whatever it holds by now."""
        tensor = value.tracked.ref()
        return value.live.get() if tensor is None and value.live else tensor


@dataclass(frozen=True)
class Failure:
    """All that is known at the moment a node raises. The tensors must not outlive the report's making."""

    program: Program
    trace: Trace
    node: Node
    error: Exception
    mode: str  # "immediate mode", "graph mode" or "graph replay"
    # The real operands; none in graph mode.
    operands: Mapping[Value, Any] = field(default_factory=dict)
    # In a replay: what was fed.
    fed: Mapping[Value, Any] = field(default_factory=dict)
    # For a backward pass in immediate mode: the forward node whose backward raised.
    stopped_at: Node | None = None


class Stopped(Exception):
    """A node raised in a replay. `nbkit.api` makes a `NodeError` of this, with a report."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"`{failure.node.op}` failed at {failure.node.site.quote()}\n{failure.error}")
        self.failure = failure
