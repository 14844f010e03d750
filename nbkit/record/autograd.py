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
from nbkit.source.stack import CodeSite


class Autograd:
    def __init__(self, recorder: NodeBuilder, reads: Reads) -> None:
        self.recorder, self.reads = recorder, reads

    def gradient(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        if site.tail.clears_gradient:
            # One node does what the test and its body do together, so the body can be skipped.
            arguments = (args[0], site.tail.clears_gradient == "none")
            node = self.recorder.effect(
                Kind.UPDATE, "zero_grad", primitives.clear_gradient, arguments, {}, site
            )
            node.writes, node.resets = (-abs(node.args[0].memory),), True
            self.recorder.cleared(node, arguments[1])
            return primitives.clear_gradient(*arguments) if self.recorder.runs else None
        node, operands = self.recorder.begin(op, func, args, kwargs, site)
        (of,) = operands
        if (gradient := self.recorder.gradient(node, args[0], of)) is None:
            self.reads.guard("gradient", "grad", primitives.has_gradient, (of,), False, site)
        else:
            self.add_gradient(node, gradient, site)
        return gradient

    def add_gradient(self, node: Node, gradient: torch.Tensor | None, site: CodeSite) -> None:
        of = node.args[0]
        node.result.memory, node.optional = -abs(of.memory), True
        node.result.name = of.name and f"{of.name}.grad"
        self.recorder.append(node)
        if site.target is not None:
            self.recorder.tracker.name_result(site.target, gradient, site.target_is_top)

    def backward(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        __tracebackhide__ = True
        if isinstance(kwargs.get("inputs"), Iterator):
            kwargs = {**kwargs, "inputs": tuple(kwargs["inputs"])}
        node, operands = self.recorder.begin(op, func, args, kwargs, site)
        node.kind = Kind.BACKWARD
        result, reached = self.recorder.backward(node, operands, args, kwargs)
        if result is None:
            chosen = leaves(node.kwargs.get("inputs"), Value)
            retained = self.recorder.recording.retained
            node.writes = tuple(dict.fromkeys([-abs(v.memory) for v in chosen or reached] + retained))
            retained.clear()
            self.recorder.filled(node)
        self.recorder.finish(node, result, site)
        self.recorder.recording.handed.note(node, site, self.recorder.tracker.known)
        # A checkpoint runs its forward again now, and updates its running statistics again.
        for again in self.recorder.recomputed:
            self.recorder.append(again.copy(result=None, returns_first=False, quiet=True, draws=None))
        self.recorder.recomputed.clear()
        return result

    def grad_fn(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        caller = site.tail.caller
        if caller is not None and "grad_fn.register_" in caller.frozen.text:
            self.recorder.lose(
                site, "a hook on a `grad_fn` is out of a recorder's sight. Use `tensor.register_hook`"
            )
        return self.recorder.unrecorded(op, func, args, kwargs)

    def hook(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        __tracebackhide__ = True
        captured, options = capture((args, kwargs), self.recorder.tracker.known)
        node, operands = self.recorder.begin(op, func, captured, options, site)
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
            node.result, node.opaque = Value((), None, None, False, site), True
            self.recorder.recording.handles[handle] = node.result
        self.recorder.append(node)
        return handle
