"""What must be true of the user's modules before a replay starts."""

from __future__ import annotations

from collections.abc import Iterable

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node
from nbkit.graph.origin import ModuleInfo, Scope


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


def _is_seated(scope: Scope) -> bool:
    """Whether it was called as part of the model that it was found in."""
    seat, caller = scope.module.seat, scope.parent
    return bool(seat and isinstance(seat[1], dict) and caller and seat[0].path.startswith(caller.module.path))
