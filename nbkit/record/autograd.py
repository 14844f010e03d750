"""Recording the calls to autograd: backward passes, reads of `.grad`, and hooks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from nbkit.graph import primitives
from nbkit.graph.node import HOOKS, Kind, Node, Value
from nbkit.graph.ops import Op
from nbkit.graph.structure import leaves
from nbkit.record.builder import NodeBuilder
from nbkit.record.closures import capture
from nbkit.record.reads import Reads
from nbkit.source.stack import Place


class Autograd:
    def __init__(self, recorder: NodeBuilder, reads: Reads) -> None:
        self.recorder, self.reads = recorder, reads

    def gradient(self, op: Op, func: Any, args: Any, kwargs: Any, place: Place) -> Any:
        if place.stretch.clears_gradient:
            # One node does what the test and its body do together, so the body can be skipped.
            arguments = (args[0], place.stretch.clears_gradient == "none")
            node = self.recorder.effect(
                Kind.UPDATE, "zero_grad", primitives.clear_gradient, arguments, {}, place
            )
            node.writes, node.resets = (-abs(node.args[0].memory),), True
            self.recorder.cleared(node, arguments[1])
            return primitives.clear_gradient(*arguments) if self.recorder.runs else None
        node, operands = self.recorder.begin(op, func, args, kwargs, place)
        (of,) = operands
        if (gradient := self.recorder.gradient(node, args[0], of)) is None:
            self.reads.guard("gradient", "grad", primitives.has_gradient, (of,), False, place)
        else:
            self.add_gradient(node, gradient, place)
        return gradient

    def add_gradient(self, node: Node, gradient: torch.Tensor | None, place: Place) -> None:
        of = node.args[0]
        node.result.memory, node.optional = -abs(of.memory), True
        node.result.name = of.name and f"{of.name}.grad"
        self.recorder.append(node)
        if place.target is not None:
            self.recorder.tracker.name_result(place.target, gradient, place.target_is_top)

    def backward(self, op: Op, func: Any, args: Any, kwargs: Any, place: Place) -> Any:
        __tracebackhide__ = True
        if isinstance(kwargs.get("inputs"), Iterator):
            kwargs = {**kwargs, "inputs": tuple(kwargs["inputs"])}
        node, operands = self.recorder.begin(op, func, args, kwargs, place)
        node.kind = Kind.BACKWARD
        result, reached = self.recorder.backward(node, operands, args, kwargs)
        if result is None:
            chosen = leaves(node.kwargs.get("inputs"), Value)
            retained = self.recorder.recording.retained
            node.writes = tuple(dict.fromkeys([-abs(v.memory) for v in chosen or reached] + retained))
            retained.clear()
            self.recorder.filled(node)
        self.recorder.finish(node, result, place)
        self.recorder.recording.handed.note(node, place, self.recorder.tracker.known)
        # A checkpoint runs its forward again now, and updates its running statistics again.
        for again in self.recorder.recomputed:
            self.recorder.append(again.copy(result=None, returns_first=False, quiet=True, draws=None))
        self.recorder.recomputed.clear()
        return result

    def grad_fn(self, op: Op, func: Any, args: Any, kwargs: Any, place: Place) -> Any:
        caller = place.stretch.caller
        if caller is not None and "grad_fn.register_" in caller.frame.text:
            self.recorder.lose(
                place, "a hook on a `grad_fn` is out of a recorder's sight. Use `tensor.register_hook`"
            )
        return self.recorder.unrecorded(op, func, args, kwargs)

    def hook(self, op: Op, func: Any, args: Any, kwargs: Any, place: Place) -> Any:
        __tracebackhide__ = True
        captured, options = capture((args, kwargs), self.recorder.tracker.known)
        node, operands = self.recorder.begin(op, func, captured, options, place)
        try:
            if self.recorder.runs:
                handle = func(*args, **kwargs)
            else:
                handle = func(torch.zeros((), requires_grad=node.args[0].requires_grad), *args[1:], **kwargs)
        except RuntimeError as error:
            self.recorder.fail(node, error, operands)
            raise
        node.writes = (HOOKS,)
        if handle is None:
            self.recorder.recording.retained.append(-abs(node.args[0].memory))
        else:
            node.result, node.opaque = Value((), None, None, False, place), True
            self.recorder.recording.handles[handle] = node.result
        self.recorder.append(node)
        return handle
