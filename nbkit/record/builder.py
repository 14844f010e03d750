"""Making a node of a call: values for its operands, its effects, and values for its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbkit import compat
from nbkit.graph.live import LiveRole
from nbkit.graph.node import USUAL, Ambient, Built, Guard, Kind, Node, Value, lost_node
from nbkit.graph.ops import Family, Op, is_a
from nbkit.graph.origin import Site
from nbkit.graph.structure import leaves, replace
from nbkit.observe.trace import Failure
from nbkit.record.recording import Recording
from nbkit.record.sizes.symbols import Symbol, with_numbers
from nbkit.source.stack import CodeSite

# Each operand of a call, with the real object that it stands for.
Operands = dict[Value, Any]

PLAIN = frozenset([int, float, bool, str, type(None), torch.dtype, torch.device])
NO_GRAD = Ambient(grad=False)
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Standin:
    """An object other than a tensor that a node made, such as the function that `vjp` returns."""

    value: Value
    owner: object


_SPECIAL = (torch.Tensor, Symbol, Standin, np.ndarray)


def ambient() -> Ambient:
    grad = torch.is_grad_enabled()
    inference = not grad and torch.is_inference_mode_enabled()
    if not inference and not compat.any_autocast() and torch.get_default_dtype() is torch.float32:
        return USUAL if grad else NO_GRAD
    casts = tuple((d, torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES if torch.is_autocast_enabled(d))
    return Ambient(grad, inference, casts, torch.get_default_dtype())


class NodeBuilder:
    """A call is recorded by `begin`, then `adopt` for each result, then `finish`; or else `fail`."""

    mode: str
    # Whether ops are run as they are recorded.
    runs: bool

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.tracker = recording.tracker
        # The writes to state inside a checkpoint, which the next backward pass repeats.
        self.recomputed: list[Node] = []
        # Set by `_template` when it meets an array, a list or a function; and then the node that has it.
        self._met_data = False
        self._maybe_bulky: Node | None = None

    # What each mode does its own way.

    def compute(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite, **how: Any) -> Any:
        """Record an op and return its result. Each mode takes its own options from `how`."""
        raise NotImplementedError

    def unrecorded(self, op: Op, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def backward(self, node: Node, operands: Operands, args: Any, kwargs: Any) -> tuple[Any, list[Value]]:
        """Returns the result, and the leaves that the pass reaches."""
        raise NotImplementedError

    def gradient(self, node: Node, tensor: torch.Tensor, of: Value) -> torch.Tensor | None:
        """`tensor.grad`, bound to a new value that is the node's result."""
        raise NotImplementedError

    def contents(self, operands: Operands, site: CodeSite) -> Operands:
        """The operands as real tensors and numbers, for Python to read."""
        raise NotImplementedError

    def cleared(self, node: Node, to_none: bool) -> None:
        """Called when a node has cleared the gradients that it writes."""

    def filled(self, node: Node) -> None:
        """Called when a node has put gradients into the memories that it writes."""

    # What they share.

    def value_of(self, tensor: torch.Tensor, site: CodeSite) -> Value:
        scope = self.recording.stack.scope
        return self.tracker.value_of(tensor, site, scope.module if scope else None)

    def begin(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> tuple[Node, Operands]:
        """The node for a call, as yet without its result."""
        operands: Operands = {}
        template = tuple([a if type(a) in PLAIN else self._template(a, site, operands) for a in args])
        options = kwargs and {
            key: a if type(a) in PLAIN else self._template(a, site, operands) for key, a in kwargs.items()
        }
        node = Node(op.name, func, template, options, None, site)
        node.ambient, node.scope, node.repeat = ambient(), self.recording.stack.scope, site.count
        site.count += 1
        if (op.writes or kwargs) and (written := op.written(template, options)) is not None:
            self.note_writes(node, leaves(written, Value))
        if op.draws and op.draws(args, kwargs):
            node.random = True
            if seeding := self.recording.generators.before_draw(node, site, self.runs):
                self.append(seeding)
        if self._met_data:
            self._met_data, self._maybe_bulky = False, node
        if op.name == "_make_dual":
            self.lose(site, "forward-mode autograd replays only through `torch.func.jvp`")
        if site.tags:
            self._note_site(node, site)
        return node, operands

    def _template(self, item: Any, site: CodeSite, operands: Operands) -> Any:
        if isinstance(item, torch.Tensor):
            value = self.value_of(item, site)
        elif isinstance(item, np.ndarray):
            self._met_data = True
            return item.copy()
        elif not isinstance(item, (Symbol, Standin)):
            self._met_data = self._met_data or isinstance(item, (list, Built))
            return replace(item, _SPECIAL, lambda inner: self._template(inner, site, operands))
        elif item.owner is self.recording:
            value = item.value
        else:
            return with_numbers(item)
        operands[value] = item
        return value

    def note_writes(self, node: Node, written: Sequence[Value]) -> None:
        if node.op == "set_grad":
            node.writes, node.resets = (-abs(written[0].memory),), True
            return
        one = len(written) == 1
        node.writes = (written[0].memory,) if one else tuple(dict.fromkeys(v.memory for v in written))
        node.resets = node.op == "zero_" and written[0].memory < 0 and written[0].contiguous is None

    def _note_site(self, node: Node, site: CodeSite) -> None:
        if "state_dict" in site.tags and not node.writes:
            node.optional = True
        if "step" in site.tags and site.count == 1:
            self.lose(
                site, "it calls a `step` that was looked up before recording began; call `optimizer.step()`"
            )
        if (
            "checkpoint" in site.tags
            and node.ambient.grad
            and any(v.live and v.memory in node.writes for v in node.inputs)
        ):
            self.recomputed.append(node)

    def lose(self, site: CodeSite, reason: str) -> None:
        self.recording.append(lost_node(None, site, reason))

    def append(self, node: Node) -> None:
        if not self.runs:
            node.deferred = True
            node.draws = [] if node.random else None
        if node.writes:
            self.wrote(node.writes)
        self.recording.append(node)
        if node is self._maybe_bulky:
            self._maybe_bulky = None
            self.recording.bulky.count(node)

    def wrote(self, memories: Sequence[int]) -> None:
        self.tracker.written.update(memories)

    def adopt(self, node: Node, tensor: torch.Tensor, value: Value, operand: Value | None, same: bool) -> Any:
        """Make `tensor` a result of the node. It is `operand` itself, or shares its memory, or is new.

        Returns what stands for it in `node.result`: the new value, or None if there is nothing new.
        """
        tracker = self.tracker
        if operand is None or not same:
            if operand is not None:
                value.memory = operand.memory
            tracker.bind(tensor, value)
            return value
        live = operand.live
        now_leaf = value.requires_grad and not operand.requires_grad and node.op.endswith(("grad_", "_grad"))
        if live is not None and (live.role != "input" or operand.requires_grad or now_leaf):
            # State is one tensor for good; a write changes its memory and makes no new value.
            types = [(tuple(v.shape), v.dtype, v.device, v.requires_grad) for v in (value, operand)]
            if types[0] == types[1]:
                operand.tracked.version = compat.version(tensor)
                return None
            value.live = live if live.role != "placeholder" else None
        elif not node.writes:
            if node.func in operand.tracked.passed and not is_a(node, Family.CAST):
                return None
            if is_a(node, Family.CAST):
                # The cast did nothing, and is right for as long as that stays so.
                self.same_type(operand, node.site)
                return None
            value.tracked.passed = (*operand.tracked.passed, node.func)
        value.contiguous = operand.contiguous
        tracker.rebind(tensor, operand, value)
        if now_leaf and live is None:
            self.make_state(tensor, value, "leaf")
        return value

    def same_type(self, value: Value, site: Site) -> None:
        for name in ("dtype", "device"):
            expected = getattr(value, name)
            node = Node(name, getattr(torch.Tensor, name).__get__, (value,), {}, None, site)
            node.kind, node.guard, node.quiet = Kind.GUARD, Guard("layout", expected), True
            self.append(node)

    def make_state(self, tensor: torch.Tensor, value: Value, role: LiveRole) -> None:
        live = self.tracker.make_live(tensor, value, role)
        live.created, live.pending = True, getattr(tensor, "has_no_value", False)
        value.tracked.keep(None)
        if self.runs:
            self.tracker.preserve(value.memory)

    def finish(self, node: Node, result: Any, site: CodeSite, role: LiveRole | None = None) -> None:
        """Add a node whose result has been adopted. With a `role`, that result is new state."""
        if type(node.result) is Value and node.result.live is None:
            if role or (node.kwargs and node.kwargs.get("requires_grad")):
                self.make_state(result, node.result, role or "leaf")
            if not node.inputs:
                self._pin_device(node)
        if node.result is not None or node.writes or result is None:
            self.append(node)
        if site.target is not None:
            self.tracker.name_result(site.target, result, site.target_is_top)

    def _pin_device(self, node: Node) -> None:
        """`with torch.device(...)` is no argument of `torch.zeros`, but a replay needs it."""
        if node.result.device.type != "cpu" and node.kwargs.get("device") is None and not node.opaque:
            node.kwargs = {**node.kwargs, "device": node.result.device}

    def effect(self, kind: Kind, name: str, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Node:
        """Add a node for a call that returns no tensor. It is for the caller to run it, or not."""
        node, _ = self.begin(Op(name), func, args, kwargs, site)
        node.kind = kind
        self.append(node)
        return node

    def fail(self, node: Node, error: Exception, operands: Operands, stopped_at: Node | None = None) -> None:
        """Keep a failed node, and have a report on it attached to torch's own exception."""
        if hasattr(error, "nbkit_report"):
            return
        node.error, node.result = f"{type(error).__name__}: {error}", None
        if isinstance(node.site, CodeSite) and isinstance(node.site.target, str):
            node.failed_name = node.site.target
        self.append(node)
        recording = self.recording
        program = recording.recent()
        real = {program.own(value): item for value, item in operands.items() if self.runs}
        if stopped_at is not None:
            stopped_at = program.producer.get(program.own(stopped_at.outputs[0]), stopped_at)
        recording.reporter.failed(
            Failure(
                program, recording.trace, program.nodes[-1], error, f"{self.mode} mode", real, {}, stopped_at
            )
        )
