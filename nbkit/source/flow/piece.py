"""One function or cell as a graph: which value goes where, and which test chooses what runs.

It depends on the text alone, so it is built once, however often the code runs.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nbkit.source.files import FUNCTIONS
from nbkit.source.flow.expressions import COMPREHENSIONS, Expressions, Variables, key_of
from nbkit.source.flow.objects import CONTAINERS
from nbkit.source.flow.points import Aimed, Chose, Exit, Key, Left, Move, Point, Provided, Stored

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Body = Function | ast.Module


@dataclass
class _Loop:
    syntax: ast.stmt
    # That a pass runs, and the variables at its start.
    control: Point
    start: Variables
    breaks: list[Variables] = field(default_factory=list)


class Piece(Expressions):
    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body
        self.parameters = parameters_of(body)
        # What the caller puts into the object that it was returned.
        self.handed_back = Point()
        self._augmented: set[ast.expr] = set()
        self._loops: list[_Loop] = []
        # What chose each `break`, `continue` and `return` so far, with the loop that it stays within.
        self._jumps: list[tuple[Point, _Loop | None]] = []
        # Whether the statement being read comes after one of those.
        self._unreachable = False
        if isinstance(body, ast.Lambda):
            self._value(body.body).to(self.returned)
        else:
            self._block(body.body)
        if isinstance(body, ast.Module) and body.body and isinstance(last := body.body[-1], ast.Expr):
            # IPython keeps the value of a cell's last line.
            shown = self._mix(*self.read_at[last.value])
            self._define("_", shown, last.value)
            self._change(ast.Name("Out"), shown.to(Point(), Move.STORE, Key.ANY))
        self._checks.events.append(Exit.RAISED)
        for name, point in self._variables.items() if isinstance(body, ast.Module) else ():
            self.anytime[name].to(point.to(Point())).events.append(Left(name))
        self.assigned = frozenset(self._variables)
        self.names = frozenset({*self.initial, *self.anytime, *self.assigned})

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            outer, count = self._control, len(self._jumps)
            self._statement(statement)
            # What follows a jump that was not taken is chosen by it too.
            jumps = [point for point, _ in self._jumps[count:]]
            self._control = self._mix(outer, *jumps) if jumps else outer

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign() | ast.AnnAssign() if node.value is not None:
                value = self._value(node.value)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, value, node.value)
                if isinstance(node, ast.Assign) and isinstance(first := node.targets[0], ast.Name):
                    for target in node.targets[1:]:
                        self._alias(first.id, target)
            case ast.AugAssign():
                self._augment(node)
            case ast.Delete():
                for target in node.targets:
                    self._assign(target, Point(), None)
            case ast.If():
                self._branches(node, self._value(node.test), [node.body, node.orelse])
            case ast.Match():
                self._match(node)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.Try() | ast.TryStar():
                self._try(node)
            case ast.With() | ast.AsyncWith():
                self._with(node)
            case ast.Return() | ast.Break() | ast.Continue():
                self._jump(node)
            case ast.Assert():
                self.read_at[node] = [test := self._value(node.test)]
                self._check(self._chosen_by(test))
            case ast.Raise():
                if node.exc is not None:
                    self._may_raise(payload := self._mix(self._value(node.exc)))
                    payload.events.append(Exit.THROWN)
                self._check(self._control)
                self._unreachable = True
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults, *node.decorator_list))
                self._define(node.name, self._mix(*map(self._value, defaults)), node)
            case ast.ClassDef():
                values = [item.value for item in node.body if isinstance(item, (ast.Assign, ast.AnnAssign))]
                self._define(node.name, self._mix(*map(self._value, filter(None, values))), node)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    # Code may have set that attribute of the module, which counts as setting the name.
                    self._define(name := _imported(alias), self._current(name), node)
            case ast.Expr():
                self._value(node.value)

    def _assign(self, target: ast.expr, value: Point, source: ast.expr | None) -> None:
        self.read_at[target] = [value]
        match target:
            case ast.Name():
                self._define(target.id, value, source)
                if source is not None:
                    self._alias(target.id, source)
            case ast.Starred():
                self._assign(target.value, self._mix(value), None)
            case ast.Tuple() | ast.List():
                self._unpack(target, value, source)
            case ast.Attribute():
                self._use(target, self._value(target.value).to(Point(), Move.MEMBER), value)
                self._choose_write(target)
                stored = self._control.to(value.to(Point()), Move.MIX)
                stored.events.append(Stored(target, in_place=False))
                self._change(target.value, stored.to(Point(), Move.STORE, Key.ATTRIBUTE))
                if isinstance(source, ast.Name):
                    self.kept_in[target.attr].append(source.id)
                    self._changed(source.id).events.append(Stored(target, in_place=False))
            case ast.Subscript():
                index = self._value(target.slice)
                self._use(target, holder := self._value(target.value), index, value)
                holder.events.append(Aimed(target.value, target))
                self._choose_write(target)
                where = self._mix(index, self._control).to(Point(target))
                self._change(target.value, value.to(where, Move.STORE, key_of(target.slice)))
                if isinstance(source, ast.Name):
                    inner = self._changed(source.id).to(Point(), Move.STORE, key_of(target.slice))
                    self._change(target.value, inner, in_place=False)

    def _choose_write(self, target: ast.expr) -> None:
        # `+=` has an event of its own.
        if target not in self._augmented:
            self._control.events.append(Chose(target))

    def _unpack(self, target: ast.Tuple | ast.List, value: Point, source: ast.expr | None) -> None:
        self._use(target, value)
        fixed = not any(isinstance(element, ast.Starred) for element in target.elts)
        paired = fixed and isinstance(source, ast.Tuple) and len(source.elts) == len(target.elts)
        for position, element in enumerate(target.elts):
            part = value.to(Point(), Move.LOAD, position if fixed else Key.ANY)
            self._assign(element, part, source.elts[position] if paired else source and _element(source))  # type: ignore[union-attr]
        if source is not None and not paired and not isinstance(source, ast.Call):
            self._bound_from(target, source)

    def _augment(self, node: ast.AugAssign) -> None:
        old, value = self._value(node.target), self._value(node.value)
        self._use(node, old, value)
        if isinstance(node.target, ast.Name):
            old.events.append(Aimed(node.target, node))
        elif isinstance(node.target, ast.Subscript):
            # What a total holds is no choice of tensor, but its index is.
            self.read_at[node.target.slice][0].events.append(Aimed(node.target, node))
        self._control.events.append(Chose(node.target, node))
        self._augmented.add(node.target)
        self._change(node.target, change := Point())
        self._mix(value, self._control).events.append(Provided(node.target, CONTAINERS, change))
        self.read_at[node] = [result := self._mix(old, value).to(Point(node))]
        if isinstance(node.target, ast.Name):
            self._define(node.target.id, result, node)
        else:
            self._assign(node.target, result, None)

    def _branches(self, node: ast.stmt, test: Point, blocks: Sequence[Sequence[ast.stmt]]) -> None:
        self.read_at[node] = [test]
        outer, before, after = self._control, self._variables, []
        for block in blocks:
            self._control, self._variables, self._unreachable = outer, dict(before), False
            self._control = self._chosen_by(test, self._loop_ended_by(block[-1]) if block else None)
            self._block(block)
            if not self._unreachable:
                after.append(self._variables)
        self._variables, self._unreachable = self._merged(after or [before]), not after

    def _match(self, node: ast.Match) -> None:
        subject = self._value(node.subject)
        for case in node.cases:
            for pattern in ast.walk(case.pattern):
                if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                    self._define(name, self._mix(subject, self._current(name)), None)
        test = self._mix(subject, *(self._value(case.guard) for case in node.cases if case.guard))
        self._branches(node, test, [*(case.body for case in node.cases), []])

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
        start = {name: self._current(name).to(Point()) for name in sorted(names)}
        self._variables = {**self._variables, **start}
        self._control = self._mix(self._control)
        self._loops.append(loop := _Loop(node, self._control, start))
        # A `for` takes its next item in each pass, from an object that earlier passes may have changed.
        test = self._value(node.test if isinstance(node, ast.While) else node.iter)
        test.to(loop.control, Move.COUNT, ends=node)
        self.read_at[node], before = [test], dict(self._variables)
        if not isinstance(node, ast.While):
            self._use(node, test.to(Point(), Move.COUNT))
            self._assign(node.target, test.to(Point(), Move.LOAD, Key.ANY), _element(node.iter))
            self._bound_from(node.target, node.iter)
            if isinstance(node.iter, ast.Name):
                # An iterator remembers how far the loop got.
                self._change(node.iter, used_up := Point(), in_place=False)
                loop.control.events.append(Provided(node.iter, (Iterator,), used_up))
        self._block(node.body)
        if not self._unreachable:
            self._carry(loop)
        self._loops.pop()
        self._jumps = [(point, within) for point, within in self._jumps if within is not loop]
        self._variables, self._unreachable, self._control = before, False, loop.control
        self._block(node.orelse)
        self._variables, self._unreachable = self._merged([self._variables, *loop.breaks]), False

    def _carry(self, loop: _Loop) -> None:
        for name, point in loop.start.items():
            if self._current(name) is not point:
                self._current(name).to(point, carried=True)

    def _jump(self, node: ast.Return | ast.Break | ast.Continue) -> None:
        chose = self._control.to(Point(), ends=self._loop_ended_by(node))
        if isinstance(node, ast.Return):
            self._control.to(self.returned, Move.MIX)
            if node.value is not None:
                self._value(node.value).to(self.returned)
                self._change(node.value, self.handed_back, in_place=False)
        ended = self._loops if isinstance(node, ast.Return) else self._loops[-1:]
        for loop in ended:
            if isinstance(node, ast.Continue):
                self._carry(loop)
            else:
                chose.to(loop.control, carried=True)
                loop.breaks += [self._variables] if isinstance(node, ast.Break) else []
        self._jumps.append((chose, None if isinstance(node, ast.Return) or not ended else ended[0]))
        self._variables, self._unreachable = dict(self._variables), True

    def _loop_ended_by(self, node: ast.stmt) -> ast.stmt | None:
        if not self._loops or not isinstance(node, (ast.Break, ast.Return)):
            return None
        return self._loops[-1 if isinstance(node, ast.Break) else 0].syntax

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        outer, caught, before, count = self._control, self._caught, dict(self._variables), len(self._log)
        if any(map(_goes_on, node.handlers)):
            self._caught = Point()
            self._control = self._mix(outer, self._caught)
        chosen = self._control
        self._block(node.body)
        self._caught = caught
        for name, point in self._log[count:]:
            before[name] = point.to((before.get(name) or self.initial[name]).to(Point()))
        self._block(node.orelse)
        after = [] if self._unreachable else [self._variables]
        for handler in node.handlers:
            self._control, self._variables, self._unreachable = chosen, dict(before), False
            self._block(handler.body)
            after += [] if self._unreachable else [self._variables]
        self._control, self._unreachable = outer, False
        self._variables = self._merged([*after, before] if node.finalbody or not after else after)
        self._block(node.finalbody)

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        self.read_at[node], outer = [], self._caught
        # A manager may swallow an exception, and then this is a `try`.
        raised, swallowed = Point(), Point()
        for item in node.items:
            raised.events.append(Provided(item.context_expr, (contextlib.suppress,), swallowed))
            self.read_at[node].append(manager := self._value(item.context_expr))
            call = self.calls.get(item.context_expr)
            # A manager such as `autocast` changes the ops inside it.
            self._checks = self._mix(self._checks, call.felt if call else manager.to(Point(), Move.MEMBER))
            if item.optional_vars is not None:
                self._assign(item.optional_vars, manager, item.context_expr)
        self._use(node)
        self._may_raise(raised)
        self._caught, self._control = raised, self._mix(self._control, swallowed)
        self._block(node.body)
        self._caught = outer


@functools.lru_cache(maxsize=8192)
def piece_of(body: Body) -> Piece:
    return Piece(body)


def parameters_of(body: Body) -> list[str]:
    if isinstance(body, ast.Module):
        return []
    args = body.args
    return [
        arg.arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg
    ]


@functools.lru_cache(maxsize=8192)
def locals_of(function: Function) -> frozenset[str]:
    bound, outer = set(parameters_of(function)), set()
    for node in own_syntax(function):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            bound.add(node.name)
        elif isinstance(node, ast.alias):
            bound.add(_imported(node))
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            outer.update(node.names)
    return frozenset(bound - outer)


def own_syntax(body: ast.AST) -> Iterator[ast.AST]:
    """What is in this scope, and not in a function, class or comprehension inside it."""
    todo = list(ast.iter_child_nodes(body))
    while todo:
        yield (node := todo.pop())
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef, *COMPREHENSIONS)):
            todo.extend(ast.iter_child_nodes(node))


def _imported(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _element(items: ast.expr) -> ast.expr:
    """Syntax for "some element of this", from which to tell what a variable holds."""
    return ast.Starred(items)


def _goes_on(handler: ast.ExceptHandler) -> bool:
    """Whether the program carries on after an error that a number could have caused."""
    interrupt = isinstance(handler.type, ast.Name) and handler.type.id == KeyboardInterrupt.__name__
    return not interrupt and not isinstance(handler.body[-1], ast.Raise)
