"""A number on its way out of a function: in its result, in an exception, or in an object that others hold."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

import numpy as np

from nbkit.graph.trails import Trail
from nbkit.source.flow import callees, disk
from nbkit.source.flow.activations import Activation
from nbkit.source.flow.calls import bound_to
from nbkit.source.flow.entering import Entering, only_shows
from nbkit.source.flow.points import (
    WHOLE,
    Call,
    Key,
    Part,
)
from nbkit.source.flow.spread import DIRECT, MANY, through

_TAKING_ALL = (sum, list, tuple, max, min, sorted)


class Leaving(Entering):
    def _callers(self, activation: Activation) -> Iterator[tuple[Activation, ast.AST, Call | None]]:
        for caller, where in activation.callers:
            if caller.piece is None or (syntax := caller.syntax(where)) is None:
                self.end(self.reach.tensors)
            else:
                yield caller, syntax, caller.piece.calls.get(syntax)

    def _returned(self, activation: Activation, part: Part) -> None:
        if activation.is_traced:
            self.end(self.reach.result)
            return
        assert activation.definition is not None
        if activation.definition.is_decorated(
            functools.cache, functools.lru_cache, functools.cached_property
        ):
            # Later calls return it without running.
            self.go(
                self._foreign, activation.definition.name, activation.position, WHOLE, way=through(activation)
            )
            self.go(self.attribute, activation.definition.name, None, WHOLE, MANY, way=through(activation))
        if activation.code_frame and activation.definition.body in self.tree.generators:
            self.go(self._yielded, activation.definition.body, part, way=MANY)
            return
        for caller, syntax, call in self._callers(activation):
            assert caller.piece is not None and activation.piece is not None
            if call is not None and (holder := caller.meaning(call.receiver)) and holder.is_a(list):
                # It is the key of a `sort`.
                self.go(self._changes, caller, call, None, WHOLE, way=MANY)
            if call is not None and (activation, syntax) in self.tree.handed:
                self.go(self._given, caller, call, way=MANY)
                continue
            resumed = activation.piece.yields and activation.code_frame is not None
            if call is None:
                direct = isinstance(syntax, ast.For) and not isinstance(syntax.iter, ast.Call)
                exact = direct or isinstance(syntax, (ast.Attribute, ast.Subscript))
            else:
                exact = self._is_direct(caller, call, activation) and not resumed
            for point in caller.piece.read_at[syntax]:
                self.to(caller, point, part if exact else WHOLE, DIRECT if exact else MANY)
            if not exact:
                # `sum(map(step, batches))` hands no step's result to the next.
                taker = caller.meaning(call.syntax.func) if call else None
                takes_all = taker is not None and any(taker.get() is known for known in _TAKING_ALL)
                self.go(self._used, caller, syntax, activation if takes_all else None, way=MANY)

    def _yielded(self, function: ast.AST, part: Part) -> None:
        """Wherever its items are taken, they are in the generator that a call made."""
        for activation in self.tree.generators[function]:
            self._returned(activation, part)

    def _raised(self, activation: Activation) -> None:
        """A check that fails stops its callers too. A layer's check is taken to spoil just that layer's result."""
        if activation.is_module_call or activation.is_traced:
            self._returned(activation, WHOLE)
        elif not activation.library or activation.in_module or _is_torchs(activation):
            for caller, syntax, call in self._callers(activation):
                if call is not None:
                    self.to(caller, call.raised)
                    self.go(self._used, caller, syntax)

    def _changed(self, activation: Activation, name: str, part: Part) -> None:
        """The object may be the caller's, or one that a callee still has, or an array that a tensor shares."""
        assert activation.piece is not None
        self._changed_argument(activation, name, part)
        if name in _with_defaults(activation) and not activation.library and part[:1] != (Key.ATTRIBUTE,):
            self.go(self._in_default, activation.piece.body, name, part, way=MANY)
        for source in () if activation.library else activation.piece.bindings.get(name, ()):
            self._to_files(activation, disk.opened_by(activation, source))
            if call := activation.piece.calls.get(source):  # type: ignore[arg-type]
                self._changed_original(activation, call, part)
            for child in activation.called_at.get(source, ()):
                if not child.library and child.piece is not None and part[:1] != (Key.ATTRIBUTE,):
                    self.to(child, child.piece.handed_back, part, MANY)
        if (item := activation.meaning(ast.Name(name))) is None or item.is_a(np.ndarray):
            self.go(self._in_arrays, way=through(activation))

    def _changed_original(self, caller: Activation, call: Call, part: Part) -> None:
        """A view of an array is that array, and a copy of a container has the same elements."""
        for operand, change in call.changes.items():
            if (item := caller.meaning(operand)) is None:
                continue
            is_view = operand is call.receiver and item.is_a(np.ndarray) and callees.may_view(call.syntax)
            if is_view or (len(part) > 1 and Key.ATTRIBUTE not in part and item.is_a(list, dict)):
                assert caller.piece is not None
                self.to(caller, change, WHOLE if is_view else part)
                if isinstance(operand, ast.Name):
                    self.to(caller, caller.piece.anytime[operand.id], WHOLE if is_view else part, MANY)

    def _in_default(self, function: ast.AST, name: str, part: Part) -> None:
        for activation in self.tree.mentioning.get(name, ()):
            if not activation.library and activation.piece and activation.piece.body is function:
                self.to(activation, activation.piece.initial[name], part)

    def _in_arrays(self) -> None:
        for site in self.tree.array_writes:
            self.end(self.reach.sites.setdefault(site, Trail()))

    def _changed_argument(self, activation: Activation, name: str, part: Part) -> None:
        if activation.piece is None or name not in activation.piece.parameters or only_shows(activation):
            return
        for caller, _, call in self._callers(activation):
            if caller.library and part[:1] == (Key.ATTRIBUTE,):
                continue
            for operand, change in call.changes.items() if call else ():
                assert call is not None and activation.definition is not None
                direct = self._is_direct(caller, call, activation)
                if (
                    name in bound_to(caller, call, operand, activation)
                    if direct
                    else operand is not call.receiver
                ):
                    builds = activation.definition.name == "__init__" and operand is call.syntax.func
                    self.to(caller, call.result if builds else change, part, through(activation))


def _with_defaults(activation: Activation) -> list[str]:
    """The parameters whose default is a list or a dict, which all calls share."""
    args = getattr(activation.piece and activation.piece.body, "args", None)
    if args is None:
        return []
    pairs = [
        *zip((args.posonlyargs + args.args)[::-1], args.defaults[::-1]),
        *zip(args.kwonlyargs, args.kw_defaults),
    ]
    return [arg.arg for arg, default in pairs if isinstance(default, (ast.List, ast.Dict, ast.Call))]


def _is_torchs(activation: Activation) -> bool:
    return activation.code_frame is not None and activation.code_frame.package.startswith("torch.")
