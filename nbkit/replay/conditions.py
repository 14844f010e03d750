"""What must be true of the user's modules before a replay starts."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node
from nbkit.graph.origin import ModuleInfo, Scope

_training = attrgetter("training")


class Conditions:
    """Each module that was called has its recorded `training` flag, and is still in its place."""

    def __init__(self, nodes: Iterable[Node], flags: Iterable[Scope]) -> None:
        scopes = dict.fromkeys(node.scope for node in nodes if node.scope)
        called = dict.fromkeys(outer for scope in scopes for outer in scope.outward())
        first: dict[ModuleInfo, Scope] = {}
        for scope in flags:
            if scope in called and scope.module.get() is not None:
                first.setdefault(scope.module, scope)
        self._flagged = list(first.values())
        self._seated = list({scope.module: scope for scope in called if _is_seated(scope)}.values())
        # In columns, since this is checked before every run.
        self._modules = [scope.module.get() for scope in self._flagged]
        self._flags = [scope.training for scope in self._flagged]
        self._tables, self._keys = ([scope.module.seat[i] for scope in self._seated] for i in (1, 2))
        self._children = [scope.module.get() for scope in self._seated]

    def check(self) -> None:
        children: list[Any] = list(map(dict.get, self._tables, self._keys))
        if children != self._children:
            scope = next(s for s, now, then in zip(self._seated, children, self._children) if now is not then)
            raise Refusal(
                f"`{scope.module.path}` has been replaced since {scope.site.quote()}\n"
                "The graph holds the ops of the old one. Record again."
            )
        if list(map(_training, self._modules)) != self._flags:
            scope = next(
                s for s, module in zip(self._flagged, self._modules) if module.training != s.training
            )
            then, now = ("training", "evaluation") if scope.training else ("evaluation", "training")
            remedy = "train()` first, use `graph.for_eval()`" if scope.training else "eval()` first"
            raise Refusal(
                f"`{scope.module.path}` is in {now} mode, but was in {then} mode at {scope.site.quote()}\n"
                f"Call `{scope.module.path}.{remedy}, or record again."
            )


def _is_seated(scope: Scope) -> bool:
    """Whether it was called as part of the model that it was found in."""
    seat, caller = scope.module.seat, scope.parent
    return bool(seat and isinstance(seat[1], dict) and caller and seat[0].path.startswith(caller.module.path))
