"""A copy of a program with no tensors in it, for a report to draw and list later."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from nbkit.explain.explanation import Explanation, line_of, numbered
from nbkit.explain.history import History
from nbkit.graph import listing, primitives
from nbkit.graph.live import Live, Tracked
from nbkit.graph.node import Built, Kind, Node, Value
from nbkit.graph.origin import ModuleInfo, Scope
from nbkit.graph.program import Program, with_inputs
from nbkit.graph.structure import replace
from nbkit.observe.trace import Trace

# How many nodes are kept on each side of the blamed one.
_REACH = 1500
_HARMLESS = (int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


@dataclass(frozen=True)
class Sketch:
    program: Program
    # Only the NaNs.
    trace: Trace
    node: Node
    marks: Mapping[Node, str]
    shapes: Mapping[Value, str]
    # Whether the run ended at the node, so that the ones after it were never reached.
    stopped: bool
    left_out: int

    def listing(self) -> str:
        """One line for each node, with the stack's numbers on the nodes that those lines recorded."""
        numbers = {line_of(frame): f"#{number}" for number, frame in numbered(self.node)}
        lines = [f"({self.left_out} more nodes are left out.)"] if self.left_out else []
        reached = True
        for node, text in listing.rows(self.program):
            arrow = "->" if node is self.node else ""
            marker = numbers.get(line_of(node.source), "")
            state = "" if reached or node.kind is Kind.INPUT else "  [not reached]"
            lines.append(f"{arrow:2} {marker:3} {text}: {node.source.text.strip()}{state}")
            reached = reached and not (self.stopped and node is self.node)
        return "\n".join(lines)


def sketch(history: History, explanation: Explanation, stopped: bool) -> Sketch | None:
    if (node := explanation.node) is None:
        return None
    program = history.program
    if node in program.nodes:
        at = program.nodes.index(node)
        near = program.nodes[max(at - _REACH, 0) : at + _REACH]
        if node.kind is Kind.UPDATE:
            # Its neighbours would be only the same update, in the passes before and after.
            near = tuple(other for other in near if other is node or other.kind is not Kind.UPDATE)
    else:
        near = (node,)
    copier = _Copier(history.trace)
    copies = {old: copier.node(old) for old in with_inputs(near)}
    copies[node].quiet = False
    if stopped:
        # In a replay the graph's own node knows nothing of the failure.
        copies[node].error = node.error or explanation.headline
    bare = Program(
        tuple(copies.values()),
        names={name: copier.values[v] for name, v in program.names.items() if v in copier.values},
        state=program.state,
        silent=frozenset(copies[old] for old in program.silent if old in copies),
    )
    marks = {copies[node]: explanation.mark} if explanation.mark else {}
    shapes = {
        copier.values[value]: text for value, text in explanation.shapes.items() if value in copier.values
    }
    return Sketch(
        bare, copier.trace, copies[node], marks, shapes, stopped, max(len(program.nodes) - len(near), 0)
    )


@lru_cache(maxsize=256)
def _stand_in(kind: str, name: str) -> object:
    """An object with nothing but a name, of a class with nothing but a name."""
    item = type(kind, (), {})()
    item.__name__ = name
    return item


class _Copier:
    def __init__(self, seen: Trace) -> None:
        self.seen, self.trace = seen, Trace()
        self.values: dict[Value, Value] = {}
        self._scopes: dict[Scope, Scope] = {}
        self._modules: dict[ModuleInfo, ModuleInfo] = {}

    def scope(self, old: Scope | None) -> Scope | None:
        """A module's seat would keep its model alive."""
        if old is not None and old not in self._scopes:
            info = old.module
            module = self._modules.setdefault(info, ModuleInfo(info.path, info.kind, info.get))
            self._scopes[old] = Scope(module, self.scope(old.parent), old.site, old.training)
        return old and self._scopes[old]

    def node(self, old: Node) -> Node:
        new = old.copy(
            func=old.func and primitives.nothing,
            args=self.item(old.args),
            kwargs=self.item(old.kwargs),
            touches=self.item(old.touches),
            result=replace(old.result, Value, self.value),
            live=old.live and Live(old.live.role, None),
            scope=self.scope(old.scope),
            draws=None,
            versions=None,
        )
        if trouble := self.seen.gradient_trouble(old):
            self.trace.note_gradient_trouble(new, trouble)
        return new

    def item(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self.value(item)
        if isinstance(item, _HARMLESS):
            return item
        if isinstance(item, dict):
            return {key: self.item(inner) for key, inner in item.items()}
        if isinstance(item, slice):
            return slice(*self.item((item.start, item.stop, item.step)))
        if isinstance(item, (tuple, list)) and not isinstance(item, Built):
            return (list if isinstance(item, list) else tuple)(map(self.item, item))
        # An optimizer, a module or a function would keep its tensors alive. A listing needs only its name.
        return _stand_in(type(item).__name__, getattr(item, "__name__", type(item).__name__))

    def value(self, old: Value) -> Value:
        if old not in self.values:
            live = old.live and Live(old.live.role, None)
            new = self.values[old] = self.seen.typed(old).copy(live=live, tracked=Tracked())
            if trouble := self.seen.trouble(old):
                self.trace.note_trouble(new, trouble)
        return self.values[old]
