"""Experiments on a recorded forward pass. They change no state, and run none of the user's code."""

from __future__ import annotations

import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from nbkit.explain.history import History
from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live, has_no_value
from nbkit.graph.node import Kind, Node, Value, input_node
from nbkit.graph.ops import Family, arguments, facts, is_a, with_arguments
from nbkit.graph.program import Program
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Stopped, Trace
from nbkit.observe.values import Values
from nbkit.replay.executable import Executable

# For all the trials of one report.
SECONDS = 4.0
_NODES = 8000
_LARGEST, _BUDGET = 64 << 20, 256 << 20


class Unchecked(Refusal):
    """A check cannot be made. The message completes "Not checked, because ..."."""


class Clock(Observer):
    """Stops a trial once the trials together have had their time."""

    def __init__(self) -> None:
        self._left = SECONDS
        self._began: float | None = None

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self._began = self._began or time.monotonic()
        if time.monotonic() - self._began > self._left:
            raise Unchecked(f"trials of this model take more than {SECONDS:g} seconds")

    def close(self) -> None:
        if self._began is not None:
            self._left -= time.monotonic() - self._began
        self._began = None


class Probe:
    """The last computation of some values: from their batch, with the weights as they are now."""

    def __init__(self, history: History, roots: Sequence[Value], clock: Clock) -> None:
        self.history, self._clock = history, clock
        program = history.program
        last = max((program.producer[root] for root in roots), key=history.order.__getitem__)
        earlier = (*history.before(last), last)
        start = _start_of_pass(history, last)
        needed = dependencies(earlier, roots, state=program.state, given=_Batch(history, start, roots))
        self.nodes = [node for node in needed if node.kind in (Kind.OP, Kind.SIZE)]
        if len(self.nodes) > _NODES:
            raise Unchecked(f"one forward pass has more than {_NODES:,} ops")
        if own := next((node for node in self.nodes if not _is_torchs(node)), None):
            raise Unchecked(f"a trial would run the code called at {own.source} again")
        made = {value for node in self.nodes for value in node.outputs}
        used = [*(value for node in self.nodes for value in node.inputs), *roots]
        self.given = {value: _contents(history, value) for value in used if value not in made}

    def values(
        self, only: Collection[Value] | None = None, changed: Mapping[Value, torch.Tensor] | None = None
    ) -> Trace:
        """What the nodes make. Batch norm is as in evaluation, where it does not mix the samples."""
        return self._trial([_without_mixing(node) for node in self.nodes], only, changed or {})

    def gradients(self, loss: Value) -> Trace:
        """What the nodes make, and the gradient of `loss` for each of those."""
        backward = Node("backward", torch.Tensor.backward, (loss,), {}, None, loss.site)
        backward.kind = Kind.BACKWARD
        return self._trial([*self.nodes, backward], None, {})

    def _trial(
        self, nodes: Sequence[Node], only: Collection[Value] | None, changed: Mapping[Value, torch.Tensor]
    ) -> Trace:
        written = {memory for node in nodes for memory in node.writes}
        # Detached, so that the user's gradients and hooks stay out of it.
        given = {
            value: tensor.detach().clone() if value.memory in written else tensor.detach()
            for value, tensor in {**self.given, **changed}.items()
        }
        inputs = [input_node(value, Live("input", tensor)) for value, tensor in given.items()]
        trace = Trace()
        try:
            # Torch has warned of all that it had to when the user ran this.
            with warnings.catch_warnings(action="ignore"):
                Executable(Program((*inputs, *nodes)), list(given), ()).trial(
                    list(given.values()),
                    self._clock,
                    Values(trace, only, _LARGEST, _BUDGET),
                    same_draws=False,
                )
        except Unchecked:
            raise
        except (Refusal, Stopped):
            raise Unchecked("the forward pass cannot be run again as it was recorded") from None
        return trace


class _Batch:
    """The values at which a probe begins: data that is still at hand, and what an earlier pass made."""

    def __init__(self, history: History, start: int, roots: Sequence[Value]) -> None:
        self._history, self._start, self._roots = history, start, roots

    def __contains__(self, value: object) -> bool:
        history = self._history
        if not isinstance(value, Value) or value in self._roots or history.trace.tensor(value) is None:
            return False
        if (node := history.maker(value)) is None or history.order[node] < self._start or not node.tensors:
            return True
        # A batch may be spoiled on its way into the model, by a `view` say.
        lays_out = is_a(node, Family.MOVE | Family.RESHAPE | Family.CAST)
        return not (value.requires_grad or node.scope or lays_out)


def _start_of_pass(history: History, node: Node) -> int:
    """The position of the backward pass that ended the pass before this node's, or else 0."""
    ending = next((later for later in history.after(node) if later.kind is Kind.BACKWARD), None)
    for earlier in reversed(history.before(node)):
        if earlier.kind is Kind.BACKWARD and (ending is None or earlier.site is ending.site):
            return history.order[earlier]
    return 0


def _is_torchs(node: Node) -> bool:
    return node.kind is Kind.SIZE or (not node.opaque and facts(node).known and not node.sends)


def _contents(history: History, value: Value) -> torch.Tensor:
    tensor = history.trace.tensor(value)
    if tensor is None or has_no_value(tensor) or tensor.is_meta:
        raise Unchecked(f"{history.code(value)} has no contents at hand")
    return tensor


def _without_mixing(node: Node) -> Node:
    if is_a(node, Family.NORM) and arguments(node).get("running_mean") is not None:
        return with_arguments(node, training=False).copy(writes=())
    return node
