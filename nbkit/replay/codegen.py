"""Turning nodes into one straight-line Python function.

    def replay(call, v0):
        v1 = k0(v0, k1[k2], k1[k3])     # linear(x, weight, bias)
        v0 = k4(v1)                     # relu; a variable is reused once its value is done with
        del v1
        return (v0,)

Functions and all constants but plain numbers reach the code as globals, so no text from a graph
becomes code. Each node has its own lines, which is how a failure is located at no cost until then.
"""

from __future__ import annotations

import contextlib
import itertools
import keyword
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbkit.graph import primitives
from nbkit.graph.node import Ambient, Built, Kind, Node, Returning, Value
from nbkit.graph.structure import leaves
from nbkit.replay import guards
from nbkit.replay.direct import Number, direct

FILENAME = "<nbkit replay>"
_UNCHANGED = contextlib.nullcontext()


@dataclass(frozen=True)
class Code:
    """`function(call, *fed)` returns the fetched values. Observed nodes go through `call`."""

    function: Callable[..., tuple[Any, ...]]
    source: str
    node_at: dict[int, Node]
    variable: dict[Value, str]

    def locate(self, error: BaseException) -> tuple[Node, dict[Value, Any]] | None:
        """The node at which the function raised, and its operands."""
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_code is not self.function.__code__:
            entry = entry.tb_next
        if entry is None or (node := self.node_at.get(entry.tb_lineno)) is None:
            return None
        variables = entry.tb_frame.f_locals
        return node, {v: variables[self.variable[v]] for v in node.inputs if self.variable[v] in variables}


def generate(
    nodes: Sequence[Node],
    fed: Sequence[Value],
    fetched: Sequence[Value],
    observed: Container[Node] = (),
    tuned: bool = True,
) -> Code:
    """An observed node runs as `call(node, operands, func, *args, **kwargs)`.

    Code that is `tuned` for the interpreter is harder for a compiler to read.
    """
    return _Writer(nodes, fed, fetched, observed, tuned).code()


class _Writer:
    def __init__(
        self,
        nodes: Sequence[Node],
        fed: Sequence[Value],
        fetched: Sequence[Value],
        observed: Container[Node],
        tuned: bool,
    ) -> None:
        self.nodes, self.fetched, self.observed, self.tuned = nodes, fetched, observed, tuned
        self.fed = {value: f"f{i}" for i, value in enumerate(fed)}
        self.variable = dict(self.fed)
        self.last_use = {value: node for node in nodes for value in node.inputs}
        self.kept = set(fetched)
        self.written = {memory for node in nodes for memory in node.writes}
        # State is written later, by training, and so may be whatever the user gets.
        self.written.update(value.memory for value in fetched)
        self.written.update(v.memory for node in nodes for v in node.outputs if v.live and v.live.created)
        self.free: list[str] = []
        self.numbers = itertools.count()
        self.constants: dict[int, tuple[str, Any]] = {}
        self.lines = [f"def replay({', '.join(['call', *self.fed.values()])}):"]
        self.node_at: dict[int, Node] = {}

    def code(self) -> Code:
        for outer, region in itertools.groupby(with_ambients(self.nodes), key=lambda pair: pair[1][2:]):
            depth = 1 + self.open(1, precision, outer != Ambient()[2:], *outer)
            for inner, block in itertools.groupby(region, key=lambda pair: pair[1][:2]):
                manager = torch.inference_mode if inner[1] else _no_grad
                indent = depth + self.open(depth, manager, inner != Ambient()[:2])
                for node, _ in block:
                    for line in self.statements(node):
                        self.lines.append("    " * indent + line)
                        self.node_at[len(self.lines)] = node
        self.lines.append(f"    return {self.expression(tuple(self.fetched))}")
        source = "\n".join(self.lines)
        namespace = dict(self.constants.values())
        exec(compile(source, FILENAME, "exec"), namespace)
        return Code(namespace.pop("replay"), source, self.node_at, self.variable)

    def open(self, depth: int, manager: Any, needed: bool, *args: Any) -> bool:
        if needed:
            arguments = ", ".join(self.constant(arg) for arg in args)
            self.lines.append(f"{'    ' * depth}with {self.constant(manager)}({arguments}):")
        return needed

    def statements(self, node: Node) -> Iterator[str]:
        if node.outputs and all(value in self.fed for value in node.outputs):
            # Never a call: `skip_producers` leaves this node only to mark the place.
            call = self.call(node, _identity, (node.result,), {})
            yield call if node in self.observed else "pass"
            return
        tuned = self.tuned and node not in self.observed
        parts = direct(node) if tuned else (node.func, node.args, node.kwargs)
        call = self.read(node) if node.kind is Kind.INPUT else self.call(node, *parts)
        if node.guard is not None:
            call = self.guard(node, call, node.guard.expected, tuned)
        elif node.returns_first and node not in self.observed:
            yield call
            call = self.variable[node.args[0]]
        elif isinstance(node.result, (tuple, list)):
            call = f"{self.constant(guards.counted)}({call}, {len(node.result)})"
        # Freed only now, so that a failing line still has its operands.
        done = [v for v in dict.fromkeys(node.inputs) if self.last_use[v] is node and v not in self.kept]
        spare = [self.variable[value] for value in done if value not in self.fed]
        if type(node.result) is Value:
            yield f"{target} = {call}" if (target := self.assign(node.result, spare)) else call
        elif node.outputs:
            yield f"result = {call}"
            for path, value in _paths(node.result):
                if target := self.assign(value, spare):
                    yield f"{target} = result{''.join(f'[{self.expression(key)}]' for key in path)}"
            yield "del result"
        else:
            yield call
        if spare:
            yield f"del {', '.join(spare)}"
            self.free += spare

    def guard(self, node: Node, call: str, expected: Any, tuned: bool) -> str:
        check = f"{self.constant(guards.check)}({call}, {self.constant(expected)})"
        if tuned and node.func is primitives.sizes and _recorded_sizes(node) == expected:
            # With the recorded shape, any part of it is as recorded.
            tensor = node.args[0]
            return f"if {self.variable[tensor]}.shape != {self.constant(tensor.shape)}: {check}"
        return check

    def assign(self, value: Value, spare: list[str]) -> str | None:
        if value in self.fed or (value not in self.last_use and value not in self.kept):
            return None
        pool = spare or self.free
        self.variable[value] = pool.pop() if pool else f"v{next(self.numbers)}"
        return self.variable[value]

    def read(self, node: Node) -> str:
        live = node.live
        assert live is not None
        if live.slot:
            module, name = live.slot
            table = primitives.table_of(module, name)
            text = f"{self.constant(table)}[{self.constant(name)}]"
        else:
            text = self.constant(live.get())
        if live.constant and node.result.memory in self.written:
            text += ".clone()"
        if node in self.observed:
            return f"call({self.constant(node)}, (), {self.constant(_identity)}, {text})"
        return text

    def call(self, node: Node, func: Any, args: Any, kwargs: dict[str, Any]) -> str:
        parts = [self.expression(arg) for arg in args]
        if all(key.isascii() and key.isidentifier() and not keyword.iskeyword(key) for key in kwargs):
            parts += [f"{key}={self.expression(item)}" for key, item in kwargs.items()]
        else:
            parts.append(f"**{self.expression(kwargs)}")
        if node not in self.observed:
            return f"{self.constant(func)}({', '.join(parts)})"
        operands = () if func is _identity else node.inputs
        if node.returns_first and func is not _identity:
            func = Returning(func)
        return f"call({', '.join([self.constant(node), self.expression(operands), self.constant(func), *parts])})"

    def expression(self, item: Any) -> str:
        kind = type(item)
        if kind is Value:
            return self.variable[item]
        if item is None or kind is bool or (kind in (int, float) and abs(item) < math.inf):
            return repr(item)
        if kind is Number:
            fits = f"{self.variable[item.beside]}.dtype is {self.constant(torch.float32)}"
            return f"({self.constant(item.tensor)} if {fits} else {self.expression(item.number)})"
        if kind is Built:
            return f"{self.constant(item.func)}(*{self.expression(item.args)})"
        if not leaves(item, (Value, Built)):
            return self.constant(item)
        if kind is slice:
            return f"{self.constant(slice)}(*{self.expression((item.start, item.stop, item.step))})"
        if isinstance(item, dict):
            return "{" + ", ".join(f"{self.constant(k)}: {self.expression(v)}" for k, v in item.items()) + "}"
        items = "".join(f"{self.expression(element)}, " for element in item)
        if kind in (tuple, list):
            return f"({items})" if kind is tuple else f"[{items}]"
        return f"{self.constant(getattr(kind, '_make', kind))}([{items}])"

    def constant(self, item: Any) -> str:
        return self.constants.setdefault(id(item), (f"k{len(self.constants)}", item))[0]


def with_ambients(nodes: Sequence[Node]) -> Iterator[tuple[Node, Ambient]]:
    """Each node with the settings that it runs under. One that computes nothing needs no change."""
    ambient = Ambient()
    for node in nodes:
        if node.kind not in (Kind.INPUT, Kind.SIZE, Kind.SETTING, Kind.GUARD) or node.op == "guard":
            ambient = node.ambient
        yield node, ambient


@contextlib.contextmanager
def precision(autocast: tuple[tuple[str, torch.dtype], ...], default_dtype: torch.dtype) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype))
        if default_dtype is not torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(default_dtype)
        yield


def _no_grad() -> Any:
    """Entering `torch.no_grad()` takes as long as an op, so it is skipped where it would change nothing."""
    return torch.no_grad() if torch.is_grad_enabled() else _UNCHANGED


def _recorded_sizes(guard: Node) -> Any:
    value, dims = guard.args
    return primitives.sizes(value, dims)


def _paths(result: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Value]]:
    if type(result) is Value:
        yield path, result
    elif isinstance(result, (tuple, list, dict)):
        for key, item in result.items() if isinstance(result, dict) else enumerate(result):
            yield from _paths(item, (*path, key))


def _identity(item: Any) -> Any:
    return item
