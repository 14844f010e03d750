"""Observing what a call does to tensors, where no table can say.

That is any call which is recorded whole: another library's op, a custom Function, a closure.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbkit import compat
from nbkit.graph.node import Node
from nbkit.graph.ops import Op, Role, describe
from nbkit.graph.structure import leaves, replace
from nbkit.record.builder import NodeBuilder, Operands
from nbkit.record.sizes.symbols import Symbol, number_of
from nbkit.replay import streams
from nbkit.source.stack import CodeSite

# Compiled code can write to an operand without a trace. Up to this size, its contents are compared.
_COMPARED = 1 << 16


class Spy(TorchFunctionMode):
    """Notes the tensors that a call uses, writes and makes. `fake` swaps in tensors without data."""

    def __init__(self, fake: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        self.fake = fake
        self.used: dict[int, weakref.ref[torch.Tensor]] = {}
        self.made: dict[int, weakref.ref[torch.Tensor]] = {}
        self.random = self.sends = False
        # The generators that it was seen to draw from, each with the state that it began in.
        self.generators: dict[torch.Generator, torch.Tensor] = {}
        # The ids of written tensors, and of their storages: a write can go through a view or `.data`.
        self.written: set[int] = set()
        # The tensors whose memory was handed to code out of torch's sight, with what they held then.
        self._handed_out: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        op, kwargs = describe(func), kwargs or {}
        for tensor in (operands := leaves((args, kwargs), torch.Tensor)):
            if id(tensor) not in self.made or self.made[id(tensor)]() is not tensor:
                self.used[id(tensor)] = weakref.ref(tensor)
        self._note_effects(op, args, kwargs, operands)
        if leaves((args, kwargs), Symbol):
            args, kwargs = replace((args, kwargs), Symbol, number_of)
        if self.fake is not None:
            args, kwargs = replace((args, kwargs), torch.Tensor, self.fake)
        result = func(*args, **kwargs) if op.known else compat.call_under(self, func, types, args, kwargs)
        if op.role is not Role.GRADIENT:
            for tensor in leaves(result, torch.Tensor):
                if id(tensor) not in self.used or self.used[id(tensor)]() is not tensor:
                    self.made[id(tensor)] = weakref.ref(tensor)
        return result

    def _note_effects(self, op: Op, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> None:
        for tensor in leaves(op.written(args, kwargs), torch.Tensor):
            self.note_write(tensor)
        if op.draws and op.draws(args, kwargs):
            self.random = True
            for generator in leaves((args, kwargs), torch.Generator):
                self.generators.setdefault(generator, generator.get_state())
        self.sends = self.sends or op.role is Role.COLLECTIVE
        if op.role is Role.RAW or op.name in ("numpy", "array"):
            self._hand_out(operands)
        elif not op.known:
            self._hand_out(tensor for tensor in operands if tensor.is_cpu and tensor.numel() <= _COMPARED)

    def _hand_out(self, tensors: Iterable[torch.Tensor]) -> None:
        # What the call has made itself is nobody else's state.
        older = set(map(compat.storage_id, _survivors(self.used)))
        for tensor in tensors:
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and compat.is_dense(tensor)
            if is_plain and compat.storage_id(tensor) in older and id(tensor) not in self._handed_out:
                self._handed_out[id(tensor)] = (tensor, _bytes(tensor).clone())

    def note_write(self, tensor: torch.Tensor) -> None:
        self.written.update((id(tensor), compat.storage_id(tensor)))

    def written_among(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        """The ids of those among `tensors` that the call wrote to."""
        while self._handed_out:
            tensor, before = self._handed_out.popitem()[1]
            if not torch.equal(_bytes(tensor), before):
                self.note_write(tensor)
        return {id(t) for t in tensors if not self.written.isdisjoint((id(t), compat.storage_id(t)))}


def run_foreign(recorder: NodeBuilder, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite) -> Any:
    """Record another library's op."""
    __tracebackhide__ = True

    def run(node: Node, operands: Operands) -> Any:
        __tracebackhide__ = True
        real_args, options = replace((args, kwargs), Symbol, number_of)
        return observe(recorder, node, operands, lambda: func(*real_args, **options), site)

    return recorder.compute(op, func, args, kwargs, site, run=run)


def observe(
    recorder: NodeBuilder, node: Node, operands: Operands, call: Callable[[], Any], site: CodeSite
) -> Any:
    """Make the node's call, and note on the node what it did."""
    __tracebackhide__ = True
    tracker = recorder.tracker
    recorder.recording.watch.check()
    tensors = {value: real for value, real in operands.items() if value.dtype is not None}
    versions = [(tensor, compat.version(tensor)) for tensor in tensors.values()]
    constants = {v.memory: t.detach().clone() for v, t in tensors.items() if v.memory in tracker.constants}
    before = streams.save(streams.sources(node))
    with Spy() as spy:
        result = call()
    # The streams show a draw in compiled code, and the spy one from a generator of the call's own.
    if spy.random or streams.moved(before):
        node.random, node.draws = True, [*spy.generators.items(), *before]
    for tensor, version in versions:
        if compat.version(tensor) != version:
            spy.note_write(tensor)
    note_reach(recorder, node, operands, spy, site)
    for memory in constants.keys() & node.writes:
        tracker.preserve(memory, constants[memory])
    returned = set(map(id, leaves(result, torch.Tensor)))
    for tensor in _survivors(spy.made):
        if id(tensor) not in returned:
            tracker.escaped[id(tensor)] = (weakref.ref(tensor), site)
    return result


def note_reach(recorder: NodeBuilder, node: Node, operands: Operands, spy: Spy, site: CodeSite) -> None:
    """Give the node the tensors that its call reached on its own, and all that it wrote."""
    given = set(map(id, operands.values()))
    reached = {recorder.value_of(t, site): t for t in _survivors(spy.used) if id(t) not in given}
    node.touches = tuple(value for value in reached if value.memory > 0)
    node.__dict__.pop("inputs", None)
    tensors = {value: real for value, real in (operands | reached).items() if value.dtype is not None}
    written = spy.written_among(tensors.values())
    seen = (value.memory for value, tensor in tensors.items() if id(tensor) in written)
    node.writes = tuple(dict.fromkeys((*node.writes, *seen)))
    node.opaque, node.sends = node.opaque or bool(node.touches), spy.sends
    for value in node.touches:
        if value.live is None or value.live.role == "placeholder":
            recorder.lose(
                site,
                f"the function called there reaches {f'`{value.name}`' if value.name else 'a tensor'}, made at "
                f"{value.site.source}, on its own. Pass it to that function as an argument",
            )


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, compat.FakeTensor) and not hasattr(tensor, "has_no_value")


def _survivors(table: dict[int, weakref.ref[torch.Tensor]]) -> list[torch.Tensor]:
    alive = [tensor for ref in table.values() if (tensor := ref()) is not None]
    return [tensor for tensor in alive if not compat.is_transformed(tensor) and not is_fake(tensor)]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """As bytes, a NaN equals itself."""
    return tensor.detach().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)
