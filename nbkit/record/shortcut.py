"""The commonest calls of immediate mode, with less work.

`Immediate.compute` handles every op, and is the one to read. Once it has seen what a function does,
this makes the same nodes for its next calls, and hands back whatever is unusual about one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from sys import _getframe
from types import EllipsisType
from typing import Any
from weakref import ref

import torch
from torch import float32, get_default_dtype, is_grad_enabled

from nbkit.compat import any_autocast, is_alias, is_profiling, is_view, next_sequence, version_counter
from nbkit.graph.live import LiveRole, Tracked
from nbkit.graph.node import Node, Value, new_memory
from nbkit.graph.ops import KNOWN, Family, Op, Role, first_argument
from nbkit.graph.packed import SMALL
from nbkit.graph.structure import leaves
from nbkit.observe.finite import CAN_BE_NAN, is_finite, probe
from nbkit.observe.watch import QUEUE
from nbkit.record.builder import NO_GRAD, PLAIN, Operands, ambient
from nbkit.record.immediate import Immediate
from nbkit.record.recording import Recording
from nbkit.source.stack import Place

Template = tuple[Any, ...]

_new = object.__new__
_CPU = torch.device("cpu")
_NO_OPTIONS: dict[str, Any] = {}
# Options with which a simple op is no longer simple.
_SPECIAL_OPTIONS = frozenset(["requires_grad", "device", "out"])
_UNUSUAL = object()


@dataclass(slots=True)
class Way:
    """How the calls of one function are recorded."""

    op: Op
    # The method that takes them, unless they are ops that only compute.
    special: Callable[..., Any] | None = None
    # It has been seen to share an operand's memory without being a view, as `detach` does.
    aliases: bool = False


# For each function that the full path has seen.
WAYS: dict[Any, Way] = {}
_IGNORED = Way(Op("ignored", Role.IGNORE))


class Shortcut(Immediate):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.watch, self.table = recording.watch, self.tracker.table
        # Set by `_template_of`: whether it met an operand that is too large to keep.
        self._large = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, depth: int = 1
    ) -> Any:
        __tracebackhide__ = True
        way = WAYS.get(func)
        if way is _IGNORED:
            return func(*args, **kwargs) if kwargs else func(*args)
        if way is None or self.reads.waiting or any_autocast() or get_default_dtype() is not float32:
            return self._first_time(func, args, kwargs, _getframe(depth))
        items = args
        if kwargs:
            if kwargs.get("inplace") or not _SPECIAL_OPTIONS.isdisjoint(kwargs):
                return self.dispatch(func, args, kwargs, _getframe(depth))
            items = (*args, *kwargs.values())

        # The operands: plain numbers, and known tensors that nothing has changed. This is `_template_of`, unrolled.
        table = self.table
        template: Template = ()
        large = False
        for item in items:
            if type(item) in PLAIN:
                pass
            elif (value := table.get(id(item))) is not None and (
                (slot := value.tracked).held is item
                or (slot.kept is item and slot.version is not None and slot.version == version_counter(item))
            ):
                if slot.examples is not None:
                    return self.dispatch(func, args, kwargs, _getframe(depth))
                item = value
            else:
                self._large = large
                item, large = self._template_of(item), self._large
                if item is _UNUSUAL:
                    return self.dispatch(func, args, kwargs, _getframe(depth))
            template += (item,)
        recording = self.recording
        stack = recording.stack
        place = stack.place(_getframe(depth))
        op = way.op
        if place.tags or (op.draws is not None and op.draws(args, kwargs or {})):
            return self.dispatch(func, args, kwargs, _getframe(depth))

        # Calling the constructors of the node and its value would take a tenth of the time.
        node = _new(Node)
        node.op, node.func, node.site = op.name, func, place
        node.args, node.kwargs, node.result = template, _NO_OPTIONS, None
        if kwargs:
            node.args, node.kwargs = template[: len(args)], dict(zip(kwargs, template[len(args) :]))
        node.scope = stack.scope
        node.repeat = repeat = place.count
        place.count = repeat + 1
        if not (grad := is_grad_enabled()):
            node.ambient = NO_GRAD
        if way.special is not None:
            return way.special(self, node, place, args, kwargs or _NO_OPTIONS)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            self.fail(node, error, self._operands(items))
            raise

        # The result: one new tensor on the CPU.
        watch = self.watch
        try:
            # Sparse, nested and inference tensors raise here, and so does a tuple.
            shape, version, size = result.shape, version_counter(result), result.nbytes
            usual = result.is_cpu
            if view := is_view(result) or way.aliases:
                base = template[0]
                usual = usual and is_alias(items[0], result) and not watch.spoiled(base)
                large = base.tracked.large
        except (AttributeError, RuntimeError, TypeError):
            usual = False
        for item in items:
            if item is result:
                usual = False
        if usual:
            dtype, tracked = result.dtype, (grad or view) and result.requires_grad
            if (tracked or size > SMALL) and is_profiling():
                usual = False
            elif view:
                pass
            elif size > SMALL:
                usual = dtype not in CAN_BE_NAN or is_finite(probe(result))
            elif large:
                # Its check cannot wait, since a report would need that operand.
                usual = False
        if not usual:
            return self.record(node, self._operands(items), result, place)
        value = node.result = table[id(result)] = _new(Value)
        value.shape, value.dtype, value.device, value.requires_grad = shape, dtype, _CPU, tracked
        slot = value.tracked = _new(Tracked)
        value.site, value.memory, slot.version = place, base.memory if view else new_memory(), version
        if view:
            value.contiguous = base.contiguous if way.aliases and _detaches(op) else result.is_contiguous()
        if type(name := place.target) is str:
            value.name = name
            if place.target_is_top:
                self.tracker.names[name] = value
        recording.nodes.append(node)
        if tracked:
            slot.weak, slot.sequence = ref(result), next_sequence()
            if watch.trainings.due:
                watch.trainings.saw(node, value, result)

        # What `Watch.saw` does.
        if size > SMALL or large:
            slot.weak, slot.large = ref(result), True
            watch.churn(0 if view else size)
        else:
            if view and base.tracked.kept is None and base.tracked.packed is None:
                slot.weak, slot.borrowed = ref(result), True
                watch.at_hand.append(result)
            else:
                slot.kept = kept = result.detach() if tracked else result
                (watch.budget.later if repeat else watch.budget.first).append(value)
                if not view and dtype in CAN_BE_NAN:
                    watch.unchecked.append(kept)
            watch.waiting.append(node)
            if len(watch.waiting) >= QUEUE:
                watch.check()
        if len(recording.nodes) > recording.limit:
            recording.forget()
        return result

    def _template_of(self, item: Any) -> Any:
        """What stands for an argument in a node, or `_UNUSUAL`."""
        kind = type(item)
        if kind in PLAIN or kind is EllipsisType:
            return item
        if kind is tuple or kind is list or kind is torch.Size:
            if PLAIN.issuperset(map(type, item)):
                return item if kind is not list else item.copy() if len(item) < QUEUE else _UNUSUAL
            inner = [*map(self._template_of, item)]
            return _UNUSUAL if any(part is _UNUSUAL for part in inner) else kind(inner)
        if kind is slice:
            return item if PLAIN.issuperset(map(type, (item.start, item.stop, item.step))) else _UNUSUAL
        if (value := self.table.get(id(item))) is None:
            return _UNUSUAL
        slot = value.tracked
        if slot.ref() is not item or slot.examples is not None:
            return _UNUSUAL
        if slot.held is None and (slot.version is None or slot.version != version_counter(item)):
            return _UNUSUAL
        self._large = self._large or slot.large
        return value

    def _operands(self, items: Any) -> Operands:
        return {self.table[id(tensor)]: tensor for tensor in leaves(items, torch.Tensor)}

    def _write(self, node: Node, place: Place, args: Any, kwargs: Any) -> Any:
        """An op that writes its first argument."""
        __tracebackhide__ = True
        operands = self._operands((args, kwargs))
        self.note_writes(node, leaves(first_argument(node.args, node.kwargs), Value))
        self.before_write(node, operands)
        try:
            result = node.func(*args, **kwargs)
        except Exception as error:
            self.fail(node, error, operands)
            raise
        return self.record(node, operands, result, place)

    # Learning from the full path.

    def _first_time(self, func: Any, args: Any, kwargs: Any, caller: Any) -> Any:
        __tracebackhide__ = True
        if (op := KNOWN.get(func)) is not None and op.role is Role.IGNORE:
            WAYS[func] = _IGNORED
        return self.dispatch(func, args, kwargs, caller)

    def record(
        self, node: Node, operands: Operands, result: Any, place: Place, role: LiveRole | None = None
    ) -> Any:
        node.ambient = ambient() if node.ambient is NO_GRAD else node.ambient
        super().record(node, operands, result, place, role)
        if (way := WAYS.get(node.func)) is None and role is None and (way := _way_for(node)) is not None:
            WAYS[node.func] = way
        if way is not None and type(value := node.result) is Value and not node.writes:
            for operand, real in operands.items():
                if operand.memory == value.memory and real is not result and not is_view(result):
                    way.aliases = True
        return result


def _way_for(node: Node) -> Way | None:
    op = KNOWN.get(node.func)
    if op is None or not op.known or op.role is not Role.COMPUTE or node.opaque or op.name != node.op:
        return None
    if op.writes is None and Family.FROM_DATA not in op.family and node.outputs and node.op != "_make_dual":
        return Way(op)
    return Way(op, Shortcut._write) if op.writes is first_argument else None


def _detaches(op: Op) -> bool:
    return Family.DETACH in op.family
