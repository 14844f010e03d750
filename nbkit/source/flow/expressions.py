"""The graph of a piece's expressions. `piece` adds the statements."""

from __future__ import annotations

import ast
import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator

from nbkit.graph.primitives import Test
from nbkit.source.flow.points import (
    Aimed,
    Assigned,
    Call,
    Changed,
    Exit,
    Key,
    Lost,
    Move,
    Passed,
    Point,
    Stored,
    Used,
)

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Each comparison, and the same with its sides swapped.
_COMPARISONS: dict[type, tuple[str, str]] = {
    ast.Lt: ("lt", "gt"), ast.LtE: ("le", "ge"), ast.Gt: ("gt", "lt"), ast.GtE: ("ge", "le"),
    ast.Eq: ("eq", "eq"), ast.NotEq: ("ne", "ne"),
}  # fmt: skip
Variables = dict[str, Point]


class Expressions:
    def __init__(self) -> None:
        # For each piece of syntax: what a read there hands to Python.
        self.read_at: dict[ast.AST, list[Point]] = {}
        self.calls: dict[ast.AST, Call] = {}
        self.attributes: defaultdict[str, list[tuple[ast.Attribute, Point]]] = defaultdict(list)
        # The variables that are assigned to each attribute, and the values that are compared with a constant.
        self.kept_in: defaultdict[str, list[str]] = defaultdict(list)
        self.compared: dict[Point, Test] = {}
        # For each variable: its value at the start, a value that other code gives it in between,
        # what is put into the object that it holds, and the expressions that are assigned to it.
        self.initial: defaultdict[str, Point] = defaultdict(Point)
        self.anytime: defaultdict[str, Point] = defaultdict(Point)
        self.changed: dict[str, Point] = {}
        self.bindings: defaultdict[str, list[ast.AST | None]] = defaultdict(list)
        # That the piece runs at all, and what it returns or yields.
        self.entry, self.returned = Point(), Point()
        self.returned.events.append(Exit.RETURNED)
        self.yields = False
        # At the statement being read: the variables, what chose it, and the checks that it got past.
        self._variables: Variables = {}
        self._control, self._checks = self.entry, Point()
        # Inside a `try`: whether something raised. And every assignment, since a handler may see any.
        self._caught: Point | None = None
        self._log: list[tuple[str, Point]] = []
        self._temporary: set[str] = set()

    def _value(self, node: ast.expr) -> Point:
        point = self._evaluate(node)
        self.read_at.setdefault(node, [point])
        return point

    def _evaluate(self, node: ast.expr) -> Point:
        match node:
            case ast.Name(id=name):
                point = self._current(name).to(Point())
                return point if name in self._temporary else self.anytime[name].to(point)
            case ast.Attribute():
                owner, point = self._value(node.value), Point(node)
                self.attributes[node.attr].append((node, point))
                self._use(node, owner.to(Point(), Move.MEMBER))
                return owner.to(point, Move.MEMBER)
            case ast.Subscript():
                whole, index, point = self._value(node.value), self._value(node.slice), Point(node)
                sliced = isinstance(node.slice, ast.Slice)
                whole.to(point, Move.MIX if sliced else Move.LOAD, key_of(node.slice))
                self._use(node, whole, index)
                self._may_raise(index)
                return index.to(point, Move.MIX)
            case ast.Call():
                return self._call(node)
            case ast.Tuple() | ast.List() | ast.Dict():
                return self._display(node)
            case ast.IfExp() | ast.BoolOp():
                return self._choice(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.NamedExpr():
                self._define(node.target.id, point := self._value(node.value), node.value)
                return point
            case ast.Lambda():
                return self._mix(*map(self._value, node.args.defaults))
            case ast.Yield() | ast.YieldFrom():
                self.yields = True
                self._control.to(self.returned, Move.MIX)
                if node.value is not None:
                    move = Move.STORE if isinstance(node, ast.Yield) else Move.COPY
                    self._value(node.value).to(self.returned, move, Key.ANY, carried=True)
                # What is sent in arrives like an argument.
                return self.entry.to(Point())
        operands = [self._value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
            return self._mix(*operands)
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Div, ast.FloorDiv)):
            self._may_raise(operands[1])
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            for side, (other, name) in enumerate(
                zip((*node.comparators, node.left), _COMPARISONS.get(type(node.ops[0]), ()))
            ):
                with contextlib.suppress(ValueError, TypeError):
                    if type(constant := ast.literal_eval(other)) in (int, float):
                        operands[side] = operands[side].to(Point())
                        self.compared[operands[side]] = (name, constant)
        self._use(node, *operands)
        return self._mix(*operands).to(Point(node))

    def _display(self, node: ast.Tuple | ast.List | ast.Dict) -> Point:
        point = Point()
        if isinstance(node, ast.Dict):
            for key, item in zip(node.keys, node.values):
                if key is None:
                    self._value(item).to(point)
                else:
                    self._value(key).to(point, Move.MIX)
                    self._value(item).to(point, Move.STORE, key_of(key))
            return point
        # A list's elements can move.
        fixed = isinstance(node, ast.Tuple) and not any(isinstance(e, ast.Starred) for e in node.elts)
        for position, item in enumerate(node.elts):
            move = Move.MIX if isinstance(item, ast.Starred) else Move.STORE
            self._value(item).to(point, move, position if fixed else Key.ANY)
        return point

    def _choice(self, node: ast.IfExp | ast.BoolOp) -> Point:
        outer, point, tests = self._control, Point(), []
        before = dict(self._variables) if any(isinstance(n, ast.NamedExpr) for n in ast.walk(node)) else None
        if isinstance(node, ast.IfExp):
            tests.append(self._value(node.test))
            self._control = self._chosen_by(tests[0])
            options = [self._value(node.body), self._value(node.orelse)]
        else:
            options = []
            for operand in node.values:
                options.append(self._value(operand))
                self._control = self._chosen_by(options[-1])
            tests = options[:-1]
        for test in tests:
            test.to(point, Move.COUNT)
        for option in options:
            option.to(point)
        self._control, self.read_at[node] = outer, tests
        if before is not None:
            self._variables = self._merged([before, self._variables])
        return point

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Point:
        outer, temporary, point, tests = self._control, set(self._temporary), Point(), []
        names = {n.id for loop in node.generators for n in ast.walk(loop.target) if isinstance(n, ast.Name)}
        hidden = {name: self._current(name) for name in names}
        for loop in node.generators:
            tests.append(items := self._value(loop.iter))
            self._use(node, items.to(Point(), Move.COUNT))
            self._temporary |= names
            self._control = self._chosen_by(items)
            self._assign(loop.target, items.to(Point(), Move.LOAD, Key.ANY), None)
            self._bound_from(loop.target, loop.iter)
            for condition in loop.ifs:
                tests.append(self._value(condition))
                self._control = self._chosen_by(tests[-1])
        for test in tests:
            test.to(point, Move.COUNT, carried=True)
        if isinstance(node, ast.DictComp):
            self._value(node.key).to(point, Move.MIX, carried=True)
        element = self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
        element.to(point, Move.STORE, Key.ANY, carried=True)
        self._control, self._temporary, self.read_at[node] = outer, temporary, tests
        self._variables.update(hidden)
        return point

    def _call(self, node: ast.Call) -> Point:
        call = self.calls[node] = Call(node, Point(node), Point())
        if isinstance(func := node.func, ast.Attribute):
            # The attribute itself may hold a function that a branch chose.
            method = Point()
            self.attributes[func.attr].append((func, method))
            method.events.append(Passed(call, func))
        for operand in (call.receiver, *call.arguments):
            # A point of its own: a variable's would be passed wherever that variable is used.
            self._value(operand).to(own := Point()).events.append(Passed(call, operand))
            if operand in (
                call.receiver,
                *node.args[:1],
                *(k.value for k in node.keywords if k.arg == "out"),
            ):
                own.events.append(Aimed(operand, node))
        self._control.events.append(Passed(call, None))
        self._use(node, call.given)
        for operand in (call.receiver, *call.arguments):
            if operand is call.receiver or isinstance(operand, (ast.Name, ast.Attribute, ast.Subscript)):
                self._change(operand, call.changes.setdefault(operand, Point()))
        self._may_raise(call.felt)
        self._may_raise(call.thrown)
        call.thrown.events.append(Exit.THROWN)
        self._check(call.raised)
        return call.result

    def _use(self, node: ast.AST, *operands: Point) -> None:
        self._mix(self._control, self._checks, *operands).events.append(Used(node))

    def _check(self, failed: Point) -> None:
        """What follows runs only if this did not raise."""
        self._checks = self._mix(self._checks, failed)
        self._may_raise(failed)

    def _may_raise(self, cause: Point) -> None:
        if self._caught is not None:
            cause.to(self._caught, Move.MIX, carried=True)

    def _chosen_by(self, test: Point, ends: ast.stmt | None = None) -> Point:
        return test.to(self._mix(self._control), Move.COUNT, ends=ends)

    def _mix(self, *points: Point) -> Point:
        result = Point()
        for point in points:
            point.to(result, Move.MIX)
        return result

    # Variables.

    def _current(self, name: str) -> Point:
        return self._variables.get(name) or self.initial[name]

    def _merged(self, options: list[Variables]) -> Variables:
        merged = {}
        for name in dict.fromkeys(name for option in options for name in option):
            points = dict.fromkeys(option.get(name) or self.initial[name] for option in options)
            merged[name] = next(iter(points)) if len(points) == 1 else Point()
            for point in points if len(points) > 1 else ():
                point.to(merged[name])
        return merged

    def _define(self, name: str, value: Point, source: ast.AST | None) -> None:
        self._variables[name] = point = self._control.to(value.to(Point()), Move.MIX)
        self.bindings[name].append(source)
        if name not in self._temporary:
            point.events.append(Assigned(name))
            self._log.append((name, point))

    def _assign(self, target: ast.expr, value: Point, source: ast.expr | None) -> None:
        raise NotImplementedError

    def _change(self, place: ast.expr, value: Point, in_place: bool = True) -> None:
        """Put `value` into the object that `place` stands for, and so into all that hold that object."""
        match place:
            case ast.Name(id=name):
                value.to(self._changed(name))
                # Without `in_place` it comes by way of another variable, at a time that is not known.
                if in_place:
                    self._variables[name] = value.to(self._current(name).to(Point()), carried=True)
                    self._log.append((name, self._variables[name]))
                else:
                    value.to(self.anytime[name], carried=True)
            case ast.Attribute():
                value.events.append(Stored(place, in_place=True))
                self._change(place.value, value.to(Point(), Move.STORE, Key.ATTRIBUTE), in_place)
            case ast.Subscript():
                self._change(place.value, value.to(Point(), Move.STORE, key_of(place.slice)), in_place)
            case ast.Call(func=ast.Attribute(value=owner)):
                self._change(owner, value.to(Point(), Move.STORE, Key.ANY), in_place)
            case ast.Call() | ast.IfExp() | ast.BoolOp() if in_place:
                value.events.append(Lost(place))

    def _changed(self, name: str) -> Point:
        if name not in self.changed:
            self.changed[name] = Point()
            self.changed[name].events.append(Changed(name))
        return self.changed[name]

    def _bound_from(self, target: ast.expr, items: ast.expr) -> None:
        """The variables of a loop, or of an unpacking, are other names for the elements of `items`."""
        for name in (node.id for node in ast.walk(target) if isinstance(node, ast.Name)):
            for container in _containers(items):
                self._change(container, self._changed(name).to(Point(), Move.STORE, Key.ANY), in_place=False)

    def _alias(self, name: str, source: ast.expr) -> None:
        """After `b = a` or `b = [a]`, what is put into either is in the other."""
        match source:
            case ast.Name(id=other):
                self._changed(other).to(self.anytime[name], carried=True)
                self._changed(other).to(self._changed(name))
            case ast.Subscript(value=ast.Name(id=other), slice=index) if not isinstance(index, ast.Slice):
                self._changed(other).to(self.anytime[name], Move.LOAD, key_of(index), carried=True)
            case ast.IfExp() | ast.BoolOp():
                for option in (
                    source.values if isinstance(source, ast.BoolOp) else (source.body, source.orelse)
                ):
                    self._alias(name, option)
            case ast.List() | ast.Tuple() | ast.Dict():
                for item in source.values if isinstance(source, ast.Dict) else source.elts:
                    if isinstance(item, ast.Name):
                        self._changed(item.id).to(self.anytime[name], Move.STORE, Key.ANY, carried=True)
                        inner = self._changed(name).to(Point(), Move.LOAD, Key.ANY)
                        inner.to(self.anytime[item.id], carried=True)
        # A method hands out a part of its object only if it is a dict's or a list's, or is one itself.
        method = getattr(source.func, "attr", "") if isinstance(source, ast.Call) else ""
        takes = hasattr(dict, method) and method != dict.copy.__name__
        if takes or isinstance(source, (ast.Name, ast.Attribute, ast.Subscript)):
            self._change(source, self._changed(name).to(Point()), in_place=False)


def key_of(index: ast.expr) -> Hashable:
    return index.value if isinstance(index, ast.Constant) else Key.ANY


def _containers(items: ast.expr) -> Iterator[ast.expr]:
    """What `zip(a, b.values())` takes its elements from."""
    if isinstance(items, (ast.Name, ast.Attribute, ast.Subscript)):
        yield items
    elif isinstance(items, ast.Call):
        for operand in [items.func.value] if isinstance(items.func, ast.Attribute) else items.args:
            yield from _containers(operand)
    elif isinstance(items, (ast.Tuple, ast.List)):
        for element in items.elts:
            yield from _containers(element)
