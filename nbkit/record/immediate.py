"""Immediate mode: run each op, then record it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.live import LiveRole
from nbkit.graph.node import Node, Streams, Value
from nbkit.graph.ops import Family, Op, is_a
from nbkit.graph.packed import SMALL, PackedStreams
from nbkit.graph.structure import leaves, replace
from nbkit.observe.watch import QUEUE, unseen
from nbkit.record.builder import Operands
from nbkit.record.deferred import tensors as deferred
from nbkit.record.recorder import Recorder
from nbkit.record.sizes import propagate
from nbkit.record.sizes.symbols import Symbol, number_of, with_numbers
from nbkit.record.tracker import new_value
from nbkit.replay import streams
from nbkit.source.stack import CodeSite

_AS_IT_IS = contextlib.nullcontext()


class Immediate(Recorder):
    mode = "immediate"
    runs = True
    _drawn: PackedStreams | None = None

    def compute(
        self,
        op: Op,
        func: Any,
        args: Any,
        kwargs: Any,
        site: CodeSite,
        run: Callable[[Node, Operands], Any] | None = None,
        role: LiveRole | None = None,
        **unused: Any,
    ) -> Any:
        """`run` makes the call in place of `func`; with a `role`, the result is new state."""
        __tracebackhide__ = True
        node, operands = self.begin(op, func, args, kwargs, site)
        for value, operand in operands.items():
            if value.tracked.examples is not None:
                args, kwargs = self._make_real(args, kwargs, operand)
        if node.writes:
            self.before_write(node, operands)
        if node.random:
            self._drawn = PackedStreams(streams.save(streams.sources(node)), self._drawn)
            node.draws = cast(Streams, self._drawn)
        try:
            result = func(*args, **kwargs) if run is None else run(node, operands)
        except Exception as error:
            self.fail(node, error, operands)
            raise
        return self.record(node, operands, result, site, role)

    def record(
        self, node: Node, operands: Operands, result: Any, site: CodeSite, role: LiveRole | None = None
    ) -> Any:
        try:
            with unseen() if compat.is_profiling() else _AS_IT_IS:
                self._add(node, operands, result, site, role)
            for value in operands:
                if value.tracked.examples is not None and len(value.tracked.examples) > 1:
                    propagate.follow(self.recording, node, operands)
                    break
        except Exception as error:
            # The op has run, and recording must not change that.
            warnings.warn(f"nbkit could not record `{node.op}` at {site.source}: {error!r}", stacklevel=1)
            self.lose(site, f"nbkit failed to record it ({error!r})")
        return result

    def _make_real(self, args: Any, kwargs: Any, operand: Any) -> Any:
        if isinstance(operand, Symbol):
            return with_numbers((args, kwargs))
        deferred.make_real(operand)
        return args, kwargs

    def before_write(self, node: Node, arguments: Iterable[object]) -> None:
        memories = node.writes
        targets = [v for v in arguments if type(v) is Value and v.memory in memories]
        # `p.data += step` ends by setting `p.data` to itself, which overwrites nothing.
        if targets and not (node.op == "set_data" and len(targets) == 2):
            self.recording.watch.before_write(memories, targets)
        for memory in memories if self.tracker.constants else ():
            self.tracker.preserve(memory)

    def _add(
        self, node: Node, operands: Operands, result: Any, site: CodeSite, role: LiveRole | None
    ) -> None:
        if isinstance(result, torch.Tensor):
            node.result = self._adopt(node, result, operands)
        elif result is None:
            if (
                node.writes
                and node.args
                and type(node.args[0]) is Value
                and node.args[0].memory in node.writes
            ):
                node.result = self._adopt(node, operands[node.args[0]], operands)
                node.returns_first = node.result is not None
        elif leaves(result, torch.Tensor):
            node.result = replace(result, torch.Tensor, lambda tensor: self._adopt(node, tensor, operands))
        elif not node.opaque and not node.writes:
            if operands:
                self.reads.guard("value", node.op, node.func, node.args, result, site, **node.kwargs)
            return
        if node.random:
            self.recording.generators.after_draw(node)
        if node.writes and self.reads.waiting:
            self.reads.written(node.writes)
        self.finish(node, result, site, role)
        self.recording.watch.after(node, operands)

    def _adopt(self, node: Node, tensor: torch.Tensor, operands: Operands) -> Value | None:
        value, base, same = new_value(tensor, node.site), None, False
        for operand, real in operands.items():
            if real is tensor:
                base, same = operand, True
                break
            if base is None and operand.dtype is not None and compat.is_alias(real, tensor):
                base = operand
        if base is not None and not same:
            value.contiguous = base.contiguous if is_a(node, Family.DETACH) else _in_order(tensor)
        adopted = self.adopt(node, tensor, value, base, same)
        if adopted is not None and adopted.live is None and node.op != "parameter":
            # Writing to a view of state gives one more such view, and so does an op that changes nothing.
            fresh = same and base is not None and (base.live or (node.writes and not base.tracked.borrowed))
            self.recording.watch.saw(node, adopted, tensor, None if fresh else base)
        return adopted

    def unrecorded(self, op: Op, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def backward(self, node: Node, operands: Operands, args: Any, kwargs: Any) -> tuple[Any, list[Value]]:
        __tracebackhide__ = True
        deferred.make_real((args, kwargs))
        watch = self.recording.watch
        watched = watch.backward(leaves(args[:1], torch.Tensor), self.recording.nodes)
        try:
            result = node.func(*args, **kwargs)
        except Exception as error:
            self.fail(node, error, operands, watched.stopped_at())
            raise
        finally:
            watched.close()
        reached = [value for leaf in watched.leaves if (value := self.tracker.known(leaf))]
        with unseen():
            watch.after_backward(node, result or [leaf.grad for leaf in watched.leaves])
            if result is not None:
                node.result = replace(result, torch.Tensor, lambda tensor: self._adopt(node, tensor, {}))
            watch.trainings.backward(node, args[0], reached, result, self.recording.nodes)
        return result, reached

    def gradient(self, node: Node, tensor: torch.Tensor, of: Value) -> torch.Tensor | None:
        if len(self.recording.watch.at_hand) >= QUEUE:
            self.recording.watch.check()
        if (gradient := tensor.grad) is not None:
            node.result = new_value(gradient, node.site)
            # It is not kept, and so no view of it is: the next backward pass writes to it.
            if gradient.layout is torch.strided and not gradient.is_nested and gradient.nbytes <= SMALL:
                self.recording.watch.borrow(node.result, gradient)
            else:
                node.result.tracked.large = True
            self.tracker.bind(gradient, node.result)
            if of.tracked.examples is not None and len(of.tracked.examples) > 1:
                node.result.shape, node.result.tracked.examples = (
                    of.shape,
                    propagate.without_grad(of.tracked.examples),
                )
        return gradient

    def contents(self, operands: Operands, site: CodeSite) -> Operands:
        return replace(operands, Symbol, number_of)

    def deepcopy(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        source = args[0]
        role: LiveRole | None = (
            "parameter"
            if isinstance(source, torch.nn.Parameter)
            else "leaf"
            if source.requires_grad
            else None
        )
        copied = self.compute(op, primitives.deepcopy, (source,), {}, site, lambda *_: func(*args), role)
        if value := self.tracker.known(copied):
            value.tracked.copied = True
        return copied


def _in_order(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_contiguous()
