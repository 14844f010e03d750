"""The recorder: a torch function mode that sees every call, and sends it to whatever records its kind.

This is the part that both modes share. `immediate.py` runs each op; `deferred/` infers its shape.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nbkit import compat
from nbkit.graph.node import Node
from nbkit.graph.ops import KNOWN, Family, Op, Role, describe
from nbkit.record.autograd import Autograd
from nbkit.record.builder import NodeBuilder, Operands
from nbkit.record.collectives import record_collective
from nbkit.record.reads import Reads
from nbkit.record.recording import Recording
from nbkit.record.sizes.symbols import with_numbers
from nbkit.record.spy import run_foreign
from nbkit.record.unseen import catch_up
from nbkit.source.stack import CodeSite

_ITERATE = torch.Tensor.__iter__.__code__


def active() -> Recorder | None:
    """The recorder that sees this thread's next op. There is none while an op is being handled."""
    index = compat.mode_count()
    while index:
        index -= 1
        if isinstance(mode := compat.mode_at(index), Recorder):
            return mode
    return None


class Recorder(NodeBuilder, TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.reads = Reads(self)
        self.autograd = Autograd(self, self.reads)
        # The tensors that recorded code has assigned to buffers since a model was last called.
        self.rebound: list[torch.Tensor] = []
        self.optimizers = recording.optimizers
        self.optimizers.clear()
        self._handlers: dict[Role, Callable[..., Any]] = {
            Role.COMPUTE: self.compute,
            Role.FOREIGN: partial(run_foreign, self),
            Role.COLLECTIVE: partial(record_collective, self),
            Role.SIZE: self.reads.size,
            Role.LAYOUT: self.reads.layout,
            Role.VALUE: self.reads.value,
            Role.GRADIENT: self.autograd.gradient,
            Role.BACKWARD: self.autograd.backward,
            Role.HOOK: self.autograd.hook,
            Role.COPY: self.deepcopy,
            Role.AUTOGRAD: self.autograd.grad_fn,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, depth: int = 1
    ) -> Any:
        """`depth` is how many frames up the call's own code is."""
        __tracebackhide__ = True
        return self.dispatch(func, args, kwargs, sys._getframe(depth))

    def dispatch(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        __tracebackhide__ = True
        op = KNOWN.get(func) or describe(func)
        kwargs = kwargs or {}
        if (handler := self._handlers.get(op.role)) is None:
            if op.role is Role.RAW:
                self.tracker.expose(args[:1])
            result = self.unrecorded(op, func, args, kwargs)
            if op.role is Role.SHOW:
                self.reads.text(op, func, args, result, self.recording.stack.site(caller))
            return result
        site = self.recording.stack.site(caller)
        if site.hidden:
            if "loader" in site.tags:
                self.tracker.expose(args[:1])
            args, kwargs = with_numbers((args, kwargs))
            return func(*args, **kwargs)
        if (
            args
            and isinstance(args[0], np.ndarray)
            and Family.FROM_DATA in op.family
            and not kwargs.get("requires_grad")
        ):
            return self.from_data(op.name, func(*args, **kwargs), site)
        if caller.f_code is _ITERATE and op.role is Role.LAYOUT:
            self.reads.rows(args[0], site)
        return handler(op, func, args, kwargs, site)

    def deepcopy(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
        raise NotImplementedError

    def enter(self) -> None:
        """Called each time the recorder starts to see ops: at the start of a cell, say."""
        if mark := self.tracker.updates.enter(self.recording.stack.run, self.tracker.written):
            self.recording.append(mark)

    def leave(self, for_good: bool) -> None:
        """Called each time it stops; `for_good` if the mode is changing."""
        self.reads.check_arrays()
        self.recording.watch.check()
        self.tracker.updates.leave(self.tracker.names.values())
        if for_good:
            catch_up(self.tracker.table.values(), self.tracker.written)

    def site(self) -> CodeSite:
        """The site of a call that reached a patch."""
        return self.recording.stack.site(sys._getframe(2))

    def begin(self, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> tuple[Node, Operands]:
        if self.reads.waiting:
            self.reads.before_op(site, (args, kwargs))
        return super().begin(op, func, args, kwargs, site)

    def from_data(self, op: str, tensor: torch.Tensor, site: CodeSite) -> torch.Tensor:
        """A tensor made from an array is an input, whose memory counts against the budget."""
        value = self.tracker.add_input(tensor, site, "input", None)
        self.tracker.mark_constant(value)
        self.tracker.name_result(site.target, tensor, site.target_is_top)
        if op != "tensor" and tensor.is_cpu and self.runs:
            self.reads.watch_array(tensor, site)
        return tensor
