"""A program as a module would see it: arguments, attributes, a list of plain calls, and a result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbkit.export import helpers
from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Ambient, Kind, Node, Value, values_in
from nbkit.graph.ops import Family, describe, is_a
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves, replace
from nbkit.replay.codegen import with_ambients
from nbkit.store import portable
from nbkit.store.portable import NotPortable
from nbkit.store.results import without_classes

_HELPERS = {
    primitives.convert: helpers.convert,
    primitives.deepcopy: helpers.deepcopy,
    primitives.has_gradient: helpers.has_gradient,
    primitives.parameter: torch.nn.Parameter,
    primitives.set_options: helpers.set_options,
    primitives.sizes: helpers.sizes,
}


@dataclass(eq=False)
class Held:
    """An attribute of the module: a tensor, an optimizer, a scheduler or a generator."""

    name: str
    item: Any
    # Assigned to by the graph, so each read has to happen in its place.
    rebound: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """Its arguments hold data, values, attributes and other calls. A string `func` names a method."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Step:
    """`result = source`. The result is a value, a tuple of values, an attribute or None."""

    result: Any
    source: Call | Held | Value | None
    node: Node
    ambient: Ambient


def values_of(item: Any) -> Iterator[Value]:
    """The values that a call, or any nest of calls, uses."""
    for leaf in leaves(item, (Value, Call)):
        if isinstance(leaf, Value):
            yield leaf
        else:
            yield from values_of((leaf.args, leaf.kwargs))


class Outline:
    def __init__(self, program: Program, method: str) -> None:
        if program.incomplete:
            raise Refusal(f"`{method}` cannot export this graph: {program.incomplete}.")
        if program.startup is None:
            raise Refusal(
                f"`{method}` exports a main graph with its state as it is now, and this is a startup."
            )
        self.program, self.method = program, method
        self.result = _result(program, method)
        self.arguments = values_in(program.signature[0]) if program.signature else _arguments(program)
        self.arguments = list(dict.fromkeys(self.arguments))
        self.held: dict[Any, Held] = {}
        self.steps: list[Step] = []
        nodes = [node for node in program.nodes if not node.error]
        self._written = {memory for node in nodes for memory in node.writes}
        self._differentiates = portable.differentiates(program)
        self._rebound = _slots(nodes) & {
            _slot(*n.args[:2]) for n in nodes if n.func is primitives.set_attribute
        }
        self._holder_of: dict[int, Held] = {}
        self._free: dict[str, Call] = {}
        self._checked: set[Any] = set()
        self._returned = {value.memory for value in values_in(self.result)}
        self._follows_arguments = set(self.arguments)
        for node in nodes:
            if not self._follows_arguments.isdisjoint(node.inputs):
                self._follows_arguments.update(node.outputs)
        self._add_all(nodes)

    def _add_all(self, nodes: list[Node]) -> None:
        used = {*values_in(self.result), *self.arguments, *(v for node in nodes for v in node.inputs)}
        nodes = [node for node in nodes if node.func or node.result is None or node.result in used]
        for node in nodes:
            with portable.at(node, self.method):
                portable.check_node(node)
        portable.make_state(self.program)
        for node, ambient in with_ambients(nodes):
            with portable.at(node, self.method):
                for result, source in self._lower(node):
                    self.steps.append(Step(result, source, node, ambient))

    def hold(self, item: Any, name: str) -> Held:
        return self.held.setdefault(id(item), Held(name, item))

    def _lower(self, node: Node) -> Iterator[tuple[Any, Any]]:
        func, args = node.func, node.args
        if node.kind is Kind.INPUT:
            yield from self._input(node)
        elif node.guard is not None:
            yield from ((None, call) for call in self._guard(node))
        elif func is primitives.buffer:
            yield node.result, args[0]
        elif func is primitives.set_attribute:
            # An attribute that the graph never reads is a note for the user's module, not for this one.
            if (slot := _slot(*args[:2])) in self._rebound:
                yield self._rebound_attribute(slot, *args[:2]), args[2]
        elif node.kind is Kind.SETTING and node.op in ("train", "eval", "training"):
            # The ops already have each flag among their arguments.
            return
        elif node.returns_first:
            yield None, self._call(node)
            yield node.result, args[0]
        else:
            yield node.result, self._call(node)

    def _input(self, node: Node) -> Iterator[tuple[Any, Any]]:
        value, live = node.result, node.live
        assert live is not None
        if value in self.arguments:
            yield from ((None, call) for call in self._fit(node))
        elif node.op == "placeholder":
            yield value, next(other for other in self.arguments if other.name == value.name)
        elif any(value.tracked in live.behind for value in self._follows_arguments):
            raise NotPortable(
                "an input there may have been made from an argument by a loader, a copy or a file, and "
                "would not follow it. Name it with `nbkit.feed`, and record again"
            )
        elif (tensor := portable.contents(node, self._differentiates)) is None:
            raise NotPortable("an input there no longer exists. Name it with `nbkit.feed`, and record again")
        elif live.slot and _slot(*live.slot) in self._rebound:
            yield value, self._rebound_attribute(_slot(*live.slot), *live.slot)
        else:
            held = self.hold(tensor, value.name or "constant")
            written = value.memory in self._written
            if written and self._holder_of.setdefault(value.memory, held) is not held:
                raise NotPortable(
                    "two tensors there share memory that the graph writes, and copies would not"
                )
            # Each call starts from the same constant, whatever the graph or the caller does to it.
            copied = live.constant and (written or value.memory in self._returned)
            yield value, Call(torch.Tensor.clone, (held,)) if copied else held

    def _rebound_attribute(self, slot: Any, module: torch.nn.Module, name: str) -> Held:
        return self.held.setdefault(slot, Held(name, getattr(module, name), rebound=True))

    def _fit(self, node: Node) -> Iterator[Call]:
        """What `Graph.run` checks of a placeholder, or of an input with free sizes."""
        value = node.result
        where = f"`{value.name}` (declared at {node.source})"
        free = {dim: size for dim, size in enumerate(value.shape) if isinstance(size, str)}
        if free or node.op == "placeholder":
            yield _check(Call(torch.Tensor.dim, (value,)), len(value.shape), f"The rank of {where}")
        if node.op == "placeholder":
            yield _check(Call(torch.Tensor.dtype.__get__, (value,)), value.dtype, f"The dtype of {where}")  # type: ignore
        for dim, size in enumerate(value.shape):
            actual = Call(torch.Tensor.size, (value, dim))
            if dim in free and self._free.setdefault(size, actual) is not actual:
                yield _check(actual, self._free[size], f"The free size `{size}` of {where}")
            elif dim not in free and node.op == "placeholder":
                yield _check(actual, size, f"Size {dim} of {where}")

    def _guard(self, node: Node) -> Iterator[Call]:
        assert node.guard is not None
        what, expected = node.guard.what, node.guard.expected
        if what == "failure":
            raise NotPortable("the code caught an error there, and might not for another input")
        subject = f"The {node.op if what == 'layout' else what} read at {node.source}"
        if node.func is primitives.tested_item:
            value, recorded, tests = node.args
            number = Call(torch.Tensor.double, (Call(torch.Tensor.cpu, (Call(torch.squeeze, (value,)),)),))
            for name, *rest in tests:
                outcome = self.hold(torch.tensor(primitives.TESTS[name](recorded, *rest)), "expected")
                yield Call(
                    helpers.check_contents, (Call(getattr(torch, name), (number, *rest)), outcome, subject)
                )
            return
        if isinstance(expected, (list, np.ndarray)) and node.op in ("tolist", "numpy", "array"):
            (value,) = node.inputs
            contents = self.hold(torch.tensor(expected, dtype=value.dtype, device=value.device), "expected")
            yield _check(Call(torch.Tensor.dtype.__get__, (value,)), value.dtype, subject)  # type: ignore
            yield Call(helpers.check_contents, (value, contents, subject))
            return
        if what in ("size", "layout") and len(node.inputs) == 1:
            # A value never changes its type, and libraries ask again and again.
            key = (node.func, node.inputs, repr((node.args, node.kwargs, expected)))
            if key in self._checked and node.inputs[0].memory not in self._written:
                return
            self._checked.add(key)
        yield _check(self._call(node), expected, subject)

    def _call(self, node: Node) -> Call:
        func, args, kwargs = portable.plain_call(node.func, node.args, node.kwargs)
        if not all(map(portable.is_keyword_argument, kwargs)):
            raise NotPortable("a keyword argument there is not a name")
        if func is primitives.sizes and args[1] is None:
            return Call(torch.Tensor.shape.__get__, args[:1])  # type: ignore[attr-defined]
        if func is torch.Tensor.__array_wrap__:
            # Numpy did the computing, behind a guard on what it read, and this is its result.
            array = describe(func).bind(args, kwargs)["array"]
            return Call(torch.Tensor.to, (self._argument(array), node.dtype), {"copy": True})
        if func is primitives.clear_gradient:
            return Call(helpers.zero_grad, ([args[0]], args[1]))
        if func is primitives.call_method and isinstance(args[0], torch.nn.Module):
            portable.check_object(args[0])
            return Call(helpers.zero_grad, (list(node.touches), *args[2:]), kwargs)
        if func is primitives.call_method:
            if any(value in self.arguments for value in node.touches):
                raise NotPortable(
                    "it trains an argument of the traced call. Trace a function that uses it as state"
                )
            func, args = args[1], (args[0], *args[2:])
        elif func in _HELPERS:
            func = _HELPERS[func]
        else:
            portable.function_name(node, func)
        if is_a(node, Family.FROM_DATA) and leaves(args, (np.ndarray, np.generic)):
            # Numpy's numbers have a width, which Python's lack.
            args = replace(args, np.ndarray, np.ndarray.tolist)
            kwargs = {**kwargs, "dtype": node.dtype}
        return Call(func, self._argument(args), self._argument(kwargs))

    def _argument(self, item: Any) -> Any:
        objects = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.Generator)
        item = replace(item, (type, range), portable.plain_argument)
        item = replace(item, np.generic, np.generic.item)
        item = replace(item, np.ndarray, lambda array: self.hold(torch.tensor(array), "array"))
        item = replace(item, torch.Tensor, lambda tensor: self.hold(tensor, "constant"))
        return replace(item, objects, self._object)

    def _object(self, item: Any) -> Held:
        if isinstance(item, torch.Generator):
            return self.hold(item, "generator")
        portable.check_object(item)
        if not isinstance(item, torch.optim.Optimizer):
            self._object(item.optimizer)
            return self.hold(item, "scheduler")
        return self.hold(item, "optimizer")


def _check(actual: Call, expected: Any, what: str) -> Call:
    return Call(helpers.check, (actual, expected, what))


def _slot(module: torch.nn.Module, name: str) -> tuple[int, str]:
    return id(module), name


def _slots(nodes: list[Node]) -> set[tuple[int, str]]:
    return {_slot(*node.live.slot) for node in nodes if node.live and node.live.slot}


def _arguments(program: Program) -> list[Value]:
    """The placeholders and the inputs that have a name. A placeholder is its name, however often declared."""
    found: dict[Any, Value] = {}
    for node in program.inputs:
        if node.name and node.live and not node.live.constant:
            found.setdefault(node.name if node.op == "placeholder" else node, node.result)
    return list(found.values())


def _result(program: Program, method: str) -> Any:
    result: Any = program.results()
    if program.signature:
        result = without_classes(program.signature[1])
    elif program.targets:
        result = program.targets if len(program.targets) > 1 else program.targets[0]
    if missing := [value for value in values_in(result) if value not in program.producer]:
        raise Refusal(
            f"`{method}` cannot return the result of {missing[0].site.quote()}\nIt is not in this graph."
        )
    return result
