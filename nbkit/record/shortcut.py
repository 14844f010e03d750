"""The commonest case of immediate mode, written out in one function.

Most ops take known tensors and return one tensor. `Immediate.compute` handles those too,
and is the one to read; this makes the same node with less work, and hands over all else.
"""

from __future__ import annotations

from sys import _getframe
from typing import Any
from weakref import ref

import torch
from torch import float32, get_default_dtype, is_grad_enabled

from nbkit.compat import any_autocast, is_alias, is_view, next_sequence, version_counter
from nbkit.graph.live import LiveRole, Tracked
from nbkit.graph.node import Node, Value, new_memory
from nbkit.graph.ops import FROM_DATA, KNOWN, Op
from nbkit.observe.watch import QUEUE, SMALL, all_finite
from nbkit.record.builder import NO_GRAD, PLAIN, Operands, ambient
from nbkit.record.immediate import Immediate

# The ops that have been seen to return one tensor without writing or drawing.
_simple: dict[Any, Op] = {}
# Those among them that have also been seen to share an operand's memory.
_aliasing: set[Any] = set()
_TUPLES = (tuple, torch.Size)
_new = object.__new__
_CPU = torch.device("cpu")
# Options with which a simple op is no longer simple.
_SPECIAL_OPTIONS = frozenset(["requires_grad", "device", "out"])


class Shortcut(Immediate):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, depth: int = 1
    ) -> Any:
        __tracebackhide__ = True
        op = _simple.get(func)
        if op is None or self.reads.waiting or any_autocast() or get_default_dtype() is not float32:
            return self.dispatch(func, args, kwargs, _getframe(depth))
        items = args
        if kwargs:
            if kwargs.get("inplace") or not _SPECIAL_OPTIONS.isdisjoint(kwargs):
                return self.dispatch(func, args, kwargs, _getframe(depth))
            if not PLAIN.issuperset(map(type, kwargs.values())):
                items = (*args, *kwargs.values())

        # The operands: plain numbers, and known tensors that nothing has changed.
        table = self.tracker.table
        template: tuple[Any, ...] = ()
        large = False
        for item in items:
            if type(item) in PLAIN:
                pass
            elif (value := table.get(id(item))) is None:
                if not (type(item) in _TUPLES and PLAIN.issuperset(map(type, item))):
                    return self.dispatch(func, args, kwargs, _getframe(depth))
            elif (slot := value.tracked).held is item and slot.examples is None:
                item = value
            elif (
                (slot.kept is item or slot.ref() is item)
                and slot.examples is None
                and slot.version is not None
                and slot.version == version_counter(item)
            ):
                large = large or slot.large
                item = value
            elif not (type(item) in _TUPLES and PLAIN.issuperset(map(type, item))):
                return self.dispatch(func, args, kwargs, _getframe(depth))
            template += (item,)
        recording = self.recording
        stack = recording.stack
        place = stack.place(_getframe(depth))
        if place.tags:
            return self.dispatch(func, args, kwargs, _getframe(depth))

        # Calling the two constructors would take a tenth of the time.
        node = _new(Node)
        node.op, node.func, node.site = op.name, func, place
        node.args, node.kwargs, node.result = template, kwargs or _NO_OPTIONS, None
        if items is not args:
            node.args, node.kwargs = template[: len(args)], dict(zip(kwargs, template[len(args) :]))
        node.scope = stack.scope
        node.repeat = place.count
        place.count += 1
        if not (grad := is_grad_enabled()):
            node.ambient = NO_GRAD
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            self.fail(node, error, _operands(template, items))
            raise

        # The result: one tensor on the CPU. A small one is kept, and a large one checked for NaNs now.
        try:
            # Sparse, nested and inference tensors raise here, and so does a tuple.
            shape, version = result.shape, version_counter(result)
            small, usual = result.nbytes <= SMALL, result.is_cpu
            if view := is_view(result):
                base = template[0]
                alike = (
                    base.tracked.kept is not None
                    if small
                    else base.tracked.large and not recording.trace.trouble(base)
                )
                usual = usual and alike and is_alias(items[0], result)
            else:
                usual = usual and func not in _aliasing and (not large if small else all_finite((result,)))
        except (AttributeError, RuntimeError, TypeError):
            usual = False
        for item in items:
            if item is result:
                usual = False
        if not usual:
            return self.record(node, _operands(template, items), result, place)
        tracked = (grad or view) and result.requires_grad
        value = node.result = table[id(result)] = _new(Value)
        value.shape, value.dtype, value.device, value.requires_grad = shape, result.dtype, _CPU, tracked
        slot = value.tracked = _new(Tracked)
        value.site, value.memory, slot.version = place, new_memory(), version
        if view:
            value.memory, value.contiguous = base.memory, result.is_contiguous()
        if tracked or not small:
            slot.weak, slot.sequence = ref(result), tracked and next_sequence()
        if type(name := place.target) is str:
            value.name = name
            if place.target_is_top:
                self.tracker.names[name] = value
        recording.nodes.append(node)
        if tracked and recording.watch.trainings.due:
            recording.watch.trainings.saw(node, value, result)
        if small:
            watch = recording.watch
            slot.kept = result.detach() if tracked else result
            if group := watch.alike[shape]:
                # Sharing one shape object gives the garbage collector less to do.
                value.shape = group[0].shape
            group.append(value)
            watch.waiting.append(node)
            if len(watch.waiting) >= QUEUE:
                watch.check()
        else:
            slot.large = True
        if len(recording.nodes) > recording.limit:
            recording.forget()
        return result

    def record(
        self, node: Node, operands: Operands, result: Any, place: Any, role: LiveRole | None = None
    ) -> Any:
        node.ambient = ambient() if node.ambient is NO_GRAD else node.ambient
        super().record(node, operands, result, place, role)
        op, value = KNOWN.get(node.func), node.result
        plain = op is not None and op.writes is None and op.draws is None and op.name not in FROM_DATA
        if op is not None and plain and role is None and type(value) is Value:
            _simple[node.func] = op
            if any(operand.memory == value.memory for operand in operands):
                _aliasing.add(node.func)
        return result


_NO_OPTIONS: dict[str, Any] = {}


def _operands(template: tuple[Any, ...], items: Any) -> Operands:
    return {value: real for value, real in zip(template, items) if type(value) is Value}
