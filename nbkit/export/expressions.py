"""Calls as Python expressions. They are built as syntax trees, so a string can only become a string."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from typing import Any

import torch

from nbkit.export import helpers
from nbkit.export.outline import Call, Held
from nbkit.graph.node import Value
from nbkit.graph.structure import leaves
from nbkit.store import allowed
from nbkit.store.portable import NotPortable

_ARITHMETIC: dict[str, ast.operator] = {
    "add": ast.Add(),
    "sub": ast.Sub(),
    "mul": ast.Mult(),
    "div": ast.Div(),
    "truediv": ast.Div(),
    "floordiv": ast.FloorDiv(),
    "mod": ast.Mod(),
    "pow": ast.Pow(),
    "matmul": ast.MatMult(),
    "and": ast.BitAnd(),
    "or": ast.BitOr(),
    "xor": ast.BitXor(),
    "lshift": ast.LShift(),
    "rshift": ast.RShift(),
}
_COMPARISONS: dict[str, ast.cmpop] = {
    "eq": ast.Eq(),
    "ne": ast.NotEq(),
    "lt": ast.Lt(),
    "le": ast.LtE(),
    "gt": ast.Gt(),
    "ge": ast.GtE(),
}
_UNARY: dict[str, ast.unaryop] = {"neg": ast.USub(), "invert": ast.Invert()}
_CONVERSIONS = ("__bool__", "__int__", "__float__", "__complex__")


def dotted(name: str) -> ast.expr:
    """Only for names that are ours or torch's, or that `Names` made."""
    return ast.Name(name)


class Expressions:
    def __init__(self, lookup: Callable[[Value | Held], ast.expr]) -> None:
        self.lookup = lookup
        # The helpers that have been called.
        self.helpers: dict[Any, None] = {}

    def of(self, item: Any) -> ast.expr:
        if isinstance(item, (Value, Held)):
            return self.lookup(item)
        if isinstance(item, Call):
            return self._call(item)
        if isinstance(item, (tuple, list)):
            items = [self.of(inner) for inner in item]
            return ast.List(items) if isinstance(item, list) else ast.Tuple(items)
        if isinstance(item, dict):
            return ast.Dict([self.of(key) for key in item], [self.of(inner) for inner in item.values()])
        if isinstance(item, slice):
            return self._apply("slice", item.start, item.stop, item.step)
        return self._literal(item)

    def statement(self, call: Call) -> str:
        """A call whose result is not used. Assigning to an item or an attribute is one."""
        name = allowed.name_of(call.func) or ""
        if name == "torch.Tensor.__setitem__":
            target: ast.expr = ast.Subscript(self.of(call.args[0]), self._index(call.args[1]))
        elif name.endswith(".__set__"):
            target = ast.Attribute(self.of(call.args[0]), name.split(".")[2])
        else:
            return ast.unparse(self.of(call))
        return f"{ast.unparse(target)} = {ast.unparse(self.of(call.args[-1]))}"

    def _literal(self, item: Any) -> ast.expr:
        if type(item) in (int, float) and math.copysign(1, item) < 0:
            # As an operation, so that `(-2) ** x` gets its brackets.
            return ast.UnaryOp(ast.USub(), self._literal(-item))
        if type(item) is float and not math.isfinite(item):
            return dotted(f"torch.{item}")
        if item is None or item is Ellipsis or type(item) in (bool, int, float, str):
            return ast.Constant(item)
        if type(item) is complex:
            return self._apply("complex", item.real, item.imag)
        if isinstance(item, (torch.dtype, torch.layout, torch.memory_format)):
            return dotted(str(item))
        if isinstance(item, torch.device):
            return self._apply("torch.device", str(item))
        raise NotPortable(f"a {type(item).__name__} there is neither a tensor nor plain data")

    def _apply(self, func: str | ast.expr, /, *args: Any, **kwargs: Any) -> ast.expr:
        keywords = [ast.keyword(key, self.of(item)) for key, item in kwargs.items()]
        return ast.Call(dotted(func) if isinstance(func, str) else func, list(map(self.of, args)), keywords)

    def _call(self, call: Call) -> ast.expr:
        func, args, kwargs = call.func, call.args, call.kwargs
        if isinstance(func, str):
            return self._apply(ast.Attribute(self.of(args[0]), func), *args[1:], **kwargs)
        if func is torch.nn.Parameter:
            return self._apply("torch.nn.Parameter", *args)
        if (name := allowed.name_of(func)) is None:
            assert func is getattr(helpers, func.__name__)
            self.helpers[func] = None
            return self._apply(func.__name__, *args, **kwargs)
        owner, _, last = name.rpartition(".")
        if last == "__get__":
            return ast.Attribute(self.of(args[0]), owner.removeprefix("torch.Tensor."))
        if owner in ("torch.Tensor", "operator") and not kwargs and (short := self._operator(last, args)):
            return short
        if owner == "torch.Tensor" and args and isinstance(args[0], (Value, Held)):
            return self._apply(ast.Attribute(self.of(args[0]), last), *args[1:], **kwargs)
        name = name.removeprefix("builtins.").replace("torch.nn.functional.", "F.")
        return self._apply(name, *args, **_without_defaults(func, kwargs))

    def _operator(self, method: str, args: tuple[Any, ...]) -> ast.expr | None:
        name = method[2:-2] if method.startswith("__") else method
        if len(args) == 1 and method in _CONVERSIONS:
            return self._apply(name, *args)
        if len(args) == 1 and name in _UNARY:
            return ast.UnaryOp(_UNARY[name], self.of(args[0]))
        if len(args) != 2:
            return None
        if name == "getitem":
            return ast.Subscript(self.of(args[0]), self._index(args[1]))
        if name in _COMPARISONS:
            return ast.Compare(self.of(args[0]), [_COMPARISONS[name]], [self.of(args[1])])
        if name in _ARITHMETIC:
            return ast.BinOp(self.of(args[0]), _ARITHMETIC[name], self.of(args[1]))
        if method.startswith("__r") and name[1:] in _ARITHMETIC:
            return ast.BinOp(self.of(args[1]), _ARITHMETIC[name[1:]], self.of(args[0]))
        return None

    def _index(self, item: Any, outermost: bool = True) -> ast.expr:
        if isinstance(item, slice):
            return ast.Slice(*(None if i is None else self.of(i) for i in (item.start, item.stop, item.step)))
        if isinstance(item, tuple) and outermost:
            return ast.Tuple([self._index(inner, outermost=False) for inner in item])
        return self.of(item)


def _without_defaults(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`torch.nn.functional` spells out its defaults, which would drown the rest."""
    code, defaults = getattr(func, "__code__", None), getattr(func, "__defaults__", None)
    if code is None or not defaults:
        return kwargs
    usual = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults)))
    return {
        key: item
        for key, item in kwargs.items()
        if key not in usual or leaves(item, (Value, Held)) or repr(item) != repr(usual[key])
    }
