"""The commonest case of immediate mode, written out in one function.

Most ops take known tensors and return one new, small tensor. `Immediate.compute` handles those too,
and is the one to read; this makes the same node with a third of the work, and hands over all else.
"""

from __future__ import annotations

from sys import _getframe
from typing import Any
from weakref import ref

import torch
from torch import get_default_dtype, is_grad_enabled

from nbkit.compat import any_autocast, is_view, version_counter
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import FROM_DATA, KNOWN, Op
from nbkit.record.immediate import Immediate
from nbkit.record.recorder import NO_GRAD, PLAIN, Operands, ambient

# The ops that have been seen to return a new tensor without writing or drawing.
_simple: dict[Any, Op] = {}
_CPU = torch.device("cpu")
# Options with which a simple op is no longer simple.
_SPECIAL_OPTIONS = frozenset(["requires_grad", "device", "out"])


class Shortcut(Immediate):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        op = _simple.get(func)
        if op is None or self.reads.waiting or any_autocast() or get_default_dtype() is not torch.float32:
            return self.dispatch(func, args, kwargs, _getframe(1))
        if kwargs and (kwargs.get("inplace") or not _SPECIAL_OPTIONS.isdisjoint(kwargs)):
            return self.dispatch(func, args, kwargs, _getframe(1))
        recording, table = self.recording, self.tracker.table
        stack = recording.stack
        place = stack.place(_getframe(1))
        template, large = [], False
        for item in (*args, *kwargs.values()) if kwargs else args:
            if type(item) not in PLAIN:
                value = table.get(id(item))
                if (
                    value is None
                    or value.ref() is not item
                    or value.examples
                    or value.version is None
                    or value.version != version_counter(item)
                ):
                    return self.dispatch(func, args, kwargs, _getframe(1))
                large = large or value.large
                item = value
            template.append(item)
        if place.tags:
            return self.dispatch(func, args, kwargs, _getframe(1))

        if kwargs:
            node = Node(
                op.name,
                func,
                tuple(template[: len(args)]),
                dict(zip(kwargs, template[len(args) :])),
                None,
                place,
            )
        else:
            node = Node(op.name, func, tuple(template), _NO_OPTIONS, None, place)
        node.scope, node.repeat = stack.scope, place.count
        place.count += 1
        if not is_grad_enabled():
            node.ambient = NO_GRAD
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            self.fail(node, error, _operands(node, args, kwargs))
            raise

        watch = recording.watch
        try:
            # Sparse, nested and inference tensors raise here.
            shape, size, version = result.shape, result.nbytes, version_counter(result)
            known = table.get(id(result))
            usual = not large and size <= watch.small and result.is_cpu and not is_view(result)
            usual = usual and (known is None or known.ref() is not result)
        except (AttributeError, RuntimeError):
            usual = False
        if not usual:
            return self.record(node, _operands(node, args, kwargs), result, place)
        tracked = result.requires_grad
        value = node.result = Value(shape, result.dtype, _CPU, tracked, place)
        value.ref, value.version = ref(result), version
        value.kept = result.detach() if tracked else result
        table[id(result)] = value
        if type(name := place.target) is str:
            value.name = name
            if place.target_is_top:
                self.tracker.names[name] = value
        recording.append(node)
        watch.queue(node, value)
        return result

    def record(self, node: Node, operands: Operands, result: Any, place: Any, role: str | None = None) -> Any:
        node.ambient = ambient() if node.ambient is NO_GRAD else node.ambient
        super().record(node, operands, result, place, role)
        op, value = KNOWN.get(node.func), node.result
        plain = op is not None and op.writes is None and op.draws is None and op.name not in FROM_DATA
        if (
            plain
            and role is None
            and type(value) is Value
            and all(v.memory != value.memory for v in operands)
        ):
            _simple[node.func] = op  # type: ignore[assignment]
        return result


_NO_OPTIONS: dict[str, Any] = {}


def _operands(node: Node, args: Any, kwargs: Any) -> Operands:
    pairs = zip((*node.args, *node.kwargs.values()), (*args, *(kwargs or {}).values()))
    return {value: real for value, real in pairs if type(value) is Value}
