"""Free sizes: numbers that record what Python does with them.

A subclass of `int` could not do this, because `range(n)` reads it without calling any method.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Value
from nbkit.graph.structure import leaves, replace

_ARITHMETIC = "add sub mul floordiv truediv mod pow lshift rshift"
_COMPARISONS = "eq ne lt le gt ge"


class Symbol:
    """A number that follows a free size. `number` is what it was in the recording, if that is known."""

    # Set by `record.modes`: apply(func, args, fixes) records `func(*args)`; `fixes` makes it a guard.
    apply: Callable[[Callable[..., Any], tuple[Any, ...], bool], Any]

    def __init__(self, value: Value, number: Any, owner: object) -> None:
        self.value, self.number, self.owner = value, number, owner
        self.node = _NotRecording(value)

    def __repr__(self) -> str:
        return (self.value.label or "?") if self.number is None else repr(self.number)

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return repr(self) if self.number is None else format(self.number, spec)

    def __hash__(self) -> int:
        return hash(Symbol.apply(operator.pos, (self,), True))

    def __reduce__(self) -> Any:
        return operator.pos, (Symbol.apply(operator.pos, (self,), True),)

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self


class FreeSize(Symbol, torch.SymInt):  # type: ignore[misc]
    """Torch accepts a `SymInt` wherever it accepts a size, and hands it to the recorder unread."""


class FreeFloat(Symbol, torch.SymFloat):  # type: ignore[misc]
    pass


class _NotRecording:
    """What torch's C++ finds if it gets a free size, which happens only when no recorder does."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Refusal(
            f"This code cannot follow the free size read at {self._value.site.quote()}\n"
            "Pass `int(size)` instead, or read the size again."
        )


def _method(func: Callable[..., Any], fixes: bool = False, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if not all(isinstance(other, (int, float, Symbol)) for other in others):
            # A tensor knows what to do with a free size. A list or an array needs the number.
            if isinstance(others[0], torch.Tensor) or others[0] is None:
                return NotImplemented
            number = Symbol.apply(operator.pos, (self,), True)
            return func(*others, number) if reflected else func(number, *others)
        return Symbol.apply(func, (*others, self) if reflected else (self, *others), fixes)

    return method


def _define_methods() -> None:
    methods = {}
    for name in _ARITHMETIC.split():
        methods[name] = _method(getattr(operator, name))
        methods[f"r{name}"] = _method(getattr(operator, name), reflected=True)
    methods |= {name: _method(getattr(operator, name), fixes=True) for name in _COMPARISONS.split()}
    following: dict[str, Any] = {
        "neg": operator.neg,
        "pos": operator.pos,
        "abs": abs,
        "round": round,
        "ceil": math.ceil,
    }
    following |= {
        "floor": math.floor,
        "trunc": math.trunc,
        "sym_max": max,
        "sym_min": min,
        "sym_float": float,
    }
    methods |= {name: _method(func) for name, func in following.items()}
    fixing: dict[str, Any] = {
        "int": int,
        "index": operator.index,
        "float": float,
        "bool": bool,
        "divmod": divmod,
    }
    methods |= {name: _method(func, fixes=True) for name, func in fixing.items()}
    for name, method in methods.items():
        setattr(Symbol, f"__{name}__", method)


_define_methods()


def number_of(symbol: Symbol) -> Any:
    if symbol.number is None:
        site = symbol.value.site
        raise Refusal(
            f"The size read in graph mode at {site.quote()}\nhas no value yet. Read it again after `%mode off`."
        )
    return symbol.number


def with_numbers(tree: Any) -> Any:
    """`tree` with a plain number for each free size."""
    return replace(tree, Symbol, number_of) if leaves(tree, Symbol) else tree
