"""What must be true of the user's modules before a replay starts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Built, Node
from nbkit.graph.origin import ModuleInfo, Scope
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves
from nbkit.observe.observer import Observer


class Conditions:
    """Each module that was called is still in its place and has its `training` flag. A step sets the flags."""

    def __init__(self, nodes: Sequence[Node], program: Program) -> None:
        scopes = dict.fromkeys(node.scope for node in nodes if node.scope)
        called = dict.fromkeys(outer for scope in scopes for outer in scope.outward())
        first: dict[ModuleInfo, Scope] = {}
        for scope in program.flags:
            if scope in called and scope.module.get() is not None:
                first.setdefault(scope.module, scope)
        self._flagged = list(first.values())
        self.observers: tuple[Observer, ...] = ()
        if program.step is not None:
            # An op has its flag among its arguments. Only a node that runs Python can ask a module.
            calls = [node.args for node in nodes if node.opaque]
            self.observers = (_Flags(self._flagged, calls),) if calls else ()
            self._flagged = []
        self._seated = list({scope.module: scope for scope in called if _is_seated(scope)}.values())
        # Both are entries in dicts, so one pass tells whether all is well. It is made before every run.
        entries = [(*scope.module.seat[1:], scope.module.get()) for scope in self._seated]
        entries += [(vars(scope.module.get()), "training", scope.training) for scope in self._flagged]
        self._tables, self._keys, self._recorded = ([entry[i] for entry in entries] for i in range(3))

    def check(self) -> None:
        if list(map(dict.get, self._tables, self._keys)) != self._recorded:
            self._refuse_if_changed()

    def _refuse_if_changed(self) -> None:
        for scope, table, key, module in zip(self._seated, self._tables, self._keys, self._recorded):
            if table.get(key) is module:
                continue
            raise Refusal(
                f"`{scope.module.path}` has been replaced since {scope.site.quote()}\n"
                "The graph holds the ops of the old one. Record again."
            )
        for scope in self._flagged:
            # A scripted module keeps its flag elsewhere than in its dict.
            if getattr(scope.module.get(), "training", scope.training) == scope.training:
                continue
            then, now = ("training", "evaluation") if scope.training else ("evaluation", "training")
            remedy = "train()` first, use `graph.for_eval()`" if scope.training else "eval()` first"
            raise Refusal(
                f"`{scope.module.path}` is in {now} mode, but was in {then} mode at {scope.site.quote()}\n"
                f"Call `{scope.module.path}.{remedy}, or record again."
            )


class _Flags(Observer):
    """Gives the modules their recorded flags for one run."""

    selection = "nodes that run Python"

    def __init__(self, scopes: Sequence[Scope], arguments: object) -> None:
        self._needed = [*((scope.module.get(), scope.training) for scope in scopes), *_seen_by(arguments)]
        self._found: list[tuple[torch.nn.Module, bool]] = []

    def wants(self, node: Node) -> bool:
        return node.opaque

    def before(self, node: Node, operands: Sequence[object]) -> None:
        for module, training in self._needed:
            if module.training != training:
                self._found.append((module, module.training))
                module.training = training

    def close(self) -> None:
        while self._found:
            module, training = self._found.pop()
            module.training = training


def _seen_by(arguments: object) -> Iterator[tuple[torch.nn.Module, bool]]:
    """The modules that closures can call. No node shows those calls."""
    for built in leaves(arguments, Built):
        yield from getattr(built.func, "flags", ())
        yield from _seen_by(built.args)


def _is_seated(scope: Scope) -> bool:
    """Whether it was called as part of the model that it was found in."""
    seat, caller = scope.module.seat, scope.parent
    return bool(seat and isinstance(seat[1], dict) and caller and seat[0].path.startswith(caller.module.path))
